"""llmtrain eval, generate and export"""

import io
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from llmtrain.cli.commands.options import MAX_DEVICES, Devices, Json, Overrides, Presets
from llmtrain.cli.commands.train import Coordinator, HostId
from llmtrain.cli.hosts import find_place, joined
from llmtrain.cli.output import make_console, plural, printable, say
from llmtrain.cli.views.data import shown_indexing
from llmtrain.data.index import Indexing
from llmtrain.data.validation import figures
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import fewest_devices
from llmtrain.presets.paths import local_path
from llmtrain.trainer.plan.downloads import download_tokenizer, download_weights, first_host_first
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.settings import resolve_run
from llmtrain.trainer.saved.saved_model import NO_TOKENIZER, SavedModel
from llmtrain.trainer.store.run_reference import find_checkpoint, find_run

if TYPE_CHECKING:
    from llmtrain.models.generation import Sampling
    from llmtrain.trainer.step import Trainer

MAX_TOKENS = 1 << 20

Source = Annotated[
    str,
    typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, RUN@STEP, or a Hugging Face model's name or folder."),
]
JobSize = Annotated[int | None, typer.Option(min=1, max=MAX_DEVICES, help="The job's size, with --coordinator.")]


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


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
    place = devices, hosts, coordinator, host_id
    with _started(source, presets or [], overrides or [], SavedModel.eval_plan, *place) as job:
        _evaluate(*job, as_json)


def _evaluate(saved: SavedModel, trainer: "Trainer", as_json: bool) -> None:
    from llmtrain.trainer.saved.inference import running_losses

    console, corpus, train = make_console(stderr=True), trainer.plan.validation, trainer.config.train
    assert corpus
    files = corpus.files[0].name if len(corpus.files) == 1 else plural(len(corpus.files), "file")
    say(
        console,
        f"Data: {plural(corpus.rows, 'row')} of {files}, in pieces of up to {train.seq_len:,} tokens, in {train.dtype}",
    )
    for note in trainer.plan.data_notes:
        say(console, note, "yellow")
    with console.status("Reading the weights") as status:
        for losses in running_losses(saved, trainer):
            loss, tokens, bits_per_byte = figures(corpus, losses)
            status.update(f"{tokens:,} tokens, loss {loss:.4f}")
    if not math.isfinite(loss):
        raise UserError(f"The loss is {loss}, so the weights of {saved.source} are damaged or have diverged.")
    perplexity = math.exp(min(loss, 700))  # the largest power that a float holds
    by_source = {source.name: each for source, each in zip(corpus.sources, losses, strict=True)}
    if as_json:
        report = {"loss": loss, "perplexity": perplexity, "bits_per_byte": bits_per_byte, "tokens": tokens}
        sources = [{"name": name, "loss": each.mean, "tokens": each.tokens} for name, each in by_source.items()]
        settings = {"seq_len": train.seq_len, "dtype": train.dtype}
        return print(json.dumps({**report, "rows": corpus.rows, "sources": sources, **settings}))
    bits = f", {bits_per_byte:.4f} bits a byte" if bits_per_byte else ""
    say(make_console(), f"Loss {loss:.4f}, perplexity {perplexity:,.2f}{bits}, over {plural(tokens, 'token')}")
    for name, each in by_source.items() if len(by_source) > 1 else ():
        say(make_console(), f"  {name}: loss {each.mean:.4f}, over {plural(each.tokens, 'token')}")


def generate(
    source: Source,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    overrides: Overrides = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="The most tokens to add.")] = 128,
    temperature: Annotated[float | None, typer.Option(min=0, help="Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this share of probability.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the sampling.")] = 0,
    presets: Presets = None,
    devices: Devices = None,
    hosts: JobSize = None,
    coordinator: Coordinator = None,
    host_id: HostId = None,
    as_json: Json = False,
) -> None:
    """Continue a text, with the likeliest token each time unless asked to sample."""
    if not math.isfinite((temperature or 0) + (top_p or 0)) or top_p == 0:
        raise UserError("--temperature must be a finite number, and --top-p one above 0.")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("--prompt is not UTF-8 text. Convert it, or set a UTF-8 locale.")

    from llmtrain.models.generation import Sampling

    sampling = Sampling(float(bool(top_k or top_p)) if temperature is None else temperature, top_k, top_p, seed)
    place = devices, hosts, coordinator, host_id
    with _started(source, presets or [], overrides or [], SavedModel.plan, *place) as job:
        _generate(*job, prompt, max_tokens, sampling, as_json)


def _generate(
    saved: SavedModel, trainer: "Trainer", prompt: str, max_tokens: int, sampling: "Sampling", as_json: bool
) -> None:
    from llmtrain.trainer.saved.inference import make_generator

    if saved.lacks_tokenizer:
        raise UserError(NO_TOKENIZER)
    console, tokenizer = make_console(stderr=True), trainer.plan.tokenizer
    given, stops = tokenizer.prompt(prompt), tokenizer.stops
    if (longest := trainer.config.model.max_length) and len(given) + max_tokens > longest:
        say(console, f"The text may pass the {longest:,} tokens that the model is meant for.", "yellow")
    generator = make_generator(saved, trainer)
    tokens: list[int] = []
    times: list[float] = []

    def until_the_end() -> Iterator[int]:
        for token in generator.generate(given, max_tokens, sampling, tokenizer.vocab_size):
            tokens.append(token)
            times.append(time.perf_counter())
            if token in stops:
                return
            yield token

    parts = tokenizer.stream(given, until_the_end())
    text = "".join(parts if as_json else _shown(prompt, parts))
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    if as_json:
        report = {"text": text, "tokens": tokens, "prompt_tokens": given, "ended": tokens[-1] in stops}
        print(json.dumps(report | {"tokens_per_second": rate}))
    else:
        limit = "" if tokens[-1] in stops else "; stopped by --max-tokens"
        say(console, plural(len(tokens), "token") + (f", {rate:,.1f} a second" if rate else "") + limit, "dim")


def export(
    run: Annotated[
        str, typer.Argument(metavar="RUN[@STEP]", help="A run folder. Without a step, its newest checkpoint.")
    ],
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[Precision, typer.Option(help="The precision to write.")] = Precision.float32,
) -> None:
    """Write a run's checkpoint as a Hugging Face model, for transformers and vLLM."""
    saved, target = SavedModel.open(str(find_checkpoint(run)), overrides=overrides or ()), local_path(to)
    plan = saved.plan(devices=1)

    from llmtrain.trainer.runtime.devices import simulate_devices
    from llmtrain.trainer.saved.exporting import export_model

    simulate_devices(1)  # it takes no accelerator, so it can run beside the training
    console = make_console()
    with console.status("Writing the weights"):
        size = export_model(saved, plan, target, dtype.value)
    say(console, f"Wrote {size / 1e6:,.1f} MB of {dtype.value} weights from step {saved.step:,} to {target}", "green")
    if saved.lacks_tokenizer:
        say(console, f"No tokenizer was written. {NO_TOKENIZER}", "yellow")


@contextmanager
def _started(
    source: str,
    presets: list[str],
    overrides: list[str],
    make_plan: Callable[[SavedModel, int, int, Indexing], Plan],
    devices: int | None,
    hosts: int | None,
    coordinator: str | None,
    host_id: int | None,
) -> Iterator[tuple[SavedModel, "Trainer"]]:
    """Joins the job if there is one, and lays the model out on its devices. Inside it, only host 0 prints."""
    from llmtrain.trainer.runtime.compile_cache import use_compile_cache
    from llmtrain.trainer.runtime.devices import local_devices, simulate_devices
    from llmtrain.trainer.step import Trainer

    open_model = partial(SavedModel.open, source, presets, overrides)
    run = open_model().config.run if find_run(source) else resolve_run(presets, overrides)  # the hub comes later
    with joined(find_place(hosts, coordinator, host_id), run.timeout, bool(devices)) as job, ExitStack() as quiet:
        if hosts and hosts != job.count:
            raise UserError(f"--hosts {hosts} needs --coordinator and --host-id. Under a scheduler, leave it out.")
        if not job.is_first:
            for redirect in (redirect_stdout, redirect_stderr):
                quiet.enter_context(redirect(io.StringIO()))
        saved = first_host_first(job, open_model)
        download_tokenizer(job, saved.config)
        download_weights(job, saved.weights)
        use_compile_cache(run.compile_cache)
        if devices:
            simulate_devices(devices)
        count, kind = local_devices(devices or math.lcm(job.count, fewest_devices(saved.config)))
        with shown_indexing(make_console(stderr=True), job) as indexing:
            plan = make_plan(saved, devices or count, job.count, indexing)
        saved = replace(saved, step=job.from_first(saved.step))
        step = f" at step {saved.step:,}" if saved.step else ""
        mesh = "".join(f", {axis}={size}" for axis, size in plan.layout.mesh if size > 1)
        say(
            make_console(stderr=True),
            f"Model: {plan.config.model.name}{step}, on {plural(count, f'{kind} device')}{mesh}",
        )
        trainer = Trainer(plan)
        for note in trainer.compute.kernels.notes:
            say(make_console(stderr=True), note, "yellow")
        yield saved, trainer


def _shown(prompt: str, parts: Iterator[str]) -> Iterator[str]:
    def write(text: str) -> None:
        safe = "\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text
        print(safe, end="", flush=True)

    write(prompt)
    for part in parts:
        write(part)
        yield part
    print()
