"""From the network's logits to masks at the original size, and a table of scores."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.transforms import Transform

from monai_ext.io.raster import write_raster
from monai_ext.metrics.thresholds import Threshold
from monai_ext.utils.files import PathLike, write_csv
from monai_ext.utils.interpolation import interpolate_linear
from monai_ext.workflow.outputs import Row, placed
from monai_ext.workflow.saving import PredictionSaver


class RestoreMaskd(Transform):
    """Turn the logits in `pred` into a mask of 0 and 1 at the image's `size`, with its `probability` and `score`.

    Once it has a threshold, it adds the image's `decision`, and clears the mask of one whose score is not above that.
    """

    def __init__(self) -> None:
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
        marked = placed((mask > 0.5).float(), name)
        return {**data, "pred": marked, "probability": placed(chances, name), "score": score}


class MaskSaver(PredictionSaver):
    """Writes each mask as `<stem>.png` in 0 and 255, and with `probabilities` those as `<stem>.probability.tif`.

    `scores.csv` has each input's name, its mask's file, its score and the share of marked pixels. With a threshold,
    `decision` is 1 for the images above it.
    """

    def __init__(self, folder: PathLike, probabilities: bool = False) -> None:
        super().__init__(folder)
        self.probabilities = probabilities

    def save(self, sample: Mapping[Any, Any]) -> Row:
        stem = sample["stem"]
        marked = sample["pred"][:1].as_subclass(torch.Tensor) > 0.5
        write_raster(self.folder / stem, marked.to(torch.uint8) * 255, torch.uint8)
        if self.probabilities:
            chances = sample["probability"].as_subclass(torch.Tensor)
            write_raster(self.folder / f"{stem}.probability", chances.float(), torch.float32)
        row = {"name": sample["name"], "mask": f"{stem}.png", "score": float(sample["score"])}
        if "decision" in sample:
            row["decision"] = int(sample["decision"])
        return row | {"marked_share": float(marked.double().mean())}

    def write_tables(self, rows: list[Row]) -> None:
        write_csv(self.folder / "scores.csv", rows)
