"""From the network's logits to masks at the original size, and a table of scores."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.transforms import Transform

from monai_ext.io.raster import write_raster
from monai_ext.utils.files import PathLike, write_csv
from monai_ext.utils.interpolation import interpolate_linear


class RestoreMaskd(Transform):
    """Turn `pred` into what `DetectionScores` takes, at the image's `size`.

    If there is a `folder`, the mask is saved there as `<stem>.png`, in 0 and 255.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = None if folder is None else Path(folder)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        logits = data["pred"].float().cpu()
        mask = interpolate_linear(logits[None, :1], data["size"].tolist())[0].double().sigmoid()
        if self.folder is not None:
            write_raster(self.folder / data["stem"], (mask > 0.5).to(torch.uint8) * 255, torch.uint8)
        score = logits[2, 0, 0].double().sigmoid()  # in float32 the surest images would all tie at 1
        return {**data, "pred": torch.cat([mask, score.expand_as(mask)])}


class ScoreTableSaver:
    """Writes `scores.csv`: for each input its name, its mask's file, its score and the share of marked pixels."""

    def __init__(self, folder: PathLike) -> None:
        self.folder, self._rows = Path(folder), list[dict[str, Any]]()

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._rows.clear)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.COMPLETED, self._write)

    def _add(self, engine: Any) -> None:
        for item, output in zip(engine.state.batch, engine.state.output, strict=True):
            mask, score = output["pred"]
            row = {"name": item["name"], "mask": f"{item['stem']}.png", "score": float(score[0, 0])}
            self._rows.append({**row, "marked_share": float((mask > 0.5).double().mean())})

    def _write(self, engine: Any) -> None:
        rows = [row for rank in engine.world.gather_on_first(self._rows) for row in rank]
        engine.world.on_first(lambda: write_csv(self.folder / "scores.csv", rows))
