"""Degradation transforms made of effects from a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from monai.config import KeysCollection

from monai_ext.degradation.effects import Effect
from monai_ext.errors import SettingError
from monai_ext.transforms.degradation import RandDegradationd
from monai_ext.utils import settings


class RandEffectsd(RandDegradationd):
    """A chain of effects, each of which comes with its own chance.

    A subclass that sets `effect` is that effect alone, and takes its settings as keyword arguments.

    Args:
        keys: the images to degrade.
        effect_prob: the chance of each effect, or a dictionary of chances by name, in which a missing one is 0.
        effects: the names of the effects to use, or a dictionary from name to settings; by default all.
            Of a setting, a number is fixed and a pair is a range.
        severity: 1 to 5, in place of each effect's first setting.
        options: see `RandDegradationd`.
    """

    table: ClassVar[Mapping[str, Effect]]
    effect: ClassVar[str | None] = None

    def __init__(
        self,
        keys: KeysCollection,
        effect_prob: float | Mapping[str, float] | None = None,
        *,
        effects: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
        severity: int | None = None,
        **options: Any,
    ) -> None:
        common = {
            name: options.pop(name)
            for name in ("prob", "target_key", "record", "allow_missing_keys")
            if name in options
        }
        super().__init__(keys, **common)
        if self.effect is not None:
            if effects is not None:
                raise SettingError(f"{type(self).__name__} is one effect. Give its settings as keyword arguments.")
            effects = {self.effect: options}
        elif options:
            raise SettingError(
                f"{type(self).__name__} has no argument {', '.join(options)}. An effect's settings go under its name, "
                f"as in effects={{'blur': {{...}}}}."
            )
        if effects is None or not isinstance(effects, Mapping):
            effects = {name: {} for name in (self.table if effects is None else np.atleast_1d(effects).tolist())}
        given = {settings.choice("An effect", name, self.table): own or {} for name, own in effects.items()}
        if not given or not all(isinstance(own, Mapping) for own in given.values()):
            raise SettingError(f"effects must name some effects, each perhaps with a dictionary; got {effects!r}.")
        self.settings = {
            name: self.table[name].configure(given[name], severity) for name in self.table if name in given
        }
        if not isinstance(effect_prob, Mapping):
            effect_prob = dict.fromkeys(
                given, (0.5 if self.effect is None else 1) if effect_prob is None else effect_prob
            )
        self.effect_prob = {
            settings.choice("An effect in effect_prob", name, given): settings.number("effect_prob", chance, 0, 1)
            for name, chance in effect_prob.items()
        }

    def draw_params(self, rng: np.random.RandomState, shape: Sequence[int]) -> dict[str, Any]:
        chosen = [name for name in self.settings if rng.random_sample() < self.effect_prob.get(name, 0)]
        return {name: self.table[name].draw(rng, self.settings[name], shape) for name in chosen}
