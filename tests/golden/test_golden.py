"""Loss curves and shardings stay as they are committed here. write_golden.py writes them anew."""

import json

import pytest
from commands import invoke
from write_golden import CURVES, HERE, MESHES, curve_of, data_settings, sharding_dump

from llmtrain.presets.preset_file import shipped_presets
from llmtrain.trainer import train


@pytest.mark.parametrize("name", CURVES)
def test_a_loss_curve_is_unchanged(name):
    (preset, devices, settings), steps = CURVES[name], []
    train([*settings.split(), *data_settings()], presets=preset, devices=devices, on_step=steps.append)
    expected = map(json.loads, (HERE / f"curve-{name}.jsonl").read_text().splitlines())
    assert curve_of(steps) == [pytest.approx(step, rel=1e-4) for step in expected]


@pytest.mark.parametrize("mesh", shipped_presets("meshes"))
def test_a_mesh_preset_shards_every_tensor_as_before(mesh):
    assert mesh in MESHES, "a new preset needs a dump"
    assert sharding_dump(mesh, lambda *words: invoke(*words).stdout) == (HERE / f"sharding-{mesh}.txt").read_text()
