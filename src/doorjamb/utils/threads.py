"""Thread counts. Importing this module does not import PyTorch."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache


def get_thread_count() -> int:
    """Return PyTorch's thread count, or 1 before it is imported."""
    return torch.get_num_threads() if (torch := sys.modules.get("torch")) else 1


@contextmanager
def limit_torch_threads(count: int | None) -> Iterator[None]:
    """Set PyTorch's thread count (None keeps it), and restore the previous count afterwards."""
    import torch

    previous_count = torch.get_num_threads()
    if count and count != previous_count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch.get_num_threads() != previous_count:  # user code may have changed it too
            torch.set_num_threads(previous_count)


def pause_openmp_threads() -> None:
    """Stop PyTorch's idle OpenMP threads, which spin for milliseconds on cores that an emulator needs."""
    if "torch" in sys.modules and (pause := find_c_function("omp_pause_resource_all")):
        pause(1)  # omp_pause_soft


@cache
def find_c_function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
