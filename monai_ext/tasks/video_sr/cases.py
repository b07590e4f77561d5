"""Clean clips, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import contextlib
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.layouts.clips import Clip, find_clips, held_out_names, partners
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import Split
from monai_ext.datasets.video.clips import FrameCache
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError, SettingError
from monai_ext.tasks.video_sr.plan import DEFAULT_FRAMES, Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, locate
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import (
    announce_split,
    check_problems,
    in_validation_folder,
    namesakes,
    paired_folders,
    pixel_digest,
    split_for,
)

_CHECKED_CLIPS = 2000  # Vimeo-90K has 70,000; a fault in one of the others is named when training meets it
_LONE_CLIP_SHARE = 0.2


class FirstFrame(NamedTuple):
    """The channels and sides of a clip, and how many times smaller its partner is."""

    name: str
    shape: tuple[int, ...]
    ratio: int | None


class CleanClips:
    """Finds and splits the clips of a data set, and looks at the first frame of each.

    Args:
        run: the bundle's run.
        dataset_dir: the clean clips, or a folder with them and their partners, such as `gt` and `lq`.
        low_quality_dir: the partners, by name.
        held_out: the validation clips: names, a file of them, or "REDS4".
        held_out_frames: validate on the last frames of every clip instead: a count, or a share below 1.
        split_file: clip names under `train` and `val`.
        fold: which split of several.

    Attributes:
        train: the clips; `validation` likewise.
        low_quality: all partners, or None.
        with_videos: whether videos and cines were looked for.
        scale: as paired data shows it; else None.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        dataset_dir: PathLike | None,
        low_quality_dir: PathLike | None = None,
        held_out: Any = None,
        held_out_frames: float | None = None,
        split_file: PathLike | None = None,
        fold: int | None = None,
    ) -> None:
        self.run, self.saved_plan = run, run.saved_plan(Plan)
        root, clean, self.low_folder = paired_folders(dataset_dir, low_quality_dir)
        held_out, self.held_out_frames = settings.literal(held_out), settings.literal(held_out_frames)
        if self.held_out_frames is not None:
            settings.positive("held_out_frames", self.held_out_frames)
        ways = sum(
            way is not None
            for way in (held_out, self.held_out_frames, settings.literal(split_file) or settings.literal(fold))
        )
        if ways > 1:
            raise SettingError("Give only one of held_out, held_out_frames, and split_file or fold.")
        clips = self._find(root, clean, bool(ways))
        names, test_list = [clip.name for clip in clips], locate(root, "sep_testlist.txt")
        self.is_vimeo = test_list.is_file()
        by_name = {clip.name: clip for clip in clips}
        new = namesakes(run, self.saved_plan, names, lambda name: pixel_digest(FrameCache(0).frame(by_name[name], 0)))
        if not ways and self.saved_plan is not None and (set(names) - new) & set(self.saved_plan.train_cases):
            self.held_out_frames = self.saved_plan.held_out_frames
        elif not ways and len(clips) == 1 and run.mode == "train":
            window = settings.integer("frames", run.settings.get("frames") or DEFAULT_FRAMES)
            self.held_out_frames = max(window, round(_LONE_CLIP_SHARE * len(clips[0])))
        if self.held_out_frames is not None:
            split = Split(names * (run.mode == "train"), names, f"held_out_frames {self.held_out_frames:g} of each")
        elif held_out is not None or (self.is_vimeo and not ways):
            wanted = held_out_names(test_list if held_out is None else held_out, clips, clean)
            train_list = locate(root, "sep_trainlist.txt")
            usable = held_out_names(train_list, clips, clean) if self.is_vimeo and train_list.is_file() else set(names)
            others = [name for name in names if name in usable and name not in wanted] * (run.mode == "train")
            split = Split(others, [name for name in names if name in wanted], "held out by name")
        else:
            own = [clip.name for clip in clips if clean.is_dir() and in_validation_folder(clip.path / "frame", clean)]
            split = split_for(run, root, names, split_file, fold, self.saved_plan, own, new)
        problems = [Problem(None, text) for text in split.problems] + self._survey(
            clips, {*split.train, *split.validation}
        )
        check_problems(root, problems, run.settings.get("skip_bad_cases"))
        bad = {problem.case for problem in problems}
        self.train, self.validation = ([by_name[name] for name in side if name not in bad] for side in split[:2])
        announce_split(run, root, len(self.train), len(self.validation), split.source, "clips")

    def _as_it_began(self, clean: Path, is_split_given: bool) -> list[Clip]:
        """A run from before videos were read resumes, and is scored on its own data set, without them."""
        plan, is_training = self.saved_plan, self.run.mode == "train"
        if plan is not None and plan.video_cases is None and (is_training or not is_split_given):
            with contextlib.suppress(DataError):  # the search for all clips says what is wrong
                clips = find_clips(clean, [*self.run.written_folders(), self.low_folder], with_videos=False)
                if is_training or {clip.name for clip in clips} & set(plan.validation_cases):
                    return clips
        return []

    def _find(self, root: Path, clean: Path, is_split_given: bool) -> list[Clip]:
        """The clean clips, less the videos that cannot be opened on either side. It notes their partners."""
        clips, faults = self._as_it_began(clean, is_split_given), list[Problem]()
        self.with_videos = not clips
        clips = clips or find_clips(clean, [*self.run.written_folders(), self.low_folder], faults)
        lows = None if self.low_folder is None else find_clips(self.low_folder, (), faults, self.with_videos)
        check_problems(root, faults, self.run.settings.get("skip_bad_cases"))
        bad = {casefold(str(fault.case)) for fault in faults}
        if not (clips := [clip for clip in clips if casefold(clip.name) not in bad]):
            raise DataError(f"{root} has no clip that can be read. Fix those above.")
        self.low_quality = None if lows is None else partners(clips, lows, self.low_folder)
        return clips

    def _look(self, pair: tuple[Clip, Clip | None]) -> FirstFrame | Problem:
        clip, low = pair
        try:
            shape, *other = (tuple(FrameCache(0).frame(side, 0).shape) for side in pair if side is not None)
        except DataError as error:
            return Problem(clip.name, str(error))
        ratio = shape[1] // other[0][1] if other else None
        if low is not None and ratio is not None and (other[0][0], other[0][1] * ratio, other[0][2] * ratio) != shape:
            return Problem(
                clip.name, f"{low.path} has frames of {other[0]}, which no scale turns into {shape} of {clip.path}."
            )
        return FirstFrame(clip.name, shape, ratio)

    def _survey(self, clips: list[Clip], wanted: set[str]) -> list[Problem]:
        lows: Any = self.low_quality or [None] * len(clips)
        pairs = [pair for pair in zip(clips, lows, strict=True) if pair[0].name in wanted]
        found = map_shared(self._look, pairs[:: len(pairs) // _CHECKED_CLIPS + 1], self.run.world, "Checking")
        problems = [item for item in found if isinstance(item, Problem)]
        self.first_frames = [item for item in found if isinstance(item, FirstFrame)]
        if self.first_frames:
            self.channels, self.scale = statistics.mode((item.shape[0], item.ratio) for item in self.first_frames)
        for name, shape, ratio in self.first_frames:
            if ratio != self.scale or (shape[0] != self.channels and self.run.mode == "train"):
                theirs = f"{self.channels} channel(s)" + f" and the scale {self.scale}" * (ratio is not None)
                problems.append(Problem(name, f"Its frames are {shape}, but most clips have {theirs}. Convert it."))
        return problems
