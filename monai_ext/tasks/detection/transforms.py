"""From the network's logits to masks at the original size, and a table of scores."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Transform

from monai_ext.io.raster import write_raster
from monai_ext.metrics.thresholds import Threshold
from monai_ext.utils.files import PathLike, write_csv
from monai_ext.utils.interpolation import interpolate_linear
from monai_ext.workflow.outputs import PredictionSaver, Row, placed


def _write_mask(folder: Path, stem: str, marked: torch.Tensor) -> None:
    write_raster(folder / stem, marked.as_subclass(torch.Tensor).to(torch.uint8) * 255, torch.uint8)


class RestoreMaskd(Transform):
    """Turn the logits in `pred` into what `DetectionScores` takes, at the image's `size`.

    Once it has a threshold, it adds the image's `decision`, and clears the mask of one whose score is not above that.

    Args:
        folder: if given, the mask is saved there as `<stem>.png`, in 0 and 255.
        discrete: `pred` becomes the mask in 0 and 1, beside its `probability` and the image's `score`. Otherwise those
            two are its channels.
    """

    def __init__(self, folder: PathLike | None = None, discrete: bool = False) -> None:
        self.folder = None if folder is None else Path(folder)
        self.discrete = discrete
        self.threshold: Threshold | None = None

    def use_threshold(self, threshold: Threshold | None) -> None:
        self.threshold = threshold

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        logits = data["pred"].as_subclass(torch.Tensor).float().cpu()
        name = f"{data['stem']}.png"
        mask = chances = interpolate_linear(logits[None, :1], data["size"].tolist())[0].double().sigmoid()
        score = logits[2, 0, 0].double().sigmoid()  # in float32 the surest images would all tie at 1
        if self.threshold is not None:
            data = {**data, "decision": bool(score > self.threshold.value)}
            mask = chances * data["decision"]
        if self.folder is not None:
            _write_mask(self.folder, data["stem"], mask > 0.5)
        if not self.discrete:
            return {**data, "pred": torch.cat([mask, score.expand_as(mask)])}
        marked = placed((mask > 0.5).float(), name)
        return {**data, "pred": marked, "probability": placed(chances, name), "score": score}


class ScoreTableSaver(PredictionSaver):
    """Writes `scores.csv` in `folder`: each input's name, its mask's file, its score and the share of marked pixels.

    With a threshold, `decision` is 1 for the images above it.
    """

    def save(self, sample: Mapping[Any, Any]) -> Row | None:
        pred = sample["pred"]
        score = sample["score"] if "score" in sample else pred[1, 0, 0]
        row = {"name": sample["name"], "mask": f"{sample['stem']}.png", "score": float(score)}
        row |= {"decision": int(sample["decision"])} if "decision" in sample else {}
        return {**row, "marked_share": float((pred[0] > 0.5).double().mean())}

    def write_tables(self, rows: list[Row]) -> None:
        write_csv(self.folder / "scores.csv", rows)


class MaskSaver(ScoreTableSaver):
    """Also writes each mask, as `<stem>.png` in 0 and 255, and its `probabilities` as `<stem>.probability.tif`."""

    def __init__(self, folder: PathLike, probabilities: bool = False) -> None:
        super().__init__(folder)
        self.probabilities = probabilities

    def save(self, sample: Mapping[Any, Any]) -> Row | None:
        _write_mask(self.folder, sample["stem"], sample["pred"][:1] > 0.5)
        if self.probabilities:
            chances = sample.get("probability", sample["pred"][:1]).as_subclass(torch.Tensor)
            write_raster(self.folder / f"{sample['stem']}.probability", chances.float(), torch.float32)
        return super().save(sample)
