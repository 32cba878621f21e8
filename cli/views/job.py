"""Shows the model and the job that a plan describes."""

from typing import TYPE_CHECKING

from rich.console import Console

from llmtrain.cli.output import plural
from llmtrain.cli.views.fitting import say_prose
from llmtrain.presets.schema import ModelConfig

if TYPE_CHECKING:
    from llmtrain.trainer.step import Trainer


def model_line(model: ModelConfig, total: int | None, active: int | None) -> str:
    by_token = f" ({active:,} a token)" if model.moe else ""
    return f"Model: {model.name}, {total:,} parameters{by_token}, vocabulary {model.vocab_size:,}"


def print_job(console: Console, trainer: "Trainer") -> None:
    from llmtrain.trainer.plan.flops import active_parameters, all_parameters  # they load JAX

    model, train, optimizer = trainer.config.model, trainer.config.train, trainer.config.optimizer
    start = f", from {model.init_from}" if model.init_from else ""
    say_prose(console, model_line(model, all_parameters(trainer.weights), active_parameters(trainer.weights)) + start)
    say_prose(
        console,
        f"Training: {plural(train.total_steps, 'step')} of {train.rows:,} x {train.seq_len:,} tokens in {train.dtype}; "
        f"{optimizer.name}, learning rate {optimizer.learning_rate:g}, {optimizer.warmup_steps:,} warm-up steps, "
        f"{optimizer.schedule}",
    )
    for note in trainer.compute.kernels.notes:
        say_prose(console, note, "yellow")
