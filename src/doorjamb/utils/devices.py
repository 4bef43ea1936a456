"""Device selection, mixed precision and seeding."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from doorjamb.exceptions import InputError


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} is not available to PyTorch. Use --device cpu.")
    return device


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware supports bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def enable_autocast(device: torch.device, enabled: bool = True, *, cache: bool = True) -> AbstractContextManager:
    if enabled and supports_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=cache)
    return nullcontext()


def disable_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch's global generators, and restore their states afterwards."""
    cuda_devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=cuda_devices):
        torch.default_generator.manual_seed(seed)
        if cuda_devices:  # before initialisation, this would replace the seed that the host has queued
            torch.cuda.manual_seed_all(seed)
        yield
