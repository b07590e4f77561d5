"""Checking a whole segmentation data set: every problem at once, and a summary."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.names import split_channel
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.outliers import FEWEST_CASES, check_intensities, check_sizes
from monai_ext.cases.scans.reading import STRIPED
from monai_ext.cases.scans.stated_units import mixed_units
from monai_ext.cases.scans.statistics import CaseStatistics, ReadCase, cached_statistics
from monai_ext.cases.table import Case
from monai_ext.errors import abbreviate
from monai_ext.io.dicom.references import OF_OTHER_SERIES
from monai_ext.io.planes import is_plane
from monai_ext.io.volumes import stem
from monai_ext.labels import LabelTable
from monai_ext.runtime import World
from monai_ext.shared_work import map_shared


@dataclass
class Findings:
    """The outcome of a check.

    Attributes:
        sound: the cases without problems, with their statistics, by name.
        labels: the declared labels, or `label_<value>` for each value found; None if there are none at all.
        channels: the declared channel names, or as many unnamed ones as most cases have.
    """

    sound: dict[str, ReadCase]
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
        unknown = Counter(name for case, _ in self.sound.values() for name in case.unknown)
        lines.append(f"{'label':<{width}}  value  cases  median voxels" + ("  unknown in" if unknown else ""))
        for name, value in self.labels.as_dict().items():
            voxels = [count[value] for count in counts if value in count]
            lines.append(f"{name:<{width}}  {value:>5}  {len(voxels):>5}  {np.median(voxels or [0]):>13,.0f}")
            if unknown:
                lines[-1] += f"  {unknown[name]:>10}"
        return "\n".join(lines)


def _check_case(case: Case, stats: CaseStatistics, table: LabeledTable, channels: list[str]) -> None:
    """Enter a case's own faults in the table, and how it differs from what the data set declares."""
    problems = list(stats.problems)
    source = table.description_file
    if stats.channels and stats.channels != len(channels):
        or_correct = f", or correct {source.name}" if source else ""
        problems.append(
            f"{case.images[0]} gives {stats.channels} channels, where {len(channels)} are expected "
            f"({', '.join(channels)}). Add or remove channels{or_correct}."
        )
    if table.labels:
        declared = {*table.labels.values, table.ignore_label}
        if extra := [str(value) for value in stats.values if value not in declared]:
            where = f'under "labels" in {source.name}' if source else "with --labels"
            problems.append(
                f"{case.label} has label values that are not declared: {abbreviate(extra)}. "
                f"Name them {where}, or remove them from the file."
            )
    doubts = [note for note in stats.notes if note.endswith(STRIPED)]
    if not table.is_listed:
        doubts += [
            f"{note} Add that series. If the labels hold for {case.images[0]} too, list the two in a manifest."
            for note in dict.fromkeys(stats.notes)
            if note.endswith(OF_OTHER_SERIES)
        ]
    is_numbered = all(split_channel(stem(path)) for path in case.images)
    # A mask that became a channel only by lying beside the image may give the labels away.
    if not table.is_listed and not is_numbered and len(stats.mask_like) < len(case.images):
        doubts += [
            f"{case.images[number]} would be an input channel, but looks like a label map. "
            "Move it away, or into a folder named masks. If it is an input, list it in a manifest."
            for number in stats.mask_like
        ]
    table.problems += [Problem(case.name, text) for text in problems]
    table.doubts += [Problem(case.name, text) for text in doubts]


def _channels_of(table: LabeledTable, read: list[ReadCase]) -> list[str]:
    """The declared names, or as many unnamed ones as most cases have. A gray image among colored ones gets three."""
    count = statistics.mode([stats.channels for _, stats in read if stats.channels] or [1])
    has_color = any(stats.channels == 3 and is_plane(case.images[0]) for case, stats in read)
    channels = table.channels or [f"channel_{number}" for number in range(3 if has_color else count)]
    for case, stats in read:
        if stats.channels == 1 and len(channels) == 3 and is_plane(case.images[0]):
            stats.channels = 3
            for name in ("foreground", "low", "high", "profiles"):
                setattr(stats, name, 3 * getattr(stats, name))
    return channels


def _sound(read: list[ReadCase], table: LabeledTable) -> dict[str, ReadCase]:
    """By name, the cases of which the table has no problem."""
    faulty = dict(table.problems)
    return {case.name: (case, stats) for case, stats in read if case.name not in faulty}


def check_cases(
    table: LabeledTable, names: Collection[str], cache_dir: Path | None, world: World, check_units: bool
) -> Findings:
    """Read the named cases, sharing the work among the ranks, and enter what is wrong or odd in the table."""
    cases = [case for case in table.labeled if case.name in names]
    all_stats = map_shared(
        lambda case: cached_statistics(case, table.ignore_label, cache_dir), cases, world, "Checking"
    )
    read = list(zip(cases, all_stats, strict=True))
    channels = _channels_of(table, read)
    for case, stats in read:
        _check_case(case, stats, table, channels)
    volumes = [(case, stats) for case, stats in _sound(read, table).values() if not is_plane(case.images[0])]
    if len(volumes) >= FEWEST_CASES:
        check_sizes(volumes, table)
        check_intensities(volumes, channels, table, check_units)
    if check_units:
        table.doubts += mixed_units([case for case, _ in volumes])
    sound = _sound(read, table)
    table.notes += [Problem(name, text) for name, (_, stats) in sound.items() for text in stats.notes]

    found = {value for _, stats in sound.values() for value in stats.values} - {0, table.ignore_label}
    labels = table.labels or (LabelTable({f"label_{value}": value for value in found}) if found else None)
    if sound and not found:
        table.add_problem(f"The label maps in {table.root} hold nothing but background. Check them.")
    absent = [name for name, value in labels.as_dict().items() if value and value not in found] if labels else []
    if found and absent:
        table.add_note(f"None of the {len(sound)} case(s) has a voxel of {abbreviate(absent)}.")
    return Findings(sound, labels, channels)
