"""`Predictor` for clips."""

from __future__ import annotations

import torch
from monai.data import MetaTensor

from monai_ext.cases.layouts.clips import Clip, find_clips
from monai_ext.datasets.video.clips import FrameCache
from monai_ext.errors import DataError, abbreviate
from monai_ext.inference.sources import Source
from monai_ext.inference.task_prediction import TaskPrediction
from monai_ext.io.formats import read_image
from monai_ext.io.pixels import is_scaled, peak_of, to_type
from monai_ext.io.video import open_video
from monai_ext.tasks.video_sr.inputs import every_window, video_notes

_MAX_VIDEO_BYTES = 8 * 2**30


class _FramesInMemory(FrameCache):
    def __init__(self, frames: torch.Tensor) -> None:
        if not is_scaled(frames):
            raise DataError("The array holds floats or signed numbers that are not in 0..1. Scale them, or give uint8.")
        self.values = frames

    def frame(self, clip: Clip, number: int) -> torch.Tensor:
        return self.values[number]


def _only_clip(source: Source) -> Clip:
    clips = find_clips(source.only_path())
    if len(clips) > 1:
        raise DataError(f"{source.name} holds the clips {abbreviate([c.name for c in clips])}. Give one at a time.")
    return clips[0]


def _in_own_units(frames: torch.Tensor, clip: Clip) -> torch.Tensor:
    """A volume was scaled to 0..1 by its own range."""
    values = read_image(clip.path).values.numpy()
    low = float(values.min())
    high = float(values.max())
    return torch.from_numpy(to_type((frames * (high - low) + low).numpy(), values.dtype))


def _room_for(clip: Clip, first: torch.Tensor) -> torch.Tensor:
    if clip.is_video and (size := len(clip) * first.nbytes) > _MAX_VIDEO_BYTES:
        raise DataError(
            f"The result for {clip.path} would take {size / 2**30:.1f} GB, and a Predictor holds up to "
            f"{_MAX_VIDEO_BYTES >> 30} GB. Run the inference bundle, which writes a video of any length."
        )
    return first.new_empty(len(clip), *first.shape)


class Prediction(TaskPrediction):
    """Gives the restored clip (frames, channels, rows, columns), in the input's units and type.

    That of a video or a cine has the `frame_rate` and the `frame_times`, in seconds, in its `meta`.
    """

    def result(self, source: Source) -> MetaTensor:
        padding = self.settings["padding"]
        if source.paths:
            windows = every_window(self.plan, [_only_clip(source)], padding)
        else:
            held = _FramesInMemory(source.frames())
            clip = Clip("array", source.name, tuple(map(str, range(len(held.values)))), is_folder=True)
            windows = every_window(self.plan, [clip], padding)
            windows.cache = held
        clip = windows.clips[0]
        source.notes += video_notes(clip)
        restored = torch.empty(0)
        for number in range(len(windows)):
            sample = self.postprocess(self.infer(windows[number]))
            peak = peak_of(getattr(torch, sample["dtype"]), sample["white"])
            scaled = sample["pred"].as_subclass(torch.Tensor).cpu() * peak
            frame = torch.from_numpy(to_type(scaled.numpy(), sample["dtype"]))
            restored = restored if number else _room_for(clip, frame)
            if (frame.shape, frame.dtype) != (restored.shape[1:], restored.dtype):
                raise DataError(f"{clip.path} changes its size or type at frame {number}. Split it there.")
            restored[number] = frame
        result = source.result(_in_own_units(restored, clip) if clip.is_volume else restored)
        if clip.is_video:
            video = open_video(clip.path)
            result.meta.update(frame_rate=float(video.rate), frame_times=video.seconds())
        return result
