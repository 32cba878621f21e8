"""Measures the validation loss during training, each time on the same sample."""

from collections.abc import Iterator

from llmtrain.data.packing import Batch
from llmtrain.data.validation import figures, sampled_batches
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.metrics import Metrics
from llmtrain.trainer.step import Trainer, TrainState


class Validation:
    def __init__(self, trainer: Trainer, hosts: Hosts) -> None:
        self.trainer, self.hosts, self.corpus = trainer, hosts, trainer.plan.validation
        self.batches_by_source = sampled_batches(self.corpus, trainer.config, trainer.host_rows) if self.corpus else []

    def is_due(self, step: int) -> bool:
        train = self.trainer.config.train
        return step % train.eval_every == 0 or step == train.steps

    def measure(self, state: TrainState) -> Metrics:
        """Empty without validation data."""
        if not self.corpus:
            return {}
        self.hosts.training = False  # the first batch may compile, for which the watchdog allows longer
        losses = [self.trainer.validation_loss(state, self._watched(batches)) for batches in self.batches_by_source]
        overall = figures(self.corpus, losses)._asdict()
        metrics = {f"eval_{name}": value for name, value in overall.items() if value is not None}
        if len(losses) > 1:
            for source, loss in zip(self.corpus.sources, losses, strict=True):
                metrics[f"eval_loss/{source.name}"] = loss.mean
        return metrics

    def _watched(self, batches: list[Batch]) -> Iterator[Batch]:
        """Tells the watchdog of each batch."""
        for batch in batches:
            yield batch
            self.hosts.progress += 1
            self.hosts.training = True
