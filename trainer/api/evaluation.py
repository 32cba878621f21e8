"""evaluate"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from llmtrain.data.validation import figures
from llmtrain.presets.errors import UserError
from llmtrain.trainer.api.arguments import Cluster, PathLike, SettingsLike
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.api.opening import opened
from llmtrain.trainer.saved.saved_model import SavedModel

LARGEST_EXPONENT = 700  # that a float holds


@dataclass(frozen=True)
class SourceLoss:
    name: str
    loss: float
    tokens: int


@dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats, the mean over `tokens`
    perplexity: float
    bits_per_byte: float | None  # None for data that is token ids
    tokens: int
    rows: int
    sources: list[SourceLoss]  # one for each entry of data.eval_path
    seq_len: int
    dtype: str


def evaluate(
    source: PathLike,
    settings: SettingsLike = (),
    *,
    presets: PathLike | Iterable[PathLike] = (),
    devices: int | None = None,
    cluster: Cluster | None = None,
    observer: Observer | None = None,
) -> Evaluation:
    """Measures the loss over every token of `data.eval_path`, or else of a run's own validation data.

    `source` is a run's folder, RUN@STEP, or a Hugging Face model's name or folder. The other arguments are `train`'s.
    """
    observer = observer or Observer()
    with opened(source, settings, presets, SavedModel.eval_plan, devices, cluster, observer) as (saved, trainer):
        from llmtrain.trainer.saved.inference import running_losses

        corpus, train = trainer.plan.validation, trainer.config.train
        assert corpus
        for losses in running_losses(saved, trainer):
            overall = figures(corpus, losses)
            observer.evaluated(overall)
        if not math.isfinite(overall.loss):
            raise UserError(
                f"The loss is {overall.loss}, so the weights of {saved.source} are damaged or have diverged."
            )
    return Evaluation(
        loss=overall.loss,
        perplexity=math.exp(min(overall.loss, LARGEST_EXPONENT)),
        bits_per_byte=overall.bits_per_byte,
        tokens=overall.tokens,
        rows=corpus.rows,
        sources=[
            SourceLoss(each.name, loss.mean, loss.tokens) for each, loss in zip(corpus.sources, losses, strict=True)
        ],
        seq_len=train.seq_len,
        dtype=train.dtype,
    )
