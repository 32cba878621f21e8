"""export"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path
from llmtrain.trainer.api.arguments import PathLike, SettingsLike, as_overrides
from llmtrain.trainer.saved.saved_model import SavedModel
from llmtrain.trainer.store.run_reference import find_checkpoint

Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class Export:
    folder: Path
    step: int  # of the checkpoint
    weight_bytes: int
    has_tokenizer: bool  # false if the run trained on ids without naming their tokenizer


def export(run: PathLike, to: PathLike, settings: SettingsLike = (), *, dtype: Precision = "float32") -> Export:
    """Writes a checkpoint as a Hugging Face model, for transformers and vLLM.

    `run` is RUN@STEP, or a run's folder for its newest checkpoint. `to` is a new or empty folder.
    """
    if dtype not in get_args(Precision):
        raise UserError(f"dtype cannot be {dtype!r}. Choose from: {', '.join(get_args(Precision))}.")
    checkpoint, target = find_checkpoint(os.fspath(run)), local_path(os.fspath(to))
    saved = SavedModel.open(str(checkpoint), overrides=as_overrides(settings))
    plan = saved.plan(devices=1)

    from llmtrain.trainer.saved.exporting import export_model

    return Export(target, checkpoint.step, export_model(saved, plan, target, dtype), not saved.lacks_tokenizer)
