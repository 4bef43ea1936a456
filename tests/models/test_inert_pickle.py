import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from doorjamb.models.inert_pickle import decode_array, parse_pickle

PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda children: st.lists(children) | st.lists(children).map(tuple) | st.dictionaries(st.text(), children),
    max_leaves=10,
)


@given(PLAIN_DATA, st.integers(3, 5))
def test_parse_pickle_round_trips_plain_data(value, protocol):
    assert parse_pickle(pickle.dumps([value, value], protocol)) == [value, value]


@settings(max_examples=100)
@given(
    numpy_strategies.arrays(
        st.sampled_from(["<f4", ">f8", "u1", "i8", "?"]), numpy_strategies.array_shapes(min_dims=0, max_side=3)
    ),
    st.integers(3, 5),
    st.permutations(range(3)),
)
@example(np.arange(24).reshape(2, 3, 4), 5, [1, 2, 0])
def test_decode_array_round_trips_any_memory_layout(array, protocol, axes):
    array = array.transpose([axis for axis in axes if axis < array.ndim])
    np.testing.assert_array_equal(decode_array(parse_pickle(pickle.dumps(array, protocol))), array, strict=False)


def test_decode_array_rejects_object_dtype():
    with pytest.raises(ValueError, match="numeric"):
        decode_array(parse_pickle(pickle.dumps(np.array([None]))))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=3))
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parse_pickle_raises_only_value_error(changes):
    content = bytearray(pickle.dumps({"array": np.ones(3), "list": [1, {2}]}, 4))
    for index, byte in changes:
        content[index] = byte
    with suppress(ValueError):
        parse_pickle(bytes(content))
