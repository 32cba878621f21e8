"""The `llmtrain` command and its help."""

from typing import Annotated

import typer

from llmtrain.cli.commands.compile_check import compile_check
from llmtrain.cli.commands.inspect_data import inspect_data
from llmtrain.cli.commands.runs import runs
from llmtrain.cli.commands.saved_model import evaluate, export, generate
from llmtrain.cli.commands.shard_plan import shard_plan
from llmtrain.cli.commands.train import train
from llmtrain.cli.output import short_errors
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.trainer.store.record import versions

PRESETS = (
    f"Model presets: {', '.join(shipped_presets('models'))}\n\nMesh presets: {', '.join(shipped_presets('meshes'))}"
)

app = typer.Typer(
    name="llmtrain",
    help="Train dense and mixture-of-experts language models with JAX.",
    epilog=PRESETS,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_versions(asked: bool) -> None:
    if asked:
        print("\n".join(f"{name} {version}" for name, version in versions().items()))
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_versions, is_eager=True, help="Show the versions in use, and exit."),
]


@app.callback()
def _common_options(version: Version = False) -> None:
    """--version does its work while it is parsed, so that it needs no command."""


for command in (train, shard_plan, inspect_data, compile_check):
    app.command(epilog=PRESETS)(short_errors()(command))
for name, function in (("eval", evaluate), ("generate", generate), ("export", export), ("runs", runs)):
    app.command(name)(short_errors()(function))
