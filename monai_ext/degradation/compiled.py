"""Whether the compiled loops stand in for torch's operators. They need numba, and agree with those to rounding.

The headline ratios of docs/benchmarks.md rest on the loops, and its ratios without numba on the operators.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import warnings
from typing import Any

import numpy as np
import torch

from monai_ext.degradation.batches import Sizes


@functools.cache
def load() -> Any:
    """The module `loops`, or None without numba or under `NUMBA_DISABLE_JIT=1`. Forked workers inherit it."""
    if importlib.util.find_spec("numba") is None:
        return None
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return None
        return importlib.import_module("monai_ext.degradation.loops")
    except Exception as error:  # a numba for another NumPy, no folder for its cache, or a damaged file there
        warnings.warn(
            f"Degradation goes on without numba, which is slower: {error!r}. Upgrade numba, or set NUMBA_CACHE_DIR to "
            "an empty folder that you can write to. NUMBA_DISABLE_JIT=1 does without it in silence.",
            stacklevel=2,
        )
        return None


def loops_for(images: torch.Tensor, sizes: Sizes = None) -> Any:
    """The loops if they take this batch, which is then one whole float32 sample with channels on a CPU; or None."""
    is_plain = type(images) is torch.Tensor and not images.requires_grad and not torch.jit.is_tracing()
    if not (is_plain and images.is_cpu and images.dtype == torch.float32):
        return None
    is_one = images.ndim >= 4 and len(images) == 1 and images.numel() > 0
    is_whole = sizes is None or [tuple(size) for size in sizes] == [images.shape[-2:]]
    return load() if is_one and is_whole else None


def as_array(tensor: torch.Tensor, *shape: int) -> np.ndarray:
    """A contiguous array of this shape, on the tensor's memory if that is contiguous."""
    return np.ascontiguousarray(tensor.numpy()).reshape(shape)
