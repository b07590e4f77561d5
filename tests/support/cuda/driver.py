"""What `torch.cuda` and `torch.accelerator` say of the machine, and DataParallel's copies between devices."""

import contextlib
import types

import torch
from torch.nn.parallel import comm

from tests.support.cuda import sync_norm
from tests.support.cuda.state import generators, parse, thread, wait
from tests.support.cuda.tensors import transfer

_MEMORY = 16 * 2**30


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        generator.claimed = torch.device(device)
        return generator

    @property
    def device(self):
        return self.claimed


class _Stream(contextlib.nullcontext):
    def is_capturing(self):
        return False


def _set_device(device):
    thread.current = parse(device)


@contextlib.contextmanager
def _on_device(device):
    before = thread.current
    _set_device(device)
    try:
        yield
    finally:
        thread.current = before


def _set_sync_debug_mode(mode):
    thread.may_wait = mode != "error"


def _properties(device=None):
    index = parse("cuda" if device is None else device)
    sizes = {"total_memory": _MEMORY, "multi_processor_count": 1, "major": 8, "minor": 0}
    return types.SimpleNamespace(name="Simulated GPU", uuid=f"simulated-{index}", **sizes)


def _group(lists, with_indices=False, *, group=torch._C._group_tensors_by_device_and_dtype):
    groups = group(lists, with_indices)
    return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups.items()}


def _broadcast(tensors, devices, *_):
    return [[transfer(tensor, parse(device)) for tensor in tensors] for device in devices]


def _scatter(tensor, devices, sizes, dim, streams):
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(transfer(chunk, parse(device)) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors, dim, destination):
    return torch.cat([transfer(tensor, None if destination == -1 else parse(destination)) for tensor in tensors], dim)


def _add_up(copies, destination):
    return tuple(sum(transfer(t, parse(destination)) for t in column) for column in zip(*copies, strict=True))


def install(gpus):
    generators[:] = [torch.Generator() for _ in range(gpus)]
    for generator in generators:
        generator.seed()  # so that draws which nobody seeds differ between runs
    both = {
        "is_available": lambda: True,
        "device_count": lambda: gpus,
        "synchronize": lambda device=None: wait("synchronize"),
        "current_stream": lambda device=None: _Stream(),
    }
    vars(torch.cuda).update(
        both,
        is_initialized=lambda: True,
        current_device=lambda: thread.current,
        set_device=_set_device,
        default_generators=tuple(generators),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_device_properties=_properties,
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        memory_reserved=lambda device=None: 0,
        memory_allocated=lambda device=None: 0,
        is_bf16_supported=lambda **_: True,
        is_current_stream_capturing=lambda: False,
        set_sync_debug_mode=_set_sync_debug_mode,
        empty_cache=lambda: None,
    )
    vars(torch.accelerator).update(
        both,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=lambda: thread.current,
        set_device_index=_set_device,
        device_index=_on_device,
    )
    vars(comm).update(broadcast_coalesced=_broadcast, scatter=_scatter, gather=_gather, reduce_add_coalesced=_add_up)
    vars(torch).update({name: item for name, item in vars(sync_norm).items() if name.startswith("batch_norm")})
    torch.Generator = _Generator
    torch._C._group_tensors_by_device_and_dtype = _group
