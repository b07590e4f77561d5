"""Checking a whole segmentation data set: every problem at once, and a summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.names import split_channel
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.outliers import odd_intensities, odd_sizes
from monai_ext.cases.scans.reading import STRIPED
from monai_ext.cases.scans.statistics import CaseStatistics, cached_statistics
from monai_ext.cases.table import Case
from monai_ext.errors import abbreviate
from monai_ext.io.planes import is_plane
from monai_ext.io.volumes import stem
from monai_ext.labels import LabelTable
from monai_ext.runtime import SOLO, World
from monai_ext.utils.work import map_shared


@dataclass
class Findings:
    """The outcome of a check.

    Attributes:
        sound: the cases without problems, with their statistics, by name.
        labels: the declared labels, or `label_<value>` for each value found; None if there are none at all.
        channels: the declared channel names, or as many unnamed ones as most cases have.
    """

    sound: dict[str, tuple[Case, CaseStatistics]]
    labels: LabelTable | None
    channels: list[str]

    def summary(self) -> str:
        """Shapes, spacings and label counts of the sound cases."""
        all_stats = [stats for _, stats in self.sound.values()]
        lines = [f"{len(all_stats)} sound cases; channels: {', '.join(self.channels)}"]
        if not all_stats or self.labels is None:
            return lines[0]
        for title, rows in (("shape", [s.shape for s in all_stats]), ("spacing in mm", [s.spacing for s in all_stats])):
            low, median, high = (" x ".join(f"{v:.4g}" for v in row) for row in np.quantile(rows, (0, 0.5, 1), axis=0))
            lines.append(f"{title} (R, A, S): median {median}, from {low} to {high}")
        counts = [dict(zip(stats.values, stats.counts, strict=True)) for stats in all_stats]
        width = max(len(name) for name in (*self.labels.names, "label"))
        lines.append(f"{'label':<{width}}  value  cases  median voxels")
        for name, value in self.labels.as_dict().items():
            voxels = [count[value] for count in counts if value in count]
            lines.append(f"{name:<{width}}  {value:>5}  {len(voxels):>5}  {np.median(voxels or [0]):>13,.0f}")
        return "\n".join(lines)


def _masks_as_channels(case: Case, stats: CaseStatistics, table: LabeledTable) -> list[str]:
    """A mask that became a channel only by lying beside the image may give the labels away."""
    is_numbered = all(split_channel(stem(path)) for path in case.images)
    if table.is_listed or is_numbered or len(stats.mask_like) == len(case.images):
        return []
    return [
        f"{case.images[number]} would be an input channel, but looks like a label map. "
        "Move it away, or into a folder named masks. If it is an input, list it in a manifest."
        for number in stats.mask_like
    ]


def _label_notes(sound: Mapping[str, tuple[Case, CaseStatistics]], labels: LabelTable) -> list[Problem]:
    """On labels that no case has, and on masks that are stored in two ways."""
    held = {name: set(stats.values) - {0} for name, (_, stats) in sound.items()}
    found = set[int]().union(*held.values())
    notes = []
    if found and (absent := [name for name, value in labels.as_dict().items() if value and value not in found]):
        notes.append(Problem(None, f"None of the {len(sound)} case(s) has a voxel of {abbreviate(absent)}."))
    if found == {1, 255} and found not in held.values():
        high = abbreviate([name for name, values in held.items() if 255 in values])
        text = f"Some masks hold 0 and 1, and others 0 and 255: {high}. They count as two labels."
        notes.append(Problem(None, f"{text} If they are one, store them alike."))
    return notes


def _against_data_set(case: Case, stats: CaseStatistics, table: LabeledTable, channels: list[str]) -> list[str]:
    texts = []
    source = table.description_file
    or_correct = f", or correct {source.name}" if source else ""
    where = f'under "labels" in {source.name}' if source else "with --labels"
    if stats.channels and stats.channels != len(channels):
        texts.append(
            f"{case.images[0]} gives {stats.channels} channels, where {len(channels)} are expected "
            f"({', '.join(channels)}). Add or remove channels{or_correct}."
        )
    if (
        table.labels is not None
        and not case.keeps_overlaps
        and (extra := set(stats.values) - {*table.labels.values, table.ignore_label})
    ):
        texts.append(
            f"{case.label} has label values that are not declared: {abbreviate(list(map(str, sorted(extra))))}. "
            f"Name them {where}, or remove them from the file."
        )
    return texts


def _channels_of(table: LabeledTable, read: list[tuple[Case, CaseStatistics]]) -> list[str]:
    """The declared names, or as many unnamed ones as most cases have. A gray image among colored ones gets three."""
    counts = Counter(stats.channels for _, stats in read if stats.channels).most_common(1)
    has_color = any(stats.channels == 3 and is_plane(case.images[0]) for case, stats in read)
    count = counts[0][0] if counts else 1
    channels = table.channels or [f"channel_{number}" for number in range(3 if has_color else count)]
    for case, stats in read:
        if stats.channels == 1 and len(channels) == 3 and is_plane(case.images[0]):
            stats.channels = 3
            for name in ("foreground", "low", "high", "profiles"):
                setattr(stats, name, 3 * getattr(stats, name))
    return channels


def check_cases(
    table: LabeledTable, names: Collection[str], cache_dir: Path | None, world: World = SOLO, check_units: bool = True
) -> Findings:
    """Read the named cases, sharing the work among the ranks, and enter what is wrong or odd in the table."""
    cases = [case for case in table.labeled if case.name in names]
    all_stats = map_shared(
        lambda case: cached_statistics(case, table.ignore_label, cache_dir), cases, world, "Checking"
    )
    read = list(zip(cases, all_stats, strict=True))
    channels = _channels_of(table, read)
    for case, stats in read:
        texts = stats.problems + _against_data_set(case, stats, table, channels)
        table.problems += [Problem(case.name, text) for text in texts]
        doubts = _masks_as_channels(case, stats, table) + [note for note in stats.notes if note.endswith(STRIPED)]
        table.doubts += [Problem(case.name, text) for text in doubts]
    faulty = {problem.case for problem in table.problems}
    volumes = [(case, stats) for case, stats in read if case.name not in faulty and not is_plane(case.images[0])]
    in_other_units, far_out = odd_sizes(volumes)
    offset, dim = odd_intensities(volumes, channels)
    table.problems += in_other_units
    table.doubts += offset if check_units else []
    faulty |= {problem.case for problem in in_other_units}
    sound = {case.name: (case, stats) for case, stats in read if case.name not in faulty}
    table.notes += [Problem(name, text) for name, (_, stats) in sound.items() for text in stats.notes] + far_out + dim

    found = {value for _, stats in sound.values() for value in stats.values} - {0, table.ignore_label}
    labels = table.labels or (LabelTable({f"label_{value}": value for value in found}) if found else None)
    if sound and not found:
        table.problems.append(Problem(None, f"The label maps in {table.root} hold nothing but background. Check them."))
    if labels is not None:
        table.notes += _label_notes(sound, labels)
    return Findings(sound, labels, channels)
