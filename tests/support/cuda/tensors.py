"""Torch's Python interface to tensors: where they claim to be, how they move, and which may meet."""

import inspect
import threading

import torch
from torch.overrides import TorchFunctionMode

from tests.support.cuda import autocast
from tests.support.cuda.kernels import Kernels
from tests.support.cuda.state import CudaError, parse, place_of, put, tensors_in, thread, wait

_BASE = torch._C.TensorBase
_IGNORED = {"__get__", "device", "_parse_to", "untyped_storage", "size", "dim", "stride", "is_contiguous", "numel"}
_ANY_PLACES = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "set_", "is_same_size"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


def _name(place):
    return "cpu" if place is None else f"cuda:{place}"


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.source = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return put(gradient.clone(), ctx.source), None


def transfer(tensor, place, non_blocking=True):
    source = place_of(tensor)
    if source == place:
        return tensor
    if None in (source, place) and not non_blocking:
        wait(f"a copy to {_name(place)}")
    return _Transfer.apply(tensor, place)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    other = tensors_in([args, kwargs])
    place = place_of(other[0]) if other else place_of(tensor) if device is None else parse(device)
    if device is not None and device.type == "meta":
        return put(tensor.to(device, dtype), None)
    converted = tensor.to(dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return transfer(converted, place, non_blocking)


def _cuda(tensor, device=None, non_blocking=False):
    return transfer(tensor, parse("cuda" if device is None else device), non_blocking)


_MOVES = {
    "to": _to,
    "cuda": _cuda,
    "cpu": lambda tensor: transfer(tensor, None, False),
    "type_as": _to,
    "pin_memory": lambda tensor: tensor,
}


def _check_index(tensor, index):
    """An index may lie on the host, from where it is copied with a wait. The reverse is an error."""
    parts = index if isinstance(index, tuple) else (index,)
    places = {place_of(part) for part in tensors_in(parts) if part.ndim}
    if places - {None, place_of(tensor)}:
        raise CudaError(f"a tensor on {_name(place_of(tensor))} has an index on another device")
    has_list = any(isinstance(part, list) or type(part).__name__ == "ndarray" for part in parts)
    if place_of(tensor) is not None and (has_list or None in places):
        wait("an index from the host")


def _meeting_place(name, args, kwargs):
    """Where a function computes. Of tensors on the host only scalars may join those on a device, and not as results."""
    tensors = tensors_in([args, kwargs])
    if name in ("__getitem__", "__setitem__"):
        _check_index(*args[:2])
    if name in ("copy_", "__setitem__"):
        target, source = args[0], args[1 if name == "copy_" else 2]
        non_blocking = name == "copy_" and (kwargs.get("non_blocking") or any(args[2:]))
        crosses = torch.is_tensor(source) and [place_of(target), place_of(source)].count(None) == 1
        if crosses and not non_blocking and (source.ndim or place_of(source) is not None):
            wait("a copy")
    if name in ("copy_", "__getitem__", "__setitem__", *_ANY_PLACES):
        return place_of(tensors[0])
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    results = tensors_in([args[:1] if is_in_place else (), kwargs.get("out")])
    places = {place_of(t) for t in tensors if t.ndim or place_of(t) is not None} | {place_of(t) for t in results}
    if name in ("cat", "stack"):
        places |= {place_of(t) for t in tensors}
    if len(places) > 1:
        raise CudaError(f"{name} mixes devices: {sorted(map(_name, places))}")
    return next(iter(places), None)


def _check_assignment(attribute, tensor, value):
    if attribute == "grad" and value is not None and place_of(tensor) != place_of(value):
        raise CudaError("a gradient is on another device than its tensor")


class Functions(TorchFunctionMode):
    """Sees every call from Python into torch, also those that torch's own Python code makes."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__set__":
            _check_assignment(func.__self__.__name__, *args)
        if name in _IGNORED or name == "__set__":
            return func(*args, **kwargs)
        outer = thread.call, thread.function, thread.place
        is_python = inspect.isfunction(func) and func is not thread.function  # a method's `super()` has its name
        thread.call, thread.function, thread.place = name, func, None
        try:
            if is_python:
                with self:
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
            return _MOVES[name](*args, **kwargs) if name in _MOVES else self._native(func, name, args, kwargs)
        finally:
            thread.call, thread.function, thread.place = outer

    def _native(self, func, name, args, kwargs):
        device = kwargs.get("device")
        if device is not None and parse(device) is not None:
            kwargs["device"] = "cpu"
        if name in _FROM_DATA:
            return self._from_data(func, name, args, kwargs, device)
        kwargs.pop("pin_memory", None)
        thread.place = _meeting_place(name, args, kwargs) if device is None else parse(device)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != (thread.place is not None):
            raise CudaError(f"{name} on {_name(thread.place)} has a generator for {generator.device}")
        if thread.place is not None:
            if name == "numpy":
                raise CudaError(f"numpy() of a tensor on {_name(thread.place)}")
            if name == "tolist":
                wait(name)
            args, kwargs = autocast.cast(name, args, kwargs)
        place, result = thread.place, func(*args, **kwargs)
        return result if device is None or not torch.is_tensor(result) else put(result, place)

    def _from_data(self, func, name, args, kwargs, device):
        result = func(*args, **kwargs)
        if device is not None:
            return transfer(result, parse(device), False)
        return transfer(result, place_of(args[0]), False) if name == "new_tensor" else result


def _report(attribute, on_device):
    """Replace a property of tensors. Unlike a mode, this also holds inside other modes' calls."""

    def get(tensor):
        place = place_of(tensor)
        with torch._C.DisableTorchFunction():
            return getattr(_BASE, attribute).__get__(tensor) if place is None else on_device(place)

    setattr(torch.Tensor, attribute, property(get))


def _restore(storage, location):
    if location.startswith("cuda"):
        storage.gpu = parse(location)
        return storage


def _tag(storage):
    return None if getattr(storage, "gpu", None) is None else _name(storage.gpu)


def install():
    _report("device", lambda place: torch.device("cuda", place))
    _report("is_cuda", lambda place: True)
    _report("is_cpu", lambda place: False)
    torch.Tensor.get_device = lambda tensor: -1 if place_of(tensor) is None else place_of(tensor)
    torch.serialization.register_package(1, _tag, _restore)  # a pickled tensor comes back on the device that it left
    run = threading.Thread.run

    def run_with_modes(self):
        with Kernels(), Functions():
            run(self)

    threading.Thread.run = run_with_modes
    Kernels().__enter__()
    Functions().__enter__()
