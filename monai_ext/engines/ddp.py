"""DistributedDataParallel, made to train whatever one process trains, and to resume exactly."""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monai_ext.engines.sync_norm import has_sync_batch_norm
from monai_ext.errors import SettingError, causes
from monai_ext.runtime import DEFAULT_TIMEOUT

_MISSING_GRADIENT = "Expected to have finished reduction in the prior iteration"


class _TouchAll(nn.Module):
    """Stands in for a network, and gives each of its parameters a gradient."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, _unused: None) -> torch.Tensor:  # on a GPU, DDP cannot be called without an input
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
            wrapped(None).backward()
    finally:
        wrapped.module = network
        network.zero_grad(set_to_none=True)


def _awaits_every_gradient(wrapped: DistributedDataParallel) -> bool:
    """Whether each backward pass must give each parameter a dense gradient."""
    sparse = any(getattr(module, "sparse", False) is True for module in wrapped.modules())
    return not (wrapped.find_unused_parameters or wrapped.static_graph or sparse)


def distributed_data_parallel(
    network: nn.Module, device: torch.device, options: dict[str, Any] | None, timeout: float = DEFAULT_TIMEOUT
) -> DistributedDataParallel:
    """Wrap the network for DDP, which also gives every rank the weights of rank 0."""
    options = {"device_ids": [device] if device.type == "cuda" else None, **(options or {})}
    if has_sync_batch_norm(network) and not {"process_group", "device_mesh"} & set(options):
        # A rank that leaves out a head sends its gradients later, so the two kinds of collective come in another order.
        options["process_group"] = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
    wrapped = DistributedDataParallel(network, **options)
    if _awaits_every_gradient(wrapped):
        _settle_buckets(wrapped)
    return wrapped


class GradientWatch:
    """Sees each gradient on its way to DDP, and stands in for those that a backward pass does not give.

    Unlike `find_unused_parameters`, it need not be known beforehand that the network has an unused part.

    Attributes:
        parameters: those whose gradients DDP averages.
    """

    def __init__(self, wrapped: DistributedDataParallel) -> None:
        self._wrapped = wrapped
        self.parameters = [parameter for parameter in wrapped.parameters() if parameter.requires_grad]
        self._arrived: set[int] = set()
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in self.parameters]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch for the length of a run. Torch's own error about a missing gradient gets its fix added."""
        with contextlib.ExitStack() as stack:
            for number, node in enumerate(self._nodes):
                stack.enter_context(node.register_prehook(functools.partial(self._note, number)))
            try:
                yield
            except RuntimeError as error:
                if not any(_MISSING_GRADIENT in str(cause) for cause in causes(error)):
                    raise
                raise SettingError(
                    "A step gave some of the network's parameters no gradient, and DDP waits for all. Freeze the "
                    "unused part, or give the trainer ddp_kwargs={'find_unused_parameters': True}."
                ) from error

    def _note(self, number: int, gradients: tuple[torch.Tensor | None]) -> tuple[torch.Tensor] | None:
        self._arrived.add(number)
        parameter = self.parameters[number]
        (gradient,) = gradients
        if gradient is None or gradient.is_sparse or 1 not in gradient.shape or gradient.stride() == parameter.stride():
            return None
        # Along an axis of length one any stride is right, so autograd keeps the kernel's. DDP warns of the difference.
        return (torch.empty_like(parameter).copy_(gradient),)

    def backward(self, loss: torch.Tensor) -> list[int]:
        """Run a backward pass that DDP can finish, and return the parameters whose gradient is only a stand-in."""
        self._arrived.clear()
        loss.backward()
        if len(self._arrived) == len(self.parameters) or not self._wrapped.require_backward_grad_sync:
            return []
        if not _awaits_every_gradient(self._wrapped):
            return []
        missed = {n: parameter for n, parameter in enumerate(self.parameters) if n not in self._arrived}
        stand_ins = [number for number, parameter in missed.items() if parameter.grad is None]
        frozen = [parameter for parameter in missed.values() if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        torch.autograd.backward([*missed.values()], [torch.zeros_like(parameter) for parameter in missed.values()])
        for parameter in frozen:
            parameter.requires_grad_(False)
        return stand_ins
