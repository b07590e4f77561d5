"""Batch normalization with statistics over all ranks. Torch's own works on GPUs only."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.forward(ctx, gradient)


class _HostSyncBatchNorm(_BatchNorm):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        """Any number of spatial axes will do."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        x = input.float()
        axes = [0, *range(2, x.ndim)]
        shape = (1, -1, *[1] * (x.ndim - 2))
        count = x.new_tensor([x.numel() // x.shape[1]])
        sums = _SumOverRanks.apply(torch.cat([x.sum(axes), count]))
        mean = sums[:-1] / sums[-1]
        total = sums[-1].detach()
        x = x - mean.view(shape)
        variance = _SumOverRanks.apply(x.square().sum(axes)) / total
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach(), momentum)
            self.running_var.lerp_(variance.detach() * total / (total - 1), momentum)
        x = x * (variance + self.eps).rsqrt().view(shape)
        return (x * self.weight.view(shape) + self.bias.view(shape) if self.affine else x).to(input.dtype)


def has_sync_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, nn.SyncBatchNorm | _HostSyncBatchNorm) for module in network.modules())


def synchronize_batch_norm(network: nn.Module, device: torch.device) -> nn.Module:
    """Convert the network's batch normalization in place; its parameters and state dict keys stay the same."""
    if device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(network)
    for module in network.modules():
        is_plain = type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        if is_plain or getattr(module, "is_plain_batch_norm", False):
            module.__class__ = _HostSyncBatchNorm
    return network
