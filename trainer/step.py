"""The training state, and the programs that create, update and evaluate it on a mesh."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

from llmtrain.data.packing import Batch, pack
from llmtrain.data.validation import Loss
from llmtrain.models.decoder import Decoder
from llmtrain.models.kernels.cpu import fusion_barrier
from llmtrain.models.layers.router import RouterStats, rebalance
from llmtrain.models.parallel.sharding import into_microbatches
from llmtrain.models.weights import RouterBias, initial_value, named_variables, with_values
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.optimizer import learning_rate, make_optimizer
from llmtrain.trainer.placement import Placement
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.sharding_check import check_sharding
from llmtrain.trainer.runtime.backend import compiler_options, make_compute
from llmtrain.trainer.runtime.devices import make_mesh
from llmtrain.trainer.weight_sources import weight_reader

Arrays = dict[str, Array]


class TrainState(NamedTuple):
    step: Array  # steps finished
    params: Arrays
    router: Arrays
    optimizer: Any


def _shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)


class Trainer:
    def __init__(self, plan: Plan, devices: Sequence[Any] | None = None) -> None:
        """`devices` may be those of a cluster that is only described, for which programs compile but do not run."""
        self.plan, self.config = plan, plan.config
        self.model = Decoder(self.config.model)
        self.variables = named_variables(self.model)
        self.params = named_variables(self.model, nnx.Param)
        check_sharding(plan, self.variables)
        mesh = make_mesh(plan.layout, devices or jax.devices())
        self.device = mesh.devices.flat[0]
        self.compute = make_compute(plan, mesh)
        self.placement = Placement(self.variables, self.compute)
        self.batch_sharding = self.compute.sharding((plan.layout.data_axes,))

    @cached_property
    def stored_state(self) -> TrainState:
        """The shapes that a checkpoint holds, whatever the mesh, with shardings to read them in."""
        return self.placement.describe(jax.eval_shape(self._new_state), stored=True)

    @cached_property
    def abstract_state(self) -> TrainState:
        return self.placement.describe(jax.eval_shape(self.placement.to_slots, self.stored_state), stored=False)

    def from_stored(self, state: TrainState) -> TrainState:
        return self._convert(self.placement.to_slots, state, self.abstract_state)

    def in_slots(self, params: Arrays, router: Arrays) -> tuple[Arrays, Arrays]:
        """`from_stored` for weights alone."""
        return self._convert(self.placement.to_slots, (params, router), self.abstract_state[1:3])

    def to_stored(self, state: TrainState) -> TrainState:
        return self._convert(self.placement.to_layers, state, self.stored_state)

    @cached_property
    def host_rows(self) -> Sequence[int]:
        """The rows of a batch that this host's devices hold."""
        rows = range(self.config.train.rows)
        held = self.batch_sharding.addressable_devices_indices_map((len(rows),)).values()
        return sorted({row for index in held if index for row in rows[index[0]]})

    def place(self, batch: Batch) -> Batch:
        """From this host's rows to a global batch on the devices."""
        shape = (self.config.train.rows, self.config.train.seq_len)
        return Batch(*(jax.make_array_from_process_local_data(self.batch_sharding, rows, shape) for rows in batch))

    def new_state(self, hosts: Hosts | None = None) -> TrainState:
        """Random weights, or those of model.init_from."""
        stored, model = self.stored_state, self.config.model
        if not model.init_from:
            return self.from_stored(jax.jit(self._new_state, out_shardings=_shardings(stored))())
        read = weight_reader(model.init_from, model, self.variables, hosts)
        weights = read(stored.params), read(stored.router)
        return self.from_stored(
            jax.jit(self._state_of, out_shardings=_shardings(stored), donate_argnums=(0, 1))(*weights)
        )

    def trace_step(self) -> jax.stages.Traced:
        """(state, batch) to (state, metrics). Traced from shapes, so nothing is allocated."""
        shape = (self.config.train.rows, self.config.train.seq_len)
        batch = Batch(*(jax.ShapeDtypeStruct(shape, x.dtype, sharding=self.batch_sharding) for x in pack([], 0)))
        step = jax.jit(self._step, out_shardings=(_shardings(self.abstract_state), None), donate_argnums=0)
        return step.trace(self.abstract_state, batch)

    def compile_step(self) -> jax.stages.Compiled:
        return self.trace_step().lower().compile(compiler_options(self.compute))

    def validation_loss(self, state: TrainState, batches: Iterable[Batch]) -> Loss:
        sums = list(self.running_loss(state.params, state.router, batches))
        return sums[-1] if sums else Loss(0.0, 0)

    def running_loss(self, params: Arrays, router: Arrays, batches: Iterable[Batch]) -> Iterator[Loss]:
        """Summed up to each batch. The next is prepared while one runs."""
        loss = Loss(0.0, 0)
        placed = map(self.place, batches)
        batch = next(placed, None)
        while batch is not None:
            (total, tokens), batch = self._evaluate(params, router, batch), next(placed, None)
            # One at a time: independent programs with collectives can starve each other on simulated devices.
            loss = Loss(loss.total + float(total), loss.tokens + int(tokens))
            yield loss

    def gradients(self, params: Arrays, router: Arrays, batch: Batch) -> tuple[Arrays, Array, RouterStats | None]:
        """The gradient of the mean over the batch's scored tokens, with the summed loss and router statistics."""
        scored, routed = jnp.maximum(batch.scored.sum(), 1), jnp.maximum(batch.real.sum(), 1)

        def objective(params: Arrays, microbatch: Batch) -> tuple[Array, Any]:
            loss, stats = self._sums(params, router, microbatch)
            return loss / scored + (stats.balance_loss.sum() / routed if stats else 0), (loss, stats)

        grads, (loss, stats) = self._sum_over_microbatches(
            lambda part: jax.grad(objective, has_aux=True)(params, part), batch
        )
        return grads, loss, stats

    def _convert(self, function: Any, state: Any, like: Any) -> Any:
        return jax.jit(function, out_shardings=_shardings(like))(state) if self.placement.rearranges else state

    def _optimizer(self, rate: Array | float) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.params, self.compute, rate)

    def _new_state(self) -> TrainState:
        key = jax.random.key(self.config.run.seed, impl="threefry4x32")  # the default compiles to a slow loop on CPUs
        params, router = (
            {name: initial_value(name, variable, key) for name, variable in named_variables(self.model, kind).items()}
            for kind in (nnx.Param, RouterBias)
        )
        return self._state_of(params, router)

    def _state_of(self, params: Arrays, router: Arrays) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), params, router, self._optimizer(0.0).init(params))

    def _sums(self, params: Arrays, router: Arrays, batch: Batch) -> tuple[Array, RouterStats | None]:
        model: Decoder = with_values(self.model, params | router)
        return model.loss_sum(*batch, self.compute)

    def _sum_over_microbatches(self, function: Any, batch: Batch) -> Any:
        count = self.config.train.grad_accum
        if count == 1:
            return function(batch)
        parts = jax.tree.map(lambda x: into_microbatches(x, count), batch)
        function = jax.jit(function)  # traced once for both uses
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts)))
        return lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, function(part)), None), zeros, parts)[0]

    @cached_property
    def _evaluate(self) -> Any:
        def sums(params: Arrays, router: Arrays, batch: Batch) -> tuple[Array, Array]:
            loss = self._sum_over_microbatches(lambda part: self._sums(params, router, part)[0], batch)
            return loss, batch.scored.sum()

        return jax.jit(sums, compiler_options=compiler_options(self.compute))

    def _router_health(self, load: Array) -> dict[str, Any]:
        """`load` is [layers, experts], or a pipeline's [slots, experts]."""
        if self.compute.schedule and self.compute.schedule.stack == "moe_layers":
            load = load[self.placement.slot_of_layer]
        by_layer = {"max_expert_load": load.max(-1) / load.mean(-1), "dead_experts": (load == 0).sum(-1)}
        worst = {name: values.max() for name, values in by_layer.items()}
        return worst | {"by_layer": by_layer}

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Arrays]:
        config, step, tokens, scored = self.config, state.step + 1, batch.real.sum(), batch.scored.sum()
        grads, loss, stats = self.gradients(state.params, state.router, batch)
        # When the data runs out, the last batches are part padding. Their tokens must not weigh more than others did.
        rate = learning_rate(self.plan.rates, step) * (tokens / batch.real.size)
        metrics = {"loss": loss / jnp.maximum(scored, 1), "grad_norm": optax.tree.norm(grads), "learning_rate": rate}
        metrics |= {"tokens": tokens, "scored_tokens": scored}
        router = state.router
        if stats and config.model.moe:
            router = {name: rebalance(bias, stats.load, config.model.moe.bias_rate) for name, bias in router.items()}
            metrics["balance_loss"] = stats.balance_loss.sum() / tokens
            metrics |= self._router_health(stats.load)

        finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics["grad_norm"])
        if_finite = partial(jax.tree.map, partial(jnp.where, finite))
        update = partial(self._optimizer(rate).update, grads, params=state.params)
        params = if_finite(optax.apply_updates(state.params, update(state.optimizer)[0]), state.params)
        # The moments are overwritten only once the weights have used them. XLA:CPU would otherwise copy them all.
        params, moments = fusion_barrier((params, state.optimizer))
        state = TrainState(step, params, if_finite(router, state.router), if_finite(update(moments)[1], moments))
        return state, metrics | {"step": step, "skipped": ~finite}
