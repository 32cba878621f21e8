"""Compiles the step that `train` runs, from shapes alone, and reads the figures off the result."""

import math
import time
from dataclasses import asdict, replace
from typing import Any

import jax
import psutil
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from llmtrain.models.parallel.sharding import expert_axes
from llmtrain.presets.errors import UserError, first_line
from llmtrain.presets.hardware import Chip, Topology
from llmtrain.presets.schema import Config
from llmtrain.trainer.aot.absent_devices import EXTRAS, describe_devices, has_compiler
from llmtrain.trainer.aot.program_text import read_collectives
from llmtrain.trainer.aot.report import CompileReport
from llmtrain.trainer.plan.flops import active_parameters, all_parameters, flops_per_token
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.tensors import replicated_tensors
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.costs import device_costs
from llmtrain.trainer.planner.memory import estimate_memory
from llmtrain.trainer.runtime.backend import make_compute
from llmtrain.trainer.runtime.devices import MAX_SIMULATED_DEVICES, local_devices, simulate_devices
from llmtrain.trainer.step import Trainer

SHOWN_REPLICATED = 5


def compile_and_report(config: Config, topology: Topology, attached: bool) -> CompileReport:
    """Starts JAX's devices, so it needs a fresh process."""
    started, plan = time.perf_counter(), plan_without_data(config, topology.devices)
    if attached:
        local_devices(1)  # takes the fraction of their memory that train does
    trainer = Trainer(plan, None if attached else _stand_ins(plan, topology))
    backend = trainer.device.platform
    target = backend if attached or topology.name == "cpu" else topology.chip.platform
    report = _counted(trainer, topology, _capacity(trainer, topology, attached))
    try:
        if target != backend:
            lower_for(topology.chip, plan)
        with use_abstract_mesh(trainer.compute.mesh.abstract_mesh):  # tells Pallas which device it lowers for
            compiled = trainer.compile_step()
    except UserError:
        raise
    except Exception as error:  # tracing, lowering and compiling each raise their own kinds
        message = first_line(error)
        if backend == "tpu" and "RESOURCE_EXHAUSTED" in message and "hbm" in message:
            return replace(report, ok=True, fits=False, error=message)  # libtpu refuses a program that is too large
        return replace(report, error=message)
    report = _with_compiled_figures(report, trainer, compiled, target)
    return replace(report, compile_seconds=time.perf_counter() - started)


def _with_compiled_figures(
    report: CompileReport, trainer: Trainer, compiled: jax.stages.Compiled, target: str
) -> CompileReport:
    """Adds the memory and the collectives. They are estimates if the `target` platform's compiler did not run."""
    plan, backend = trainer.plan, trainer.device.platform
    memory = {
        "weights": _shard_bytes(trainer.state_shapes.params, trainer.state_shapes.router),
        "optimizer": _shard_bytes(trainer.state_shapes.optimizer),
    }
    state = sum(memory.values())
    if target == backend:
        usage = compiled.memory_analysis()
        assert usage is not None
        outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes  # the new state overwrites the old
        peak = usage.argument_size_in_bytes + usage.temp_size_in_bytes + outputs
    else:
        peak = estimate_memory(device_costs(plan.config, plan.layout, trainer.weights), plan.config, plan.schedule)
        report.estimates.update(
            peak_bytes_per_device=f"from the planner's model. Install llmtrain[{EXTRAS[target]}] for the compiler's",
            collectives="as partitioned for CPUs, which send weights and sums in float32, not bfloat16",
        )
    collectives = read_collectives(compiled.as_text() or "", dict(trainer.compute.mesh.shape))
    if plan.config.model.moe and expert_axes(plan.layout).experts:
        report.estimates.setdefault("collectives", "with the experts' exchange as one round of full buffers")
    lowered = "" if target == backend else f", after lowering for {target.upper()}"
    return replace(
        report,
        ok=True,
        fits=peak <= (report.capacity_bytes_per_device or 0),
        peak_bytes_per_device=peak,
        state_bytes_per_device=state,
        memory=memory | {"temporaries": peak - state},
        collectives=[asdict(each) for each in collectives],
        compiler=f"XLA's {backend.upper()} compiler (JAX {jax.__version__}){lowered}",
    )


def _stand_ins(plan: Plan, topology: Topology) -> list[Any]:
    """Described devices if their compiler is installed, and otherwise simulated ones."""
    if topology.name != "cpu":
        chip, slices = topology.chip, math.prod(plan.layout.slices)
        topology.check_slices(slices)
        if has_compiler(chip.platform):
            simulate_devices(1)
            return describe_devices(topology, slices)
        if topology.devices > MAX_SIMULATED_DEVICES:
            raise UserError(f"{topology} is too many devices to simulate. Install llmtrain[{EXTRAS[chip.platform]}].")
    simulate_devices(topology.devices)
    return jax.devices()


def lower_for(chip: Chip, plan: Plan) -> jax.stages.Lowered:
    """Shows that the target's kernels accept the job's shapes, which is as far as one gets without its compiler."""
    trainer = Trainer(plan)
    simulated = trainer.compute.mesh
    cores = {0: None, 2: 1, 3: 2}[chip.torus]  # TPUs in a torus of 2 dimensions have one core, and of 3 have two
    device = AbstractDevice(chip.kind, cores, chip.platform)
    mesh = AbstractMesh(simulated.axis_sizes, simulated.axis_names, simulated.axis_types, abstract_device=device)
    trainer.compute = trainer.placement.compute = make_compute(plan.config, plan.layout, plan.schedule, mesh)
    trainer.batch_sharding = trainer.compute.sharding((plan.layout.data_axes,))
    with use_abstract_mesh(mesh):
        return trainer.trace_step().lower(lowering_platforms=(EXTRAS[chip.platform],))


def _capacity(trainer: Trainer, topology: Topology, attached: bool) -> int:
    if attached:
        return trainer.device.memory_stats()["bytes_limit"]
    # Simulated devices share this machine's memory.
    return psutil.virtual_memory().total // topology.devices if topology.name == "cpu" else topology.chip.capacity


def _counted(trainer: Trainer, topology: Topology, capacity: int) -> CompileReport:
    """The figures that need no compiler."""
    model, train = trainer.config.model, trainer.config.train
    return CompileReport(
        str(topology),
        trainer.device.platform,
        ok=False,
        capacity_bytes_per_device=capacity,
        replicated=replicated_tensors(trainer.plan, trainer.weights)[:SHOWN_REPLICATED],
        parameters=all_parameters(trainer.weights),
        active_parameters=active_parameters(trainer.weights),
        flops_per_step=flops_per_token(model, trainer.weights, train.seq_len) * train.rows * train.seq_len,
        estimates={"flops_per_step": "counted from the model's shapes, without recomputation or masked scores"},
    )


def _shard_bytes(*trees: object) -> int:
    leaves = jax.tree.leaves(trees)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
