"""Converts between a Hugging Face config.json and a ModelConfig. It needs no JAX."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from llmtrain.models.huggingface.families import COMMON, FAMILIES, LABELS, ROPE_FIELDS, Family, family_of
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import ModelFiles
from llmtrain.presets.keys import is_under, keys_with
from llmtrain.presets.resolve import flatten
from llmtrain.presets.schema import ModelConfig, MoeConfig
from llmtrain.presets.traits import Tag
from llmtrain.presets.validate import validate

FP8_FIELDS = {"quant_method", "weight_block_size", "fmt", "activation_scheme", "scale_fmt", "dequantize"}
FP8_FIELDS |= {"modules_to_not_convert", "modules_to_convert", "expert_dtype"}  # each tensor states its own type

Fields = dict[str, Any]


def read_model_config(source: str) -> ModelConfig:
    files = ModelFiles(source)
    if not (fields := files.read_json("config.json")):
        raise UserError(f"{source} has no config.json. Give a run folder, or a folder that save_pretrained wrote.")
    try:
        model = from_fields(fields)
    except UserError as error:
        raise UserError(f"In the config.json of {source}: {error}") from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(f"A field in the config.json of {source} has the wrong type: {error}.") from None
    return model.model_copy(update={"name": PurePath(files.name).name or "custom", "init_from": source})


def from_fields(given: Fields) -> ModelConfig:
    """Takes each field out as it is used, so that any which is left over can be refused."""
    if not (family := FAMILIES.get(given.get("model_type", ""))):
        raise UserError(f"model_type={given.get('model_type')} is not implemented. These are: {', '.join(FAMILIES)}.")
    renamed = {family.aliases.get(name, name): value for name, value in given.items()}
    fields = COMMON.defaults | family.defaults | renamed
    del fields["model_type"]
    _take_fixed(fields, COMMON.fixed | family.fixed | {"architectures": [family.architecture]})
    settings = dict(family.implied)
    for name, key in (COMMON.keys | family.keys).items():
        if fields.get(name) is None and key not in ("kv_heads", "head_dim"):
            raise UserError(f"{name} is missing or null, which is not implemented.")
        settings[key] = fields.pop(name, None)
    settings |= _take_rope(fields, settings["max_length"], latent="mla.q_rank" in settings)
    settings |= _take_layer_kinds(fields, settings)
    fp8_blocks(fields)  # refuses any other quantisation
    for name in sorted(fields.keys() - LABELS - family.labels - {"quantization_config"}):
        if not name.startswith("_") and not name.endswith(("_version", "_token_id")):
            raise _refusal(name, fields[name], "If the model does not depend on it, remove it from a local copy.")
    if settings.get("moe.dense_layers", 0) >= settings["layers"]:
        settings = {key: value for key, value in settings.items() if not key.startswith("moe.")}
    return validate({"model": _nested(settings)}).model


def to_fields(model: ModelConfig) -> Fields:
    """The fields as both transformers 4 and 5 read them. A model that would not read back the same is refused."""
    family, settings = family_of(model), _settings(model)
    if family.name == "llama" and model.width % model.heads:
        raise UserError(f"transformers cannot load a Llama whose {model.heads} heads do not divide its width.")
    fields = {"architectures": [family.architecture], "model_type": family.name, **COMMON.fixed, **family.fixed}
    fields |= {name: settings[key] for name, key in (COMMON.keys | family.keys).items() if key in settings}
    fields["rope_theta"] = model.rope.theta
    for kind, names in ROPE_FIELDS.items():
        if getattr(model.rope, kind):
            scaling = {name: settings[f"rope.{kind}.{key}"] for name, key in names.items()}
            kept = {name: value for name, value in scaling.items() if value and (model.mla or "mscale" not in name)}
            fields["rope_scaling"] = {"rope_type": kind, "type": kind, **kept}
    fields |= _family_fields(family, model)
    if differing := differences(model, from_fields(fields)):
        raise UserError(
            f"No architecture of transformers computes this model. The nearest, {family.architecture}, "
            f"cannot have {'; '.join(differing)}."
        )
    return fields


def differences(model: ModelConfig, other: ModelConfig, but: Sequence[str] = ()) -> list[str]:
    """The settings that make `model` compute another function than `other`, apart from the dotted keys in `but`."""

    def computation(model: ModelConfig) -> Fields:
        left_out = {key.removeprefix("model.") for key in (*keys_with(Tag.NOT_IN_FORWARD_PASS), *but)}
        if not model.dense_layers:
            left_out.add("mlp_width")
        if not model.mla:
            left_out.add("rope.yarn.mscale_all_dim")  # it cancels out when the whole head is rotated
        return {key: value for key, value in _settings(model).items() if not is_under(key, left_out)}

    ours, theirs = computation(model), computation(other)
    lines = []
    for key, value in ours.items():
        if value != theirs.get(key):
            lines.append(f"model.{key}={json.dumps(value)} in place of {json.dumps(theirs.get(key))}")
        elif any(name.startswith(f"{key}.") for name in theirs):  # null here, but a whole section in the other model
            lines.insert(0, f"model.{key}=null")  # first, as other differences follow from it
    return lines


def fp8_blocks(fields: Fields) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the weights are quantised."""
    if not (quantization := fields.get("quantization_config")):
        return None
    match quantization:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            if unknown := quantization.keys() - FP8_FIELDS:
                name = min(unknown)
                raise _refusal(f"quantization_config.{name}", quantization[name])
            return rows, columns
    raise _refusal("quantization_config", quantization, "Of quantised weights, only block-scaled fp8 is.")


def _settings(model: ModelConfig) -> Fields:
    return dict(flatten(model.model_dump())) | {"kv_heads": model.key_heads, "head_dim": model.head_size}


def _nested(settings: Fields) -> Fields:
    tree: Fields = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return tree


def _refusal(name: str, value: Any, fix: str = "") -> UserError:
    return UserError(f"{name}={json.dumps(value):.80} is not implemented. {fix}".strip())


def _take_fixed(fields: Fields, fixed: Fields, prefix: str = "") -> None:
    for name, only in fixed.items():
        if (value := fields.pop(name, None)) not in (only, None):
            raise _refusal(prefix + name, value, f"Only {json.dumps(only)} is.")


def _take_rope(fields: Fields, max_length: int, latent: bool) -> Fields:
    old, new = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
    section = "rope_scaling." if old else "rope_parameters."
    rope = {"rope_theta": fields.pop("rope_theta"), **(old or new or {})}
    rope = {name: value for name, value in rope.items() if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind != "default" and kind not in ROPE_FIELDS:
        raise _refusal(f"{section}rope_type", kind, f"These are: default, {', '.join(ROPE_FIELDS)}.")
    _take_fixed(rope, {"partial_rotary_factor": 1.0, "truncate": True}, section)
    settings = {"rope.theta": rope.pop("rope_theta", None)}
    if kind == "yarn":
        # transformers uses mscale and mscale_all_dim only together, and agrees with us only for latent attention.
        uses_both = latent and rope.get("mscale") and rope.get("mscale_all_dim")
        if not uses_both:
            _take_fixed(rope, {"mscale": 1.0, "mscale_all_dim": 0.0}, section)
        rope = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0} | rope
    for name, key in ROPE_FIELDS.get(kind, {}).items():
        settings[f"rope.{kind}.{key}"] = rope.pop(name, max_length if key == "original_length" else None)
    if rope:  # a field is left that nothing has used
        name = next(iter(rope))
        raise _refusal(section + name, rope[name])
    return settings


def _take_layer_kinds(fields: Fields, settings: Fields) -> Fields:
    kinds = set(fields.pop("layer_types", None) or ())
    if kinds - {"full_attention"}:
        raise _refusal("layer_types", sorted(kinds), "Only full_attention is.")
    if settings.get("moe.scoring") != "softmax":
        return {}
    dense = fields.pop("mlp_only_layers", None) or []
    if sorted(dense) != list(range(len(dense))):
        raise _refusal("mlp_only_layers", dense, "Only the first layers can be dense.")
    # transformers averages the balance loss over the layers, and does not divide it by top_k.
    weight = fields.pop("router_aux_loss_coef") * settings["moe.top_k"] / max(settings["layers"] - len(dense), 1)
    return {"moe.dense_layers": len(dense), "moe.balance_weight": weight}


def _family_fields(family: Family, model: ModelConfig) -> Fields:
    """The inverse of `_take_layer_kinds`, and what DeepSeek's config needs even for a model without experts."""
    if family.name == "deepseek_v3":
        fields: Fields = {"num_nextn_predict_layers": 0}
        if not model.moe:
            all_dense = dict(flatten(MoeConfig(dense_layers=model.layers).model_dump(), "moe."))
            fields |= {name: all_dense[key] for name, key in family.keys.items() if key in all_dense}
        return fields
    if not (moe := model.moe):
        return {}
    fields = {"router_aux_loss_coef": moe.balance_weight * model.moe_layers / moe.top_k}
    if family.name == "qwen3_moe":
        fields["mlp_only_layers"] = list(range(moe.dense_layers))
    return fields
