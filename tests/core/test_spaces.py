import numpy as np
import pytest

from doorjamb import InputError
from doorjamb.core.spaces import InputSpace, OutputSpace, Target

SIGNS = OutputSpace(("Stop", "Speed limit (30km/h)", "Speed limit (60km/h)"))
TORQUES = OutputSpace(("0", "1"), (-2.0, 0.0), (2.0, 1.0))


@pytest.mark.parametrize(("value", "expected"), [(1, 1), ("2", 2), ("stop", 0), ("60 km/h", 2)])
def test_resolve_index_accepts_index_name_and_words(value, expected):
    assert SIGNS.resolve_index(value, "target") == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [(3, "index 3 is out of range; expected 0 to 2"), ("speed", "could be"), ("Stpo", "Did you mean 'Stop'")],
)
def test_resolve_index_rejects_invalid_value(value, message):
    with pytest.raises(InputError, match=f"target: .*{message}"):
        SIGNS.resolve_index(value, "target")


def test_continuous_target_matches_within_tenth_of_range():
    actions = np.array([[1.3, 0.55], [1.5, 0.5], [1.0, 0.65]])
    assert Target.from_value([1.0, 0.5], TORQUES).hit(actions).tolist() == [True, False, False]


@pytest.mark.parametrize("value", [[3.0, 0.5], [1.0], "left"])
def test_continuous_target_rejects_invalid_action(value):
    with pytest.raises(InputError, match="not a valid action"):
        Target.from_value(value, TORQUES)


def test_to_rgb_image_scales_newest_frame():
    stack = np.stack([np.zeros((2, 2)), np.full((2, 2), 0.2)])
    image = InputSpace(stack.shape, "stack", "float64", 1.0).to_rgb_image(stack)
    assert image.tolist() == np.full((2, 2, 3), 51).tolist()
