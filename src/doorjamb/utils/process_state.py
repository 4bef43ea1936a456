"""Isolation of a library call from the global state of its host process."""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from doorjamb.utils.devices import disable_autocast, use_torch_seed
from doorjamb.utils.threads import limit_torch_threads
from doorjamb.utils.user_modules import isolate_user_modules


@contextmanager
def isolate_process_state(seed: int = 0, threads: int | None = None, device: str = "cpu") -> Iterator[None]:
    """Run with the default state of PyTorch and NumPy and seeded global generators, then restore the host's state."""
    if device != "cpu" and torch.cuda.is_available():
        torch.cuda.init()  # the CUDA generators cannot be saved before this
    with (
        _preserve_environment_variables(),
        isolate_user_modules(),
        _use_torch_defaults(),
        _use_default_float32_precision(),
        limit_torch_threads(threads),
        np.errstate(all="warn", under="ignore"),
        use_global_seed(seed),
    ):
        yield


@contextmanager
def _preserve_environment_variables() -> Iterator[None]:
    previous = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous.items() - os.environ.items())


@contextmanager
def _use_torch_defaults() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            stack.enter_context(disable_autocast(torch.device(device_type)))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        for flag in ("deterministic", "benchmark"):  # Stable-Baselines3 sets them
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        if torch.get_default_device().type != "cpu":  # a device context slows down every operation
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _use_default_float32_precision() -> Iterator[None]:
    # The public getters resolve inherited values, and raise if the host has mixed the old and the new API.
    previous = torch.backends._get_fp32_precision_state()
    defaults = dict.fromkeys(previous, "none") | {"cuda.conv": "tf32", "cuda.rnn": "tf32"}
    torch.backends._set_fp32_precision_state(
        defaults | {"float32_matmul_precision": "highest", "cudnn_allow_tf32": True}
    )
    try:
        yield
    finally:
        torch.backends._set_fp32_precision_state(previous)


@contextmanager
def use_global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and restore their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    random.seed(seed)
    np.random.seed(seed)
    try:
        with use_torch_seed(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
