"""The verdict on a prediction: its findings against the model's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from monai_ext.errors import abbreviate
from monai_ext.reports.wording import figure
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.review.findings import Findings, StructureFindings
from monai_ext.tasks.segmentation.review.limits import Limits, StructureLimits
from monai_ext.workflow.verdicts import Verdict

SOME_CHECKS = "Only some checks ran. For all, give monai-ext evaluate three or more cases that this model gets right."
_AGREEMENT_WITHOUT_LIMITS = 0.5
_NAMED_STRUCTURES = 5


def _apart(value: float, limit: float) -> tuple[str, str]:
    """A value and the limit that it is below, rounded away from each other, so that they never look equal."""
    return f"{math.floor(1000 * value) / 1000:.3f}", f"{math.ceil(1000 * limit) / 1000:.3f}"


def _doubts_on_certainty(confidence: float, agreement: float, limits: Limits | StructureLimits) -> Iterator[str]:
    if limits.confidence is not None and confidence < limits.confidence:
        found, least = _apart(confidence, limits.confidence)
        yield f"has a confidence of {found}, where {least} or more is usual"
    if limits.agreement is not None and agreement < limits.agreement:
        found, least = _apart(agreement, limits.agreement)
        yield f"has an agreement of {found} among the members, where {least} or more is expected"


def _doubts_on_structure(found: StructureFindings, limits: StructureLimits, findings: Findings, unit: str) -> list[str]:
    """Each is to follow its name."""
    if not found.parts.voxels:
        return ["is empty, though every labeled case has it"] if limits.is_always_there else []
    doubts = []
    if limits.volumes and limits.true_volumes and not limits.volumes[0] <= found.volume <= limits.volumes[1]:
        least, most = (figure(end, 3) for end in limits.true_volumes)
        doubts.append(f"measures {figure(found.volume, 3)} {unit}, where the labeled cases have {least} to {most}")
    if limits.large_parts is not None and found.parts.large > limits.large_parts:
        doubts.append(f"has {found.parts.large} large parts, more than in any labeled case")
    if limits.edges is not None and (edges := [edge for edge in found.edges if edge not in limits.edges]):
        where = f"the scan's {' and '.join(edges)} edge" if findings.grid.is_placed else "an edge of the image"
        doubts.append(f"is cut by {where}, as in no labeled case")
    return [*doubts, *_doubts_on_certainty(found.confidence, found.agreement, limits)]


def _doubts_on_appearance(measures: np.ndarray, limits: Sequence[Sequence[float]]) -> Iterator[str]:
    """Of one channel."""
    low, high = np.transpose(limits)
    if np.isnan(measures).any():
        yield "blank"
    if (measures < low)[:-1].any() or (measures > high)[:-1].any():
        yield "of other intensities"
    if measures[-1] < low[-1]:
        yield "smoother"
    if measures[-1] > high[-1]:
        yield "noisier or sharper"


def _rounded(value: float) -> float:
    """Further digits would depend on the device and its memory."""
    return round(value, 4)


class Judge:
    """Gives the verdict on a result of the model with this `plan`. Without `limits`, few checks are left."""

    def __init__(self, plan: Plan, limits: Limits | None) -> None:
        self.plan = plan
        self.limits = limits or Limits(is_never_empty=True, agreement=_AGREEMENT_WITHOUT_LIMITS)

    def _on_whole(self, findings: Findings) -> Iterator[str]:
        limits = self.limits
        if limits.has_mostly_failed:
            yield f"The model has a Dice under 0.5 on {limits.failed_cases} of its {limits.cases} validation cases."
        for name, measures, ends in zip(self.plan.channels, findings.appearance, limits.appearance or (), strict=False):
            if hows := " and ".join(_doubts_on_appearance(measures, ends)):
                subject = f"The channel {name}" if self.plan.channels[1:] else "The scan"
                yield f"{subject} is unlike the validation cases: it is {hows}."
        if limits.is_never_empty and not any(own.parts.voxels for own in findings.structures.values()):
            yield "No structure was found."
        if doubts := ". It ".join(
            _doubts_on_certainty(findings.mean("confidence"), findings.mean("agreement"), limits)
        ):
            yield f"The result {doubts}."

    def _row(self, name: str, findings: Findings) -> dict[str, Any]:
        """Of one structure: its row of `structures.csv`, and for the report its `usual_volumes`."""
        found = findings.structures[name]
        limits = self.limits.structures.get(name, StructureLimits())
        is_in_pixels = not findings.grid.is_placed and findings.grid.spacing == (1, 1, 1) and 1 in findings.grid.shape
        doubts = _doubts_on_structure(found, limits, findings, "thousand pixels" if is_in_pixels else "mL")
        return {
            "label": name,
            "volume_ml": math.nan if is_in_pixels else float(f"{found.volume:.7g}"),
            "parts": found.parts.count,
            "confidence": _rounded(found.confidence),
            "agreement": _rounded(found.agreement),
            "voxels": found.parts.voxels,
            "reason": f"{name} {'. It '.join(doubts)}." if doubts else "",
            "usual_volumes": limits.true_volumes,
        }

    def __call__(self, findings: Findings, notes: Sequence[str] = ()) -> Verdict:
        """The `notes` are the warnings about the input, each of which is a reason too."""
        rows = [self._row(name, findings) for name in findings.structures]
        reasons = [*notes, *self._on_whole(findings)]
        if empty := [row["label"] for row in rows if row["reason"] and not row["voxels"]]:
            reasons.append(f"Empty, though in every labeled case: {abbreviate(empty)}.")
        doubted = [row for row in rows if row["reason"] and row["voxels"]]
        reasons += [row["reason"] for row in doubted[:_NAMED_STRUCTURES]]
        if others := [row["label"] for row in doubted[_NAMED_STRUCTURES:]]:
            reasons.append(f"Also doubtful: {abbreviate(others)}.")
        confidence = findings.mean("confidence")
        has_structures = any(row["voxels"] for row in rows)
        is_complete = self.limits.confidence is not None
        caveat = "" if is_complete else SOME_CHECKS
        if is_complete and has_structures and math.isnan(confidence):
            caveat = "Only some checks ran, since the postprocessing gets no probabilities."
        return Verdict(reasons, caveat, _rounded(confidence), rows)
