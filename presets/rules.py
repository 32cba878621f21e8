"""Sharding rules, and what a logical name falls back on when it has none."""

from collections.abc import Sequence
from typing import NamedTuple

MeshAxes = tuple[str, ...]

NOT_WRITTEN = -1  # as `Rule.written`, for a rule that the code adds


class Rule(NamedTuple):
    name: str
    axes: MeshAxes
    written: int  # the index in logical_axis_rules of this rule, or of the one that it inherits from


# A logical name with no rule of its own inherits all the rules of the first of its relatives that has any.
RELATIVES = {
    "embed_attn": ("embed",),
    "embed_vocab": ("embed",),
    "q_heads": ("heads",),
    "kv_heads": ("heads",),
    "embed_moe": ("embed",),
    "embed_no_exp_moe": ("embed_moe", "embed_no_exp", "embed"),
    "mlp_moe": ("mlp",),
    "activation_embed_and_logits_batch": ("activation_batch",),
    "activation_norm_length": ("activation_length",),
    "activation_heads": ("heads", "q_heads"),
    "activation_mlp": ("mlp",),
    "activation_vocab": ("vocab",),
    "activation_embed_moe": ("activation_embed",),
    "activation_batch_moe": ("activation_batch",),
    "activation_batch_no_exp_moe": ("activation_batch_moe", "activation_batch_no_exp", "activation_batch"),
    "activation_norm_length_moe": ("activation_norm_length", "activation_length"),
    "activation_length_no_exp_moe": ("activation_length_moe", "activation_length_no_exp", "activation_length"),
}
LOGICAL_AXES = {*RELATIVES, "layers", "exp", "embed", "heads", "mlp", "vocab", "norm", "q_lora", "kv_lora"}
LOGICAL_AXES |= {"activation_batch", "activation_length", "activation_embed"}
KNOWN_NAMES = LOGICAL_AXES.union(*RELATIVES.values())
# The logical names of batch dimensions.
BATCHES = (
    "activation_batch",
    "activation_embed_and_logits_batch",
    "activation_batch_moe",
    "activation_batch_no_exp_moe",
)


def with_inherited(written: Sequence[tuple[str, MeshAxes]]) -> tuple[Rule, ...]:
    """The rules as written, each followed by the rules that other names inherit from it."""
    first_rules = dict(reversed(written))  # reversed, so that a name's first rule wins
    heirs: dict[str, list[str]] = {}
    for name, relatives in RELATIVES.items():
        relatives_with_rules = [relative for relative in relatives if relative in first_rules]
        if name not in first_rules and relatives_with_rules:
            heirs.setdefault(relatives_with_rules[0], []).append(name)

    def axes_in_use(heir: str, relative: str) -> MeshAxes:
        """The axes that other dimensions of the heir's tensors use. A rule with one of them would never apply."""
        if "_no_exp" in heir or heir == "mlp_moe":
            return first_rules.get("exp", ())
        if heir.startswith("activation") and not relative.startswith("activation"):
            token_dimensions = ("activation_batch", "activation_length", "activation_embed_and_logits_batch")
            return tuple(axis for name in token_dimensions for axis in first_rules.get(name, ()))
        return ()

    rules = []
    for index, (name, axes) in enumerate(written):
        rules.append(Rule(name, axes, index))
        rules += [Rule(heir, without(axes, axes_in_use(heir, name)), index) for heir in heirs.get(name, ())]
    return tuple(rules)


def without(axes: MeshAxes, removed: Sequence[str]) -> MeshAxes:
    return tuple(axis for axis in axes if axis not in removed)
