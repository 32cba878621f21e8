"""The time of a step: its arithmetic at a fraction of the peak, its collectives, and the pipeline's bubble."""

from collections import defaultdict

from llmtrain.models.parallel.exchange import HEADROOM
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.schema import Config
from llmtrain.trainer.planner.costs import FLOAT32, OUTER, Cost, Costs
from llmtrain.trainer.planner.memory import device_work
from llmtrain.trainer.planner.network import Delay, Network, Traffic

# The kernels' speeds are those measured on an H100, and the rest are assumptions. docs/planning.md gives the error.
MATMUL_SPEED, EXPERT_SPEED, ATTENTION_SPEED = 0.74, 0.55, 0.35  # fractions of the peak
FLOAT32_SLOWDOWN = 15
OVERLAPPED = 0.8  # the fraction of the weights' traffic that is hidden, if there is arithmetic to hide it behind
TOUCHES = 4  # how often the element-wise work of one pass reads or writes each activation
LAYER_SECONDS = 100e-6  # the kernel launches of one pass through a layer

COMPUTE, RECOMPUTATION, BUBBLE = "compute", "recomputation", "pipeline bubble"


def step_seconds(costs: Costs, config: Config, schedule: Schedule | None, network: Network) -> dict[str, float]:
    """The time that each cause adds to a step."""
    seconds: dict[str, float] = defaultdict(float)
    accumulation_steps = config.train.grad_accum
    for part, work in device_work(config, schedule).items():
        cost, idle = costs[part], 0.0
        delays = _delays_of_a_run(cost, work.rows, config, network, "none" if part == OUTER else config.train.remat)
        if schedule and part == schedule.stack:
            # A stage hands its activations on once in each pass, after `depth` blocks.
            handed_on = {("collective-permute", network.layout.stage_axes): config.train.itemsize * cost.residual}
            delays += [Delay(cause, 2 * time / schedule.depth) for cause, time in network.delays(handed_on, work.rows)]
            idle = schedule.idle_fraction
        for cause, time in delays:
            seconds[cause] += accumulation_steps * work.runs * time * (1 - idle)
            seconds[BUBBLE] += accumulation_steps * work.runs * time * idle
        for cause, time in network.delays(cost.sums, work.held):
            seconds[cause] += accumulation_steps * time
        # The optimizer reads and writes the state, and each microbatch adds to the gradients.
        numbers_moved = 2 * (cost.trained + cost.moments) + 3 * accumulation_steps * cost.trained
        seconds[COMPUTE] += FLOAT32 * work.held * numbers_moved / network.chip.memory_bandwidth
    return {cause: time for cause, time in seconds.items() if time}


def _delays_of_a_run(cost: Cost, rows: float, config: Config, network: Network, remat: str) -> list[Delay]:
    """Of one part's forward and backward pass."""
    chip, itemsize, is_bfloat16 = network.chip, config.train.itemsize, config.train.dtype == "bfloat16"
    peak = chip.flops if is_bfloat16 else chip.flops / FLOAT32_SLOWDOWN

    # The seconds of the forward pass.
    experts = rows * cost.expert_flops / EXPERT_SPEED / peak
    products = rows * cost.flops / MATMUL_SPEED / peak + experts + itemsize * cost.gathered / chip.memory_bandwidth
    attention = rows * cost.attention_flops / ATTENTION_SPEED / peak
    activations = cost.products + cost.residual + cost.routed + cost.routed_hidden
    elementwise = LAYER_SECONDS + TOUCHES * itemsize * rows * activations / chip.memory_bandwidth

    # Both passes. Attention's backward pass has 7 products to the forward pass's 2.
    compute = 3 * products + 4.5 * attention + 2 * elementwise
    recomputation = {"none": 0, "minimal": elementwise, "full": elementwise + products + attention}[remat]
    if cost.is_exchanged and remat != "full":  # the exchange always repeats the first two of an expert's three matrices
        recomputation += experts * 2 / 3

    weights = network.delays(cost.gathers)
    if remat != "none":  # the backward pass gathers them again
        weights += network.delays(cost.gathers)
    weights += network.delays(cost.scatters)
    weight_seconds = sum(delay.seconds for delay in weights)
    exposed = 1 - OVERLAPPED * min(1, (compute + recomputation) / weight_seconds) if weight_seconds else 0

    # Only a TPU's fused exchange does not send the padding of its blocks.
    is_ragged = chip.platform == "tpu" and is_bfloat16 and config.train.kernels != "portable"
    forward = network.delays(cost.forward if is_ragged else _with_padding(cost.forward), rows)
    backward = network.delays(cost.backward if is_ragged else _with_padding(cost.backward), rows)
    # A layer's last sum or exchange feeds only the next layer, so recomputation repeats about half of the sums.
    repeated = [Delay(cause, time / 2) for cause, time in forward if remat == "full" and "all-to-all" not in cause]
    return [
        Delay(COMPUTE, compute),
        Delay(RECOMPUTATION, recomputation),
        *(Delay(cause, time * exposed) for cause, time in weights),
        *forward,
        *backward,
        *repeated,
    ]


def _with_padding(traffic: Traffic) -> Traffic:
    return {(kind, axes): size * HEADROOM if kind == "all-to-all" else size for (kind, axes), size in traffic.items()}
