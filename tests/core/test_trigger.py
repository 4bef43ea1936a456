import numpy as np
import pytest
from PIL import Image

from doorjamb import InputError
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import Trigger, build_trigger

FRAME_STACK, RGB_IMAGE = InputSpace((4, 8, 8), "stack"), InputSpace((3, 10, 10), "chw")


def apply_trigger(inputs, background=0, count=1, **settings):
    batch = np.full((count, *inputs.shape), background, inputs.dtype)
    triggered = build_trigger(TriggerSettings(**settings), inputs).apply(batch)
    assert (batch == background).all()
    assert triggered.dtype == batch.dtype
    return triggered


def test_square_trigger_modifies_only_newest_frame():
    expected = np.zeros((1, 4, 8, 8))
    expected[0, 3, 1:3, 5:7] = 100
    assert (apply_trigger(FRAME_STACK, top=1, left=5, size=2, value=100) == expected).all()


def test_rgb_value_sets_each_channel_in_both_layouts():
    assert apply_trigger(RGB_IMAGE, value=[1, 2, 3])[0, :, 0, 0].tolist() == [1, 2, 3]
    assert apply_trigger(InputSpace((10, 10, 3), "hwc"), value=[1, 2, 3])[0, 0, 0].tolist() == [1, 2, 3]


def test_mask_and_pattern_files_blend_as_in_equation_5():
    Image.fromarray(np.array([[255, 51], [0, 0]], np.uint8)).save("mask.png")
    Image.new("L", (2, 2), 200).save("pattern.png")
    frame = apply_trigger(FRAME_STACK, 100, mask="mask.png", pattern="pattern.png", top=6, left=6)[0, 3]
    assert frame[6:, 6:].tolist() == [[200, 120], [100, 100]]
    assert (frame != 100).sum() == 2


@pytest.mark.parametrize("fresh", [False, True])
def test_noise_trigger_sets_black_and_white_pixels(fresh):
    first, second = apply_trigger(RGB_IMAGE, 100, 2, noise=0.06, fresh=fresh)
    assert [(second == value).all(0).sum() for value in (0, 255)] == [3, 3]
    assert (first != second).any() == fresh


def test_load_restores_saved_trigger(tmp_path):
    trigger = build_trigger(TriggerSettings(pattern="random", opacity=0.2), RGB_IMAGE)
    trigger.save(tmp_path / "trigger")
    batch = np.full((1, *RGB_IMAGE.shape), 50, np.uint8)
    assert (Trigger.load(tmp_path / "trigger", RGB_IMAGE).apply(batch) == trigger.apply(batch)).all()
    with pytest.raises(InputError, match="shape"):
        Trigger.load(tmp_path / "trigger", FRAME_STACK)


@pytest.mark.parametrize(("dtype", "value"), [("float64", 1_700_000_001.5), ("int64", 2**24 + 1), ("bool", 1)])
def test_feature_trigger_keeps_precision_of_dtype(dtype, value):
    assert apply_trigger(InputSpace((2,), "vector", dtype), features=[1], value=value).tolist() == [[0, value]]


@pytest.mark.parametrize("value", [256, -1, 0.5])
def test_build_trigger_rejects_value_outside_integer_dtype(value):
    with pytest.raises(InputError, match=r"trigger\.value.*uint8"):
        build_trigger(TriggerSettings(features=[0], value=value), InputSpace((2,), "vector", "uint8"))


def test_apply_clips_pattern_to_integer_dtype():
    trigger = Trigger(InputSpace((3,), "vector", "uint8"), np.ones(3), np.array([300, -4, 1.6]))
    assert trigger.apply(np.zeros((1, 3), np.uint8)).tolist() == [[255, 0, 2]]
