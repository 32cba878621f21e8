"""Which parts of a batch each host holds, worked out without starting any device."""

import numpy as np

from llmtrain.presets.layout import Layout


def batch_parts(layout: Layout, hosts: int) -> tuple[int, list[list[int]]]:
    """The number of equal parts that data_sharding cuts a batch into, and the parts that each host holds.

    Hosts along any other axis hold the same parts. Devices are taken in order, as on CPUs and GPUs.
    """
    names, sizes = zip(*layout.mesh, strict=True)
    within = list(layout.within_a_slice.values())
    coordinates = np.unravel_index(np.arange(layout.devices), (*layout.slices, *within))
    which_slice, within_slice = coordinates[: len(names)], coordinates[len(names) :]  # by axis, then by device
    part, parts = np.zeros(layout.devices, int), 1  # `part` is each device's
    for axis in map(names.index, layout.data_axes):
        along_axis = which_slice[axis] * within[axis] + within_slice[axis]
        part = part * sizes[axis] + along_axis
        parts *= sizes[axis]
    return parts, [sorted(set(own)) for own in part.reshape(hosts, -1).tolist()]


def host_lanes(layout: Layout, hosts: int, batch_size: int) -> list[list[range]]:
    """The rows of a batch that each host holds, and so the lanes that it runs."""
    parts, held = batch_parts(layout, hosts)
    rows = batch_size // parts
    return [[range(part * rows, (part + 1) * rows) for part in own] for own in held]
