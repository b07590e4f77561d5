"""One step of each optimizer from one or more weighted backward passes, or no step if anything was not finite."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.amp.grad_scaler import GradScaler

from monai_ext.engines.gradients import Gradients
from monai_ext.errors import SettingError
from monai_ext.runtime import World

LOSS = "loss"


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


def named_losses(result: Any, name: str = LOSS) -> dict[str, torch.Tensor]:
    """A loss function's result as scalars: the total under `name`, and then any terms under `<name>_<term>`."""
    if not isinstance(result, Mapping):
        return {name: result.mean()}
    terms = {f"{name}_{term}": value.mean().float() for term, value in result.items()}
    return {name: torch.stack(list(terms.values())).sum(), **terms}


class Outcome(NamedTuple):
    """What the host knows of a micro-batch.

    Attributes:
        is_finite: this rank's own losses are.
        losses: by name, the means over the samples of all ranks.
        culprit: "loss" or "gradient", if the window ended without an update because that was not finite.
    """

    is_finite: bool
    losses: dict[str, float]
    culprit: str | None = None


class Update:
    """Accumulates a window of micro-batches so that every sample in it, on every rank, has the same weight.

    For each micro-batch call `count`, `backward` for each member, and then `go_on` or, for the window's last, `finish`.
    Only these two wait for the device, once each. Either all members are updated, or none.

    Args:
        world: the ranks.
        members: the gradients of the trainer's network, and then those of its companions.
    """

    def __init__(self, world: World, members: Sequence[Gradients]) -> None:
        self._world = world
        self.members = list(members)
        self._planned = self._seen = 0.0
        self._samples = 0
        self._all_samples = 0.0
        self._losses: dict[str, torch.Tensor] = {}
        self._names: list[str] = []
        self._loss_is_finite = True

    @property
    def is_open(self) -> bool:
        """False for a run that continues in the middle of a window, as after an early stop."""
        return self._planned > 0

    def parameters(self) -> list[torch.Tensor]:
        """Those of the trainer's own optimizer."""
        return self.members[0].parameters()

    def begin(self, planned_samples: float, set_to_none: bool) -> None:
        """Open a window that is expected to hold this many samples over all ranks."""
        for number, member in enumerate(self.members):
            member.clear(set_to_none or number > 0)  # checkpoints say only of the first which gradients are zeros
        self._planned = planned_samples
        self._seen = 0.0
        self._loss_is_finite = True

    def count(self, samples: int, all_samples: float) -> None:
        """Start a micro-batch, of which this rank has `samples`."""
        self._samples = samples
        self._all_samples = all_samples
        self._losses = {}
        self._seen += all_samples

    @contextlib.contextmanager
    def only(self, number: int) -> Iterator[None]:
        """What is computed inside gives no gradient to the other members."""
        others = self.members[:number] + self.members[number + 1 :]
        frozen = [parameter for member in others for parameter in member.parameters() if parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def backward(self, number: int, losses: Mapping[str, torch.Tensor], scaler: GradScaler | None) -> None:
        """Give a member the gradient of the first of `losses`, which are means over this rank's samples."""
        loss = next(iter(losses.values()))
        weight = self._samples * self._world.size / self._planned  # DDP divides by the number of ranks
        weighted = loss if weight == 1 else loss * weight
        self.members[number].add(weighted if scaler is None else scaler.scale(weighted))
        if repeated := losses.keys() & self._losses.keys():
            raise SettingError(f"A companion and a term of the loss are both logged as {min(repeated)}. Rename one.")
        self._losses |= {name: value.detach() for name, value in losses.items()}

    def _check_names(self) -> None:
        """The ranks add up their losses by position."""
        names = list(self._losses)
        others = [self._names] if self._names else self._world.gather(names)
        if other := next((other for other in others if other != names), None):
            raise SettingError(f"The losses {names} are {other} in another step or rank. Give each term every time.")
        self._names = names

    def _agree_on_losses(self, own: Sequence[float]) -> Outcome:
        if self._world.size > 1:
            self._check_names()
        first = self.members[0]
        *totals, stand_ins = self._world.sum([*(loss * self._samples for loss in own), bool(first.stand_ins)])
        if stand_ins == self._world.size:
            first.drop_stand_ins()
        self._loss_is_finite &= math.isfinite(sum(totals))
        means = {name: total / self._all_samples for name, total in zip(self._losses, totals, strict=True)}
        return Outcome(math.isfinite(sum(own)), means)

    def go_on(self) -> Outcome:
        """Leave the window open."""
        return self._agree_on_losses(_read(*self._losses.values()))

    def finish(self, scaler: GradScaler | None) -> Outcome:
        """Step the optimizers, or undo the window if that would do harm.

        All ranks hold the same gradients and the same mean losses by then, so all decide alike.
        """
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        norms = [member.settle(scaler, self._planned / self._seen) for member in self.members]
        self._planned = 0.0
        scales = [] if scaler is None or scaler._scale is None else [scaler._scale]
        values = iter(_read(*self._losses.values(), *norms, *scales))
        outcome = self._agree_on_losses([next(values) for _ in self._losses])
        are_finite = math.isfinite(sum(next(values) for _ in norms))
        scale = next(values, 1.0)
        if not self._loss_is_finite:
            if scaler is not None:
                scaler.update(scale)  # the scale is not at fault, and stays
            return self._undo(outcome, "loss")
        if are_finite:
            for member, norm in zip(self.members, norms, strict=True):
                member.apply(norm)
        if scaler is not None:
            scaler.update()
        is_searching = scale > 1  # overflows are how a scaler finds its scale, and no fault
        return outcome if are_finite or is_searching else self._undo(outcome, "gradient")

    def _undo(self, outcome: Outcome, culprit: str) -> Outcome:
        for member in self.members:
            member.undo()
        return outcome._replace(culprit=culprit)
