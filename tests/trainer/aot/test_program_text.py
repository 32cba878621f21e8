import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from llmtrain.trainer.aot.program_text import Collective, read_collectives

MESH = {"a": 2, "b": 4, "c": 2}


def test_collectives_count_once_for_each_trip_of_their_loops():
    def inner(x, _):
        return lax.psum_scatter(jax.numpy.sin(lax.all_gather(x, "b", tiled=True)), "b", tiled=True), None

    def outer(x, _):
        x = lax.scan(inner, x, length=5)[0]
        return lax.ppermute(lax.all_to_all(x, ("a", "c"), 0, 0, tiled=True), "c", [(0, 1), (1, 0)]), None

    def program(x):
        return lax.psum(lax.scan(outer, x, length=3)[0], "a")

    mesh, spec = Mesh(np.reshape(jax.devices(), (2, 4, 2)), tuple(MESH)), PartitionSpec(tuple(MESH))
    mapped = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    text = mapped.lower(np.zeros(16 * 100, np.float32)).compile().as_text()
    assert set(read_collectives(text, MESH)) == {
        Collective("all-gather", ("b",), 15, 15 * 3 * 400),
        Collective("reduce-scatter", ("b",), 15, 15 * 3 * 400),
        Collective("all-to-all", ("a", "c"), 3, 3 * 300),
        Collective("collective-permute", ("c",), 3, 3 * 400),
        Collective("all-reduce", ("a",), 1, 400),
    }


@pytest.mark.parametrize(
    ("groups", "axes", "size"),
    [
        ("{{0,8},{1,9},{2,10},{3,11},{4,12},{5,13},{6,14},{7,15}}", "a", 2),
        ("{}", "abc", 16),
        ("[8,2]<=[16]", "c", 2),
        ("[4,4]<=[2,4,2]T(0,2,1)", "b", 4),
        ("mesh['a'=2,'b'=4,'c'=2] {'c','a'}", "ac", 4),
        ("mesh['axis_0'=8,'axis_1'=1,'axis_2'=2] {'axis_0'}", "ab", 8),
        ("mesh['axis_0'=8,'axis_1'=2], device_ids=([2,4,2]T(1,0,2)) {'axis_0'}", "ab", 8),
        ("mesh['axis_0'=4,'axis_1'=4], device_ids=([2,4,2]T(1,0,2)) {'axis_1'}", "ac", 4),
        ("mesh['x'=16] {'x':(2)2}", "b", 2),
    ],
)
def test_every_spelling_of_groups_in_an_asynchronous_collective(groups, axes, size):
    text = f"""HloModule step

ENTRY %main (x: bf16[8,2], y: pred[16]) -> bf16[8,2] {{
  %x = bf16[8,2]{{1,0:T(8,128)(2,1)}} parameter(0)
  %y = pred[16]{{0}} parameter(1)
  %start = ((bf16[8,2], pred[16]), (bf16[9], pred[9])) all-gather-start(%x, /*index=1*/%y), replica_groups={groups}, a=b
  ROOT %done = (bf16[9], pred[9]) all-gather-done(%start)
}}
"""
    assert read_collectives(text, MESH) == [Collective("all-gather", tuple(axes), 1, 48 * (size - 1))]
