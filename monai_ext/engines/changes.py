"""State that has no `state_dict`, and is saved where it differs from that at the start of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from monai.transforms import Randomizable
from torch import nn


def _named(owners: Iterable[Any]) -> dict[str, Any]:
    """By a class and a count, so that adding one of another kind does not shift the names."""
    counts = Counter[str]()
    named = {}
    for owner in owners:
        kind = type(owner).__name__
        named[f"{kind}.{counts[kind]}"] = owner
        counts[kind] += 1
    return named


class Changes:
    """The values that have changed during a run. The others stay as the script has set them.

    Attributes:
        is_in_memory: this process has run already, so the values are right as they are.
    """

    def __init__(self) -> None:
        self._start = self._read()
        self.is_in_memory = False

    def _read(self) -> dict[str, Any]:
        raise NotImplementedError

    def _write(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._read().items() if value != self._start.get(key)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self.is_in_memory:
            return
        now = self._read()
        for key, value in (self._start | saved).items():
            if value != now.get(key):
                self._write(key, value)


class FrozenParameters(Changes):
    """Which parameters of the `networks` a handler has frozen or freed."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        self.parameters = [parameter for network in networks for parameter in network.parameters()]
        super().__init__()

    def _read(self) -> dict[str, Any]:
        return {str(number): parameter.requires_grad for number, parameter in enumerate(self.parameters)}

    def _write(self, key: str, value: Any) -> None:
        self.parameters[int(key)].requires_grad_(value)


class ChangedNumbers(Changes):
    """The numbers that a handler has changed, such as a loss's weight or a dropout's rate.

    Args:
        losses: all their numbers are watched.
        others: only their floats are. A whole number often describes a cache, which a new process lacks.
    """

    def __init__(self, losses: Sequence[Any], others: Iterable[Any]) -> None:
        self.owners = _named([*losses, *others])
        self._watched = set()
        for key, owner, value in self._numbers():
            if type(value) is float or any(owner is loss for loss in losses):
                self._watched.add(key)
        super().__init__()

    def _numbers(self) -> Iterator[tuple[str, Any, float]]:
        for owner_name, owner in self.owners.items():
            for name, value in vars(owner).items():
                if type(value) is int or isinstance(value, float | np.floating):
                    yield f"{owner_name}.{name}", owner, value if type(value) is int else float(value)

    def _read(self) -> dict[str, Any]:
        return {key: value for key, _, value in self._numbers() if type(value) is float or key in self._watched}

    def _write(self, key: str, value: Any) -> None:
        owner_name, _, name = key.rpartition(".")
        if owner_name in self.owners:
            vars(self.owners[owner_name])[name] = value


class UsedGenerators(Changes):
    """How far the generators of random `transforms` have got, where no loader reseeds them."""

    def __init__(self, transforms: Iterable[Randomizable]) -> None:
        self.transforms = _named(transforms)
        super().__init__()

    def _read(self) -> dict[str, Any]:
        states: dict[str, Any] = {name: transform.R.get_state() for name, transform in self.transforms.items()}
        return {name: [kind, np.asarray(key).tolist(), *rest] for name, (kind, key, *rest) in states.items()}

    def _write(self, key: str, value: Any) -> None:
        if key in self.transforms:
            self.transforms[key].R.set_state(tuple(value))
