"""The table of a video data set: clean clips, each perhaps with a low-quality partner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from monai_ext.cases.finishing import finish
from monai_ext.cases.folders import Skipped, paired_folders, side_of_path
from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.clips import Clip, all_clips, clip_at, partners_or_faults, video_name
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.names import marks_labels
from monai_ext.cases.pairing import misplacement
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case, Table
from monai_ext.utils.paths import casefold, locate


@dataclass
class ClipTable(Table):
    """The table of a video data set, with its `clips` and their low-quality `partners` by the cases' names."""

    clips: dict[str, Clip] = field(default_factory=dict)
    partners: dict[str, Clip] = field(default_factory=dict)


def _videos_with_frames(clips: Iterable[Clip]) -> dict[str, str]:
    """By name, one patient for a video and a folder of as many frames that has its name."""
    groups = group_by(clips, lambda clip: (casefold(video_name(clip.path)), len(clip))).values()
    pairs = [group for group in groups if sorted(clip.is_video for clip in group) == [False, True]]
    return {clip.name: pair[0].name for pair in pairs for clip in pair}


def _named_as_labels(cases: list[Case]) -> list[Problem]:
    """The clips in a folder such as `Annotations` or `masks` that have the name of a clip elsewhere."""
    marked = {case.name for case in cases if any(map(marks_labels, case.name.split("/")))}
    plain = {word for case in cases if case.name not in marked for word in case.name.split("/")}
    text = "seems to hold label maps, and would count as a clean clip. Give the folder of the clips alone."
    masks = [case for case in cases if case.name in marked and not plain.isdisjoint(case.name.split("/"))]
    return [Problem(case.name, f"{case.images[0]} {text}") for case in masks]


def read_clips(root: Path, low: Path | None, without: Skipped) -> ClipTable:
    """The table of the clean clips in a folder or a manifest, with their partners in `low` or a folder such as `lq`."""
    if is_list(root):
        table = ClipTable(**vars(read_list(root)))
        table.clips = {case.name: clip_at(case.name, case.images[0]) for case in table.cases}
        table.partners = {case.name: clip_at(case.name, case.low_quality) for case in table.cases if case.low_quality}
    else:
        table = ClipTable(root)
        clean, low = paired_folders(root, low)
        table.clips = {clip.name: clip for clip in all_clips(clean, [*without, low], must_open=False)}
        patients = _videos_with_frames(table.clips.values())
        for name, clip in table.clips.items():
            folders = (clip.path if clip.is_folder else clip.path.parent).parts[len(clean.parts) :]
            table.cases.append(Case(name, (clip.path,), split=side_of_path(folders), patient=patients.get(name, "")))
        table.doubts += _named_as_labels(table.cases)
    lows = list(table.partners.values()) if low is None else all_clips(low, (), must_open=False)
    if lows:
        matched = partners_or_faults(list(table.clips.values()), lows, low or root)
        table.partners = {clip.name: clip for clip in matched}
    for number, case in enumerate(table.cases):
        partner = table.partners.get(case.name)
        case = case._replace(
            label=None, fault=case.fault or table.clips[case.name].fault or (partner.fault if partner else "")
        )
        if partner is not None and not case.fault:
            case = case._replace(low_quality=partner.path)
            if text := misplacement(case.images[0], partner.path, reorients=False):
                table.add_doubt(text, case.name)
        table.cases[number] = case
    table.folders_are_classes = locate(root, "sep_testlist.txt").is_file()  # Vimeo-90K's own lists part its folders
    finish(table)
    return table
