"""One optimizer step from one or more weighted backward passes, or no step if anything was not finite."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import nn

from monai_ext.runtime import World


def _total_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Torch's `get_total_norm` without its sorting by device and type, which shows in a small network's step."""
    if not gradients:
        return torch.zeros(())
    norms = torch._foreach_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
    return torch.linalg.vector_norm(torch.stack(norms))


class Update:
    """Accumulates a window of micro-batches so that every sample in it, on every rank, has the same weight."""

    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer, world: World, max_norm: float | None):
        self._optimizer, self._world, self._max_norm = optimizer, world, max_norm
        inside = {id(parameter) for parameter in network.parameters()}
        # DDP knows only the network's parameters; those of a loss, say, are kept in step here.
        self._outside = [parameter for parameter in self.parameters() if id(parameter) not in inside]
        world.broadcast_tensors(self._outside)
        self._layers = [layer for layer in network.modules() if layer._buffers]
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._planned = self._seen = 0.0
        self._loss_is_finite = True

    @property
    def is_open(self) -> bool:
        """False for a run that continues in the middle of a window, as after an early stop."""
        return self._planned > 0

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def begin(self, planned_samples: float, set_to_none: bool) -> None:
        """Open a window that is expected to hold this many samples over all ranks."""
        self._optimizer.zero_grad(set_to_none=set_to_none)
        self._planned, self._seen, self._loss_is_finite = planned_samples, 0.0, True
        # One NaN input would poison batch normalisation's running statistics, whatever the optimizer does.
        self._buffers = [(buffer, buffer.clone()) for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def backward(
        self, loss: torch.Tensor, samples: int, all_samples: float, scaler: torch.amp.GradScaler | None
    ) -> float:
        """Add the gradient of this rank's mean loss over `samples`, and return the mean loss over all ranks."""
        weight = samples * self._world.size / self._planned  # DDP divides by the number of ranks
        weighted = loss if weight == 1 else loss * weight
        (weighted if scaler is None else scaler.scale(weighted)).backward()
        self._seen += all_samples
        mean = self._world.sum([loss.item() * samples])[0] / all_samples
        self._loss_is_finite &= math.isfinite(mean)
        return mean

    def finish(self, scaler: torch.amp.GradScaler | None) -> str | None:
        """Step the optimizer. If that would do harm, undo the window and return what was not finite.

        All ranks hold the same gradients and the same mean loss by now, so all decide alike.
        """
        planned, self._planned = self._planned, 0.0
        if not self._loss_is_finite:
            return self._undo("loss")
        for parameter in self._outside if self._world.size > 1 else ():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(self._world.size))
        if scaler is not None:
            scaler.unscale_(self._optimizer)
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        if self._seen != planned:
            torch._foreach_mul_(gradients, planned / self._seen)
        norm = _total_norm(gradients)
        if not math.isfinite(norm.item()):
            if scaler is None:
                return self._undo("gradient")
            searching = scaler.get_scale() > 1  # overflows are how a scaler finds its scale, and no fault
            scaler.update()
            return None if searching else self._undo("gradient")
        if self._max_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters(), self._max_norm, norm)
        if scaler is None:
            self._optimizer.step()
        else:
            scaler.step(self._optimizer)
            scaler.update()
        return None

    def _undo(self, culprit: str) -> str:
        for buffer, before in self._buffers:
            buffer.data.copy_(before)
        return culprit
