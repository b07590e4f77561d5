"""The units that the headers of PET and SPECT state. Values in counts, Bq/ml and SUV cannot be compared."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.problems import Problem
from monai_ext.cases.table import Case
from monai_ext.io.dicom.folders import first_header

_ADVICE = "Export them in one unit. If they are right as they are, set --check_units false."


def unit_of(path: Path) -> str:
    """What the header of a scan says that its values measure; empty if it does not say."""
    header = first_header(path)
    return header.scales[0].unit if header and header.scales else ""


def _by_file(cases: Sequence[Case]) -> Iterator[list[tuple[Case, Path, str]]]:
    """For the cases' first files, their second ones and so on: each that states a unit, with its case and that unit."""
    for number in range(max((len(case.images) for case in cases), default=0)):
        files = [(case, path) for case in cases for path in case.images[number : number + 1]]
        yield [(case, path, unit) for case, path in files if (unit := unit_of(path))]


def mixed_units(cases: Sequence[Case]) -> Iterator[Problem]:
    """The cases with a file in another unit than most cases have in its place."""
    for stated in filter(None, _by_file(cases)):
        usual, count = Counter(unit for _, _, unit in stated).most_common(1)[0]
        example = next(path for _, path, unit in stated if unit == usual)
        for case, path, unit in stated:
            if unit != usual:
                text = f"{path} is in {unit}, and {count} other scan(s) in {usual}, such as {example}."
                yield Problem(case.name, f"{text} {_ADVICE}")


def mixed_pairs(cases: Sequence[Case]) -> Iterator[Problem]:
    """The pairs whose input and target are in different units."""
    for case in cases:
        if case.low_quality is not None:
            low = unit_of(case.low_quality)
            clean = unit_of(case.images[0])
            if low and clean and low != clean:
                text = f"{case.low_quality} is in {low}, and {case.images[0]} in {clean}."
                yield Problem(case.name, f"{text} Export them in one unit.")


def training_units(cases: Sequence[Case]) -> dict[str, list[list[str]]]:
    """For a plan's `training_ranges`: the units of each of a case's files. Empty if no scan states any."""
    units = [sorted({unit for _, _, unit in stated}) for stated in _by_file(cases)]
    return {"units": units} if any(units) else {}


def unknown_unit(plan: Any, paths: Sequence[Path]) -> str | None:
    """Say so if a file of a scan states a unit that no training case of the `plan` had in its place."""
    for path, known in zip(paths, plan.training_ranges.get("units", ()), strict=False):
        if known and (unit := unit_of(Path(path))) and unit not in known:
            return f"{path} is in {unit}, and the training data in {' and '.join(known)}. {_ADVICE}"
    return None
