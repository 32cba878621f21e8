"""The settings that keep experts balanced, where the user has not chosen them. docs/models.md has the measurements."""

from collections.abc import Collection

from pydantic import ValidationError

from llmtrain.presets.preset_file import Settings, load_preset
from llmtrain.presets.schema import ModelConfig

# The schema's defaults are those published for large models. With them, a tiny one sends all tokens to a few experts.
TINY_WIDTH = 128
TINY_PRESETS = {"sigmoid": "deepseek3-tiny", "softmax": "mixtral-tiny"}


def balance_tiny_model(settings: Settings, chosen: Collection[str]) -> None:
    """A tiny model with experts takes the values of the tiny preset that has its kind of router."""
    model = _model(settings)
    if model and model.moe and model.width <= TINY_WIDTH:
        preset = ModelConfig.model_validate(load_preset(TINY_PRESETS[model.moe.scoring])["model"])
        _copy(preset, settings, chosen)


def keep_balancing(settings: Settings, stored: Settings, chosen: Collection[str]) -> None:
    """Defaults and shipped presets change between releases, and a stored run must not change with them."""
    was, now = _model(stored), _model(settings)
    # A run that has not trained yet may be given another model, which brings its own values.
    if was and now and was.moe and _router_shape(was) == _router_shape(now):
        _copy(was, settings, chosen)


def _router_shape(model: ModelConfig) -> tuple[int, int, str] | None:
    return (model.width, model.moe.experts, model.moe.scoring) if model.moe else None


def _model(settings: Settings) -> ModelConfig | None:
    try:
        return ModelConfig.model_validate(settings.get("model"))
    except ValidationError:  # the validation of all the settings reports this later
        return None


def _copy(source: ModelConfig, settings: Settings, chosen: Collection[str]) -> None:
    """Copies the balancing settings of `source` into `settings`, apart from the keys that were `chosen`."""
    assert source.moe
    model = settings["model"]
    if "model.init_std" not in chosen:
        model["init_std"] = source.init_std
    for key in ("bias_rate", "balance_weight"):
        if f"model.moe.{key}" not in chosen:
            model["moe"][key] = getattr(source.moe, key)
