"""The gradients of one network and its optimizer over a window of micro-batches."""

from __future__ import annotations

import itertools
import math

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState

from monai_ext.engines.ddp import GradientWatch
from monai_ext.runtime import World


class Gradients:
    """Gathers, averages and applies the gradients of one optimizer. None of it waits for the device.

    Args:
        network: whose buffers are put back when an update is undone.
        optimizer: its parameters may reach beyond the network.
        world: the ranks.
        max_norm: clip to this total norm.
        watch: of the DDP wrapper, if the network has one. Parameters outside of it are averaged here.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        world: World,
        max_norm: float | None,
        watch: GradientWatch | None = None,
    ) -> None:
        self._optimizer = optimizer
        self._world = world
        self._max_norm = max_norm
        self._watch = watch
        self._averaged = {id(parameter) for parameter in (watch.parameters if watch else ())}
        world.broadcast_tensors(self._outside())
        self._layers = [layer for layer in network.modules() if layer._buffers]
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.stand_ins: list[int] = []

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _outside(self) -> list[torch.Tensor]:
        """The parameters that DDP leaves to us: those of a loss, say, and those that were frozen at the start."""
        return [parameter for parameter in self.parameters() if id(parameter) not in self._averaged]

    def clear(self, set_to_none: bool) -> None:
        self._optimizer.zero_grad(set_to_none=set_to_none)
        # One NaN input would poison batch normalization's running statistics, whatever the optimizer does.
        self._buffers = [(buffer, buffer.clone()) for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def add(self, loss: torch.Tensor) -> None:
        if self._watch is None:
            loss.backward()
        else:
            self.stand_ins = self._watch.backward(loss)

    def drop_stand_ins(self) -> None:
        """Of parameters that no rank has used. To an optimizer a zero is not the same as none: it decays weights."""
        assert self._watch is not None
        for number in set.intersection(*self._world.gather(set(self.stand_ins))):
            self._watch.parameters[number].grad = None

    def _average(self, parameters: list[torch.Tensor]) -> None:
        """Average the gradients over the ranks, of which only some may have one."""
        counts = self._world.sum([parameter.grad is not None for parameter in parameters]) if parameters else []
        for parameter in itertools.compress(parameters, counts):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._world.sum_tensors([parameter.grad.div_(self._world.size)])

    def _unscale(self, scaler: GradScaler) -> list[torch.Tensor]:
        """If a handler has unscaled already, its clipping may hide an overflow. Return the scaler's flags then."""
        state = scaler._per_optimizer_states[id(self._optimizer)]
        if state["stage"] is OptState.READY:
            scaler.unscale_(self._optimizer)
            return []
        flags = list(state["found_inf_per_device"].values())
        self._world.sum_tensors(flags)
        return flags

    def settle(self, scaler: GradScaler | None, factor: float) -> torch.Tensor:
        """Make the gradients alike on all ranks, unscaled and `factor` times as large. Return their norm."""
        if self._world.size > 1:
            self._average(self._outside())
        overflows = [] if scaler is None else self._unscale(scaler)
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        if factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        for overflow in overflows:
            norm = norm.masked_fill(overflow.to(norm.device).sum() > 0, math.inf)
        return norm

    def apply(self, norm: torch.Tensor) -> None:
        if self._max_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters(), self._max_norm, norm)
        self._optimizer.step()  # the scaler's own step would wait for the device, to learn what we know

    def undo(self) -> None:
        for buffer, before in self._buffers:
            buffer.data.copy_(before)
