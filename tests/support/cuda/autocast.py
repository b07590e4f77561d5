"""CUDA's autocast rules, which differ from the CPU's. The lists are read from the header that torch ships."""

import functools
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from tests.support.cuda.state import CudaError, place_of, tensors_in

_BUILT_ON_FLOAT32 = {"cross_entropy_loss", "nll_loss_nd", "norm"}  # their inner calls, in C++, are on the lists


@functools.cache
def _listed(rule):
    header = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
    block = header.read_text().split(f"#define AT_FORALL_{rule}(_)")[1].split("\n\n")[0]
    return set(re.findall(r"\b_\((\w+)", block))


def _is_eligible(tensor):
    return place_of(tensor) is not None and tensor.is_floating_point() and tensor.dtype != torch.float64


def _runs_in_float32(name, tensors):
    if name in _listed("PROMOTE"):
        return any(tensor.dtype == torch.float32 for tensor in tensors)
    return name in _listed("FP32") | _listed("FP32_SET_OPT_DTYPE") | _BUILT_ON_FLOAT32


def cast(name, args, kwargs):
    """A function's arguments, in the types in which it runs."""
    if not torch.is_autocast_enabled("cuda") or "out" in kwargs:
        return args, kwargs
    if name == "binary_cross_entropy":
        raise CudaError("binary_cross_entropy is unsafe to autocast")
    if name in _listed("LOWER_PRECISION_FP"):
        dtype = torch.get_autocast_dtype("cuda")
    elif _runs_in_float32(name, tensors_in([args, kwargs])):
        dtype = torch.float32
    else:
        return args, kwargs
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if _is_eligible(t) else t, (args, kwargs))
