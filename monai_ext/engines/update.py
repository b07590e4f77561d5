"""One optimizer step from one or more weighted backward passes, or no step if anything was not finite."""

from __future__ import annotations

import inspect
import itertools
import math
from typing import NamedTuple

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState

from monai_ext.engines.ddp import GradientWatch
from monai_ext.errors import SettingError
from monai_ext.runtime import World


def _read(*scalars: torch.Tensor) -> list[float]:
    """Bring scalars to the host, with one wait for the device."""
    on_device = [scalar.detach().as_subclass(torch.Tensor) for scalar in scalars if not scalar.is_cpu]
    values = iter(torch.stack(on_device).tolist() if on_device else ())
    return [scalar.item() if scalar.is_cpu else next(values) for scalar in scalars]


def refuse_closure(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that evaluates the loss itself, such as LBFGS. MONAI's step cannot run one either."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise SettingError(
            f"{type(optimizer).__name__} needs a closure, which the trainer's own step does not give. Pass an "
            "iteration_update that calls optimizer.step(closure), or use another optimizer."
        )


class Outcome(NamedTuple):
    """What the host knows of a micro-batch.

    Attributes:
        own_loss: over this rank's samples.
        mean_loss: over those of all ranks.
        culprit: "loss" or "gradient", if the window ended without an update because that was not finite.
    """

    own_loss: float
    mean_loss: float
    culprit: str | None = None


class Update:
    """Accumulates a window of micro-batches so that every sample in it, on every rank, has the same weight.

    For each micro-batch call `backward`, and then `go_on` or, for the window's last, `finish`. Only these two wait for
    the device, once each.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        world: World,
        max_norm: float | None,
        watch: GradientWatch | None = None,
    ) -> None:
        self._optimizer, self._world, self._max_norm, self._watch = optimizer, world, max_norm, watch
        self._averaged = {id(parameter) for parameter in (watch.parameters if watch else ())}
        world.broadcast_tensors(self._outside())
        self._layers = [layer for layer in network.modules() if layer._buffers]
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._planned = self._seen = 0.0
        self._loss, self._samples, self._all_samples = torch.zeros(()), 0, 0.0
        self._stand_ins: list[int] = []
        self._loss_is_finite = True

    @property
    def is_open(self) -> bool:
        """False for a run that continues in the middle of a window, as after an early stop."""
        return self._planned > 0

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _outside(self) -> list[torch.Tensor]:
        """The parameters that DDP leaves to us: those of a loss, say, and those that were frozen at the start."""
        return [parameter for parameter in self.parameters() if id(parameter) not in self._averaged]

    def begin(self, planned_samples: float, set_to_none: bool) -> None:
        """Open a window that is expected to hold this many samples over all ranks."""
        self._optimizer.zero_grad(set_to_none=set_to_none)
        self._planned, self._seen, self._loss_is_finite = planned_samples, 0.0, True
        # One NaN input would poison batch normalization's running statistics, whatever the optimizer does.
        self._buffers = [(buffer, buffer.clone()) for layer in self._layers for buffer in layer.buffers(recurse=False)]

    def backward(self, loss: torch.Tensor, samples: int, all_samples: float, scaler: GradScaler | None) -> None:
        """Add the gradient of this rank's mean loss over `samples`."""
        weight = samples * self._world.size / self._planned  # DDP divides by the number of ranks
        weighted = loss if weight == 1 else loss * weight
        scaled = weighted if scaler is None else scaler.scale(weighted)
        if self._watch is None:
            scaled.backward()
        else:
            self._stand_ins = self._watch.backward(scaled)
        self._loss, self._samples, self._all_samples = loss.detach(), samples, all_samples
        self._seen += all_samples

    def _agree_on_loss(self, own: float) -> Outcome:
        total, stand_ins = self._world.sum([own * self._samples, bool(self._stand_ins)])
        if self._watch is not None and stand_ins == self._world.size:
            # To an optimizer a gradient of zero is not the same as none: it would decay the weights.
            for number in set.intersection(*self._world.gather(set(self._stand_ins))):
                self._watch.parameters[number].grad = None
        self._loss_is_finite &= math.isfinite(total)
        return Outcome(own, total / self._all_samples)

    def go_on(self) -> Outcome:
        """Leave the window open."""
        return self._agree_on_loss(self._loss.item())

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

    def _true_norm(self, scaler: GradScaler | None) -> torch.Tensor:
        """Turn the gradients into those of the window's mean loss, and return their norm."""
        if self._world.size > 1:
            self._average(self._outside())
        overflows = [] if scaler is None else self._unscale(scaler)
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        if self._seen != self._planned:
            torch._foreach_mul_(gradients, self._planned / self._seen)
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        for overflow in overflows:
            norm = norm.masked_fill(overflow.to(norm.device).sum() > 0, math.inf)
        return norm

    def finish(self, scaler: GradScaler | None) -> Outcome:
        """Step the optimizer, or undo the window if that would do harm.

        All ranks hold the same gradients and the same mean loss by then, so all decide alike.
        """
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        norm = self._true_norm(scaler)
        self._planned = 0.0
        scale_on_device = [] if scaler is None or scaler._scale is None else [scaler._scale]
        own_loss, norm_value, *scale = _read(self._loss, norm, *scale_on_device)
        outcome = self._agree_on_loss(own_loss)
        if not self._loss_is_finite:
            if scaler is not None:
                scaler.update(scale[0])  # the scale is not at fault, and stays
            return self._undo(outcome, "loss")
        if math.isfinite(norm_value):
            if self._max_norm is not None:
                nn.utils.clip_grads_with_norm_(self.parameters(), self._max_norm, norm)
            self._optimizer.step()  # the scaler's own step would wait for the device, to learn what we know
        if scaler is not None:
            scaler.update()
        is_searching = scaler is not None and scale[0] > 1  # overflows are how a scaler finds its scale, and no fault
        return outcome if math.isfinite(norm_value) or is_searching else self._undo(outcome, "gradient")

    def _undo(self, outcome: Outcome, culprit: str) -> Outcome:
        for buffer, before in self._buffers:
            buffer.data.copy_(before)
        return outcome._replace(culprit=culprit)
