"""generate"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from llmtrain.presets.errors import UserError
from llmtrain.trainer.api.arguments import Cluster, PathLike, SettingsLike, check_count
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.api.opening import opened
from llmtrain.trainer.saved.saved_model import NO_TOKENIZER, SavedModel

MAX_TOKENS = 1 << 20
MAX_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class Generation:
    text: str  # what was added to the prompt
    tokens: list[int]  # the same as ids, with the end token if there was one
    prompt_tokens: list[int]
    ended: bool  # by an end token, and not by `max_tokens`
    tokens_per_second: float | None  # after the first


def generate(
    source: PathLike,
    prompt: str,
    settings: SettingsLike = (),
    *,
    max_tokens: int = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    on_text: Callable[[str], object] | None = None,
    presets: PathLike | Iterable[PathLike] = (),
    devices: int | None = None,
    cluster: Cluster | None = None,
    observer: Observer | None = None,
) -> Generation:
    """Continues a text, with the likeliest token each time unless asked to sample.

    Args:
        source: A run's folder, RUN@STEP, or a Hugging Face model's name or folder.
        temperature: By default 0, which is greedy, or 1 with `top_k` or `top_p`.
        top_k: Samples from this many of the likeliest tokens.
        top_p: Samples from the fewest of those that hold this much probability.
        on_text: Called with each new part of the text as it is made.

    The other arguments are `train`'s.
    """
    if temperature is None:
        temperature = 1.0 if top_k or top_p else 0.0
    _check_arguments(prompt, max_tokens, temperature, top_k, top_p, seed)
    observer = observer or Observer()
    with opened(source, settings, presets, SavedModel.plan, devices, cluster, observer) as (saved, trainer):
        from llmtrain.models.sampling import Sampling
        from llmtrain.trainer.saved.inference import make_generator

        if saved.lacks_tokenizer:
            raise UserError(NO_TOKENIZER)
        tokenizer, longest = trainer.plan.tokenizer, trainer.config.model.max_length
        prompt_tokens, stops = tokenizer.prompt(prompt), tokenizer.stops
        if longest and len(prompt_tokens) + max_tokens > longest:
            observer.note(f"The text may pass the {longest:,} tokens that the model is meant for.")
        generator, sampling = make_generator(saved, trainer), Sampling(temperature, top_k, top_p, seed)
        tokens: list[int] = []
        times: list[float] = []

        def until_an_end_token() -> Iterator[int]:
            for token in generator.generate(prompt_tokens, max_tokens, sampling, tokenizer.vocab_size):
                tokens.append(token)
                times.append(time.perf_counter())
                if token in stops:
                    return
                yield token

        parts = []
        for part in tokenizer.stream(prompt_tokens, until_an_end_token()):
            parts.append(part)
            if on_text:
                on_text(part)
    speed = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return Generation("".join(parts), tokens, prompt_tokens, tokens[-1] in stops, speed)


def _check_arguments(
    prompt: str, max_tokens: int, temperature: float, top_k: int | None, top_p: float | None, seed: int
) -> None:
    check_count("max_tokens", max_tokens, 1, MAX_TOKENS)
    if top_k is not None:
        check_count("top_k", top_k, 1, MAX_INTEGER)
    check_count("seed", seed, 0, MAX_INTEGER)
    if not 0 <= temperature < math.inf:
        raise UserError("The temperature must be a finite number, from 0 up.")
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError("Top-p must be above 0, and at most 1.")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("The prompt is not UTF-8 text. Convert it, or set a UTF-8 locale.")
