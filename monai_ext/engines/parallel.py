"""Putting a network on its devices, and DataParallel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(value: Any) -> Any:
    """Lay out a batch of 2D or 3D images, or a kernel, with its channels last in memory; pass on anything else."""
    if not isinstance(value, torch.Tensor) or value.ndim not in _CHANNELS_LAST:
        return value
    layout = _CHANNELS_LAST[value.ndim]
    if value.shape[1] == 1 and value.is_contiguous():  # torch would copy a whole scan to change one stride
        return value.as_strided(value.shape, torch.empty(value.shape, device="meta", memory_format=layout).stride())
    return value.to(memory_format=layout)


def place(network: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    """Move the network in place, so that an optimizer built earlier keeps its parameters."""
    network.to(device)
    if channels_last:
        for parameter in network.parameters():
            parameter.data = to_channels_last(parameter.data)
    return network


def _apply_in_callers_type(wrapper: nn.DataParallel, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
    """DataParallel's threads learn only that autocast is on, and would use fp16 in place of bf16."""
    kind = wrapper.src_device_obj.type
    dtype = torch.get_autocast_dtype(kind)
    enabled = torch.is_autocast_enabled(kind)
    calls: Any = [torch.autocast(kind, dtype, enabled)(replica.__call__) for replica in replicas]
    return type(wrapper).parallel_apply(wrapper, calls, inputs, kwargs)


def data_parallel(network: nn.Module, devices: Sequence[torch.device]) -> nn.Module:
    """Wrap the network if there are several devices and it has no wrapper. Without GPUs that passes calls through."""
    wrappers = [module for module in network.modules() if isinstance(module, nn.DataParallel)]
    if not wrappers and len(devices) > 1 and (devices[0].type == "cuda" or not torch.accelerator.is_available()):
        network = nn.DataParallel(network, device_ids=list(devices))
        wrappers = [network]
    for wrapper in wrappers:
        vars(wrapper)["parallel_apply"] = functools.partial(_apply_in_callers_type, wrapper)
    return network
