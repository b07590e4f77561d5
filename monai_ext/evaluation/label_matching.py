"""Choosing the labels that `score` scores, and holding each side's files to them as training holds a data set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.scans.drawn import ABSENT, question_of
from monai_ext.cases.scans.naming import assign_values
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.codings import assumed_colors, choose_codings, codings_of
from monai_ext.evaluation.descriptions import (
    Description,
    given_description,
    predicted_description,
    predicting_model,
    true_description,
)
from monai_ext.evaluation.label_names import FOREGROUND, LabelNames, listed_structures, names_of_files
from monai_ext.evaluation.provenance import Model
from monai_ext.evaluation.sources import Pair, Sources
from monai_ext.io.structures import name_key
from monai_ext.labels import LabelTable
from monai_ext.utils.paths import safe_name


class _Reading(NamedTuple):
    """The labels that are `scored`, and those that the `true` and the `predicted` files have, if they are others.

    `assumption` says what was taken for granted in that, and what to do if it is wrong.
    """

    scored: Description | None
    true: Description | None = None
    predicted: Description | None = None
    assumption: str = ""


def _renamed(scored: Description, own: Description) -> dict[str, int]:
    """The `own` labels that have no name of a scored one, but its value, unless a shared name has other values."""
    if scored.moved_in(own):
        return {}
    return {name: value for name, value in own.unnamed_in(scored).items() if value in scored.table.values}


def _with_spellings(scored: Description, spellings: Mapping[str, int]) -> Description:
    return scored._replace(table=LabelTable(scored.table.spellings | dict(spellings)))


def _with_colors(scored: Description, own: Description | None) -> Description:
    """The `scored` labels with the `own` names of their colors as spellings, and the colors of the `own` names."""
    if own is None:
        return scored
    known = scored.values_by_key()
    spellings = {
        name: scored.table.spellings[scored.colors[color]]
        for color, name in own.colors.items()
        if name in own.members and name_key(name) not in known and scored.colors.get(color) in scored.members
    }
    return _with_spellings(scored, spellings)._replace(colors=scored.colors or own.colors)


def _reading_of_both(true: Description, predicted: Description) -> _Reading:
    """A run's labels are scored, as in its evaluation, and otherwise the truth's."""
    scored, own = (predicted, true) if predicted.is_plan else (true, predicted)
    scored = _with_colors(scored, own)
    renamed = _renamed(scored, own)
    names = dict(zip(scored.table.values, scored.table.names, strict=True))
    pairs = [
        f"{names[value]} and {name}"
        for name, value in renamed.items()
        if value and f"label_{value}" not in (name, names[value])
    ]
    assumption = ""
    if pairs:
        joined = {name: value for name, value in (scored.table.spellings | renamed).items() if value}
        assumption = (
            f"{scored.source} and {own.source} give one value to {abbreviate(pairs)}. If those are one structure, give "
            f'--labels "{joined}". If not, give --labels without them.'
        )
        if set(map(name_key, scored.members)) & set(map(name_key, own.members)):  # so both are in one language
            raise DataError(assumption)
    return _Reading(_with_spellings(scored, renamed), true, predicted, assumption)


def _reading_of_given(given: Description, true: Description | None, predicted: Description | None) -> _Reading:
    """`--labels` replaces the truth's description, unless it joins labels or is plainly that of a model."""
    if true is None:
        return _Reading(_with_spellings(given, _renamed(given, predicted)) if predicted else given, None, predicted)
    moved = given.moved_in(true)
    if predicted and (moved or predicted.moved_in(true)):
        return _Reading(given, true, predicted)
    if not moved:
        return _Reading(given, None, predicted if predicted and predicted.moved_in(given) else None)
    values = list(given.table.spellings.values())
    if any(values.count(given.table.spellings.get(name, -1)) > 1 for name in moved):
        return _Reading(given, true, true)
    difference = f"{given.source} and {true.source} give different values to {abbreviate(moved)}."
    if set(map(name_key, given.members)).difference(true.values_by_key()):
        advice = "The former is taken for the predictions, and the latter for the truth. If that is wrong, correct it."
        return _Reading(given, true, assumption=f"{difference} {advice}")
    advice = "The former is taken for both sides. If it is only the predictions', put it in a dataset.json among them."
    return _Reading(given, assumption=f"{difference} {advice}")


def _choose(given: Description | None, true: Description | None, predicted: Description | None) -> _Reading:
    if given and given.is_plan:
        return _choose(None, true, given)
    if given:
        return _reading_of_given(_with_colors(_with_colors(given, true), predicted), true, predicted)
    if true and predicted:
        return _reading_of_both(true, predicted)
    return _Reading(true or predicted)


def _numbered_names(paths: Iterable[Path | None], scored: Description) -> dict[str, int]:
    """The structures that are called `label_<value>` for want of a name, and have the value of a scored label."""
    items = [item for path in paths if path for item in listed_structures(path)[0]]
    found = {item.name: item.value for item in items if item.value and item.name == f"label_{item.value}"}
    known = scored.values_by_key()
    return {name: value for name, value in found.items() if value in scored.table.values and name not in known}


def _table(root: Path, cases: list[Case], scored: Description | None, own: Description | None) -> LabeledTable:
    """One side's cases, whose files have their `own` labels, under the `scored` ones."""
    table = LabeledTable(root=root, cases=cases)
    if scored is None:
        return table
    moved = own.moved_in(scored) if own else []
    if own and moved and (own.regions or scored.regions):
        raise DataError(
            f"{own.source} and {scored.source} give different values to {abbreviate(moved)}, and regions are not "
            "matched by name. Convert the predictions to the truth's values."
        )
    if not moved:
        scored = _with_spellings(scored, _numbered_names((case.label for case in cases), scored))
    table.labels = scored.table
    table.regions = scored.regions
    table.ignore_label = scored.ignore
    if own is not None:
        table.own_labels[None] = own.table, own.ignore
        if own.ignore is not None and own.ignore not in scored.table.values:
            table.ignore_label = own.ignore
    return table


def _true_table(sources: Sources, pairs: list[Pair], reading: _Reading, missing: Any) -> LabeledTable:
    """The true cases, each with the values of its labels and its unknown ones. Its problems are the pairs' faults."""
    rows = {case.name: case for case in sources.layout.cases} if sources.layout else {}
    cases = [rows.get(pair.name) or Case(pair.name, (), pair.truth) for pair in pairs]
    table = _table(sources.truth, cases, reading.scored, reading.true)
    table.own_labels |= sources.layout.own_labels if sources.layout else {}
    assign_values(table, missing)
    faults = dict(table.problems)
    for pair in pairs:
        pair.fault = faults.get(pair.name, "")
    return table


def _predicted_table(sources: Sources, pairs: list[Pair], scored: Description, own: Description | None) -> LabeledTable:
    """The predictions, each with the values of its labels. One that they lack was not predicted."""
    cases = [Case(pair.name, (), pair.pred) for pair in pairs if pair.pred]
    known = scored.values_by_key()
    as_files = {safe_name(name): value for name, value in scored.table.as_dict().items()}
    scored = _with_spellings(scored, {name: value for name, value in as_files.items() if name_key(name) not in known})
    table = _table(sources.predictions, cases, scored, own)
    # So that a name is found to be a spelling of a label even if no prediction has the label's own.
    table.drawn_in = {name: [str(pair.truth) for pair in pairs] for name in scored.table.names[1:]}
    assign_values(table, ABSENT)
    return table


def _require_sound(table: LabeledTable) -> None:
    """Stop at a doubt, or at a problem that is of no single case."""
    if texts := [text for case, text in (*table.problems, *table.doubts) if case is None]:
        raise DataError(f"In {table.root}: {texts[0]}")


def _ask_about_missing(table: LabeledTable) -> None:
    """Stop if a case lacks a label, and nothing says what that means. A region that is drawn whole needs no parts."""
    lacking = table.lacking
    if table.labels and table.regions:
        drawn = {(name_key(name), case) for name, cases in table.drawn_in.items() for case in cases}
        for label, cases in lacking.items():
            value = table.labels.spellings[label]
            regions = [name_key(name) for name, values in table.regions.members.items() if value in values]
            cases[:] = [case for case in cases if any((region, case) not in drawn for region in regions)]
    if lacking := {label: cases for label, cases in lacking.items() if cases}:
        raise DataError(f"In {table.root}: {question_of(lacking)}")


def _recalled(model: Model | None, sources: Sources, scored: Description | None) -> Any:
    """The `missing_structures` that a model was trained with, if it is scored on that data."""
    if model is None or model.data is None or model.is_from_elsewhere(str(sources.truth)):
        return None
    missing = model.settings.get("missing_structures")
    if isinstance(missing, Mapping) and scored is not None:
        return {name: meaning for name, meaning in missing.items() if name_key(name) in scored.values_by_key()}
    return missing


def _require_common_values(sources: Sources, table: LabeledTable, labels: LabelTable) -> None:
    """Where joined data sets number their labels differently, nothing says what a predicted value means."""
    joined = Description(table.root, labels)
    if any(joined.moved_in(Description(source, own)) for source, (own, _) in table.own_labels.items()):
        for path in (pair.pred for pair in sources.pairs if pair.pred):
            if listed_structures(path) == ([], True):
                raise DataError(
                    f"The data sets in {table.root} have values of their own, and {path} has no names. Give the "
                    f'predictions\' values, as in --labels "{{{labels.names[1]!r}: 1}}".'
                )


def _note_left_out(sources: Sources, reading: _Reading) -> None:
    """Say which true labels a model does not have."""
    if not (reading.scored and reading.scored.is_plan and reading.true):
        return
    if names := [name for name, value in reading.true.unnamed_in(reading.scored).items() if value]:
        sources.note(f"The model has no {abbreviate(names)}, which is not scored. To score it, give --labels.")


def _foreground(sources: Sources, pairs: list[Pair], reading: _Reading, missing: Any) -> LabelNames:
    """All true structures as one label, which is unknown in a case if any of them is. An ignore label still holds."""
    table = _true_table(sources, pairs, reading, missing)
    _ask_about_missing(table)
    for pair, case in zip(pairs, table.cases, strict=True):
        pair.true_case = case._replace(unknown=(FOREGROUND,) if case.unknown else ())
    codings = codings_of(sources.truth, reading.scored)
    if not codings.colors:
        codings.labels = {}
    choose_codings(sources, pairs, codings, codings)
    return LabelNames({FOREGROUND: [1]}, table.ignore_label, missing_structures=missing)


def _with_codings(sources: Sources, pairs: list[Pair], reading: _Reading, names: LabelNames) -> LabelNames:
    """Set the codings of the pairs. Return the `names`, or where there are none, a label for each color."""
    true = codings_of(sources.truth, reading.true or reading.scored)
    if reading.scored is None and len(names.members) > 1:
        true.labels = {name: values[0] for name, values in names.members.items()}
    elif reading.scored is not None and not true.colors:
        true.colors = dict(reading.scored.colors)
    predicted = true
    if reading.true or reading.predicted:
        predicted = codings_of(sources.predictions, reading.predicted or reading.scored)
    choose_codings(sources, pairs, true, predicted)
    if true.colors and not names.members:
        names = LabelNames({name: [value] for name, value in true.labels.items()})
    is_stated = reading.predicted is not None or (reading.scored is not None and reading.scored.is_plan)
    if not is_stated and (assumption := assumed_colors(pairs, true)):
        sources.note(assumption)
        names.assumption = assumption
    return names


def match_labels(
    sources: Sources, labels: Any = None, missing: Any = None, *, as_one: bool = False, skips: bool = False
) -> LabelNames:
    """Find the labels that are scored, and give each pair the values of its files and its unknown labels.

    Args:
        sources: the pairs.
        labels: `--labels`. By default they are those of the run's plan, of a `dataset.json`, or of the label files.
        missing: `--missing_structures`. By default it is that of the run, on its own data.
        as_one: all structures make up the label `FOREGROUND`.
        skips: the cases without a prediction are not scored.

    Raises:
        DataError: when the files can be read in several ways.
    """
    pairs = [pair for pair in sources.pairs if not pair.fault and (pair.pred or not skips)]
    model = predicting_model(sources)
    true = true_description(sources)
    predicted = predicted_description(sources, model)
    if as_one:
        scored = true or predicted
        return _foreground(sources, pairs, _Reading(scored), missing or _recalled(model, sources, scored))
    reading = _choose(given_description(labels), true, predicted)
    missing = missing or _recalled(model, sources, reading.scored)
    table = _true_table(sources, pairs, reading, missing)
    scored = reading.scored
    if scored is None and table.labels and (table.own_labels or not table.drawn_in):  # joined, or from `annotated`
        _require_common_values(sources, table, table.labels)
        scored = Description(sources.truth, table.labels, table.ignore_label)
    if scored is None:
        if table.drawn_in and table.labels is None:
            raise DataError(f"No structure in {sources.truth} has a contour. Check the path.")
        table.problems.clear()  # `names_of_files` links names to values
        names = names_of_files(sources, pairs)
    else:
        names = LabelNames(scored.members, table.ignore_label, scored.table.spellings, assumption=reading.assumption)
    _require_sound(table)
    _ask_about_missing(table)
    _note_left_out(sources, reading)
    if reading.assumption:
        sources.note(reading.assumption)
    names.missing_structures = missing
    predictions = {}
    if table.labels is not None:
        found = _predicted_table(sources, pairs, scored or Description(table.root, table.labels), reading.predicted)
        _require_sound(found)
        predictions = {case.name: case for case in found.cases}
    for pair, case in zip(pairs, table.cases, strict=True):
        pair.true_case = case if scored else case._replace(structures=(), recoding=())
        pair.predicted_case = predictions.get(pair.name, pair.predicted_case) if scored else pair.predicted_case
    return _with_codings(sources, pairs, reading._replace(scored=scored), names)
