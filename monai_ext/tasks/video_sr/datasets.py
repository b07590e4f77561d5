"""The windows that the video bundle trains on, scores and restores."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from monai_ext.datasets.video.clips import Clip, find_clips
from monai_ext.datasets.video.windows import FrameWindows
from monai_ext.errors import abbreviate
from monai_ext.io.pixels import as_saved
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.degrader import interpolated
from monai_ext.workflow.inputs import first_folder
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import LOW_FOLDERS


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
        **options,
    )


@from_settings
def training_windows(
    plan: Plan, clips: CleanClips, *, frame_steps: Sequence[int] = (1,), reverse: bool = False, cache_mb: float = 1024
) -> FrameWindows:
    """The `plan`'s windows of the training `clips`. See `FrameWindows` for `frame_steps`, `reverse` and `cache_mb`."""
    options = {"frame_steps": frame_steps, "reverse": reverse, "cache_mb": cache_mb}
    return _windows(plan, clips.train, clips, training=True, crop_size=plan.patch_size, **options)


def every_window(plan: Plan, clips: Sequence[Clip], padding: str | None, cache_mb: float = 1024) -> FrameWindows:
    """The `plan`'s window for each frame of the `clips`, with its `padding` unless one is given."""
    padding = settings.literal(padding) or plan.padding
    return FrameWindows(clips, plan.frames, padding=padding, border_mode=plan.border_mode, cache_mb=cache_mb)


class InputWindows(Sequence[dict[str, Any]]):
    """Those of some windows that a killed run of the same command has not saved."""

    def __init__(self, run: Run, windows: FrameWindows) -> None:
        self.windows, self.clips = windows, windows.clips
        self.outputs = Outputs(run, {clip.name: clip.files() for clip in self.clips})
        self._pending = self.outputs.pending([f"{c.name}/{Path(frame).stem}" for c in self.clips for frame in c.frames])

    def __len__(self) -> int:
        return len(self._pending)

    def record(self, index: int) -> dict[str, Any]:
        return self.windows.record(self._pending[index])

    def __getitem__(self, index: Any) -> Any:
        return self.windows[self._pending[index]]


@from_settings
def input_windows(
    run: Run, plan: Plan, dataset_dir: PathLike | None, padding: str | None, cache_mb: float
) -> InputWindows:
    """The `plan`'s window for every frame that the `run` is given in `dataset_dir`; of pairs, for the inputs.

    `padding` and `cache_mb` are as in `FrameWindows`.
    """
    root = existing_path("dataset_dir", dataset_dir)
    clips = find_clips(first_folder(root, LOW_FOLDERS) or root, run.written_folders())
    run.protect_inputs([clip.path for clip in clips])
    return InputWindows(run, every_window(plan, clips, padding, cache_mb))


class ValidationWindows(Sequence[dict[str, Any]]):
    """The `plan`'s window for each validation frame of the `clips`, with the interpolated input as `baseline`.

    Clean frames are degraded by the clip's name and the frame's number alone. So a frame is the same in every
    window that has it, as in a real video. `cache_mb` is as in `FrameWindows`.
    """

    @from_settings
    def __init__(self, plan: Plan, clips: CleanClips, cache_mb: float = 1024) -> None:
        self.plan, self.degrader = plan, plan.degrader()
        self.windows = _windows(plan, clips.validation, clips, cache_mb=cache_mb)
        self.record, self.fingerprint = self.windows.record, self.windows.fingerprint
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

    def __getitem__(self, index: Any) -> Any:
        item, scale = self.windows[index], self.plan.scale
        if self.degrader is not None:
            rows, columns = (side // scale * scale for side in item["label"].shape[1:])
            clean = zip(item["image"][..., :rows, :columns], item["numbers"].tolist(), strict=True)
            frames = [self.degrader.fixed(frame, item["clip"], number) for frame, number in clean]
            item |= {"image": as_saved(torch.stack(frames), item["dtype"]), "label": item["label"][:, :rows, :columns]}
        target = item["image"][0 if self.plan.border_mode else self.plan.frames // 2]
        return {**item, "baseline": as_saved(interpolated(target, [scale] * 2), item["dtype"])}
