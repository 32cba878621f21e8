import pytest

from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import Topology, chips, find_topology, parse_topology


def test_a_topology_is_a_kind_and_a_count():
    assert parse_topology(" H100:256\r") == find_topology("NVIDIA H100 80GB HBM3", 256) == Topology("h100", 256)
    assert (parse_topology("h100:256").nodes, parse_topology("a100:3").nodes) == (32, 1)
    assert set(chips()) == {"a100", "h100", "h200", "b200", "v4", "v5e", "v5p", "v6e"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not KIND:N"),
        ("v5p-128", "is not KIND:N"),
        ("h100:²", "is not KIND:N"),
        ("h100:" + "9" * 5000, "is not KIND:N"),
        ("h10:8", "Did you mean h100?"),
        ("cpu:0", "must have 1 to"),
        ("h100:999999", "must have 1 to"),
        ("h100:12", "Try 16"),
    ],
)
def test_a_bad_topology_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse_topology(text)


@pytest.mark.parametrize(
    ("text", "slices", "shape"),
    [
        ("v4:4", 1, (2, 2, 1)),
        ("v4:32", 1, (2, 4, 4)),
        ("v5p:192", 1, (4, 4, 12)),
        ("v5p:8960", 1, (16, 20, 28)),
        ("v5e:128", 1, (8, 16)),
        ("v6e:1024", 4, (16, 16)),
    ],
)
def test_slices_have_the_shapes_that_are_offered(text, slices, shape):
    assert parse_topology(text).slice_shape(slices) == shape


@pytest.mark.parametrize(
    ("text", "slices", "message"),
    [("v5e:512", 1, "dcn_parallelism.data=2"), ("v5p:100", 1, "Try 128"), ("h100:32", 2, "has 4 nodes")],
)
def test_slices_that_do_not_exist_are_refused(text, slices, message):
    with pytest.raises(UserError, match=message):
        parse_topology(text).check_slices(slices)
