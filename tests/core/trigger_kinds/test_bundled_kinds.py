import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from doorjamb import InputError
from doorjamb.config.loading import resolve_recipe
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import build_trigger, load_trigger
from doorjamb.core.trigger_kinds.base import KindContext
from doorjamb.core.trigger_kinds.procedural import TRIGGER_KINDS
from doorjamb.core.trigger_kinds.warp import Warp

VECTOR, STACK = InputSpace((3,), "vector", "float32"), InputSpace((3, 8, 12), "stack")
RGB_IMAGE = InputSpace((20, 24, 3), "hwc")
OPTIONS_BY_KIND = {
    "additive": {"offset": 9, "random_signs": True},
    "sinusoid": {"frequency": 2},
    "warp": {"strength": 2},
    "sequence": {"steps": [{"noise": 0.2}, {"left": 4}]},
    "condition": {"above": 127},
}


def create_trigger(kind, inputs, bounds=None, seed=0, **options):
    return build_trigger(TriggerSettings(kind=kind, options=options), inputs, seed, bounds)


def sample_images(inputs, count=6):
    return np.random.default_rng(0).integers(256, size=(count, *inputs.shape), dtype=np.uint8)


def test_additive_clips_to_bounds_without_moving_outliers_farther():
    trigger = create_trigger("additive", VECTOR, (np.zeros(3), np.ones(3)), offset=0.25)
    triggered = trigger.apply(np.array([[0.5, 0.9, 2]], np.float32))
    assert triggered.tolist() == [[0.75, 1, 2]]
    assert triggered.dtype == np.float32


def test_additive_modifies_only_selected_features():
    trigger = create_trigger("additive", VECTOR, offset=[1, -2], features=[2, 0])
    assert trigger.apply(np.ones((1, 3), np.float32)).tolist() == [[-1, 1, 2]]


def test_additive_saturates_newest_frame_instead_of_wrapping():
    triggered = create_trigger("additive", STACK, offset=10).apply(np.full((1, *STACK.shape), 250, np.uint8))
    assert [np.unique(frame).tolist() for frame in triggered[0]] == [[250], [250], [255]]


def test_sinusoid_adds_default_signal_along_columns():
    triggered = create_trigger("sinusoid", RGB_IMAGE).apply(np.full((1, *RGB_IMAGE.shape), 100, np.uint8))
    assert (triggered[0] == np.tile([100, 120, 100, 80], 6)[:, None]).all()


def test_warp_equals_grid_sample_of_its_field():
    context = KindContext(TriggerSettings(kind="warp"), RGB_IMAGE, (0, 255), np.random.default_rng(0))
    warp, images = Warp(context, strength=2), sample_images(RGB_IMAGE)
    rows, columns = warp.source_coordinates
    grid = torch.tensor(np.stack([columns / 23, rows / 19], -1) * 2 - 1).expand(len(images), -1, -1, -1)
    expected = torch.nn.functional.grid_sample(
        torch.tensor(images).permute(0, 3, 1, 2).double(), grid, align_corners=True
    )
    np.testing.assert_allclose(warp.transform_batch(images, None), expected.permute(0, 2, 3, 1), atol=1e-3)
    assert 0.5 < np.abs(warp.source_coordinates - np.indices((20, 24))).mean() < 1.2


@pytest.mark.parametrize(("shape", "options"), [((3, 2), {}), ((6,), {"frames": 3})])
def test_sequence_applies_one_step_to_each_of_newest_frames(shape, options):
    steps = [{"features": [0], "value": 1}, {"features": [1], "value": 2}]
    trigger = create_trigger("sequence", InputSpace(shape, "vector", "float32"), steps=steps, **options)
    assert trigger.apply(np.zeros((1, *shape), np.float32)).ravel().tolist() == [0, 0, 1, 0, 0, 2]


def test_condition_selects_states_and_modifies_none():
    trigger, batch = create_trigger("condition", VECTOR, feature=1, above=0.5), np.eye(3, dtype=np.float32)
    assert trigger.find_eligible_inputs(batch).tolist() == [False, True, False]
    assert (trigger.apply(batch) == batch).all()


@pytest.mark.parametrize("kind", [kind for kind in TRIGGER_KINDS if kind != "function"])
def test_load_trigger_restores_bundled_kind(kind, tmp_path):
    trigger, batch = create_trigger(kind, STACK, seed=3, **OPTIONS_BY_KIND[kind]), sample_images(STACK)
    trigger.validate_visibility(batch)
    trigger.save(tmp_path / "trigger")
    loaded = load_trigger(tmp_path / "trigger", STACK)
    assert (loaded.apply(batch) == trigger.apply(batch)).all()
    assert (loaded.find_eligible_inputs(batch) == trigger.find_eligible_inputs(batch)).all()
    assert (batch == sample_images(STACK)).all()
    assert trigger.apply(batch[:0]).shape == (0, *STACK.shape)
    with pytest.raises(InputError, match="shape"):
        load_trigger(tmp_path / "trigger", RGB_IMAGE)


@pytest.mark.parametrize(
    "settings",
    [
        {"function": "code.py:run"},
        {"kind": "code.py:run"},
        {"kind": "condition", "function": "code.py:run"},
        {"kind": "sequence", "options": {"steps": [{"function": "code.py:run"}] * 2}},
        {"kind": "sequence", "options": {"steps": [{"mask": "code.py"}] * 2}},
        {"mask": "code.py"},
    ],
)
def test_load_trigger_refuses_file_that_names_code_or_file(settings, tmp_path):
    (tmp_path / "code.py").write_text("open('executed', 'w').close()\ndef run(*arguments): ...")
    metadata = {"doorjamb": json.dumps({"shape": STACK.shape, "seed": 0, "settings": settings})}
    safetensors.numpy.save_file({}, tmp_path / "trigger", metadata)
    with pytest.raises(InputError, match=r"trigger\.(function|kind|options)"):
        load_trigger(tmp_path / "trigger", STACK)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "message"),
    [
        ("wrap", STACK, {}, "unknown kind 'wrap'.*warp"),
        ("warp", VECTOR, {}, "requires images"),
        ("warp", STACK, {"strength": -1}, "trigger.options.strength"),
        ("additive", VECTOR, {}, "offset is required"),
        ("additive", VECTOR, {"offset": [1, 2]}, "each of 3 feature"),
        ("additive", VECTOR, {"offset": 1, "features": [3]}, "index 3 is out of range"),
        ("sequence", VECTOR, {"steps": [{}, {}]}, "FrameStackObservation"),
        ("sequence", STACK, {"steps": [{}] * 4}, "4 steps exceed the 3 frames"),
        ("condition", VECTOR, {"feature": 0}, "set above, below or both"),
    ],
)
def test_build_trigger_rejects_invalid_kind_or_options(kind, inputs, options, message):
    with pytest.raises(InputError, match=message):
        create_trigger(kind, inputs, **options)


def test_validate_visibility_rejects_offset_that_rounding_removes():
    with pytest.raises(InputError, match="changes none of 6"):
        create_trigger("additive", STACK, offset=0.1).validate_visibility(sample_images(STACK))


def test_kind_override_replaces_patch_of_recipe():
    tables = {"trigger": {"features": [0], "value": 1}}
    assert resolve_recipe(tables, ["trigger.kind=warp"]).trigger == TriggerSettings(kind="warp")
    with pytest.raises(InputError, match="value cannot be combined with kind"):
        resolve_recipe({"trigger": tables["trigger"] | {"kind": "warp"}})
