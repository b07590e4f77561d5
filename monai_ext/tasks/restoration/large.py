"""Restoring a large 2D image in strips, so that its result is never in memory as floats, or need not be at all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.inferers import AnyChannelsInferer, TiledInferer
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.tasks.restoration.alpha import enlarged_alpha
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.tasks.restoration.transforms import RestoreUnitsd, Strips, in_own_units

LARGE_VALUES = 2**26  # of a result: 256 MB as floats
_ALPHA_ROWS = 32


def allows_strips(plan: Plan, inferer: Any, postprocessing: Any) -> bool:
    """Whether these are the bundle's own parts, of a single model. Any other may need the whole result at once."""
    inner = inferer.inferer if type(inferer) is AnyChannelsInferer else None
    steps = steps_of(postprocessing)
    is_plain = [type(step) for step in steps] == [RestoreUnitsd] and "postprocessing" not in plan.overlays
    return len(plan.scale) == 2 and type(inner) is TiledInferer and is_plain and not plan.other_plans


def result_values(plan: Plan, shape: Sequence[int]) -> int:
    """The size of what an input of this shape becomes."""
    return math.prod([*shape, *plan.scale])


def _alpha_strips(alpha: torch.Tensor, scale: Sequence[int]) -> Iterator[torch.Tensor]:
    for start in range(0, alpha.shape[1], _ALPHA_ROWS):
        yield from enlarged_alpha(alpha, scale, slice(start, start + _ALPHA_ROWS)).split(scale[0], 1)


def finished_strips(plan: Plan, item: Mapping[str, Any], strips: Iterable[torch.Tensor]) -> Iterator[np.ndarray]:
    """What `RestoreUnitsd` would give, from an inferer's `strips` for a batch of this one `item`."""
    alphas = _alpha_strips(item["alpha"], plan.scale) if "alpha" in item else itertools.repeat(None)
    for strip, alpha in zip(strips, alphas, strict=False):
        colors = in_own_units(strip[0], item)
        yield (colors if alpha is None else torch.cat([colors, alpha])).numpy()


class StripwiseIteration:
    """An evaluator's `iteration_update`. The `pred` of a large image is made only while `ImageSaver` writes it.

    Args:
        plan: the model's.
        inferer: the evaluator's.
        postprocessing: the evaluator's.
        handlers: the evaluator's further ones.
        above: the number of values in a result from which it counts as large.

    Attributes:
        is_possible: false if any of those parts is the user's own. Then every image is restored as a whole.
    """

    def __init__(
        self, plan: Plan, inferer: Any, postprocessing: Any, handlers: Sequence[Any] = (), above: int = LARGE_VALUES
    ) -> None:
        self.plan = plan
        self.inferer = inferer
        self.above = above
        self.is_possible = not handlers and allows_strips(plan, inferer, postprocessing)

    def __call__(self, engine: Any, batch: Mapping[str, Any]) -> dict[Any, Any]:
        if not self.is_possible or result_values(self.plan, batch["image"].shape[1:]) <= self.above:
            return engine._iteration(engine, batch)
        items = [{key: values[number] for key, values in batch.items()} for number in range(len(batch["image"]))]
        rows = batch["image"].shape[2] * self.plan.scale[0]
        return {"pred": [Strips(self._restore(engine, item), rows) for item in items]}

    def _restore(self, engine: Any, item: Mapping[str, Any]) -> Generator[np.ndarray, None, None]:
        with engine.mode(engine.network), engine.precision.autocast():
            strips = self.inferer.strips(item["image"][None].to(engine.state.device), engine.network)
            yield from finished_strips(self.plan, item, strips)
