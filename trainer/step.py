"""The training state, and the programs that create, update and evaluate it on a mesh."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from llmtrain.data.packing import Batch, pack
from llmtrain.data.validation import Loss
from llmtrain.models.decoder import Decoder, Model, Routers
from llmtrain.models.kernels.cpu import fusion_barrier
from llmtrain.models.layers.router import rebalance
from llmtrain.models.parallel.context import in_zigzag_order
from llmtrain.models.parallel.pipeline import into_microbatches
from llmtrain.models.pattern import layer_kinds
from llmtrain.models.weights import Arrays, initial_value, trained, weights_of, with_values
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.metrics import DeviceMetrics, router_health
from llmtrain.trainer.objectives import Mean, Objective, Sums, next_token, training_objective
from llmtrain.trainer.optimizer import learning_rate, make_optimizer
from llmtrain.trainer.placement import Placement
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.sharding_check import check_sharding
from llmtrain.trainer.runtime.backend import compiler_options, make_compute
from llmtrain.trainer.runtime.devices import make_mesh
from llmtrain.trainer.weight_sources import weight_reader

Tree = TypeVar("Tree")


class TrainState(NamedTuple):
    """Checkpoints store it under these fields' names."""

    step: Array  # steps finished
    params: Arrays  # the weights that train
    router: Arrays  # those that get no gradient: the routers' biases
    optimizer: optax.OptState


class Trainer:
    def __init__(self, plan: Plan, devices: Sequence[Any] | None = None, objective: Objective | None = None) -> None:
        """`devices` may be those of a cluster that is only described, for which programs compile but do not run."""
        self.plan, self.config = plan, plan.config
        self.decoder = Decoder(self.config.model)
        self.weights = weights_of(self.decoder)
        self.trained_weights = trained(self.weights)
        self.objective = training_objective(self.config.train, objective)
        check_sharding(plan, self.weights)
        mesh = make_mesh(plan.layout, devices or jax.devices())
        self.device = mesh.devices.flat[0]
        self.compute = make_compute(self.config, plan.layout, plan.schedule, mesh)
        self.placement = Placement(self.weights, self.compute)
        self.batch_sharding = self.compute.sharding((plan.layout.data_axes,))

    # The state

    @cached_property
    def stored_shapes(self) -> TrainState:
        """The state's shapes in a checkpoint, which no mesh changes, with shardings to read them in."""
        return self.placement.with_shardings(jax.eval_shape(self._random_state), stored=True)

    @cached_property
    def state_shapes(self) -> TrainState:
        """The state's shapes and shardings in training. A pipeline holds its blocks by slot."""
        return self.placement.with_shardings(jax.eval_shape(self.placement.to_slots, self.stored_shapes), stored=False)

    def new_state(self, hosts: Hosts | None = None) -> TrainState:
        """With random weights, or those of model.init_from."""
        stored, model = self.stored_shapes, self.config.model
        if not model.init_from:
            return self.from_stored(jax.jit(self._random_state, out_shardings=_shardings(stored))())
        read = weight_reader(model.init_from, model, self.weights, hosts)
        first_state = jax.jit(self._first_state, out_shardings=_shardings(stored), donate_argnums=(0, 1))
        return self.from_stored(first_state(read(stored.params), read(stored.router)))

    def from_stored(self, state: TrainState) -> TrainState:
        return self._rearranged(self.placement.to_slots, state, like=self.state_shapes)

    def weights_from_stored(self, values: Arrays) -> Arrays:
        like = self.state_shapes.params | self.state_shapes.router
        return self._rearranged(self.placement.to_slots, values, like)

    def to_stored(self, state: TrainState) -> TrainState:
        return self._rearranged(self.placement.to_stored, state, like=self.stored_shapes)

    def _rearranged(self, rearrange: Callable[[Tree], Tree], tree: Tree, like: Tree) -> Tree:
        return jax.jit(rearrange, out_shardings=_shardings(like))(tree) if self.placement.rearranges else tree

    def _random_state(self) -> TrainState:
        key = jax.random.key(self.config.run.seed, impl="threefry4x32")  # the default compiles to a slow loop on CPUs
        params = {name: initial_value(name, weight, key) for name, weight in self.weights.items() if weight.trains}
        router = {name: initial_value(name, weight, key) for name, weight in self.weights.items() if not weight.trains}
        return self._first_state(params, router)

    def _first_state(self, params: Arrays, router_biases: Arrays) -> TrainState:
        return TrainState(jnp.zeros((), jnp.int32), params, router_biases, self._optimizer(0.0).init(params))

    def _optimizer(self, rate: Array | float) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.trained_weights, self.compute, rate)

    # Batches

    @cached_property
    def host_rows(self) -> Sequence[int]:
        """The rows of a batch that this host's devices hold."""
        rows = range(self.config.train.rows)
        held: set[int] = set()
        for index in self.batch_sharding.addressable_devices_indices_map((len(rows),)).values():
            if index:  # a tuple with one slice
                held.update(rows[index[0]])
        return sorted(held)

    def place(self, batch: Batch) -> Batch:
        """From this host's rows to a global batch on the devices."""
        shape = (self.config.train.rows, self.config.train.seq_len)
        return Batch(*(jax.make_array_from_process_local_data(self.batch_sharding, rows, shape) for rows in batch))

    # The training step

    def trace_step(self) -> jax.stages.Traced:
        """The function from (state, batch) to (state, metrics). It is traced from shapes, so nothing is allocated."""
        shape = self.config.train.rows, self.config.train.seq_len
        empty_batch = pack([], 0)  # only for its fields' dtypes
        batch = Batch(*(jax.ShapeDtypeStruct(shape, x.dtype, sharding=self.batch_sharding) for x in empty_batch))
        step = jax.jit(self._step, out_shardings=(_shardings(self.state_shapes), None), donate_argnums=0)
        return step.trace(self.state_shapes, batch)

    def compile_step(self) -> jax.stages.Compiled:
        return self.trace_step().lower().compile(compiler_options(self.compute))

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, DeviceMetrics]:
        step, tokens = state.step + 1, batch.real.sum()
        grads, sums = self.gradients(state.params, state.router, batch)
        loss, grad_norm = _mean(Mean(sums.loss, sums.weight)), optax.tree.norm(grads)
        # When the data runs out, the last batches are part padding. Their tokens must not weigh more than others did.
        rate = learning_rate(self.plan.rates, step) * (tokens / batch.real.size)
        is_finite = jnp.isfinite(loss) & jnp.isfinite(grad_norm)

        # optax.apply_if_finite would read every gradient again, keep state of its own, and give in after a few steps.
        def unless_skipped(new: Tree, old: Tree) -> Tree:
            return jax.tree.map(partial(jnp.where, is_finite), new, old)

        optimizer = self._optimizer(rate)
        updates, _ = optimizer.update(grads, state.optimizer, state.params)
        params = unless_skipped(optax.apply_updates(state.params, updates), state.params)
        # `update` runs twice: above for the weights, and here for the moments. On a CPU the barrier puts the two in
        # order, so that XLA overwrites the moments in place.
        params, old_moments = fusion_barrier((params, state.optimizer))
        _, moments = optimizer.update(grads, old_moments, state.params)
        router = unless_skipped(self._rebalanced(state.router, sums.routers), state.router)

        scalars = {"step": step, "loss": loss, "grad_norm": grad_norm, "learning_rate": rate, "skipped": ~is_finite}
        scalars |= {"tokens": tokens, "scored_tokens": batch.scored.sum()}
        scalars |= {name: _mean(mean) for name, mean in {**sums.metrics, **sums.penalties}.items()}
        metrics = DeviceMetrics(scalars, by_layer=router_health(self._loads(sums.routers)))
        return TrainState(step, params, router, unless_skipped(moments, old_moments)), metrics

    def gradients(self, params: Arrays, router_biases: Arrays, batch: Batch) -> tuple[Arrays, Sums]:
        """The gradient of the batch's mean loss plus its penalties, and the objective's sums over the batch."""

        def sums_of(params: Arrays, microbatch: Batch) -> Sums:
            return self._apply(self.objective, params | router_biases, microbatch)

        def divisors_of(sums: Sums) -> list[Array]:
            return [term.weight for term in _terms(sums)]

        # A microbatch divides by the whole batch's divisors. Finding them costs nothing, unless they depend on the
        # model, because the compiler drops all work that they do not need.
        whole_divisors = None
        if self.config.train.grad_accum > 1:
            whole_divisors = self._sum_over_microbatches(lambda part: divisors_of(sums_of(params, part)), batch)

        def loss_of(params: Arrays, microbatch: Batch) -> tuple[Array, Sums]:
            sums = sums_of(params, microbatch)
            divisors = lax.stop_gradient(whole_divisors or divisors_of(sums))
            means = [_mean(Mean(term.total, each)) for term, each in zip(_terms(sums), divisors, strict=True)]
            return reduce(jnp.add, means), sums

        return self._sum_over_microbatches(lambda part: jax.grad(loss_of, has_aux=True)(params, part), batch)

    def _apply(self, objective: Objective, values: Arrays, batch: Batch) -> Sums:
        model = Model(with_values(self.decoder, values), self.compute)
        return objective(model, jax.tree.map(lambda x: in_zigzag_order(x, self.compute), batch))

    def _sum_over_microbatches(self, function: Callable[[Batch], Tree], batch: Batch) -> Tree:
        count = self.config.train.grad_accum
        if count == 1:
            return function(batch)
        microbatches = jax.tree.map(lambda x: into_microbatches(x, count), batch)
        function = jax.jit(function)  # so that it is traced once for both uses
        shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], microbatches))

        def add(total: Tree, microbatch: Batch) -> tuple[Tree, None]:
            return jax.tree.map(jnp.add, total, function(microbatch)), None

        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), microbatches)
        return total

    def _rebalanced(self, biases: Arrays, routers: Routers) -> Arrays:
        rebalanced = {}
        for name, bias in biases.items():
            kind = self.weights[name].layer
            assert kind and kind.moe
            rebalanced[name] = rebalance(bias, routers[kind.name].load, kind.moe.bias_rate)
        return rebalanced

    def _loads(self, routers: Routers) -> list[Array]:
        """For each kind of layer with experts, [layers, experts]."""
        kinds = [kind for kind in layer_kinds(self.config.model) if kind.moe]
        return [self.placement.without_empty_slots(routers[kind.name].load, kind) for kind in kinds]

    # Validation, which is always the next token's cross-entropy

    def validation_loss(self, state: TrainState, batches: Iterable[Batch]) -> Loss:
        losses = list(self.running_loss(state.params | state.router, batches))
        return losses[-1] if losses else Loss(0.0, 0)

    def running_loss(self, values: Arrays, batches: Iterable[Batch]) -> Iterator[Loss]:
        """The loss summed up to each batch. The next batch is prepared while one runs."""
        loss = Loss(0.0, 0)
        placed = map(self.place, batches)
        batch = next(placed, None)
        while batch is not None:
            total, tokens = self._evaluate(values, batch)
            batch = next(placed, None)
            # Each is awaited: independent programs with collectives can starve each other on simulated devices.
            loss = Loss(loss.total + float(total), loss.tokens + int(tokens))
            yield loss

    @cached_property
    def _evaluate(self) -> Callable[[Arrays, Batch], Mean]:
        def of_microbatch(values: Arrays, microbatch: Batch) -> Mean:
            sums = self._apply(next_token, values, microbatch)
            return Mean(sums.loss, sums.weight)

        def of_batch(values: Arrays, batch: Batch) -> Mean:
            return self._sum_over_microbatches(partial(of_microbatch, values), batch)

        return jax.jit(of_batch, compiler_options=compiler_options(self.compute))


def _terms(sums: Sums) -> list[Mean]:
    return [Mean(sums.loss, sums.weight), *sums.penalties.values()]


def _mean(mean: Mean) -> Array:
    return mean.total / jnp.where(mean.weight > 0, mean.weight, 1)


def _shardings(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, shapes)
