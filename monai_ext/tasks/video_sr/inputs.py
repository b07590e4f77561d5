"""The clips of an inference: their windows, and joining the frames that came from one file."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from monai_ext.cases.folders import LOW_FOLDERS, first_folder
from monai_ext.cases.layouts.clips import Clip, find_clips
from monai_ext.cases.problems import Problem
from monai_ext.datasets.video.windows import PADDINGS, FrameWindows, shortest_clip
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.formats import read_image, write_image
from monai_ext.io.raster import raster_path, read_raster, write_pages
from monai_ext.io.video import open_video
from monai_ext.io.video.writing import check_encoder, lost_streams, own_ending
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.staging import DEFAULT_CRF, StagedVideo
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.input_faults import fault_of
from monai_ext.workflow.inputs import announce_left_out, finish_inference
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.run import Run

_KEPT_WINDOWS = 2
_MAX_STACK_BYTES = 2**30


def _join(clip: Clip, folder: Path) -> None:
    dtype = torch.float32 if clip.is_volume else read_raster(clip.path, 0).dtype
    paths = [raster_path(folder / name, dtype) for name in clip.frames]
    if not all(map(Path.exists, paths)):  # a killed run has joined them already
        return shutil.rmtree(folder, ignore_errors=True)
    first = read_raster(paths[0])
    if clip.is_volume:
        like = read_image(clip.path)
        low, high = (float(end) for end in like.values.double().aminmax())
        frames = torch.stack([read_raster(path)[0] for path in paths]) * (high - low) + low
        values = frames[..., None] if like.values.shape[3] == 1 else frames.permute(1, 2, 0)[None]
        write_image(folder, values, like, like.values.dtype)
    elif (dtype == torch.uint16 and len(first) == 3) or first.nbytes * len(paths) > _MAX_STACK_BYTES:
        return  # Pillow cannot write the one, and would hold all of the other in memory
    else:
        write_pages(f"{folder}.tif", [read_raster(path) for path in paths])
    for path in paths:
        path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def every_window(plan: Plan, clips: Sequence[Clip], padding: str | None, cache_mb: float = 1024) -> FrameWindows:
    """The `plan`'s window for each frame of the `clips`, with its `padding` unless one is given.

    Of a video, only the frames of the latest windows are kept.
    """
    windows = FrameWindows(
        clips,
        plan.frames,
        padding=padding or plan.padding,
        border_mode=plan.border_mode,
        cache_mb=cache_mb,
        white_level=plan.white_level,
    )
    windows.cache.most_frames = _KEPT_WINDOWS * plan.frames
    return windows


class InputWindows(Sequence[dict[str, Any]]):
    """The `plan`'s window for every frame that the `run` is given in `dataset_dir`; of pairs, for the inputs.

    A clip that cannot be opened, or is too short, is left out. So are the frames that a killed run of the same command
    has saved.

    Attributes:
        endings: by a clip's name, of the video that it becomes. Its items have that clip's file as `video`, and `crf`.
        faults: of the inputs that failed their check.
    """

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run = run
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        padding = settings.choice("padding", run.settings["padding"] or plan.padding, PADDINGS)
        wanted = run.settings.get("output_format")
        self.faults: list[Problem] = []
        self.endings: dict[str, str] = {}
        clips = []
        notes = {}
        for clip in find_clips(first_folder(root, LOW_FOLDERS) or root, run.written_folders(), self.faults):
            try:
                _check_length(clip, plan.frames, padding)
                if clip.is_video and wanted != "png":
                    self.endings[clip.name] = _ending(clip, wanted)
                notes[clip.name] = _notes(clip, self.endings.get(clip.name))
            except DataError as error:
                self.faults.append(Problem(clip.name, str(error)))
            else:
                clips.append(clip)
        announce_left_out(self.faults, len(clips))
        run.protect_inputs([clip.path for clip in clips])
        self.windows = every_window(plan, clips, padding, run.settings["cache_mb"])
        self.clips = self.windows.clips
        self.crf = run.settings.get("crf", DEFAULT_CRF)
        self._folder = run.output_dir / "predictions"
        self.outputs = Outputs(run, {clip.name: clip.files() for clip in self.clips}, notes)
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

    def _join_clip(self, clip: Clip) -> None:
        try:
            if clip.name in self.endings:
                self.staged(clip).finish(self._folder / f"{clip.name}{self.endings[clip.name]}")
            elif not clip.is_video:
                _join(clip, self._folder / clip.name)
        except Exception as error:
            fault = fault_of(error)
            if fault is None:
                raise
            self.outputs.leave_out(clip.name, fault)

    def finish(self) -> None:
        """Once every rank has saved its frames, make one file again of each video, TIFF or volume.

        Raises:
            DataError: after that, if inputs were left out without `skip_bad_cases`.
        """
        self.outputs.share_faults()
        for clip in self.clips:
            if not clip.is_folder and clip.name not in self.outputs.faults:
                # One at a time, so that no rank waits out the timeout.
                self.run.world.on_first(functools.partial(self._join_clip, clip))
        finish_inference(self.run, self.outputs, self.faults)


def _ending(clip: Clip, output_format: str | None) -> str:
    """Of the video that a clip becomes. What stands in the way is said now."""
    check_encoder()
    return f".{output_format}" if output_format else own_ending(open_video(clip.path))


def video_notes(clip: Clip) -> list[str]:
    """The warnings that were logged when the clip was found."""
    return [f"{clip.path} {note}" for note in open_video(clip.path).notes] if clip.is_video else []


def _notes(clip: Clip, ending: str | None) -> list[str]:
    """All warnings about a clip, with one of what a video with this `ending` would lack."""
    notes = video_notes(clip)
    if ending and (lost := lost_streams(open_video(clip.path), ending)):
        notes.append(f"{clip.path} has streams that its result will lack: {abbreviate(lost)}.")
        job_logger.warning("%s", notes[-1])
    return notes


def _check_length(clip: Clip, size: int, padding: str) -> None:
    needed = shortest_clip(size, padding)
    if len(clip) < needed:
        raise DataError(
            f"{clip.path} has {len(clip)} frame(s), and a window with {padding} padding needs {needed}. "
            "Give --padding replicate."
        )
