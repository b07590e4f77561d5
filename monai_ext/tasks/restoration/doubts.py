"""Clean images that may be something else, or that do not belong with their partners."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from monai_ext.cases.copies import Fingerprint, find_copies
from monai_ext.cases.groups import join
from monai_ext.cases.names import marks_labels, without_role, words
from monai_ext.cases.pairing import misplacement
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans import units
from monai_ext.cases.table import Case
from monai_ext.io.formats import name_of
from monai_ext.tasks.restoration.cache import Facts


def label_maps(cases: Sequence[Case], facts: Mapping[str, Facts]) -> Iterator[Problem]:
    """The volumes that look like label maps beside scans that do not, and the images named as others' masks."""
    scan_folders = {case.images[0].parent for case in cases if not facts[case.name].is_label_like}
    plain = {words(without_role(name_of(case.images[0]))) for case in cases if not _says_labels(case.images[0])}
    for case in cases:
        path = case.images[0]
        looks_so = facts[case.name].is_label_like and path.parent in scan_folders
        if looks_so or (_says_labels(path) and words(without_role(name_of(path))) in plain):
            text = f"{path} seems to be a label map, and would count as a clean image."
            yield Problem(case.name, f"{text} Move it away, or list the images in a manifest.")


def _says_labels(path: Path) -> bool:
    return marks_labels(path.name) or marks_labels(path.parent.name)


def misplaced_pairs(cases: Sequence[Case]) -> Iterator[Problem]:
    """The pairs of volumes that lie in different places."""
    for case in cases:
        if case.low_quality is not None and (text := misplacement(case.images[0], case.low_quality)):
            yield Problem(case.name, text)


def exchanged_inputs(cleans: Mapping[str, Facts], lows: Mapping[str, Facts]) -> Iterator[Problem]:
    """The pairs whose input shows another case's clean image, and not its own. Both are by the cases' names."""
    prints = {f"clean {name}": Fingerprint(*facts.fingerprint) for name, facts in cleans.items()}
    prints |= {f"input {name}": Fingerprint(*facts.fingerprint) for name, facts in lows.items()}
    marks = [(name, copy) for copy in find_copies(prints, {}) for name in copy[:2]]
    groups = join(list(prints), marks)
    shown = {groups[f"clean {name}"]: name for name in cleans}
    for name in lows:
        group = groups[f"input {name}"]
        if group in shown and group != groups[f"clean {name}"]:
            yield Problem(
                name, f"Its input shows the image of {shown[group]}, and not its own. Check the files' names."
            )


def not_hounsfield(path: Path, profile: units.Profile) -> str | None:
    """Say so if a volume that will be seen in the fixed window of CT cannot be in Hounsfield units."""
    if not profile or (units.may_be_hounsfield(profile) and not units.has_offset_tissue(profile)):
        return None
    return f"{path} has intensities from {units.describe(profile)}, and CT needs Hounsfield units. {units.ADVICE}"


def are_ct(facts: Sequence[Facts]) -> bool:
    """Whether most volumes show air, and none is of another modality. A mix is seen scan by scan in its own range."""
    if not facts or any(units.is_other_modality(fact.profile) for fact in facts):
        return False
    return bool(np.median([fact.has_air for fact in facts]) > 0.5)
