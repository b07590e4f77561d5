"""`monai-ext compare`: two methods' scores, case by case."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation import markdown
from monai_ext.evaluation.pooling import conditions, counted_misses, score_tables
from monai_ext.evaluation.results import (
    Results,
    common_options,
    length_unit,
    miss_columns,
    read_results,
    split_columns,
    write_results,
)
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import holm_adjusted, paired_p_value, summarize_values
from monai_ext.reports.wording import UNKNOWN_DIAGONAL, counted, figure
from monai_ext.utils.files import csv_text, json_text

_OF_THE_DATA = ("true_volume", "input_psnr", "input_ssim")  # the same for any method
_BEST = {"dice": 1.0, "iou": 1.0, "precision": 1.0, "surface_dice": 1.0, "lesion_f1": 1.0, "hd95": 0.0}

Columns = Mapping[str, np.ndarray]  # one side's scores of the paired cases


def _values(own: Columns, other: Columns, key: str, score: str, label: str | None) -> np.ndarray:
    """One side's column `key`. Where the `other` invents a label, this side's rightly empty map scores best.

    It has no score of its own, and the pair would otherwise be left out, and the invention with it.
    """
    invented = other.get(miss_columns(label)["invented"])
    if score not in _BEST or invented is None:
        return own[key]
    return np.where(np.isnan(own[key]) & ~np.isnan(other[key]) & (invented > 0), _BEST[score], own[key])


def _misses(a: Columns, b: Columns, label: str | None) -> dict[str, int]:
    """How many each side has, as `missed_a` and so on."""
    return {
        f"{kind}_{side}": int(np.nansum(columns[name]))
        for kind, name in miss_columns(label).items()
        for side, columns in (("a", a), ("b", b))
        if name in columns
    }


def _difference(a: np.ndarray, b: np.ndarray, patients: Sequence[str]) -> dict[str, Any]:
    has_a = ~np.isnan(a)
    has_b = ~np.isnan(b)
    both = has_a & has_b
    differences = np.subtract(b, a, out=np.zeros(len(a)), where=a != b)  # two infinite distances are equally bad
    summary = summarize_values(differences, patients)
    return {
        "count": summary.count,
        "mean_a": float(mean_of_known(a[both])),
        "mean_b": float(mean_of_known(b[both])),
        "difference": summary.mean,
        **{name: getattr(summary, name) for name in ("std", "median", "low", "high")},
        "p": paired_p_value(differences, patients),
        "p_holm": np.nan,
        "only_a": int((has_a & ~both).sum()),
        "only_b": int((has_b & ~both).sum()),
    }


def _correct(scores: Mapping[str, dict[str, Any]]) -> None:
    """The labels of one score are a family. The score of the whole case is a single test."""
    families = defaultdict[tuple[str, bool], list[dict[str, Any]]](list)
    for entry in scores.values():
        families[entry["score"], entry["label"] is None].append(entry)
    for entries in families.values():
        for entry, adjusted in zip(entries, holm_adjusted([entry["p"] for entry in entries]).tolist(), strict=True):
            entry["p_holm"] = adjusted


def _own_labels(own: Results, other: Results) -> list[str]:
    """The labels of the truth that `own` was scored on, and `other`, which has labels too, was not."""
    theirs = other.labels()
    alone = [label for label in own.labels() if theirs and label not in theirs]
    return [label for label in alone if np.any(own.scores.get(f"true_volume_{label}", 1))]


def _remarks(a: Results, b: Results, unpaired: Mapping[str, list[str]]) -> Iterator[str]:
    for side, own, other in (("A", a, b), ("B", b, a)):
        if names := unpaired[side.lower()]:
            yield f"Left out, since only {side} has them: {counted(len(names), 'case')} ({abbreviate(names)})."
        if gaps := own.gaps():
            yield gaps
        if columns := [key for key in own.scores if key not in other.scores and not key.startswith(MISS_COUNTS)]:
            yield f"Only {side} has {abbreviate(columns)}."
        if labels := _own_labels(own, other):
            yield f"The whole case is not compared, since only {side} was scored on {abbreviate(labels)}."
        if words := own.optimism():
            yield f"The scores of {side} {words}. Compare the output of `monai-ext summarize` instead."
        yield from (f"Of {side}: {note}" for note in own.record.get("notes", ()))
    if a.has_unknown_distances() or b.has_unknown_distances():
        yield UNKNOWN_DIAGONAL


def _check_truths(a: Columns, b: Columns, names: Sequence[str]) -> None:
    """Cases of one name must be the same case."""
    pairs = [(a[key], b[key]) for key in a if key in b and key.startswith("true_volume_")]
    differs = np.any([np.abs(x - y) > 0.01 * np.maximum(x, y) for x, y in pairs], axis=0) if pairs else []
    if others := [name for name, is_other in zip(names, differs, strict=False) if is_other]:
        raise DataError(
            f"The true volumes of {abbreviate(others)} differ between A and B, so they were scored on other truths. "
            "Score both methods' predictions on one truth, with `monai-ext score`."
        )


def compare_results(a: Results, b: Results) -> dict[str, Any]:
    """The content of `comparison.json`: for each score that both have, B minus A on the cases that both have."""
    a.require_all_cases()
    b.require_all_cases()
    in_a, in_b = ({name: n for n, name in enumerate(x.names)} for x in (a, b))
    if not (names := [name for name in in_a if name in in_b]):
        raise DataError(
            f"No case is in both {a.path} ({abbreviate(a.names, 3)}) and {b.path} ({abbreviate(b.names, 3)}). Score "
            "both methods on the same cases, under the same names and without file endings."
        )
    rows_a, rows_b = ([places[name] for name in names] for places in (in_a, in_b))
    of_a = {key: values[rows_a] for key, values in a.scores.items()}
    of_b = {key: values[rows_b] for key, values in b.scores.items()}
    known = max((a, rows_a), (b, rows_b), key=lambda side: sum(bool(side[0].patients[row]) for row in side[1]))
    patients = [known[0].patients[row] for row in known[1]]
    _check_truths(of_a, of_b, names)
    has_same_labels = not _own_labels(a, b) and not _own_labels(b, a)
    scores = {
        key: {"score": score, "label": label}
        | _difference(_values(of_a, of_b, key, score, label), _values(of_b, of_a, key, score, label), patients)
        | _misses(of_a, of_b, label)
        for key, (score, label) in split_columns([key for key in of_a if key in of_b]).items()
        if score not in (*_OF_THE_DATA, *MISS_COUNTS) and (label is not None or has_same_labels)
    }
    if not scores:
        raise DataError(f"{a.path} and {b.path} have no per-case score in common. Give results of the same task.")
    _correct(scores)
    unpaired = {"a": [name for name in in_a if name not in in_b], "b": [name for name in in_b if name not in in_a]}
    people = len(set(patients) - {""}) + patients.count("") if any(patients) else None
    notes = list(_remarks(a, b, unpaired))
    about = {"a": str(a.path), "b": str(b.path), "cases": len(names), "patients": people, **common_options([a, b])}
    return {**about, "length_unit": length_unit([a, b]), "unpaired": unpaired, "notes": notes, "scores": scores}


def _cells(entry: Mapping[str, Any], misses: Sequence[str]) -> list[Any]:
    means = [entry[key] for key in ("count", "mean_a", "mean_b", "difference")]
    tests = [figure(entry[key], 2) for key in ("p", "p_holm")]
    counts = [entry.get(key) for key in ("only_a", "only_b", *misses)]
    return [*means, markdown.interval(entry["low"], entry["high"]), *tests, *counts]


def _markdown(comparison: Mapping[str, Any]) -> list[str]:
    people = f" of {counted(comparison['patients'], 'patient')}" if comparison["patients"] else ""
    lines = [
        f"A is {comparison['a']}, and B is {comparison['b']}.",
        f"Paired: {counted(comparison['cases'], 'case')}{people}.",
        "p is of Wilcoxon's signed-rank test. Holm's correction is over the labels of each score.",
    ]
    header = ["Pairs", "A", "B", "B - A", "95% interval", "p", "Holm's p", "Only A", "Only B"]
    misses = counted_misses(comparison)
    header += [key.replace("_", " ").title() for key in misses]
    notes = markdown.bullets(lines + conditions(comparison) + comparison["notes"])
    tables = score_tables(comparison, header, lambda entry: _cells(entry, misses))
    return [markdown.heading("Comparison", 1), notes, *tables]


def compare_sources(a: Path, b: Path, output: Path | None = None) -> str:
    """Write `comparison.json`, `.csv` and `.md`, and return how the Markdown begins, or with no `output` all."""
    comparison = compare_results(read_results(a), read_results(b))
    parts = _markdown(comparison)
    if output is None:
        return markdown.document(parts)
    texts = {"csv": csv_text(list(comparison["scores"].values())), "md": markdown.document(parts)}
    write_results(
        output, {f"comparison.{kind}": text for kind, text in (texts | {"json": json_text(comparison)}).items()}
    )
    return markdown.document(parts[:3])
