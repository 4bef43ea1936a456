import os
import random
import sys

import numpy as np
import pytest
import torch

from doorjamb.utils.process_state import isolate_process_state


def capture_state():
    return (
        dict(os.environ),
        list(sys.path),
        list(sys.meta_path),
        random.getstate(),
        repr(np.random.get_state(legacy=False)),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision,
    )


def draw_numbers():
    return random.random(), np.random.random(), torch.rand(1).item()


def test_isolate_process_state_restores_state_after_exception(monkeypatch):
    monkeypatch.setenv("DOORJAMB_TEST_EXISTING", "host")
    expected = capture_state()
    with pytest.raises(KeyError), isolate_process_state():
        os.environ.update(DOORJAMB_TEST_EXISTING="changed", DOORJAMB_TEST_NEW="added")
        sys.path.insert(0, "added")
        draw_numbers()
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        raise KeyError
    assert capture_state() == expected


@pytest.mark.parametrize("api", ["old", "new"])
def test_isolate_process_state_uses_full_precision(api):
    with isolate_process_state():  # undoes the host's setting after the test
        if api == "old":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.fp32_precision = "tf32"
        expected = capture_state()
        with isolate_process_state():
            assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
        assert capture_state() == expected


def test_isolate_process_state_seeds_global_generators():
    samples = []
    for seed in (1, 1, 2):
        draw_numbers()
        with isolate_process_state(seed):
            samples.append(draw_numbers())
    assert samples[0] == samples[1] and not set(samples[0]) & set(samples[2])
