"""The number of runs that the memory of this machine's GPUs holds."""

from collections.abc import Iterable

import torch

from doorjamb.utils.devices import resolve_device


def compute_gpu_capacity(device_names: Iterable[str], gib_per_run: float) -> int | None:
    """Return the number of runs, at least 1, that fit on the fullest GPU in `device_names`; None if there is none."""
    devices = {device for name in set(device_names) if (device := resolve_device(name)).type == "cuda"}
    if not devices:
        return None
    free_bytes = min(torch.cuda.mem_get_info(device)[0] for device in devices)
    return max(1, int(free_bytes / (gib_per_run * 2**30)))


def is_gpu_memory_error(message: str | None) -> bool:
    """Match the errors of PyTorch's allocator, and those of creating a CUDA context or a cuBLAS or cuDNN handle."""
    markers = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return message is not None and any(marker in message for marker in markers)
