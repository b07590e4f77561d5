"""Where each tensor is, and what the simulated machine has seen. A place is a GPU's number, or None for the host."""

import math
import os
import threading
import traceback
from pathlib import Path

import torch

waits = []  # the source line behind each time that the host waited for a device
generators = []  # each device's default one
# The bytes beyond which memory runs out: of one new tensor, and of a convolution's input, for which cuDNN needs room.
limits = {"tensor": math.inf, "convolution": math.inf}
_owner = []  # the process that has used CUDA


class CudaError(RuntimeError):
    """A real GPU would fail here, or give results that cannot be repeated."""


class _Thread(threading.local):
    current = 0  # as chosen by torch.cuda.set_device
    function = None  # the torch function that is running
    call = None  # its name
    place = None  # where that function computes
    may_wait = True  # as chosen by torch.cuda.set_sync_debug_mode


thread = _Thread()


def use(index):
    """Check that this process can use the device."""
    if not 0 <= index < len(generators):
        raise CudaError(f"invalid device ordinal {index}")
    if not _owner:
        _owner.append(os.getpid())
    if _owner != [os.getpid()]:
        raise CudaError("CUDA cannot be used in a forked process")
    return index


def parse(device):
    """The place that a `device` argument names."""
    if isinstance(device, int):
        return use(device)
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return use(thread.current if device.index is None else device.index)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor._values().untyped_storage()


def place_of(tensor):
    return getattr(_storage(tensor), "gpu", None)


def put(tensor, place):
    _storage(tensor).gpu = place
    return tensor


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def wait(why):
    """Note that the host waits for the device's queue."""
    if not thread.may_wait:
        raise CudaError(f"{why} waits for the device")
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if not {"torch", "cuda"} & {*path.parts[-4:-1]} and path.name != "meta_tensor.py":
            return waits.append(f"{why} at {path.name}:{line}")
