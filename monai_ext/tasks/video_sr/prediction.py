"""`Predictor` for clips."""

from __future__ import annotations

import torch
from monai.data import MetaTensor

from monai_ext.datasets.video.clips import Clip, FrameCache, find_clips
from monai_ext.errors import DataError, abbreviate
from monai_ext.inference.prediction import TaskPrediction
from monai_ext.inference.sources import Source
from monai_ext.io.formats import read_image
from monai_ext.io.pixels import is_scaled, peak_of, to_type
from monai_ext.tasks.video_sr.datasets import every_window


class _FramesInMemory(FrameCache):
    def __init__(self, frames: torch.Tensor) -> None:
        if not is_scaled(frames):
            raise DataError("The array holds floats or signed numbers that are not in 0..1. Scale them, or give uint8.")
        self.frames = frames

    def frame(self, clip: Clip, number: int) -> torch.Tensor:
        return self.frames[number]


def _only_clip(source: Source) -> Clip:
    clips = find_clips(source.only_path())
    if len(clips) > 1:
        raise DataError(f"{source.name} holds the clips {abbreviate([c.name for c in clips])}. Give one at a time.")
    return clips[0]


def _in_own_units(frames: torch.Tensor, clip: Clip) -> torch.Tensor:
    """A volume was scaled to 0..1 by its own range."""
    values = read_image(clip.path).values.numpy()
    low, high = float(values.min()), float(values.max())
    return torch.from_numpy(to_type((frames * (high - low) + low).numpy(), values.dtype))


class Prediction(TaskPrediction):
    """Gives the restored clip (frames, channels, rows, columns), in the input's units and type."""

    shared = ("scale", "frames", "padding", "border_mode")

    def result(self, source: Source) -> MetaTensor:
        padding = self.models[0].value("padding")
        if source.paths:
            windows = every_window(self.plan, [_only_clip(source)], padding)
        else:
            held = _FramesInMemory(source.frames())
            clip = Clip("array", source.name, tuple(map(str, range(len(held.frames)))), is_folder=True)
            windows = every_window(self.plan, [clip], padding)
            windows.cache = held
        frames = []
        for number in range(len(windows)):
            sample = self.run([windows[number]] * len(self.models))
            scaled = sample["pred"].as_subclass(torch.Tensor).cpu() * peak_of(getattr(torch, sample["dtype"]))
            frames.append(torch.from_numpy(to_type(scaled.numpy(), sample["dtype"])))
        clip, restored = windows.clips[0], torch.stack(frames)
        return source.result(_in_own_units(restored, clip) if clip.is_volume else restored)
