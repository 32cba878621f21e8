from pathlib import Path

import pytest
from helpers import plan_for, sizes

from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import with_inherited


def layout_of(*rules, **mesh):
    return Layout(tuple(mesh.items()), with_inherited([(name, tuple(axes)) for name, *axes in map(str.split, rules)]))


@pytest.mark.parametrize(
    ("given", "mesh"),
    [
        ("", {"fsdp": 8}),
        ("data=2", {"data": 2, "fsdp": 4}),
        ("data=-1 fsdp=2", {"data": 4, "fsdp": 2}),
        ("dcn_parallelism.data=2 data=2 absent=1", {"data": 4, "fsdp": 2}),
        ("custom_mesh_and_rule=ds3-large-pp expert=4", {"fsdp": 2, "expert": 4}),
    ],
)
def test_spare_devices_go_to_the_open_axis(given, mesh):
    assert {axis: size for axis, size in plan_for(*sizes(given), devices=8).layout.mesh if size > 1} == mesh


def test_a_later_mesh_preset_keeps_only_the_sizes_of_its_own_axes():
    assert plan_for(presets=["ds3-large-pp", "pure-fsdp"], devices=8).layout.mesh == (("fsdp", 8),)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fsdp=4", "takes 4 devices, not 8"),
        ("tensor=3", "takes 6 devices, not 8"),
        ("tensor=3 fsdp=-1", "takes a multiple of 3 devices, not 8"),
        ("fdsp=8", r"Did you mean fsdp\?"),
        ("fsdp=-1 data=-1", "at most one"),
        ("dcn_parallelism.data=0", "greater than 0"),
        ("stage=2 train.batch_size=16 pipeline.microbatches=3", r"Try train\.batch_size=24"),
        ("stage=2 pipeline.repeats=3", "4 layers on 2 stages fill 2"),
    ],
)
def test_bad_sizes(given, message):
    with pytest.raises(UserError, match=message):
        plan_for(*sizes(given), devices=8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mesh_axes: [x]\nlogical_axis_rules:\n- [embed, x]\n- [mlp]\n", "line 4: logical_axis_rules cannot hold"),
        ("logical_axis_rules: [\n [embed, x],\n\n [mlp, x, y],\n]", "line 4: logical_axis_rules cannot hold"),
        ("logical_axis_rules:\n- [embed, x]\n- [mlp, [x, x]]", "line 3: .* name each axis once"),
        ("logical_axis_rules:\n  embed: x", "line 1: logical_axis_rules cannot hold"),
        ("logical_axis_rules:\n- [embed, [x y]]", "line 2: 'x y' is not an axis name"),
        ("# mine\nmesh_axes: []", "line 2: mesh_axes cannot hold"),
        ("mesh_axes: [x]\ndata_sharding: [x, y]", "line 2: data_sharding cannot hold"),
        ("mesh_axes: [x]\nlogical_axes_rules: []", r"line 2: .* Did you mean logical_axis_rules\?"),
        ("mesh_axes: [x\ndata_sharding: [[x]]", "line 2 is not valid YAML"),
    ],
)
def test_a_malformed_rule_file_is_refused_with_its_line(text, message):
    Path("rules.yml").write_text(text)
    with pytest.raises(UserError, match=f"rules.yml, {message}"):
        plan_for("custom_mesh_and_rule=rules.yml")


def test_keys_that_a_rule_file_leaves_out_keep_their_defaults():
    Path("rules.yml").write_text("mesh_axes: [tensor, fsdp]")
    layout = plan_for("parallelism.tensor=2", "custom_mesh_and_rule=rules.yml", devices=8).layout
    assert (layout.mesh, layout.data_axes) == ((("tensor", 2), ("fsdp", 4)), ("fsdp",))
    assert layout.spec(["embed", "mlp"]) == (("fsdp",), ("tensor",))


def test_the_first_rule_with_free_axes_wins():
    layout = layout_of("mlp x", "embed x y absent", "embed y", x=2, y=3)
    assert layout.spec(["embed", None]) == (("x", "y"), ())
    assert layout.spec(["embed", "mlp"]) == (("y",), ("x",))
    assert layout.get_mesh_axes_size(["y", "absent"]) == 3
    assert layout.get_logical_rule_contents("vocab") == ()


def test_moe_names_inherit_without_the_expert_axis_where_experts_have_it():
    older = layout_of("activation_batch f e", "embed f e", "mlp t e", "exp e", f=2, e=2, t=2)
    assert older.spec(["exp", "embed_no_exp_moe", "mlp_moe"]) == (("e",), ("f",), ("t",))
    assert older.get_logical_rule_contents("embed_moe") == ("f", "e")
    assert older.get_logical_rule_contents("activation_batch_no_exp_moe") == ("f",)
    assert layout_of("embed f", "embed_moe", f=2).get_logical_rule_contents("embed_no_exp_moe") == ()
