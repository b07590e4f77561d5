"""Reading the masks that `score` is given as training would: in colors, or as white on black."""

from __future__ import annotations

from dataclasses import replace

from monai_ext.cases.colors import BACKGROUND, IGNORE
from monai_ext.cases.scans.codings import Codings
from monai_ext.evaluation.label_names import LabelNames, colors_of_model
from monai_ext.evaluation.sources import Sources
from monai_ext.io.planes import AS_STORED


def _with_values_of(run: LabelNames, names: LabelNames) -> LabelNames:
    """The `names`, with the values that the predictions of a `run` have for their colors."""
    theirs = {color: run.members[name][0] for color, name in run.colors.items() if name in run.members}
    unused = max(theirs.values(), default=0) + 1
    members: dict[str, list[int]] = {}
    for number, (color, name) in enumerate(names.colors.items()):
        if name != BACKGROUND:
            members.setdefault(name, []).append(theirs.get(color, unused + number))
    ignore = unused + len(names.colors) if members.pop(IGNORE, None) else None
    return replace(names, members=members, ignore=ignore)


def with_codings(sources: Sources, names: LabelNames, has_threshold: bool) -> LabelNames:
    """Set the codings of the pairs, and return the `names` with a label for each color that has none.

    With a threshold, any label of the truth is foreground, and gray predictions are left as they are.
    """
    run = colors_of_model(sources)
    if run is not None and not names.members:
        names = run
    elif run is not None and names.colors and not has_threshold:
        names = _with_values_of(run, names)
    if has_threshold:
        labels = {name: 1 + (names.ignore or 0) for name in names.colors.values() if name not in (BACKGROUND, IGNORE)}
    elif names.colors:
        labels = {name: values[0] for name, values in names.members.items()}
    elif names.is_declared or len(names.members) > 1:
        labels = {
            name if len(values) == 1 else f"label_{value}": value
            for name, values in names.members.items()
            for value in values
        }
    else:
        labels = {}
    pairs = [pair for pair in sources.pairs if not pair.fault]
    codings = Codings(sources.truth, labels, names.ignore, names.colors)
    codings.choose([pair.truth for pair in pairs], [pair.pred for pair in pairs if pair.pred])
    for note in codings.notes:
        sources.note(note)
    for pair in pairs:
        pair.fault = codings.faults.get(pair.truth, "")
        pair.truth_coding = codings.of_file.get(pair.truth, AS_STORED)
        if pair.pred:
            pair.fault = pair.fault or codings.faults.get(pair.pred, "")
            coding = codings.of_file.get(pair.pred, AS_STORED)
            pair.pred_coding = coding._replace(white=0) if has_threshold else coding
    if has_threshold or not codings.colors:
        return names
    if not names.members:
        names = LabelNames({name: [value] for name, value in codings.labels.items()})
    is_mixed = any(pair.pred and bool(pair.pred_coding.colors) != bool(pair.truth_coding.colors) for pair in pairs)
    if is_mixed and run is None and len(names.members) > 1:
        listed = ", ".join(f"{value} is {name}" for name, value in codings.labels.items())
        sources.note(f"In the label maps that have no colors, {listed}. If that is wrong, give --labels.")
        names.is_assumed = True
    return names
