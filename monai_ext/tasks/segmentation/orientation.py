"""Keeping left and right apart where the orientation of some scans is only a guess."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.sides import has_side
from monai_ext.cases.scans.statistics import ReadCase
from monai_ext.io import nifti
from monai_ext.io.volumes import read_grid
from monai_ext.labels import LabelTable
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.laterality import Positions

_WAY_ON = (
    "Find out which way the axes run, and set the sform of each file that has none, as nibabel.Nifti1Image(array, "
    "affine) does. Such a file is read as L, A, S, and ITK would read it as L, P, S."
)


def is_oriented(image: Path) -> bool:
    """False for a NIfTI file with neither qform nor sform."""
    return not image.name.lower().endswith(nifti.SUFFIXES) or read_grid(image).is_oriented


def _first_sided(names: Iterable[str]) -> str | None:
    return next(filter(has_side, names), None)


def unknown_sides(plan: Plan, image: object, has_orientation: bool) -> str | None:
    """Why a model may confuse left and right in a scan, if only one of it and the training scans has an orientation."""
    sided = _first_sided([*plan.labels, *plan.regions]) or next((pair[0] for pair in plan.swapped_labels), None)
    if sided is None or has_orientation == plan.has_orientation:
        return None
    risk = f"so left and right may change places, and {sided} may be put on the wrong side"
    if has_orientation:
        return (
            f"{image} has an orientation, and the model's training scans had none, {risk}. Store it as those were, "
            "with no qform or sform; or give those their orientation, and train again."
        )
    return f"{image} has no orientation, {risk}. {_WAY_ON}"


def doubts_on_sides(cases: Mapping[str, ReadCase], labels: LabelTable | None, model: Plan | None) -> list[Problem]:
    """The cases whose sides may be exchanged: against the `model` that is evaluated, or else against the others."""
    oriented = {name: is_oriented(case.images[0]) for name, (case, _) in cases.items()}
    if model is not None:
        texts = {name: unknown_sides(model, case.images[0], oriented[name]) for name, (case, _) in cases.items()}
        return [Problem(name, text) for name, text in texts.items() if text]
    if labels is None or len(set(oriented.values())) < 2:
        return []
    positions = Positions([stats for name, (_, stats) in cases.items() if oriented[name]], labels.values[1:])
    twins = (labels.names[labels.values.index(value)] for value, _ in positions.twins())
    if (sided := _first_sided(labels.names) or next(twins, None)) is None:
        return []
    risk = f"has no orientation, and other scans have one, so {sided} may be learned on both left and right."
    return [
        Problem(name, f"{case.images[0]} {risk} {_WAY_ON}") for name, (case, _) in cases.items() if not oriented[name]
    ]
