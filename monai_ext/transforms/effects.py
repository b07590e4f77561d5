"""Degradation transforms made of effects from a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from typing import Any, ClassVar

import numpy as np

from monai_ext.degradation.effects import Effect
from monai_ext.errors import SettingError
from monai_ext.transforms.arguments import effect_transform
from monai_ext.transforms.degradation import RandDegradationd
from monai_ext.utils import settings


@effect_transform()
class RandEffectsd(RandDegradationd):
    """A chain of effects, each of which comes with its own chance.

    Args:
        effect_prob: the chance of each effect, from 0 to 1, or a dictionary of chances by name, in which a missing one
            is 0. By default 0.5 in a chain, and 1 for a single effect.
        effects: the names of the effects to use, or a dictionary from name to settings; by default all.
        severity: 1 to 5, which fixes each effect's first setting. Without it each setting is drawn for each sample:
            a single value is fixed, a pair of numbers is a uniform range, and a list of options is chosen from.
    """

    table: ClassVar[Mapping[str, Effect]]
    effect: ClassVar[str | None]

    effect_prob: float | Mapping[str, float] | None = field(default=None, kw_only=False)
    effects: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None
    severity: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self._chain_settings() if self.effect is None else self._single_settings(self.effect)
        self.settings = {
            name: self.table[name].configure(given[name], self.severity) for name in self.table if name in given
        }
        chances = self.effect_prob
        if chances is None:
            chances = 0.5 if self.effect is None else 1
        if not isinstance(chances, Mapping):
            chances = dict.fromkeys(given, chances)
        self.effect_prob = {
            settings.choice("An effect in effect_prob", name, given): settings.number("effect_prob", chance, 0, 1)
            for name, chance in chances.items()
        }

    def _chain_settings(self) -> dict[str, Mapping[str, Any]]:
        effects = self.effects
        if not isinstance(effects, Mapping):
            effects = {name: {} for name in (self.table if effects is None else np.atleast_1d(effects).tolist())}
        given = {settings.choice("An effect", name, self.table): own or {} for name, own in effects.items()}
        if not given or not all(isinstance(own, Mapping) for own in given.values()):
            raise SettingError(f"effects must name some effects, each perhaps with a dictionary; got {effects!r}.")
        return given

    def _single_settings(self, effect: str) -> dict[str, Mapping[str, Any]]:
        passed = [own.name for own in fields(self) if getattr(self, own.name) is not own.default]
        return {effect: {name: getattr(self, name) for name in passed if name in self.table[effect].settings}}

    def draw_params(self, rng: np.random.RandomState, shape: Sequence[int]) -> dict[str, Any]:
        chances: Any = self.effect_prob
        chosen = [name for name in self.settings if rng.random_sample() < chances.get(name, 0)]
        return {name: self.table[name].draw(rng, self.settings[name], shape) for name in chosen}
