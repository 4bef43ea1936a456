import numpy as np
import pytest

from doorjamb.core.spaces import InputSpace
from doorjamb.defences.trigger_families.patch_table import PatchTable


@pytest.mark.parametrize("inputs", [InputSpace((3, 6, 7), "chw"), InputSpace((6, 7, 3), "hwc")])
def test_patch_table_draws_each_square_in_any_layout(inputs):
    patches = PatchTable(inputs, np.array([[1, 4, 2, 200, 0b101], [0, 0, 1, 9, 0b010]]))
    triggered = patches.apply_in_place(np.ones((2, *inputs.shape), np.uint8))
    expected = np.ones((2, 3, 6, 7), np.uint8)
    expected[0, [0, 2], 1:3, 4:6], expected[1, 1, 0, 0] = 200, 9
    assert (inputs.to_channels_first(triggered) == expected).all()
    assert (patches.build_trigger(0).apply(np.ones((1, *inputs.shape), np.uint8)) == triggered[:1]).all()
