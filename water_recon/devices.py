"""The choice of device, precision and allocator, for inference and training alike."""

import ctypes
import platform

import torch

from water_core.errors import BathyfactoError


def select_device(device: str | torch.device | None = None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BathyfactoError("`device`", f"{device} is not available", "give cpu, or cuda:0") from error


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def retain_freed_memory() -> None:
    """glibc returns each layer's tensors to the kernel, and the page faults can cost more than the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)
