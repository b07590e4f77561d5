"""Images of the worst and the best cases of an evaluation, for the report."""

from __future__ import annotations

import functools
import math
from collections import UserDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from monai_ext.handlers.reading import has_new_best
from monai_ext.reports.figures import render
from monai_ext.reports.wording import title_of
from monai_ext.utils.files import PathLike, write_json

SHOWN = 3  # of the worst, and of the best
_DETAIL_SIDE = 128


class LateDrawing(UserDict[str, Any]):
    """What `make` returns, once it is read. Most drawings never are: a later case displaces them, or a better model."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._make()


class ExampleSaver:
    """Writes `examples.json`. A case is drawn only while it is among its rank's extremes, so memory stays level.

    Args:
        folder: where the file goes.
        metric: one of the evaluator's `CaseMetric`s.
        only_best: write only when the key metric is the best so far, so that the images are the best model's.
    """

    def __init__(self, folder: PathLike, metric: Any, only_best: bool = False) -> None:
        self.folder = Path(folder)
        self.metric = metric
        self.only_best = only_best
        self._kept: list[dict[str, Any]] = []

    def judge(self, scores: dict[str, float]) -> tuple[float, str]:
        """A case's merit, which is NaN to pass it over, and a few words on it."""
        key = self.metric.headline
        return scores[key], f"{title_of(key)} {scores[key]:.4g}"

    def draw(self, item: dict[str, Any]) -> Mapping[str, Any]:
        """From a case's input and output: `images` by caption, perhaps a `legend` of colors by name and a `remark`."""
        raise NotImplementedError

    def plots(self) -> dict[str, str]:
        """Plots of the whole evaluation, by caption."""
        return {}

    def extremes(self, cases: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        ordered = sorted(cases, key=lambda case: (case["merit"], case["name"]))
        count = min(SHOWN, (len(ordered) + 1) // 2)
        return {"worst": ordered[:count], "best": ordered[count:][::-1][:SHOWN]}

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, lambda: self._kept.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._look)
        engine.add_event_handler(Events.COMPLETED, self._write)

    def _look(self, engine: Any) -> None:
        if not isinstance(engine.state.output, list):  # not decollated, as for pairs, which are drawn afterwards
            return
        for item, output, scores in zip(engine.state.batch, engine.state.output, self.metric.latest(), strict=True):
            merit, note = self.judge(scores)
            if math.isnan(merit):
                continue
            case = {"name": str(item["name"]), "merit": merit, "note": note}
            self._kept = [kept for side in self.extremes([*self._kept, case]).values() for kept in side]
            if any(kept is case for kept in self._kept):
                case["drawing"] = self.draw({**item, **output})

    def _write(self, engine: Any) -> None:
        if self.only_best and not has_new_best(engine):
            return
        own = [{key: case[key] for key in ("name", "merit", "note")} | dict(case["drawing"]) for case in self._kept]
        cases = [case for rank in engine.world.gather_on_first(own) for case in rank]
        if engine.world.rank == 0:
            write_json(self.folder / "examples.json", {**self.extremes(cases), "plots": self.plots()})


class FidelityExamples(ExampleSaver):
    """Before, after and target, pixel for pixel: the busiest part of an image, or a volume's middle slice."""

    def judge(self, scores: dict[str, float]) -> tuple[float, str]:
        gain = scores["psnr"] - scores["input_psnr"]
        return gain, f"{gain:+.2f} dB, from a PSNR of {scores['input_psnr']:.2f} to {scores['psnr']:.2f}"

    def draw(self, item: dict[str, Any]) -> Mapping[str, Any]:
        images = [item[key].cpu().numpy() for key in ("baseline", "pred", "label")]
        is_part = images[0].ndim == 4 or max(images[0].shape[1:]) > _DETAIL_SIDE
        if images[0].ndim == 4:
            images = [np.rot90(image[:1, ..., image.shape[3] // 2], axes=(1, 2)) for image in images]
        error = np.abs(images[0] - images[2]).sum(axis=0)
        for axis in (0, 1):
            side = min(_DETAIL_SIDE, error.shape[axis])
            first = int(np.convolve(error.sum(axis=1 - axis), np.ones(side), "valid").argmax())
            error = error.take(range(first, first + side), axis)
            images = [image.take(range(first, first + side), axis + 1) for image in images]
        white = (float(np.quantile(images[2], 0.999)) if len(images[2]) == 1 else 1) or 1
        shown = dict(zip(("before", "after", "target"), (render(x / white) for x in images), strict=True))
        return {"images": shown, "remark": "Only the part where the input is worst is shown." * is_part}
