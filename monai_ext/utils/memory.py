"""Memory: counting a device's on `meta`, where tensors of any size cost nothing, and reusing the host's."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GB = 2**30
_TRIM_THRESHOLD = -1  # glibc's numbers for these options
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_USUAL_MMAP_MAX = 2**16
_LONG_SECONDS = 5  # after work that long, giving memory back and getting it again costs little


def _storages(value: Any) -> set[Any]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.is_meta}


class PeakBytes(TorchDispatchMode):
    """Notes the most bytes that the `meta` tensors made inside it hold at once. A kernel's workspace is not seen.

    Torch's Python layer treats `meta` as it does any device that is not the CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive = weakref.WeakKeyDictionary[Any, int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages([args, kwargs]):
            self._alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


def total_bytes(device: torch.device) -> int | None:
    """Of a CUDA device; None for any other."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def free_bytes(device: torch.device) -> int | None:
    """What this process can still allocate on a CUDA device, with what torch keeps for reuse; None for any other."""
    if device.type != "cuda":
        return None
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept


def host_bytes() -> int | None:
    """Of the machine's main memory; None on Windows."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def _call_glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)


def keep_freed_memory() -> None:
    """Have glibc keep up to 512 MB for reuse. Getting fresh pages for every tensor costs a CPU's step a tenth more."""
    _call_glibc("mallopt", _TRIM_THRESHOLD, 2**29)
    _call_glibc("mallopt", _MMAP_THRESHOLD, 2**25)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Inside it, glibc keeps freed blocks of any size. For large tensors, fresh pages can take half of the time."""
    start = time.monotonic()
    _call_glibc("mallopt", _TRIM_THRESHOLD, -1)
    _call_glibc("mallopt", _MMAP_MAX, 0)
    try:
        yield
    finally:
        _call_glibc("mallopt", _MMAP_MAX, _USUAL_MMAP_MAX)
        keep_freed_memory()
        if time.monotonic() - start > _LONG_SECONDS:
            _call_glibc("malloc_trim", 0)
