"""llmtrain eval, generate and export"""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from llmtrain import trainer
from llmtrain.cli.commands.options import Coordinator, Devices, HostId, Json, Overrides, Presets
from llmtrain.cli.output import make_console, plural, printable, say
from llmtrain.cli.views.observer import SavedModelObserver
from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.trainer.api.arguments import Cluster
from llmtrain.trainer.api.exporting import Precision
from llmtrain.trainer.api.generation import MAX_INTEGER, MAX_TOKENS
from llmtrain.trainer.saved.saved_model import NO_TOKENIZER

Source = Annotated[
    str,
    typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, RUN@STEP, or a Hugging Face model's name or folder."),
]
JobSize = Annotated[int | None, typer.Option(min=1, max=MAX_DEVICES, help="The job's size, with --coordinator.")]


def evaluate(
    source: Source,
    overrides: Overrides = None,
    presets: Presets = None,
    devices: Devices = None,
    hosts: JobSize = None,
    coordinator: Coordinator = None,
    host_id: HostId = None,
    as_json: Json = False,
) -> None:
    """Measure the loss and perplexity over every token of data.eval_path."""
    observer, cluster = SavedModelObserver(), Cluster(hosts, coordinator, host_id)
    try:
        result = trainer.evaluate(
            source, overrides or (), presets=presets or (), devices=devices, cluster=cluster, observer=observer
        )
    finally:
        observer.status.stop()
    if not observer.is_first_host:
        return
    if as_json:
        return print(json.dumps(asdict(result)))
    console = make_console()
    bits = f", {result.bits_per_byte:.4f} bits a byte" if result.bits_per_byte else ""
    tokens = plural(result.tokens, "token")
    say(console, f"Loss {result.loss:.4f}, perplexity {result.perplexity:,.2f}{bits}, over {tokens}")
    if len(result.sources) > 1:
        for each in result.sources:
            say(console, f"  {each.name}: loss {each.loss:.4f}, over {plural(each.tokens, 'token')}")


def generate(
    source: Source,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    overrides: Overrides = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="The most tokens to add.")] = 128,
    temperature: Annotated[float | None, typer.Option(min=0, help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this share of probability.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=MAX_INTEGER, help="Seeds the sampling.")] = 0,
    presets: Presets = None,
    devices: Devices = None,
    hosts: JobSize = None,
    coordinator: Coordinator = None,
    host_id: HostId = None,
    as_json: Json = False,
) -> None:
    """Continue a text, with the likeliest token each time unless asked to sample."""
    observer, unshown_prompt = SavedModelObserver(), prompt

    def show(text: str) -> None:
        nonlocal unshown_prompt
        if observer.is_first_host and not as_json:
            text, unshown_prompt = unshown_prompt + text, ""
            safe = "\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text
            print(safe, end="", flush=True)

    result = trainer.generate(
        source,
        prompt,
        overrides or (),
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        on_text=show,
        presets=presets or (),
        devices=devices,
        cluster=Cluster(hosts, coordinator, host_id),
        observer=observer,
    )
    if not as_json:
        show("\n")
        speed = f", {result.tokens_per_second:,.1f} a second" if result.tokens_per_second else ""
        limit = "" if result.ended else "; stopped by --max-tokens"
        say(observer.console, plural(len(result.tokens), "token") + speed + limit, "dim")
    elif observer.is_first_host:
        print(json.dumps(asdict(result)))


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN[@STEP]", help="A run folder. Without a step, its newest checkpoint.")
    ],
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[Precision, typer.Option(help="The precision to write.")] = "float32",
) -> None:
    """Write a run's checkpoint as a Hugging Face model, for transformers and vLLM."""
    from llmtrain.trainer.runtime.devices import simulate_devices

    simulate_devices(1)  # it then takes no accelerator, so it can run beside the training
    console = make_console()
    with console.status("Writing the weights"):
        result = trainer.export(run, to, overrides or (), dtype=dtype)
    size = f"{result.weight_bytes / 1e6:,.1f} MB"
    say(console, f"Wrote {size} of {dtype} weights from step {result.step:,} to {result.folder}", "green")
    if not result.has_tokenizer:
        say(console, f"No tokenizer was written. {NO_TOKENIZER}", "yellow")
