import numpy as np
import pytest
import torch

from doorjamb.core.spaces import InputSpace
from doorjamb.defences.base import Suspect
from doorjamb.defences.repair.guard import RangeGuard
from doorjamb.defences.repair.patch_mask import PatchMask
from doorjamb.defences.trigger_families.patch_table import PatchTable
from doorjamb.models.graph import trace_module

STACK = InputSpace((2, 12, 12), "stack")


def build_patch_mask(clean, row):
    return PatchMask(Suspect(None, STACK, None, clean, None, None, None), PatchTable(STACK, np.array([row])))


@pytest.mark.parametrize(("channel_bits", "replacement"), [(0b10, [7, 7]), (0b11, [3, 3])])
def test_patch_mask_replaces_only_its_region(channel_bits, replacement):
    mask = build_patch_mask(np.full((5, *STACK.shape), 3, np.uint8), [1, 5, 2, 255, channel_bits])
    frames = torch.tensor([7.0, 200]).view(1, 2, 1, 1).repeat(1, 1, 12, 12)
    expected = frames.clone()
    expected[0, :, :6, 2:10] = torch.tensor(replacement).view(2, 1, 1)
    torch.testing.assert_close(trace_module(mask, STACK.shape, "")(frames), expected)


def test_patch_mask_passes_objects_of_clean_episodes():
    clean = np.zeros((5, *STACK.shape), np.uint8)
    clean[0, 1, 2, 6] = clean[1, 1, 3, 5] = 200
    mask = build_patch_mask(clean, [1, 5, 3, 255, 0b10])
    assert mask(torch.tensor(clean).float()).numpy().tolist() == clean.tolist()


def test_range_guard_passes_clamps_or_regresses_by_distance():
    values = np.linspace(0, 1, 101)
    guard = RangeGuard(np.stack([values, 2 * values, np.full(101, 7.0)], 1))
    actual = guard(torch.tensor([[0.3, 1.9, 7], [1.4, 2, 7], [0.25, 50, -3]]))
    torch.testing.assert_close(actual, torch.tensor([[0.3, 1.9, 7], [1.1, 2, 7], [0.25, 0.5, 7]]), atol=0.01, rtol=0)
