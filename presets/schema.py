"""Every setting, with its type, range, default and traits. docs/configuration.md explains each one."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.presets.traits import Change, Tag

MAX_STEP_TOKENS = 2**31 - 1  # they are counted in int32
MAX_BATCH_SIZE = 2**21
MAX_FACTOR = 1_000_000
SMALLEST_SCALE = 1e-18
FOREVER = 1e8  # three years in seconds; JAX's own timeouts overflow on much more


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML's "yes" and "no" would otherwise count as 1 and 0
        raise ValueError("should be a number")
    return value


def _whole_number(value: Any) -> Any:
    """On the command line, 1e5 arrives as text."""
    is_scientific = isinstance(value, str) and re.fullmatch(r"\d{1,20}(\.\d{0,20})?[eE]\+?\d{1,2}", value)
    return Decimal(value) if is_scientific else _not_a_boolean(value)


def _as_tuple(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str) else value


def _distinct(axes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(axes)) < len(axes):
        raise ValueError("should name each axis once")
    return axes


def _fits_float32(value: float) -> float:
    if value and not 1.2e-38 <= value <= 3.4e38:  # XLA rounds smaller numbers to 0
        raise ValueError("should be from 1.2e-38 to 3.4e38, which is the range of float32")
    return value


def _squares_fit_float32(value: float) -> float:
    if not SMALLEST_SCALE <= value <= MAX_FACTOR:
        raise ValueError("should be from 1e-18 to 1e6, so that its square stays well within float32")
    return value


Integer = Annotated[int, BeforeValidator(_whole_number), Field(lt=2**31)]
LargeCount = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**63)]
Count = Annotated[Integer, Field(gt=0)]
CountOrZero = Annotated[Integer, Field(ge=0)]
# These limits are far above any real job. They refuse a slip of the finger before anything is built at that size.
Layers = Annotated[Count, Field(le=2**12)]
Parts = Annotated[Count, Field(le=2**16)]  # heads, experts, microbatches
Width = Annotated[Count, Field(le=2**20)]
Tokens = Annotated[Count, Field(le=2**24)]  # of a sequence or a vocabulary
Number = Annotated[float, BeforeValidator(_not_a_boolean), Field(ge=0)]
NonNegative = Annotated[Number, AfterValidator(_fits_float32)]
Positive = Annotated[Number, Field(gt=0), AfterValidator(_fits_float32)]
Factor = Annotated[NonNegative, Field(le=MAX_FACTOR)]
Scale = Annotated[Number, AfterValidator(_squares_fit_float32)]
Fraction = Annotated[NonNegative, Field(le=1)]
Decay = Annotated[NonNegative, Field(le=0.9999999)]  # float32 rounds a further 9 up to 1
Seconds = Annotated[Number, Field(gt=0), AfterValidator(lambda seconds: min(seconds, FOREVER))]
Text = Annotated[str, Field(min_length=1)]
Texts = Text | Annotated[tuple[Text, ...], Field(min_length=1)]
Token = Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) is int else value)]  # or its id
BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
Mixture = Annotated[tuple[Positive, ...], Field(min_length=1)]
TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
AxisName = Annotated[str, Field(pattern=r"^[\w-]+$")]
Axes = Annotated[tuple[AxisName, ...], BeforeValidator(_as_tuple), AfterValidator(_distinct)]

SYNTHETIC = "synthetic"
COUNT_EVERYTHING = 2**62  # a data.count_limit so high that every source is counted and none is estimated


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class YarnConfig(Section):
    factor: Annotated[Positive, Field(ge=1)] = 40.0
    original_length: Count = 4096
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Factor = 1.0
    mscale_all_dim: Factor = 1.0


class Llama3RopeConfig(Section):
    factor: Annotated[Positive, Field(ge=1)] = 8.0
    original_length: Count = 8192
    low_turns: Positive = 1.0
    high_turns: Positive = 4.0

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        _require(self.low_turns < self.high_turns, f"low_turns must be below high_turns ({self.high_turns})")
        return self


class RopeConfig(Section):
    theta: Annotated[Positive, Field(gt=1)] = 10_000.0
    yarn: YarnConfig | None = None
    llama3: Llama3RopeConfig | None = None

    @model_validator(mode="after")
    def _check_one_stretch(self) -> Self:
        _require(not (self.yarn and self.llama3), "yarn and llama3 exclude each other, so set one to null")
        return self


class MlaConfig(Section):
    q_rank: Width = 64
    kv_rank: Width = 32
    rope_dim: Width = 16
    value_dim: Width = 32


class MoeConfig(Section):
    experts: Parts = 8
    top_k: Annotated[Parts, Change.IN_A_PHASE] = 2
    width: Width = 64
    shared_experts: Annotated[CountOrZero, Field(le=2**16)] = 1
    dense_layers: CountOrZero = 1
    groups: Annotated[Parts, Change.IN_A_PHASE] = 1
    top_groups: Annotated[Parts, Change.IN_A_PHASE] = 1
    scoring: Literal["sigmoid", "softmax"] = "sigmoid"
    normalize_gates: Annotated[bool, Change.IN_A_PHASE] = True
    routed_scale: Annotated[Scale, Change.IN_A_PHASE] = 1.0
    bias_rate: Annotated[Factor, Change.ON_RESUME, Tag.NOT_IN_FORWARD_PASS] = 1e-3
    balance_weight: Annotated[Factor, Change.ON_RESUME, Tag.NOT_IN_FORWARD_PASS] = 1e-4

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        _require(self.experts % self.groups == 0, f"groups ({self.groups}) must divide experts ({self.experts})")
        _require(self.top_groups <= self.groups, f"top_groups ({self.top_groups}) must be at most {self.groups}")
        reachable = self.experts // self.groups * self.top_groups
        _require(self.top_k <= reachable, f"top_k ({self.top_k}) must be at most the {reachable} experts in reach")
        return self


class ModelConfig(Section):
    name: Annotated[Text, Change.ON_RESUME, Tag.NOT_IN_FORWARD_PASS, Tag.MAY_DIFFER_BY_HOST] = "custom"
    init_from: Annotated[Text | None, Change.WHEN_LOADING, Tag.NOT_IN_FORWARD_PASS, Tag.MAY_DIFFER_BY_HOST] = None
    vocab_size: Tokens | None = None
    layers: Layers = 4
    width: Width = 128
    mlp_width: Width = 384
    heads: Parts = 4
    kv_heads: Parts | None = None
    head_dim: Width | None = None
    qk_norm: bool = False
    max_length: Annotated[Count | None, Change.ON_RESUME, Tag.NOT_IN_FORWARD_PASS] = None
    norm_eps: Scale = 1e-6
    init_std: Annotated[Scale, Change.WHEN_LOADING, Tag.NOT_IN_FORWARD_PASS] = 0.02
    tie_embeddings: bool = False
    rope: Annotated[RopeConfig, Change.WHEN_LOADING] = Field(default_factory=RopeConfig)
    mla: MlaConfig | None = None
    moe: MoeConfig | None = None

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        """`head_dim`, or its default. With `mla`, it is only the part of a key that RoPE leaves alone."""
        return self.head_dim or self.width // self.heads

    @property
    def rotary_size(self) -> int:
        return self.mla.rope_dim if self.mla else self.head_size

    @property
    def dense_layers(self) -> int:
        return self.moe.dense_layers if self.moe else self.layers

    @property
    def moe_layers(self) -> int:
        return self.layers - self.dense_layers

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        _require(
            self.head_dim is not None or self.width % self.heads == 0,
            f"heads ({self.heads}) must divide width ({self.width}), unless head_dim is set",
        )
        _require(self.heads % self.key_heads == 0, f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        _require(not self.mla or self.key_heads == self.heads, "mla has one key a head, so set kv_heads=null")
        _require(not (self.mla and self.qk_norm), "mla has norms of its own, so set qk_norm=false")
        rotary = "mla.rope_dim" if self.mla else "head_dim"
        _require(self.rotary_size % 2 == 0, f"{rotary} ({self.rotary_size}) must be even, as RoPE turns pairs")
        _require(not self.moe or self.moe_layers > 0, f"moe.dense_layers must be below layers ({self.layers})")
        return self


class RunConfig(Section):
    dir: Annotated[Text | None, Change.EACH_LAUNCH, Tag.MAY_DIFFER_BY_HOST] = None
    parent: Annotated[Text | None, Tag.MAY_DIFFER_BY_HOST] = None
    seed: Annotated[CountOrZero, Change.IN_A_PHASE] = 0
    timeout: Seconds = 600.0
    compile_cache: Annotated[Text | None, Change.EACH_LAUNCH, Tag.MAY_DIFFER_BY_HOST] = "auto"
    profile_at: Annotated[Count | None, Change.EACH_LAUNCH] = None
    profile_steps: Count = 3
    wandb_project: Text | None = None


class TrainConfig(Section):
    steps: Count | None = None
    tokens: Annotated[LargeCount, Field(gt=0)] | None = None
    batch_size: Annotated[BatchSize | None, Change.IN_A_PHASE] = None
    seq_len: Annotated[Tokens, Change.IN_A_PHASE] = 128
    grad_accum: Parts = 1
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    remat: Literal["none", "minimal", "full"] = "minimal"
    scan_layers: bool = True
    kernels: Literal["auto", "portable"] = "auto"
    z_loss: Factor = 0.0
    eval_every: Count = 100
    eval_sequences: Count = 256

    @property
    def total_steps(self) -> int:
        assert self.steps, "the plan derives the steps"
        return self.steps

    @property
    def rows(self) -> int:
        assert self.batch_size, "the plan fits the batch to the mesh"
        return self.batch_size

    @property
    def itemsize(self) -> int:
        """The bytes of a number in the compute precision."""
        return 2 if self.dtype == "bfloat16" else 4

    @model_validator(mode="after")
    def _check_step_tokens(self) -> Self:
        _require(
            (self.batch_size or 1) * self.seq_len <= MAX_STEP_TOKENS,
            f"batch_size ({self.batch_size}) times seq_len ({self.seq_len}) must be at most "
            f"{MAX_STEP_TOKENS:,} tokens a step, so lower one of them",
        )
        return self


class OptimizerConfig(Section):
    name: Annotated[Literal["adamw", "muon"], Change.NEVER] = "adamw"
    learning_rate: NonNegative | None = None
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: CountOrZero | None = None
    decay_share: Fraction = 0.2
    final_ratio: Fraction = 0.1
    b1: Decay = 0.9
    b2: Decay = 0.95
    eps: Positive = 1e-8
    momentum: Decay = 0.95
    weight_decay: NonNegative = 0.1
    clip_norm: Positive | None = 1.0


class DataConfig(Section):
    path: Annotated[Texts | None, Change.IN_A_PHASE, Tag.CHOOSES_DATA, Tag.MAY_DIFFER_BY_HOST] = None
    weights: Annotated[Mixture | None, Change.IN_A_PHASE, Tag.CHOOSES_DATA] = None
    eval_path: Annotated[Texts | None, Tag.CHOOSES_DATA, Tag.MAY_DIFFER_BY_HOST] = None
    column: Annotated[Texts, Change.IN_A_PHASE] = "text"
    split: Annotated[Text, Tag.CHOOSES_DATA] = "train"
    eval_split: Annotated[Text | None, Tag.CHOOSES_DATA] = None
    find_splits: bool = True
    text_rows: Annotated[Literal["file", "line"], Change.IN_A_PHASE, Tag.CHANGES_TOKENS] = "file"
    delimiter: Text | None = None
    token_dtype: Annotated[TokenDtype | None, Change.IN_A_PHASE, Tag.CHANGES_TOKENS] = None
    use_masks: Annotated[bool, Change.IN_A_PHASE, Tag.CHANGES_TOKENS] = True
    mark_ids: Annotated[bool, Change.IN_A_PHASE, Tag.CHANGES_TOKENS] = False
    skip_bad_rows: bool = False
    tokenizer: Annotated[Text | None, Change.NEVER, Tag.CHOOSES_TOKENIZER, Tag.MAY_DIFFER_BY_HOST] = None
    plain_tokenizer: Annotated[bool, Tag.CHOOSES_TOKENIZER] = False
    start_token: Annotated[Token | None, Tag.CHOOSES_TOKENIZER] = None
    end_token: Annotated[Token | None, Tag.CHOOSES_TOKENIZER] = None
    epochs: Annotated[Count | None, Tag.CHOOSES_DATA] = None
    count_limit: LargeCount = 4_000_000_000
    cache_dir: Annotated[Text | None, Tag.CHOOSES_DATA, Tag.MAY_DIFFER_BY_HOST] = None

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def eval_paths(self) -> tuple[str, ...]:
        return _as_tuple(self.eval_path)

    @property
    def columns(self) -> tuple[str, ...]:
        """One for each source: each path of a mixture, or else all paths together."""
        return (self.column,) * len(self.weights or [1]) if isinstance(self.column, str) else self.column

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        paths = len(self.paths)
        _require(not self.weights or len(self.weights) == paths, f"weights needs one number for each of {paths} paths")
        _require(len(self.columns) == len(self.weights or [1]), "a list of columns needs one for each of the weights")
        return self


class PipelineConfig(Section):
    microbatches: Parts | None = None
    repeats: Layers | None = None


class CheckpointConfig(Section):
    every: Count = 500
    keep: Count = 3
    keep_every: Count | None = None


class Config(Section):
    run: RunConfig = Field(default_factory=RunConfig)
    model: Annotated[ModelConfig, Change.NEVER] = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    custom_mesh_and_rule: Annotated[Text | None, Change.EACH_LAUNCH, Tag.MAY_DIFFER_BY_HOST] = None
    mesh_axes: Annotated[Axes, Field(min_length=1, max_length=24), Change.EACH_LAUNCH] = ()
    logical_axis_rules: Annotated[tuple[tuple[Text, Axes], ...], Change.EACH_LAUNCH] = ()
    # A spec of one dimension: the mesh axes that split the batch's rows.
    data_sharding: Annotated[tuple[Axes], Change.EACH_LAUNCH] = ((),)
    context_sharding: Annotated[Text | None, Change.EACH_LAUNCH] = None
    parallelism: Annotated[dict[str, Integer], Change.EACH_LAUNCH] = Field(default_factory=dict)
    dcn_parallelism: Annotated[dict[str, Count], Change.EACH_LAUNCH] = Field(default_factory=dict)
    pipeline: Annotated[PipelineConfig, Change.EACH_LAUNCH] = Field(default_factory=PipelineConfig)

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        sizes = [*self.parallelism.values(), *self.dcn_parallelism.values()]
        _require(
            math.prod(size for size in sizes if size > 0) <= MAX_DEVICES,
            f"The sizes in parallelism and dcn_parallelism must multiply to at most {MAX_DEVICES:,} devices",
        )
        return self
