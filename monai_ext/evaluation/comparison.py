"""`monai-ext compare`: two methods' scores, case by case."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation import markdown
from monai_ext.evaluation.comparison_files import Comparison, markdown_parts, write_comparison
from monai_ext.evaluation.paper import Columns
from monai_ext.evaluation.results import Results, miss_counts, read_results, split_columns
from monai_ext.evaluation.tables import Content, conditions
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import holm_adjusted, paired_p_value, summarize_values
from monai_ext.reports.cases import unknown_cases
from monai_ext.reports.wording import UNKNOWN_DIAGONAL, counted

_OF_THE_DATA = ("true_volume", "input_psnr", "input_ssim")  # the same for any method
_BEST = {"dice": 1.0, "iou": 1.0, "precision": 1.0, "surface_dice": 1.0, "lesion_f1": 1.0, "hd95": 0.0}


def _difference(
    of_a: Columns, of_b: Columns, key: str, score: str, label: str | None, patients: list[str]
) -> tuple[Content, np.ndarray]:
    """The entry of the column `key`, which holds the `score` of a `label`, and its cases' differences."""
    a = of_a[key]
    b = of_b[key]
    is_drawn = ~(np.isnan(of_a.get(f"true_volume_{label}", 0)) | np.isnan(of_b.get(f"true_volume_{label}", 0)))
    misses = {
        side: {kind: counts * is_drawn for kind, counts in miss_counts(own, label).items()}
        for side, own in (("a", of_a), ("b", of_b))
    }
    if score in _BEST:
        # Where one side invents a label, the other's rightly empty map has no score, which would hide the invention.
        a = np.where(np.isnan(a) & ~np.isnan(b) & (misses["b"].get("invented", 0) > 0), _BEST[score], a)
        b = np.where(np.isnan(b) & ~np.isnan(a) & (misses["a"].get("invented", 0) > 0), _BEST[score], b)
    differences = np.subtract(b, a, out=np.zeros(len(a)), where=a != b)  # two infinite distances are equally bad
    is_paired = ~np.isnan(differences)
    summary = summarize_values(differences, patients)
    entry = {
        "score": score,
        "label": label,
        "count": summary.count,
        "mean_a": float(mean_of_known(a[is_paired])),
        "mean_b": float(mean_of_known(b[is_paired])),
        "difference": summary.mean,
        "std": summary.std,
        "median": summary.median,
        "low": summary.low,
        "high": summary.high,
        "p": paired_p_value(differences, patients),
        "p_holm": np.nan,
        "only_a": int(np.sum(~np.isnan(a))) - summary.count,
        "only_b": int(np.sum(~np.isnan(b))) - summary.count,
    }
    entry |= {
        f"{kind}_{side}": int(np.nansum(own[kind]))
        for kind in MISS_COUNTS
        for side, own in misses.items()
        if kind in own
    }
    return entry, differences


def _correct(entries: Iterable[Content]) -> None:
    """Fill in `p_holm`. The labels of one score are a family, and the score of the whole case is a single test."""
    families = defaultdict(list)
    for entry in entries:
        families[entry["score"], entry["label"] is None].append(entry)
    for family in families.values():
        for entry, adjusted in zip(family, holm_adjusted([entry["p"] for entry in family]).tolist(), strict=True):
            entry["p_holm"] = adjusted


def _own_labels(own: Results, other: Results) -> list[str]:
    """The labels of the truth that `own` was scored on, and `other`, which has labels too, was not."""
    theirs = other.labels()
    alone = [label for label in own.labels() if theirs and label not in theirs]
    return [label for label in alone if np.nansum(own.scores.get(f"true_volume_{label}", 1))]


def _remarks(side: str, own: Results, other: Results, unpaired: list[str]) -> Iterator[str]:
    """The notes on the results of one `side`, "A" or "B"."""
    if unpaired:
        yield f"Left out, since only {side} has them: {counted(len(unpaired), 'case')} ({abbreviate(unpaired)})."
    if gaps := own.gaps():
        yield gaps
    if columns := [key for key in own.scores if key not in other.scores and not key.startswith(MISS_COUNTS)]:
        yield f"Only {side} has {abbreviate(columns)}."
    if labels := _own_labels(own, other):
        yield f"The whole case is not compared, since only {side} was scored on {abbreviate(labels)}."
    if words := own.optimism():
        yield f"The scores of {side} {words}. Compare the output of `monai-ext summarize` instead."
    yield from (f"Of {side}: {note}" for note in own.record.get("notes", ()))


def _paired(results: Results, names: Sequence[str]) -> tuple[Columns, list[str], list[str]]:
    """The scores and the patients of the cases with these `names`, in their order, and the names of the others."""
    numbers = {name: number for number, name in enumerate(results.names)}
    rows = list(map(numbers.pop, names))
    scores = {key: values[rows] for key, values in results.scores.items()}
    return scores, [results.patients[row] for row in rows], list(numbers)


def _check_truths(a: Columns, b: Columns, names: Sequence[str]) -> None:
    """Cases of one name must be the same case."""
    keys = [key for key in a if key in b and key.startswith("true_volume_")]
    differs = sum(np.abs(a[key] - b[key]) > 0.01 * np.maximum(a[key], b[key]) for key in keys)
    if others := np.take(names, np.flatnonzero(differs)).tolist():
        raise DataError(
            f"The true volumes of {abbreviate(others)} differ between A and B, so they were scored on other truths. "
            "Score both methods' predictions on one truth, with `monai-ext score`."
        )


def _unequally_drawn(a: Columns, b: Columns, names: Sequence[str]) -> list[str]:
    """Each label that is unknown to only one side in some cases, with those cases."""
    in_b = unknown_cases(b)
    differing = {label: in_a != in_b[label] for label, in_a in unknown_cases(a).items() if label in in_b}
    return [
        f"{label} ({abbreviate(np.compress(own, names).tolist())})" for label, own in differing.items() if own.any()
    ]


def _compare(a: Results, b: Results) -> Comparison:
    """For each score that both have, B minus A on the cases that both have."""
    a.require_all_cases()
    b.require_all_cases()
    in_b = set(b.names)
    if not (names := [name for name in a.names if name in in_b]):
        raise DataError(
            f"No case is in both {a.path} ({abbreviate(a.names, 3)}) and {b.path} ({abbreviate(b.names, 3)}). Score "
            "both methods on the same cases, under the same names and without file endings."
        )
    of_a, patients_a, only_a = _paired(a, names)
    of_b, patients_b, only_b = _paired(b, names)
    patients = min(patients_a, patients_b, key=lambda own: own.count(""))
    _check_truths(of_a, of_b, names)
    unequal = _unequally_drawn(of_a, of_b, names)
    has_same_labels = not unequal and not _own_labels(a, b) and not _own_labels(b, a)
    compared = {
        key: _difference(of_a, of_b, key, score, label, patients)
        for key, (score, label) in split_columns([key for key in of_a if key in of_b]).items()
        if score not in _OF_THE_DATA + MISS_COUNTS and (label is not None or has_same_labels)
    }
    scores = {key: entry for key, (entry, _) in compared.items()}
    if not scores:
        raise DataError(f"{a.path} and {b.path} have no per-case score in common. Give results of the same task.")
    _correct(scores.values())
    notes = [*_remarks("A", a, b, only_a), *_remarks("B", b, a, only_b)]
    if unequal:
        notes.append(
            f"The whole case is not compared, since only one side takes these as not drawn: {abbreviate(unequal)}. "
            "Each is compared where both score it. For all cases, score both with the same --missing_structures."
        )
    if a.has_unknown_distances() or b.has_unknown_distances():
        notes.append(UNKNOWN_DIAGONAL)
    content = {
        "a": str(a.path),
        "b": str(b.path),
        **conditions([a, b], patients),
        "unpaired": {"a": only_a, "b": only_b},
        "notes": notes,
        "scores": scores,
    }
    return Comparison(content, names, of_a, of_b, {key: differences for key, (_, differences) in compared.items()})


def compare_sources(a: Path, b: Path, output: Path | None = None) -> str:
    """Write the files of a comparison, and return how its Markdown begins, or with no `output` all of that."""
    comparison = _compare(read_results(a), read_results(b))
    parts = markdown_parts(comparison.content)
    if output is None:
        return markdown.document(parts)
    write_comparison(output, comparison, markdown.document(parts))
    return markdown.document(parts[:3])
