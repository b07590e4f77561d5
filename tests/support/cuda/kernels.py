"""Operators on a simulated device, in forward and backward passes alike."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support.cuda.state import CudaError, generators, limits, place_of, put, tensors_in, thread, wait

# As listed by torch.use_deterministic_algorithms.
_NO_DETERMINISTIC_FORM = {
    *(f"{name}_backward" for name in ("avg_pool3d", "adaptive_max_pool2d", "_ctc_loss")),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")),
    *(f"reflection_pad{axes}d_backward" for axes in (1, 2, 3)),
    *(f"{name}{axes}d_backward" for name in ("_adaptive_avg_pool", "fractional_max_pool") for axes in (2, 3)),
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward", "max_unpool2d", "max_unpool3d", "put_", "histc"),
}
_SOMETIMES_NONDETERMINISTIC = {
    "nll_loss2d_forward": lambda scores, target, weight, reduction, *_: reduction != 0,
    "cumsum": lambda values, *_: values.is_floating_point() or values.is_complex(),
    "bincount": lambda values, weights=None, *_: weights is not None,
    "median": lambda values, *axis: bool(axis),
    "scatter_reduce": lambda *args: "prod" in args[4:],
}
# The host needs a value to go on, or to know the result's shape.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_linalg_check_errors"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
_ON_TENSOR_CORES = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
_HALF = (torch.float16, torch.bfloat16)


def _waits(name, args, kwargs):
    if thread.call == "one_hot":  # which checks its values on a CPU only
        return False
    if name in ("index", "index_put_", "index_put"):
        is_fill = name != "index" and args[2].ndim == 0
        return not is_fill and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _check_libraries(name, args):
    """Fail as Triton does without a compiler, as cuDNN does without room, and where torch 2.9 would not use cuDNN."""
    if name == "bmm" and args[0].shape[2] == 1:
        raise CudaError("a bmm that is an outer product needs a C compiler at run time")
    if name != "convolution":
        return
    if args[0].nbytes > limits["convolution"]:
        raise RuntimeError("GET was unable to find an engine to execute this computation")
    if args[0].ndim == 5 and args[0].dtype in _HALF and torch.__version__.startswith("2.9."):
        raise CudaError("torch 2.9 keeps 3D convolutions in half precision from cuDNN")


def _with_float32_sums(func, args, kwargs):
    """Round only the result, as tensor cores do. A CPU's own half-precision kernels are also very slow."""
    dtype = tensors_in(args)[0].dtype
    if dtype not in _HALF:
        return func(*args, **kwargs)
    if other := [tensor.dtype for tensor in tensors_in(args) if tensor.dtype != dtype]:
        raise CudaError(f"{func} mixes {dtype} and {other[0]}")
    result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)


@contextlib.contextmanager
def _drawing_from(generator):
    host = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)


class Kernels(TorchDispatchMode):
    """Puts each result where its inputs are, or, if it has none, where the running function computes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, func.__name__.split(".")[0], args, kwargs or {})

    def _run(self, func, name, args, kwargs):
        inputs = tensors_in([args, kwargs])
        if inputs:
            place = next((place for place in map(place_of, inputs) if place is not None), None)
            if thread.call == "backward":
                thread.place = place
        else:
            place = thread.place
        if place is None or name == "copy_" or func.namespace != "aten":
            return func(*args, **kwargs)
        is_unsure = name in _NO_DETERMINISTIC_FORM or _SOMETIMES_NONDETERMINISTIC.get(name, lambda *_: False)(*args)
        if is_unsure and torch.are_deterministic_algorithms_enabled():
            raise CudaError(f"{name} has no deterministic form on CUDA")
        _check_libraries(name, args)
        if _waits(name, args, kwargs):
            wait(name)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        with _drawing_from(generators[place]) if is_random else contextlib.nullcontext():
            result = _with_float32_sums(func, args, kwargs) if name in _ON_TENSOR_CORES else func(*args, **kwargs)
        for tensor in tensors_in(result):
            if place_of(tensor) is None:
                if tensor.nbytes > limits["tensor"]:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {tensor.nbytes} bytes")
                put(tensor, place)
        return result
