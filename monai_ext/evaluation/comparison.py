"""`monai-ext compare`: two methods' scores, case by case."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation import markdown
from monai_ext.evaluation.pooling import conditions, score_tables
from monai_ext.evaluation.results import (
    Results,
    common_options,
    length_unit,
    read_results,
    split_columns,
    write_results,
)
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.statistics import holm_adjusted, paired_p_value, summarize_values
from monai_ext.reports.wording import counted, figure
from monai_ext.utils.files import csv_text, json_text

_OF_THE_DATA = ("true_volume", "input_psnr", "input_ssim")  # the same for any method


def _difference(a: np.ndarray, b: np.ndarray, patients: Sequence[str]) -> dict[str, Any]:
    has_a, has_b = np.isfinite(a), np.isfinite(b)
    both, differences = has_a & has_b, np.where(has_a & has_b, b, np.nan) - a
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


def _remarks(a: Results, b: Results, unpaired: Mapping[str, list[str]]) -> Iterator[str]:
    for side, own, other in (("A", a, b), ("B", b, a)):
        if names := unpaired[side.lower()]:
            yield f"Left out, since only {side} has them: {counted(len(names), 'case')} ({abbreviate(names)})."
        if own.failures:
            yield f"{side} failed on {abbreviate(own.failures)}. Leaving those out may favor it."
        if gaps := own.gaps():
            yield gaps
        if columns := [key for key in own.scores if key not in other.scores]:
            has_labels = any(key.startswith("dice_") for key in columns)
            consequence = " So its scores of the whole case may be over other labels." * has_labels
            yield f"Only {side} has {abbreviate(columns)}.{consequence}"
        if words := own.optimism():
            yield f"The scores of {side} {words}. Compare the output of `monai-ext summarize` instead."
        yield from (f"Of {side}: {note}" for note in own.record.get("notes", ()))


def _other_truth(columns: Mapping[str, tuple[np.ndarray, np.ndarray]], names: Sequence[str]) -> Iterator[str]:
    """Cases of one name must be the same case."""
    pairs = [pair for key, pair in columns.items() if key.startswith("true_volume_")]
    differs = np.any([np.abs(a - b) > 0.01 * np.maximum(a, b) for a, b in pairs], axis=0) if pairs else []
    if others := [name for name, is_other in zip(names, differs, strict=False) if is_other]:
        yield f"The true volumes of {abbreviate(others)} differ between A and B, so they were scored on other truths."


def compare_results(a: Results, b: Results) -> dict[str, Any]:
    """The content of `comparison.json`: for each score that both have, B minus A on the cases that both have."""
    in_a, in_b = ({name: n for n, name in enumerate(x.names) if name not in x.failures} for x in (a, b))
    if not (names := [name for name in in_a if name in in_b]):
        raise DataError(
            f"No case is in both {a.path} ({abbreviate(a.names, 3)}) and {b.path} ({abbreviate(b.names, 3)}). Score "
            "both methods on the same cases, under the same names and without file endings."
        )
    rows_a, rows_b = ([places[name] for name in names] for places in (in_a, in_b))
    columns = {key: (values[rows_a], b.scores[key][rows_b]) for key, values in a.scores.items() if key in b.scores}
    known = max((a, rows_a), (b, rows_b), key=lambda side: sum(bool(side[0].patients[row]) for row in side[1]))
    patients = [known[0].patients[row] for row in known[1]]
    scores = {
        key: {"score": score, "label": label, **_difference(*columns[key], patients)}
        for key, (score, label) in split_columns(list(columns)).items()
        if score not in _OF_THE_DATA
    }
    if not scores:
        raise DataError(f"{a.path} and {b.path} have no per-case score in common. Give results of the same task.")
    _correct(scores)
    unpaired = {"a": [name for name in in_a if name not in in_b], "b": [name for name in in_b if name not in in_a]}
    people = len(set(patients) - {""}) + patients.count("") if any(patients) else None
    notes = [*_remarks(a, b, unpaired), *_other_truth(columns, names)]
    about = {"a": str(a.path), "b": str(b.path), "cases": len(names), "patients": people, **common_options([a, b])}
    return {**about, "length_unit": length_unit([a, b]), "unpaired": unpaired, "notes": notes, "scores": scores}


def _cells(entry: Mapping[str, Any]) -> list[Any]:
    means = [entry[key] for key in ("count", "mean_a", "mean_b", "difference")]
    tests = [figure(entry[key], 2) for key in ("p", "p_holm")]
    return [*means, markdown.interval(entry["low"], entry["high"]), *tests, entry["only_a"], entry["only_b"]]


def _markdown(comparison: Mapping[str, Any]) -> list[str]:
    people = f" of {counted(comparison['patients'], 'patient')}" if comparison["patients"] else ""
    lines = [
        f"A is {comparison['a']}, and B is {comparison['b']}.",
        f"Paired: {counted(comparison['cases'], 'case')}{people}.",
        "p is of Wilcoxon's signed-rank test. Holm's correction is over the labels of each score.",
    ]
    header = ["Pairs", "A", "B", "B - A", "95% interval", "p", "Holm's p", "Only A", "Only B"]
    notes = markdown.bullets(lines + conditions(comparison) + comparison["notes"])
    return [markdown.heading("Comparison", 1), notes, *score_tables(comparison, header, _cells)]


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
