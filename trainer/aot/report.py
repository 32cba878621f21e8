"""What a compile check found. `compile-check --json` prints these fields."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class CompileReport:
    topology: str
    backend: str  # the platform whose compiler answered
    ok: bool
    error: str | None = None
    fits: bool | None = None
    peak_bytes_per_device: int | None = None
    capacity_bytes_per_device: int | None = None
    state_bytes_per_device: int | None = None
    memory: dict[str, int] = field(default_factory=dict)  # the parts of the peak
    collectives: list[dict[str, Any]] = field(default_factory=list)
    replicated: list[dict[str, Any]] = field(default_factory=list)
    resharding: list[dict[str, str]] = field(default_factory=list)
    parameters: int | None = None
    active_parameters: int | None = None
    flops_per_step: float | None = None
    compiler: str | None = None
    estimates: dict[str, str] = field(default_factory=dict)  # for each figure that is not the target compiler's, why
    compile_seconds: float | None = None
