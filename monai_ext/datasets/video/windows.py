"""Windows of neighboring video frames, for training and for evaluation."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_ext.cases.layouts.clips import Clip, find_clips, held_out_names, partners
from monai_ext.datasets.video.clips import FrameCache, states_white, white_level_of
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.depth import FULL_WHITE, WHITES, white_of
from monai_ext.io.geometry import crop_start
from monai_ext.io.pixels import to_unit
from monai_ext.io.volumes import volume_files
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_at
from monai_ext.utils.indexing import Offsets
from monai_ext.utils.paths import existing_path

PADDINGS = ("replicate", "reflection", "new_info", "circle")


def shortest_clip(size: int, padding: str) -> int:
    return {"replicate": 1, "reflection": size // 2 + 1}.get(padding, size)


def _odd(size: Any) -> int:
    if settings.integer("size", size) % 2 == 0:
        raise SettingError(f"A window's size must be odd, got {size}.")
    return int(size)


def frame_window(center: int, size: int, length: int, padding: str) -> list[int]:
    """The numbers, from 0, of the frames in a window around one frame of a clip.

    Args:
        center: the target frame, from 0.
        size: frames in the window; odd.
        length: frames in the clip.
        padding: what stands in beyond the clip's ends. At the first frame, five frames are 0 0 0 1 2 with "replicate",
            2 1 0 1 2 with "reflection", 4 3 0 1 2 with "new_info" and 3 4 0 1 2 with "circle".
    """
    half = _odd(size) // 2
    last = length - 1
    padding = settings.choice("padding", padding, PADDINGS)
    if not 0 <= center <= last or length < shortest_clip(size, padding):
        raise SettingError(f"No window of {size} frames with {padding} padding fits frame {center} of {length}.")

    def stand_in(number: int) -> int:
        edge, inward = (0, 1) if number < 0 else (last, -1)
        beyond = abs(number - edge)
        return {
            "replicate": edge,
            "reflection": edge + inward * beyond,
            "new_info": center + inward * (half + beyond),
            "circle": number + inward * size,
        }[padding]

    return [number if 0 <= number <= last else stand_in(number) for number in range(center - half, center + half + 1)]


def _clips_of(name: str, given: PathLike | Sequence[Clip]) -> list[Clip]:
    return list(given) if isinstance(given, list | tuple) else find_clips(existing_path(name, given))  # type: ignore[arg-type]


def _frames_for(clip: Clip, held_out: float, training: bool) -> Clip:
    """The frames before the held-out ones, or those themselves."""
    count = round(held_out * len(clip)) if settings.positive("held_out_frames", held_out) < 1 else held_out
    boundary = max(0, len(clip) - settings.integer("held_out_frames", count, 0))
    return clip.part(0, boundary) if training else clip.part(boundary, len(clip))


class FrameWindows(Randomizable, Sequence[dict[str, Any]]):
    """One window for each frame of each clip: videos, DICOM cines, frame folders, TIFF stacks, 2D+time NIfTI.

    An item has `image` (frames, channels, rows, columns) and the target `label` (channels, rows, columns), in 0..1,
    with `clip`, `frame` and `name`, which is `<clip>/<frame>`, the frames' `numbers` and the target file's `dtype`.
    If that is uint16, `white` is the value that counts as 1.
    Evaluation items are deterministic. Training items are drawn at each access, keyed by a `KeyedLoader`, so do not
    put them in a `CacheDataset`.

    Args:
        root: the clean clips; for inference, the inputs.
        size: frames in a window; odd.
        low_quality: the same clips, `scale` times smaller. Without it the window is clean, to be degraded on the fly.
        scale: 1 for deblurring.
        training: draw windows that need no padding, and crop, flip and rotate them with their target.
        held_out: clip names, a file of them, or "REDS4". Training takes the other clips, and evaluation these.
        held_out_frames: likewise the last frames of each clip, as a count or a share below 1. No window has both kinds.
        padding: for evaluation; see `frame_window`.
        centre_only: only each clip's middle frame is a target, as in Vimeo-90K.
        crop_size: in training, the target's side; a multiple of `scale`.
        frame_steps: in training, the distances between frames to draw from.
        reverse: in training, run time backwards in half of the windows.
        flip: in training, mirror half of the windows left to right; EDVR's `use_flip`.
        rotate: in training, mirror half top to bottom, and transpose half of the square ones; EDVR's `use_rot`.
        border_mode: the window starts at the target and runs whichever way fits.
        cache_mb: the bound on decoded frames, in each process.
        white_level: of 16-bit frames, such as 4095; by default the least that holds the clips. A brighter clip gets
            its own.
    """

    def __init__(
        self,
        root: PathLike | Sequence[Clip],
        size: int = 5,
        *,
        low_quality: PathLike | Sequence[Clip] | None = None,
        scale: int = 1,
        training: bool = False,
        held_out: Sequence[str] | PathLike | None = None,
        held_out_frames: float | None = None,
        padding: str = "replicate",
        centre_only: bool = False,
        crop_size: int | None = None,
        frame_steps: Sequence[int] = (1,),
        reverse: bool = False,
        flip: bool = True,
        rotate: bool = True,
        border_mode: bool = False,
        cache_mb: float = 1024,
        white_level: int | None = None,
    ) -> None:
        self.size = _odd(size)
        self.scale = settings.integer("scale", scale)
        self.training = settings.flag("training", training)
        self.centre_only = settings.flag("centre_only", centre_only)
        self.reverse = settings.flag("reverse", reverse)
        self.border_mode = settings.flag("border_mode", border_mode)
        self.flip = settings.flag("flip", flip)
        self.rotate = settings.flag("rotate", rotate)
        self.padding = settings.choice("padding", padding, PADDINGS)
        self.crop_size = None if crop_size is None else settings.integer("crop_size", crop_size)
        self.frame_steps = [settings.integer("frame_steps", step) for step in np.ravel(frame_steps).tolist() or [0]]
        if (self.crop_size or 0) % self.scale:
            raise SettingError(f"crop_size must be a multiple of scale {self.scale}, got {crop_size}.")
        self.cache = FrameCache(settings.number("cache_mb", cache_mb, 0))
        self.R = np.random.RandomState()
        self.white_level = None if white_level is None else settings.choice("white_level", white_level, WHITES)
        self._clip_whites: dict[int, int] = {}
        self.clips = _clips_of("root", root)
        self._all_clips = self.clips  # so that training and evaluation find the same white
        if held_out is not None:
            names = held_out_names(held_out, self.clips, root)
            self.clips = [clip for clip in self.clips if (clip.name in names) != self.training]
            if not self.clips:
                raise DataError(f"held_out leaves no clip of {root} for {'training' if training else 'evaluation'}.")
        self.inputs = self.clips
        if low_quality is not None:
            self.inputs = partners(self.clips, _clips_of("low_quality", low_quality), low_quality)
            pairs = zip(self.clips, self.inputs, strict=True)  # inference knows only the input's range
            self.clips = [replace(c, range_from=low.path) if low.is_volume else c for c, low in pairs]
        if held_out_frames is not None:
            self.clips, self.inputs = (
                [_frames_for(clip, held_out_frames, self.training) for clip in side]
                for side in (self.clips, self.inputs)
            )
        self._ratio = 1 if low_quality is None else self.scale
        needed = (
            (self.size - 1) * min(self.frame_steps) + 1 if self.training else shortest_clip(self.size, self.padding)
        )
        if short := [f"{clip.path} ({len(clip)})" for clip in self.clips if len(clip) < needed]:
            raise DataError(
                f"Windows need {needed} frames, and these clips have fewer: {abbreviate(short)}. Use shorter windows"
                + (", or change held_out_frames." if held_out_frames else ", or replicate padding for evaluation.")
            )
        self._targets = Offsets(1 if self.centre_only else len(clip) for clip in self.clips)

    def __len__(self) -> int:
        return self._targets.total

    def _locate(self, index: int) -> tuple[int, int]:
        which, frame = self._targets.locate(index)
        return which, len(self.clips[which]) // 2 if self.centre_only else frame

    def record(self, index: int) -> dict[str, Any]:
        clip = self.clips[self._locate(index)[0]]
        return {"name": clip.name, "image": clip.path}

    def fingerprint(self) -> str:
        """Of the clips' names and frames, and of the start of each one's first file."""
        digest = hashlib.sha256()
        for clip in dict.fromkeys([*self.clips, *self.inputs]):
            digest.update(ascii((clip.name, clip.frames)).encode())
            first = clip.path / clip.frames[0] if clip.is_folder else clip.path
            digest.update(read_at(volume_files(first)[0] if first.is_dir() else first, 0, 2**14))
        return digest.hexdigest()[:12]

    def _draw_window(self, center: int, length: int) -> tuple[int, list[int]]:
        steps = [step for step in self.frame_steps if (self.size - 1) * step < length]
        step = steps[self.R.randint(len(steps))]
        backwards = self.reverse and self.R.random_sample() < 0.5
        reach = (self.size - 1) * step
        if self.border_mode:
            if center + reach >= length and center < reach:  # neither way fits
                center = int(self.R.randint(length - reach))
            step *= -1 if center + reach >= length or (backwards and center >= reach) else 1
            return center, [center + place * step for place in range(self.size)]
        if not reach // 2 <= center < length - reach // 2:
            center = int(self.R.randint(reach // 2, length - reach // 2))
        numbers = list(range(center - reach // 2, center + reach // 2 + 1, step))
        return center, numbers[::-1] if backwards else numbers

    def _crop(
        self, frames: list[torch.Tensor], target: torch.Tensor, clip: Clip
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        assert self.crop_size is not None
        if min(target.shape[1:]) < self.crop_size:
            raise DataError(
                f"{clip.path} has frames of {tuple(target.shape[1:])}. Lower crop_size from {self.crop_size}."
            )
        side = self.crop_size // self._ratio
        ratio = self._ratio
        top, left = crop_start(self.R, frames[0].shape[1:], [side, side]).tolist()
        cropped = [frame[:, top : top + side, left : left + side] for frame in frames]
        return cropped, target[:, top * ratio : (top + side) * ratio, left * ratio : (left + side) * ratio]

    def _clip_white(self, which: int, sides: Sequence[Clip], least: int) -> int:
        """One for all frames of a clip and of its input, since a white for each window would flicker."""
        if which not in self._clip_whites:
            frames = (self.cache.frame(clip, number) for clip in dict.fromkeys(sides) for number in range(len(clip)))
            self._clip_whites[which] = white_of(frames, least)
        return self._clip_whites[which]

    def _whites(self, which: int, frames: list[torch.Tensor], target: torch.Tensor) -> list[int]:
        """The 16-bit values that count as 1 in a window's `frames` and in its `target`."""
        sides = [(self.inputs[which], frames), (self.clips[which], [target])]
        is_measured = [shown[0].dtype == torch.uint16 and not states_white(clip) for clip, shown in sides]
        measured = list(itertools.compress(sides, is_measured))
        if not measured:
            return [FULL_WHITE, FULL_WHITE]
        if self.white_level is None:
            self.white_level = white_level_of(self._all_clips)
        if self.training:  # where no window depends on another, so that no clip need be read whole
            white = white_of((frame for _, shown in measured for frame in shown), self.white_level)
        else:
            white = self._clip_white(which, [clip for clip, _ in measured], self.white_level)
        return [white if flag else FULL_WHITE for flag in is_measured]

    def __getitem__(self, index: Any) -> Any:
        which, center = self._locate(index)
        clip = self.clips[which]
        source = self.inputs[which]
        if self.training:
            center, numbers = self._draw_window(center, len(clip))
        elif self.border_mode:
            step = 1 if len(clip) - 1 - center >= min(center, self.size - 1) else -1
            numbers = [min(max(center + step * place, 0), len(clip) - 1) for place in range(self.size)]
        else:
            numbers = frame_window(center, self.size, len(clip), self.padding)
        frames = self.cache.frames(source, numbers)
        target = self.cache.frame(clip, center)
        for number, frame in zip(numbers, frames, strict=True):
            enlarged = (len(frame), *(side * self._ratio for side in frame.shape[1:]))
            if source is clip and (frame.shape, frame.dtype) != (target.shape, target.dtype):
                raise DataError(
                    f"{clip.path} changes its size or type at frame {clip.frames[number]}, which is "
                    f"{tuple(frame.shape)}, {frame.dtype}, while {clip.frames[center]} is {tuple(target.shape)}, "
                    f"{target.dtype}. Replace that frame, or split the clip there."
                )
            if enlarged != target.shape or frame.dtype != frames[0].dtype:
                raise DataError(
                    f"Frame {source.frames[number]} of {source.path} is {tuple(frame.shape)}, {frame.dtype}, "
                    f"which at scale {self._ratio} does not fit {tuple(target.shape)} in {clip.path}, or its "
                    "neighbors. Check the files and the scale."
                )
        image_white, label_white = self._whites(which, frames, target)
        if self.training and self.crop_size:
            frames, target = self._crop(frames, target, clip)
        pair = [to_unit(torch.stack(frames), image_white), to_unit(target, label_white)]
        if self.training:
            # All three are always drawn, so that a switch changes no other draw.
            *flips, transpose = (self.R.random_sample(3) < 0.5) & [self.rotate, self.flip, self.rotate]
            pair = [x.flip([axis for axis, flip in zip((-2, -1), flips, strict=True) if flip]) for x in pair]
            if transpose and target.shape[1] == target.shape[2]:  # or the samples would make no batch
                pair = [x.mT.contiguous() for x in pair]
        frame_name = Path(clip.frames[center]).stem
        return {
            "image": pair[0],
            "label": pair[1],
            "clip": clip.name,
            "frame": frame_name,
            "name": f"{clip.name}/{frame_name}",
            "numbers": torch.tensor(numbers) + clip.start,
            "dtype": str(target.dtype).removeprefix("torch."),
            "white": label_white,
        }
