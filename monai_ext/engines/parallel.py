"""Putting a network on its devices and wrapping it for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_channels_last(value: Any) -> Any:
    """Lay out a batch of 2D or 3D images, or a kernel, with its channels last in memory; pass on anything else."""
    if isinstance(value, torch.Tensor) and value.ndim in _CHANNELS_LAST:
        return value.to(memory_format=_CHANNELS_LAST[value.ndim])
    return value


def place(network: nn.Module, device: torch.device, channels_last: bool) -> nn.Module:
    """Move the network in place, so that an optimizer built earlier keeps its parameters."""
    network.to(device)
    if channels_last:
        for parameter in network.parameters():
            parameter.data = to_channels_last(parameter.data)
    return network


def data_parallel(network: nn.Module, devices: Sequence[torch.device]) -> nn.Module:
    """Wrap the network if there are several devices. Without GPUs the wrapper passes calls through."""
    if len(devices) == 1 or (devices[0].type != "cuda" and torch.accelerator.is_available()):
        return network
    return nn.DataParallel(network, device_ids=list(devices))


class _TouchAll(nn.Module):
    """Stands in for a network, and gives each of its parameters a gradient."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self) -> torch.Tensor:
        return torch.stack([p.sum().float() for p in self.network.parameters() if p.requires_grad]).sum()


def _settle_buckets(wrapped: DistributedDataParallel) -> None:
    """Get DDP's one regrouping of its gradient buckets over with.

    The grouping decides the order in which three or more ranks' gradients are added. Left to itself DDP regroups
    after a process's first step, so the first step after a resume would round differently.
    """
    network = wrapped.module
    wrapped.module = _TouchAll(network)
    try:
        for _ in range(2):
            wrapped().backward()
    finally:
        wrapped.module = network
        network.zero_grad(set_to_none=True)


def distributed_data_parallel(
    network: nn.Module, device: torch.device, options: dict[str, Any] | None
) -> DistributedDataParallel:
    """Wrap the network for DDP, which also gives every rank the weights of rank 0."""
    options = {"device_ids": [device] if device.type == "cuda" else None, **(options or {})}
    wrapped = DistributedDataParallel(network, **options)
    sparse = any(getattr(module, "sparse", False) is True for module in network.modules())
    if not (wrapped.find_unused_parameters or wrapped.static_graph or sparse):  # the first never regroups
        _settle_buckets(wrapped)
    return wrapped
