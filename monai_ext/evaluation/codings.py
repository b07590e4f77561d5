"""Reading the masks that `score` is given as training would: in colors, or as white on black."""

from __future__ import annotations

from collections.abc import Sequence

from monai_ext.cases.groups import group_by
from monai_ext.cases.scans.codings import Codings
from monai_ext.evaluation.descriptions import Description
from monai_ext.evaluation.sources import Pair, Sources
from monai_ext.io.planes import AS_STORED


def codings_of(source: object, description: Description | None) -> Codings:
    """What a description, if there is one, says of some masks."""
    if description is None:
        return Codings(source, {}, None, {})
    labels = {name: value for name, value in description.table.as_dict().items() if value}
    return Codings(source, labels, description.ignore, dict(description.colors))


def _choose(sources: Sources, codings: Codings, true: Sequence[Pair], predicted: Sequence[Pair]) -> None:
    """Set the coding of the truth of some pairs, and of the prediction of some."""
    codings.choose([pair.truth for pair in true], [pair.pred for pair in predicted if pair.pred])
    for note in codings.notes:
        sources.note(note)
    for pair in true:
        pair.fault = pair.fault or codings.faults.get(pair.truth, "")
        pair.true_case = pair.true_case._replace(coding=codings.of_file.get(pair.truth, AS_STORED))
    for pair in predicted:
        if pair.pred:
            pair.fault = pair.fault or codings.faults.get(pair.pred, "")
            pair.predicted_case = pair.predicted_case._replace(coding=codings.of_file.get(pair.pred, AS_STORED))


def choose_codings(sources: Sources, pairs: Sequence[Pair], true: Codings, predicted: Codings) -> None:
    """Set the codings of the pairs. `true` and `predicted` are one object if the two sides have the same values.

    The cases of joined data sets go by their own descriptions.
    """
    parts = sources.layout.own_labels if sources.layout else {}
    groups = group_by(pairs, lambda pair: pair.true_case.description if pair.true_case.description in parts else None)
    others = groups.pop(None, [])
    for source, own in groups.items():
        colors = sources.layout.colors.get(source, {}) if sources.layout else {}
        _choose(sources, codings_of(source, Description(source, *parts[source], colors=colors)), own, ())
    if true is predicted:
        _choose(sources, true, others, pairs)
    else:
        _choose(sources, true, others, ())
        _choose(sources, predicted, (), pairs)


def assumed_colors(pairs: Sequence[Pair], codings: Codings) -> str:
    """What the values are taken for, if only one side has masks in color, and there are several labels."""
    sides = ((pair.predicted_case, pair.true_case) for pair in pairs if pair.pred)
    if len(codings.labels) < 2 or all(bool(ours.coding.colors) == bool(theirs.coding.colors) for ours, theirs in sides):
        return ""
    listed = ", ".join(f"{value} is {name}" for name, value in codings.labels.items())
    return f"In the label maps that have no colors, {listed}. If that is wrong, give --labels."
