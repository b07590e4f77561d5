"""NCCL, played by gloo, which takes much that NCCL refuses."""

import functools
import inspect

import torch
import torch.distributed as dist

from tests.support.cuda.state import CudaError, place_of, tensors_in

_COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "send",
    "recv",
)
_COLLECTIVES += ("all_gather", "all_gather_into_tensor", "all_gather_single")
_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_NO_SUCH_TYPE = (torch.int16, torch.uint16)
_groups = {}  # those that play NCCL, and whether their ranks' devices have been compared


def _check(name, tensors, group):
    group = group or dist.group.WORLD
    if group not in _groups:
        return
    for tensor in tensors:
        if place_of(tensor) is None or tensor.is_sparse:
            raise CudaError(f"NCCL's {name} takes only dense CUDA tensors")
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _LAYOUTS):
            raise CudaError(f"NCCL's {name} takes only contiguous tensors")
        if tensor.dtype in _NO_SUCH_TYPE:
            raise CudaError(f"NCCL's {name} takes no {tensor.dtype}")
    if not _groups[group]:
        _groups[group], places = True, [None] * group.size()
        dist.all_gather_object(places, place_of(tensors[0]), group)
        if len(set(places)) < len(places):
            raise CudaError(f"NCCL needs a GPU for each rank, and they are on {places}")


def _guarded(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        _check(function.__name__, tensors_in(given), given.get("group"))
        return function(*args, **kwargs)

    return call


def install():
    init, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend
    verify = dist._verify_params_across_processes

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        init("gloo", *args, **kwargs)
        if backend == "nccl":
            _groups[dist.group.WORLD] = False

    def new_group_like(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo", **kwargs)
        if (backend or dist.get_backend()) == "nccl":
            _groups[group] = False
        return group

    def verify_parameters(group, parameters, *args):  # DDP's first collective, which it makes in C++
        _check("DistributedDataParallel", [parameters[0].detach().contiguous()], group)
        return verify(group, parameters, *args)

    vars(dist).update(
        {name: _guarded(getattr(dist, name)) for name in _COLLECTIVES},
        is_nccl_available=lambda: True,
        init_process_group=init_process_group,
        new_group=new_group_like,
        get_backend=lambda group=None: "nccl" if (group or dist.group.WORLD) in _groups else get_backend(group),
        _verify_params_across_processes=verify_parameters,
    )
