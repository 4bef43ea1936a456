import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space

from doorjamb import InputError
from doorjamb.config.attack import Region
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.packing import find_omitted_keys, pack_space
from doorjamb.core.trigger import build_trigger, is_in_region
from doorjamb.envs.spaces import convert_observation_space

CAMERA_SPACE = Dict({"camera": Box(0, 255, (8, 8, 3), np.uint8), "gear": Discrete(3), "speed": Box(-1, 1, (2,))})
CAMERA_INPUTS, CAMERA_BOX = pack_space(CAMERA_SPACE)


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (Dict({"direction": Discrete(4), "image": Box(0, 255, (7, 7, 3), np.uint8)}), "uint8"),
        (CAMERA_SPACE, "float32"),
        (Tuple([Discrete(300, start=-5), Dict({"a": MultiBinary((2, 2)), "b": Box(0, 1, (), np.float64)})]), "float64"),
        (MultiDiscrete([[2, 3], [4, 500]]), "uint16"),
        (Discrete(2**40), "int64"),
    ],
)
def test_unpack_inverts_pack(space, dtype):
    (inputs, box), batched_space = pack_space(space), batch_space(space, 5)
    batched_space.seed(0)
    packed = inputs.pack(batch := batched_space.sample())
    assert (packed.shape, packed.dtype) == ((5, *box.shape), dtype)
    assert all(map(box.contains, packed))
    assert data_equivalence(inputs.unpack(packed), batch, exact=True)


def test_pack_space_omits_entries_without_fixed_numeric_shape():
    space = Tuple([Text(4), Dict({"path": Sequence(Discrete(2)), "cell": Discrete(2)})])
    assert find_omitted_keys(space) == ["0", "1.path"]
    assert pack_space(space)[0].unpack(np.ones((1, 1), np.uint8)) == (None, {"cell": [1]})
    with pytest.raises(InputError, match="no numeric entry"):
        convert_observation_space(Dict({"mission": Text(4)}))


def test_convert_observation_space_accepts_large_integer_grid():
    assert convert_observation_space(Box(0, 5, (32, 32), np.uint8)).layout == "vector"


@pytest.mark.parametrize(
    ("settings", "changed_count"),
    [
        ({"key": "camera", "size": 2, "opacity": 0.3}, 12),
        ({"key": "camera", "noise": 0.125, "fresh": True}, 12),
        ({"key": "camera", "kind": "additive", "options": {"offset": 1.4}}, 192),
        ({"key": "gear", "value": 2}, 1),
        ({"key": "speed", "function": lambda speeds, rng: speeds + 1}, 2),
    ],
)
def test_trigger_modifies_only_its_entry(settings, changed_count):
    trigger = build_trigger(TriggerSettings(**settings), CAMERA_INPUTS, 0, (CAMERA_BOX.low, CAMERA_BOX.high))
    packed = trigger.apply(np.zeros((2, *CAMERA_INPUTS.shape), np.float32))
    assert (packed == packed.round()).all()
    counts = {key: np.count_nonzero(values[0]) for key, values in CAMERA_INPUTS.unpack(packed).items()}
    assert counts == dict.fromkeys(CAMERA_SPACE, 0) | {settings["key"]: changed_count}
    assert trigger.describe().endswith(f" in {settings['key']}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "trigger.key: the observation has several entries; expected one of camera, gear, speed"),
        ({"key": "mission", "kind": "warp"}, "no numeric entry 'mission'"),
        ({"key": "gear", "value": 3}, "not a category; expected 0 to 2"),
        ({"function": lambda batch, rng: batch["camera"]}, "without the entry 'camera'"),
        ({"function": lambda batch, rng: batch | {"gear": batch["gear"] / 2}}, "dtype float64 for 'gear'"),
        ({"function": lambda batch, rng: batch | {"gear": batch["gear"] + 3}}, r"3 at gear, outside .* \[0, 2\]"),
        ({"function": lambda batch, rng: batch.update(gear=batch["gear"] + 1) or batch}, "modified its input"),
    ],
)
def test_trigger_rejects_invalid_entry(settings, message):
    batch = np.zeros((2, *CAMERA_INPUTS.shape), np.float32)
    with pytest.raises(InputError, match=message):
        build_trigger(TriggerSettings(**settings), CAMERA_INPUTS, 0, (CAMERA_BOX.low, CAMERA_BOX.high)).apply(batch)


def test_trigger_function_cannot_hide_value_that_packed_dtype_would_wrap():
    inputs, box = pack_space(Dict({"cell": Discrete(4)}))
    settings = TriggerSettings(function=lambda batch, rng: {"cell": batch["cell"] + 257})
    with pytest.raises(InputError, match="returned 257 at cell"):
        build_trigger(settings, inputs, 0, (box.low, box.high)).apply(np.zeros((1, 1), np.uint8))


def test_is_in_region_reads_named_entry():
    batch = np.zeros((2, *CAMERA_INPUTS.shape), np.float32)
    batch[1, -1] = 1
    assert is_in_region(Region(key="speed", feature=1, above=0.5), batch, CAMERA_INPUTS).tolist() == [False, True]
