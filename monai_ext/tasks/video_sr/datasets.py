"""The windows that the video bundle trains on and scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from monai_ext.cases.layouts.clips import Clip
from monai_ext.datasets.video.clips import states_white, white_level_of
from monai_ext.datasets.video.windows import FrameWindows
from monai_ext.errors import abbreviate
from monai_ext.io.depth import FULL_WHITE, white_of
from monai_ext.io.pixels import as_saved
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.degradation_setting import interpolated
from monai_ext.workflow.run import Run


def _windows(plan: Plan, clips: Sequence[Clip], data: CleanClips, **options: Any) -> FrameWindows:
    return FrameWindows(
        clips,
        plan.frames,
        low_quality=data.low_quality,
        scale=plan.scale,
        held_out_frames=data.held_out_frames,
        padding=plan.padding,
        centre_only=plan.centre_only,
        border_mode=plan.border_mode,
        white_level=plan.white_level,
        **options,
    )


def training_windows(run: Run, plan: Plan) -> FrameWindows:
    """The `plan`'s windows of a `run`'s training clips."""
    options = {name: run.setting(name) for name in ("frame_steps", "reverse", "flip", "rotate", "cache_mb")}
    return _windows(plan, run.cases.train, run.cases, training=True, crop_size=plan.patch_size, **options)


def _scored_white(plan: Plan, clips: CleanClips) -> int:
    """The peak for the scores of 16-bit frames. It belongs to the data, whichever range the model was trained on."""
    is_own = {clip.name for clip in clips.validation} <= set(plan.validation_cases)
    if clips.run.mode == "train" or (is_own and plan.white_level < FULL_WHITE):
        return plan.white_level
    return white_level_of(clips.validation)


class ValidationWindows(Sequence[dict[str, Any]]):
    """The `plan`'s window for each validation frame of a `run`, with the interpolated input as `baseline`.

    Clean frames are degraded by the clip's name and the frame's number alone. So a frame is the same in every
    window that has it, as in a real video. An item's `data_range` is the part of
    0..1 that its data set uses.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        clips = run.cases
        self.plan = plan
        self.degrader = plan.degrader()
        self.windows = _windows(plan, clips.validation, clips, cache_mb=run.settings["cache_mb"])
        self.record = self.windows.record
        self.fingerprint = self.windows.fingerprint
        self._scored_white = _scored_white(plan, clips)
        self._stating = {clip.name for clip in clips.validation if states_white(clip)}
        uneven = {f.name for f in clips.first_frames if f.shape[1] % plan.scale or f.shape[2] % plan.scale}
        if named := [clip.name for clip in clips.validation if clip.name in uneven]:
            job_logger.warning(
                "Scale %d does not divide the frames of %s, so their last pixels are cut.",
                plan.scale,
                abbreviate(named),
            )

    def __len__(self) -> int:
        return len(self.windows)

    def inputs(self) -> dict[str, list[Path]]:
        """The clips, by the stems of their predictions."""
        return {clip.name: clip.files() for clip in self.windows.inputs}

    def _data_range(self, item: Mapping[str, Any]) -> float:
        if item["dtype"] != "uint16" or item["clip"] in self._stating:
            return 1.0
        stored = (item["label"] * item["white"]).round().to(torch.uint16)
        return white_of([stored], self._scored_white) / item["white"]

    def __getitem__(self, index: Any) -> Any:
        item = self.windows[index]
        scale = self.plan.scale
        item["data_range"] = self._data_range(item)
        if self.degrader is not None:
            rows, columns = (side // scale * scale for side in item["label"].shape[1:])
            clean = zip(item["image"][..., :rows, :columns], item["numbers"].tolist(), strict=True)
            frames = [self.degrader.fixed(frame, item["clip"], number) for frame, number in clean]
            item["image"] = as_saved(torch.stack(frames), item["dtype"], item["white"])
            item["label"] = item["label"][:, :rows, :columns]
        target = item["image"][0 if self.plan.border_mode else self.plan.frames // 2]
        return {**item, "baseline": as_saved(interpolated(target, [scale] * 2), item["dtype"], item["white"])}
