"""The `llmtrain` command and its help."""

import typer

from llmtrain.cli.compile_check import compile_check
from llmtrain.cli.inspect_data import inspect_data
from llmtrain.cli.output import short_errors
from llmtrain.cli.saved_model import evaluate, export, generate
from llmtrain.cli.shard_plan import shard_plan
from llmtrain.cli.train import train
from llmtrain.presets.preset_file import shipped_presets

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
for command in (train, shard_plan, inspect_data, compile_check):
    app.command(epilog=PRESETS)(short_errors()(command))
for name, function in (("eval", evaluate), ("generate", generate), ("export", export)):
    app.command(name)(short_errors()(function))
