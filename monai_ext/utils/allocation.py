"""Recognizing a failed allocation, which each library reports in a way of its own."""

from __future__ import annotations

import errno
import re

import torch

from monai_ext.errors import causes

_PHRASES = (
    r"(can't|cannot|unable to|failed to) allocate",  # torch on a CPU, shared memory, ITK
    r"out of memory|not enough memory|bad_alloc",
    r"CU[A-Z]+_STATUS_\w*ALLOC(ATION)?_FAILED",
    r"unable to find (a valid cuDNN algorithm|an engine to execute)",  # none of them had room for its workspace
    r"could not create a (primitive|memory)$",  # oneDNN
)
_NO_MEMORY = re.compile("|".join(_PHRASES), re.IGNORECASE)


def _is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or one that it was raised from, says that the host or a device had no memory left."""
    return any(map(_is_failed_allocation, causes(error)))
