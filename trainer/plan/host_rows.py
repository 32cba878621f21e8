"""Which parts of a batch each host holds, worked out without starting any device."""

import numpy as np

from llmtrain.presets.layout import Layout


def batch_parts(layout: Layout, hosts: int) -> tuple[int, list[list[int]]]:
    """The number of equal parts that data_sharding cuts a batch into, and each host's.

    Hosts along any other axis hold the same parts. Devices are taken in order, as on CPUs and GPUs.
    """
    names, sizes = zip(*layout.mesh, strict=True)
    within = list(layout.within_a_slice.values())
    place = np.unravel_index(np.arange(layout.devices), (*layout.slices, *within))
    part, parts = np.zeros(layout.devices, int), 1
    for axis in map(names.index, layout.data_axes):
        part = part * sizes[axis] + place[axis] * within[axis] + place[len(names) + axis]
        parts *= sizes[axis]
    return parts, [sorted(set(own)) for own in part.reshape(hosts, -1).tolist()]


def host_lanes(layout: Layout, hosts: int, batch_size: int) -> list[list[range]]:
    """The rows of a batch that each host holds, and so the lanes that it runs."""
    parts, held = batch_parts(layout, hosts)
    rows = batch_size // parts
    return [[range(part * rows, (part + 1) * rows) for part in own] for own in held]
