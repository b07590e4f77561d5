"""Checking a whole segmentation data set: every problem at once, and a summary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_ext.cases.layouts.labeled import Layout
from monai_ext.cases.names import split_channel
from monai_ext.cases.problems import LISTED_NAMES, Problem, grouped
from monai_ext.cases.splits import Split, shared_patients
from monai_ext.cases.table import Case
from monai_ext.datasets.volumes.outliers import outliers
from monai_ext.datasets.volumes.statistics import CaseStatistics, cached_statistics
from monai_ext.datasets.work import map_shared
from monai_ext.errors import abbreviate
from monai_ext.io.planes import is_plane
from monai_ext.io.volumes import stem
from monai_ext.labels import LabelTable
from monai_ext.runtime import SOLO, World


def case_names(layout: Layout, with_test: bool = True) -> list[str]:
    """The names of all cases, incomplete ones included, so that a fault in one does not move the others' split."""
    names = [case.name for case in layout.cases] + [problem.case for problem in layout.problems if problem.case]
    return sorted(set(names) - set(() if with_test else layout.test), key=lambda name: (name.casefold(), name))


@dataclass
class Findings:
    """The outcome of a check.

    Attributes:
        sound: the cases without problems, with their statistics, by name.
        labels: the declared labels, or `label_<value>` for each value found; None if there are none at all.
        channels: the declared channel names, or as many unnamed ones as most cases have.
        oddities: things that are odd but allowed.
    """

    sound: dict[str, tuple[Case, CaseStatistics]]
    labels: LabelTable | None
    channels: list[str]
    problems: list[Problem]
    oddities: list[Problem]

    @property
    def notes(self) -> list[str]:
        """The oddities as text, with one line for a kind that repeats."""
        return grouped(self.oddities, LISTED_NAMES)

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


def _masks_as_channels(case: Case, stats: CaseStatistics, layout: Layout) -> list[str]:
    """A mask that became a channel only by lying beside the image may give the labels away."""
    is_numbered = all(split_channel(stem(path)) for path in case.images)
    if layout.is_listed or is_numbered or len(stats.mask_like) == len(case.images):
        return []
    return [
        f"{case.images[number]} would be an input channel, but holds only a few whole values, as a mask does. "
        "Move it away, or into a folder named masks. If it is an input, list it in a manifest."
        for number in stats.mask_like
    ]


def _label_notes(sound: Mapping[str, tuple[Case, CaseStatistics]], labels: LabelTable) -> list[Problem]:
    """On labels that no case has, and on masks that are stored in two ways."""
    held = {name: set(stats.values) - {0} for name, (_, stats) in sound.items()}
    found, notes = set[int]().union(*held.values()), []
    if found and (absent := [name for name, value in labels.as_dict().items() if value and value not in found]):
        notes.append(Problem(None, f"None of the {len(sound)} case(s) has a voxel of {abbreviate(absent)}."))
    if found == {1, 255} and found not in held.values():
        high = abbreviate([name for name, values in held.items() if 255 in values])
        text = f"Some masks hold 0 and 1, and others 0 and 255: {high}. They count as two labels."
        notes.append(Problem(None, f"{text} If they are one, store them alike."))
    return notes


def _against_data_set(case: Case, stats: CaseStatistics, layout: Layout, channels: list[str]) -> list[str]:
    texts = _masks_as_channels(case, stats, layout)
    or_correct = f", or correct {layout.description}" if layout.description else ""
    where = f'under "labels" in {layout.description}' if layout.description else "with --labels"
    if stats.channels and stats.channels != len(channels):
        texts.append(
            f"{case.images[0]} gives {stats.channels} channels, where {len(channels)} are expected "
            f"({', '.join(channels)}). Add or remove channels{or_correct}."
        )
    if (
        layout.labels is not None
        and not case.keeps_overlaps
        and (extra := set(stats.values) - {*layout.labels.values, layout.ignore_label})
    ):
        texts.append(
            f"{case.label} has label values that are not declared: {abbreviate(list(map(str, sorted(extra))))}. "
            f"Name them {where}, or remove them from the file."
        )
    return texts


def check_data_set(layout: Layout, split: Split, cache_dir: Path | None = None, world: World = SOLO) -> Findings:
    """Read every case that `split` uses, sharing the work among the ranks."""
    used = {*split.train, *split.validation}
    cases = [case for case in layout.cases if case.name in used]
    all_stats = map_shared(
        lambda case: cached_statistics(case, layout.ignore_label, cache_dir), cases, world, "Checking"
    )
    usual = Counter(stats.channels for stats in all_stats if stats.channels).most_common(1) or [(1, 0)]
    colors = [
        3 for case, stats in zip(cases, all_stats, strict=True) if stats.channels == 3 and is_plane(case.images[0])
    ]
    channels = layout.channels or [f"channel_{number}" for number in range(max(colors, default=usual[0][0]))]
    for case, stats in zip(cases, all_stats, strict=True):
        if stats.channels == 1 and len(channels) == 3 and is_plane(case.images[0]):  # gray among color
            stats.channels, stats.foreground = 3, 3 * stats.foreground
            stats.low, stats.high = 3 * stats.low, 3 * stats.high

    problems = [Problem(None, text) for text in split.problems]
    problems += [problem for problem in layout.problems if problem.case is None or problem.case in used]
    for case, stats in zip(cases, all_stats, strict=True):
        problems += [Problem(case.name, t) for t in stats.problems + _against_data_set(case, stats, layout, channels)]
    faulty = {problem.case for problem in problems}
    sound = {case.name: (case, s) for case, s in zip(cases, all_stats, strict=True) if case.name not in faulty}
    notes = [note for note in layout.notes if note.case is None or note.case in used]
    notes += [Problem(name, text) for name, (_, stats) in sound.items() for text in stats.notes]
    in_other_units, far_out = outliers([pair for pair in sound.values() if not is_plane(pair[0].images[0])])
    problems, notes = problems + in_other_units, notes + far_out
    for problem in in_other_units:
        del sound[str(problem.case)]

    found = {value for _, stats in sound.values() for value in stats.values} - {0, layout.ignore_label}
    labels = layout.labels or (LabelTable({f"label_{value}": value for value in found}) if found else None)
    if sound and not found:
        problems.append(Problem(None, f"The label maps in {layout.root} hold nothing but background. Check them."))
    if labels is not None:
        notes += _label_notes(sound, labels)
    if len(set(layout.patients.values())) > 1:
        learning = sorted(set(split.train) - set(layout.test))
        if shared := shared_patients(learning, layout.test, layout.patients):
            notes.append(Problem(None, f"Test cases share a patient with training cases: {shared}."))
        if shared := shared_patients(sorted(set(split.validation) - set(layout.test)), layout.test, layout.patients):
            notes.append(Problem(None, f"Test cases share a patient with validation cases: {shared}."))
    trained = {sound[name][1].image_digest: name for name in split.train if name in sound}
    notes += [
        Problem(None, f"{name} (validation) is the same scan as {twin} (training), so its score says little.")
        for name in split.validation
        if name in sound and (twin := trained.get(sound[name][1].image_digest)) not in (None, name)
    ]
    return Findings(sound, labels, channels, problems, notes)
