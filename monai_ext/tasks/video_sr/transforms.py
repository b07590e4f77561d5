"""Rounding and saving restored frames."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Transform

from monai_ext.io.depth import FULL_WHITE
from monai_ext.io.pixels import as_saved, peak_of, to_type
from monai_ext.io.raster import write_raster
from monai_ext.tasks.video_sr.staging import StagedVideo
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.outputs import placed
from monai_ext.workflow.saving import PredictionSaver


def _white(sample: Mapping[Any, Any]) -> int:
    return int(sample.get("white", FULL_WHITE))


class FrameSaver(PredictionSaver):
    """Writes `<clip>/<frame>.png`, in the input's type and units.

    A frame that has a `video` is staged for one instead. That fills its whole range, since it has only 10 bits.
    """

    def save(self, sample: Mapping[Any, Any]) -> None:
        dtype = getattr(torch, sample["dtype"])
        pred = sample["pred"].as_subclass(torch.Tensor)
        folder = self.folder / sample["clip"]
        if sample.get("video"):
            staged = StagedVideo(folder, Path(sample["video"]), float(sample["crf"]))
            staged.add(int(sample["frame"]), to_type((pred * peak_of(dtype)).cpu().numpy(), sample["dtype"]))
        else:
            write_raster(folder / sample["frame"], pred * peak_of(dtype, _white(sample)), dtype)


class RoundFramed(Transform):
    """Round `pred` to the levels of the input's type."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        rounded = as_saved(data["pred"], data["dtype"], _white(data))
        return {**data, "pred": placed(rounded, f"{safe_name(data['name'])}.png")}
