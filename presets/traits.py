"""Traits of the schema's fields. They say when a setting may change, and which settings belong together."""

from enum import Enum, auto


class Change(Enum):
    """When a run's setting may change. A key without one has its section's trait, or else ON_RESUME."""

    EACH_LAUNCH = auto()  # it belongs to a launch, so a resume does not even inherit it
    ON_RESUME = auto()
    WHEN_LOADING = auto()  # not on a resume, but wherever weights are loaded: a phase, model.init_from or eval
    IN_A_PHASE = auto()  # only with --from
    NEVER = auto()  # only in a run with a new optimizer, or for the model's shape, with new weights


class Tag(Enum):
    NOT_IN_FORWARD_PASS = auto()  # a setting of the model that leaves its logits as they are
    MAY_DIFFER_BY_HOST = auto()  # a place. The hosts of a job compare what lies there instead.
    CHOOSES_DATA = auto()  # `eval` takes these from its user before it takes them from the run
    CHOOSES_TOKENIZER = auto()
    CHANGES_TOKENS = auto()  # how the same files and the same tokenizer give other tokens
