"""Clean clips, alone or with low-quality partners, checked and split for a run."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from monai_ext.cases.copies import Fingerprint, fingerprint_of
from monai_ext.cases.history import pixel_digest
from monai_ext.cases.layouts.clean_clips import ClipTable, read_clips
from monai_ext.cases.layouts.clips import held_out_names
from monai_ext.cases.problems import Problem
from monai_ext.cases.selection import Selection
from monai_ext.cases.splits import Split, holding_out
from monai_ext.cases.table import Case
from monai_ext.datasets.video.clips import FrameCache
from monai_ext.errors import DataError, SettingError
from monai_ext.shared_work import map_shared
from monai_ext.tasks.video_sr.plan import DEFAULT_FRAMES, Plan
from monai_ext.utils import settings
from monai_ext.utils.paths import existing_path, locate
from monai_ext.workflow.run import Run

_CHECKED_CLIPS = 2000  # Vimeo-90K has 70,000; a fault in one of the others is named when training meets it
_LONE_CLIP_SHARE = 0.2


class FirstFrame(NamedTuple):
    """The channels and sides of a clip, and how many times smaller its partner is."""

    name: str
    shape: tuple[int, ...]
    ratio: int | None


class CleanClips:
    """Finds and splits the clips of a `run`, and looks at the first frame of each.

    Attributes:
        train: the clips; `validation` likewise.
        low_quality: all partners, or None.
        scale: as paired data shows it; else None.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.saved_plan = run.saved_plan(Plan)
        root = existing_path("dataset_dir", run.settings["dataset_dir"])
        low, held_out, split_file, fold = map(run.settings.get, ("low_quality_dir", "held_out", "split_file", "fold"))
        low = None if low is None else existing_path("low_quality_dir", low)
        self.held_out_frames = run.settings["held_out_frames"]
        if self.held_out_frames is not None:
            settings.positive("held_out_frames", self.held_out_frames)
        ways = (held_out, self.held_out_frames, split_file or fold)
        count = sum(way is not None for way in ways)
        if count > 1:
            raise SettingError("Give only one of held_out, held_out_frames, and split_file or fold.")
        table = read_clips(root, low, run.written_folders())
        self._table: ClipTable = table
        self.low_folder = low or (root if table.partners else None)
        self.is_vimeo = locate(root, "sep_testlist.txt").is_file()

        selection = Selection(run, table, self.saved_plan, self._fingerprint, self._digest)
        if not count:
            self.held_out_frames = self._usual_held_out_frames(selection)
        split = selection.split(split_file, fold, self._given_split(held_out, is_usual=not count))
        if not table.is_listed:
            table.doubts += selection.relations.poorer_copies()
        if self.held_out_frames is not None:
            table.doubts += self._learned_frames(selection.learned)
        self._survey(set(table.names if run.checks_only else split.train + split.validation))
        split = selection.accept(split, "clips")
        self.train = [table.clips[name] for name in split.train]
        self.validation = [table.clips[name] for name in split.validation]
        used = dict.fromkeys(split.train + split.validation)
        self.low_quality = [table.partners[name] for name in used] if table.partners else None

    def _usual_held_out_frames(self, selection: Selection) -> float | None:
        """The model's own on its own data. For a single clip, or copies of one, it is the last fifth."""
        table = self._table
        if self.saved_plan is not None and (set(table.names) - selection.new) & set(self.saved_plan.train_cases):
            return self.saved_plan.held_out_frames
        lengths = {len(table.clips[name]) for name in table.usable}
        if self.run.mode != "train" or table.validation or len(lengths) != 1:
            return None
        if len(set(selection.read().groups().values())) > 1:
            return None
        window = settings.integer(
            "frames", self.run.settings["frames"] or getattr(self.run.source_plan, "frames", DEFAULT_FRAMES)
        )
        return max(window, round(_LONE_CLIP_SHARE * lengths.pop()))

    def _given_split(self, held_out: Any, is_usual: bool) -> Split | None:
        table = self._table
        names = table.usable
        if self.held_out_frames is not None:
            return Split(names, names, f"held_out_frames {self.held_out_frames:g} of each")
        if held_out is None and not (self.is_vimeo and is_usual):
            return None
        clips = list(table.clips.values())
        listed = locate(table.root, "sep_testlist.txt") if held_out is None else held_out
        wanted = held_out_names(listed, clips, table.root)
        taken = {*names, *wanted}
        if self.is_vimeo and (train_list := locate(table.root, "sep_trainlist.txt")).is_file():
            taken = wanted | held_out_names(train_list, clips, table.root)
        if self.run.mode == "train" and (tests := [name for name in table.test if name in wanted]):
            raise SettingError(f"held_out names the test clip {tests[0]}, which must not choose weights. Name others.")
        return holding_out([name for name in table.names if name in taken], wanted, "held out by name")

    def _learned_frames(self, learned: set[str]) -> list[Problem]:
        """The clips whose last frames would be scored, though the model or the `init_weights` have learned them."""
        is_training = self.run.mode == "train"
        source: Any = self.run.source_plan if is_training else self.saved_plan
        before = source and source.held_out_frames
        if before is not None and (before < 1) == (self.held_out_frames < 1) and self.held_out_frames <= before:
            return []
        seen = learned if is_training else set(source.train_cases) & set(self._table.names)
        text = f"The weights were trained on some of its last frames. Their run had held_out_frames {before}."
        return [Problem(name, f"{text} Hold out no more than that.") for name in self._table.names if name in seen]

    def _fingerprint(self, case: Case) -> Fingerprint:
        """Of its first and middle frame, since clips may open with one title."""
        clip = self._table.clips[case.name]
        first, middle = (fingerprint_of(frame.numpy()) for frame in FrameCache(0).frames(clip, [0, len(clip) // 2]))
        digests = ["".join(digest[:8] for digest in (*first.digests, *middle.digests))]
        return middle._replace(digests=digests if middle.digests else [])

    def _digest(self, case: Case) -> str:
        return pixel_digest(FrameCache(0).frame(self._table.clips[case.name], 0))

    def _look(self, name: str) -> FirstFrame | Problem:
        clip = self._table.clips[name]
        low = self._table.partners.get(name)
        try:
            shape, *other = (tuple(FrameCache(0).frame(side, 0).shape) for side in (clip, low) if side is not None)
        except DataError as error:
            return Problem(name, str(error))
        if low is None:
            return FirstFrame(name, shape, None)
        channels, rows, columns = other[0]
        ratio = shape[1] // rows
        if (channels, rows * ratio, columns * ratio) != shape:
            return Problem(
                name, f"{low.path} has frames of {other[0]}, which no scale turns into {shape} of {clip.path}."
            )
        return FirstFrame(name, shape, ratio)

    def _survey(self, wanted: set[str]) -> None:
        """Look at the first frames, and enter what is wrong with them in the table."""
        problems = self._table.problems
        names = [case.name for case in self._table.cases if case.name in wanted and not case.fault]
        found = map_shared(self._look, names[:: len(names) // _CHECKED_CLIPS + 1], self.run.world, "Checking")
        problems += [item for item in found if isinstance(item, Problem)]
        self.first_frames = [item for item in found if isinstance(item, FirstFrame)]
        if self.first_frames:
            self.channels, self.scale = statistics.mode((item.shape[0], item.ratio) for item in self.first_frames)
        for name, shape, ratio in self.first_frames:
            if ratio != self.scale or (shape[0] != self.channels and self.run.mode == "train"):
                theirs = f"{self.channels} channel(s)" + ("" if ratio is None else f" and the scale {self.scale}")
                problems.append(Problem(name, f"Its frames are {shape}, but most clips have {theirs}. Convert it."))
