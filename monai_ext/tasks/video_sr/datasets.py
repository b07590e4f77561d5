"""The windows that the video bundle trains on, scores and restores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from monai_ext.cases.folders import LOW_FOLDERS, first_folder
from monai_ext.cases.layouts.clips import Clip, find_clips
from monai_ext.cases.problems import Problem
from monai_ext.datasets.video.clips import states_white, white_level_of
from monai_ext.datasets.video.windows import PADDINGS, FrameWindows, shortest_clip
from monai_ext.engines.resume import check_identity
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.depth import FULL_WHITE, white_of
from monai_ext.io.pixels import as_saved
from monai_ext.io.video import open_video
from monai_ext.io.video.writing import check_encoder, lost_streams, own_ending
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.staging import DEFAULT_CRF, StagedVideo
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.degrader import interpolated
from monai_ext.workflow.inputs import announce_left_out
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.run import Run, from_settings

_KEPT_WINDOWS = 2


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


@from_settings
def training_windows(
    plan: Plan,
    clips: CleanClips,
    *,
    frame_steps: Sequence[int] = (1,),
    reverse: bool = False,
    flip: bool = True,
    rotate: bool = True,
    cache_mb: float = 1024,
) -> FrameWindows:
    """The `plan`'s windows of the training `clips`.

    See `FrameWindows` for `frame_steps`, `reverse`, `flip`, `rotate` and `cache_mb`.
    """
    options = {"frame_steps": frame_steps, "reverse": reverse, "flip": flip, "rotate": rotate, "cache_mb": cache_mb}
    windows = _windows(plan, clips.train, clips, training=True, crop_size=plan.patch_size, **options)
    if resumed := clips.run.resumed:  # a run from before the switches had both on
        switches = {"flip": windows.flip, "rotate": windows.rotate}
        unrecorded = {name: True for name in switches if name in clips.run.settings and name not in resumed}
        check_identity(unrecorded, switches, clips.run.model_dir)
    return windows


def every_window(plan: Plan, clips: Sequence[Clip], padding: str | None, cache_mb: float = 1024) -> FrameWindows:
    """The `plan`'s window for each frame of the `clips`, with its `padding` unless one is given.

    Of a video, only the frames of the latest windows are kept.
    """
    padding = settings.literal(padding) or plan.padding
    windows = FrameWindows(
        clips,
        plan.frames,
        padding=padding,
        border_mode=plan.border_mode,
        cache_mb=cache_mb,
        white_level=plan.white_level,
    )
    windows.cache.most_frames = _KEPT_WINDOWS * plan.frames
    return windows


class InputWindows(Sequence[dict[str, Any]]):
    """Those of some windows that a killed run of the same command has not saved.

    Args:
        run: the bundle's run.
        windows: one for each frame.
        endings: by a clip's name, of the video that it becomes. Its items have that clip's file as `video`, and `crf`.
        faults: of the inputs that failed their check.
    """

    def __init__(
        self, run: Run, windows: FrameWindows, endings: Mapping[str, str] | None = None, faults: Sequence[Problem] = ()
    ) -> None:
        self.windows = windows
        self.clips = windows.clips
        self.endings = endings or {}
        self.faults = faults
        self.crf = run.settings.get("crf", DEFAULT_CRF)
        self._folder = run.output_dir / "predictions"
        self.outputs = Outputs(run, {clip.name: clip.files() for clip in self.clips})
        for name in run.world.on_first(self._gone):
            self.outputs.done.pop(name, None)
        self._pending = self.outputs.pending([f"{c.name}/{Path(frame).stem}" for c in self.clips for frame in c.frames])

    def staged(self, clip: Clip) -> StagedVideo:
        return StagedVideo(self._folder / clip.name, clip.path, self.crf)

    def _gone(self) -> list[str]:
        """The frames of unfinished videos that are not on the disk, whatever the journal says."""
        videos = [clip for clip in self.clips if clip.name in self.endings and self.outputs.done]
        unfinished = [clip for clip in videos if not (self._folder / f"{clip.name}{self.endings[clip.name]}").exists()]
        return [f"{clip.name}/{clip.frames[number]}" for clip in unfinished for number in self.staged(clip).missing()]

    def __len__(self) -> int:
        return len(self._pending)

    def stem_of(self, index: int) -> str:
        """The stem of an item's output, which is its clip's name."""
        return self.record(index)["name"]

    def record(self, index: int) -> dict[str, Any]:
        return self.windows.record(self._pending[index])

    def __getitem__(self, index: Any) -> Any:
        item = self.windows[self._pending[index]]
        video = str(self.record(index)["image"]) if item["clip"] in self.endings else ""
        return {**item, "video": video, "crf": self.crf}


def _ending(clip: Clip, output_format: str | None) -> str:
    """Of the video that a clip becomes. What stands in the way, or would be left out of it, is said now."""
    check_encoder()
    video = open_video(clip.path)
    ending = f".{output_format}" if output_format else own_ending(video)
    if lost := lost_streams(video, ending):
        job_logger.warning("%s has streams that its result will lack: %s.", clip.path, abbreviate(lost))
    return ending


def _check_length(clip: Clip, size: int, padding: str) -> None:
    needed = shortest_clip(size, padding)
    if len(clip) < needed:
        raise DataError(
            f"{clip.path} has {len(clip)} frame(s), and a window with {padding} padding needs {needed}. "
            "Give --padding replicate."
        )


@from_settings
def input_windows(
    run: Run, plan: Plan, dataset_dir: PathLike | None, padding: str | None, cache_mb: float
) -> InputWindows:
    """The `plan`'s window for every frame that the `run` is given in `dataset_dir`; of pairs, for the inputs.

    `padding` and `cache_mb` are as in `FrameWindows`. A clip that cannot be opened, or is too short, is left out.
    """
    root = existing_path("dataset_dir", dataset_dir)
    padding = settings.choice("padding", settings.literal(padding) or plan.padding, PADDINGS)
    wanted = run.settings.get("output_format")
    faults: list[Problem] = []
    clips: list[Clip] = []
    endings: dict[str, str] = {}
    for clip in find_clips(first_folder(root, LOW_FOLDERS) or root, run.written_folders(), faults):
        try:
            _check_length(clip, plan.frames, padding)
            if clip.is_video and wanted != "png":
                endings[clip.name] = _ending(clip, wanted)
        except DataError as error:
            faults.append(Problem(clip.name, str(error)))
        else:
            clips.append(clip)
    announce_left_out(faults, len(clips))
    run.protect_inputs([clip.path for clip in clips])
    return InputWindows(run, every_window(plan, clips, padding, cache_mb), endings, faults)


def _scored_white(plan: Plan, clips: CleanClips) -> int:
    """The peak for the scores of 16-bit frames. It belongs to the data, whichever range the model was trained on."""
    is_own = {clip.name for clip in clips.validation} <= set(plan.validation_cases)
    if clips.run.mode == "train" or (is_own and plan.white_level < FULL_WHITE):
        return plan.white_level
    return white_level_of(clips.validation)


class ValidationWindows(Sequence[dict[str, Any]]):
    """The `plan`'s window for each validation frame of the `clips`, with the interpolated input as `baseline`.

    Clean frames are degraded by the clip's name and the frame's number alone. So a frame is the same in every
    window that has it, as in a real video. `cache_mb` is as in `FrameWindows`. An item's `data_range` is the part of
    0..1 that its data set uses.
    """

    @from_settings
    def __init__(self, plan: Plan, clips: CleanClips, cache_mb: float = 1024) -> None:
        self.plan = plan
        self.degrader = plan.degrader()
        self.windows = _windows(plan, clips.validation, clips, cache_mb=cache_mb)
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
