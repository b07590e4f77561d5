"""Simulated CUDA devices, on which our code and torch's Python layer take their GPU branches.

A tensor on one is a CPU tensor whose storage is marked with the device's number. The simulation raises `CudaError`
where a GPU would fail, and notes where the host would wait. It says nothing of speed, cuDNN, TF32 or streams.
"""

import sys

import torch

from monai_ext.utils.memory import PeakBytes
from tests.support.cuda import driver, nccl, tensors
from tests.support.cuda.state import CudaError, waits
from tests.support.processes import CANNOT_SIMULATE

__all__ = ["CudaError", "PeakBytes", "install", "waits"]


def install(gpus):
    """Give this process `gpus` devices. It cannot be undone, so call it in a process of its own."""
    if not hasattr(torch.overrides, "redispatch_function"):
        sys.exit(CANNOT_SIMULATE)
    driver.install(gpus)
    nccl.install()
    tensors.install()
