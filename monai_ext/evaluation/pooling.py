"""`monai-ext summarize`: the cases of several runs, each once, with intervals."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.last_weights import TrainedRun
from monai_ext.evaluation.launching import Bundle
from monai_ext.evaluation.results import OPTIONS, Results, read_results, split_columns
from monai_ext.evaluation.summary_files import write_summary
from monai_ext.evaluation.tables import Content, conditions, summarized_scores
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.reports.cases import unknown_cases
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import UNKNOWN_DIAGONAL, counted
from monai_ext.utils.paths import safe_name

_MOST_UNEQUAL = 1.25  # the steps of the longest run over those of the shortest, where a clock chose them
_MAY_DIFFER = (
    *("output_dir", "dataset_dir", "cache_dir", "fold", "device", "distributed", "num_workers", "timeout"),
    *("time_limit", "checkpoint_interval", "epoch_length", "init_weights", "compile", "plan_sizes"),
)


def _names(sources: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [source.resolve() for source in sources]
    if twice := [source for source, path in zip(sources, paths, strict=True) if paths.count(path) > 1]:
        raise DataError(f"{twice[0]} is given twice. Give each run once.")
    ends = (
        ["/".join(path.parts[-count:]) for path in paths] for count in range(1, max(len(p.parts) for p in paths) + 1)
    )
    return next(names for names in ends if len(set(map(safe_name, names))) == len(names))


def _refuse_overlaps(cases: Mapping[str, Sequence[str]]) -> None:
    owners: dict[str, str] = {}
    for name, own in cases.items():
        if shared := [case for case in own if owners.setdefault(case, name) != name]:
            raise DataError(
                f"{owners[shared[0]]} and {name} both score {abbreviate(shared)}, and a case may count only once. Give "
                "the folds of one cross-validation. For two methods on the same cases, use `monai-ext compare`."
            )


def _as_given(source: Path) -> Results:
    results = read_results(source)
    if how := results.selection(is_certain=True):
        raise DataError(
            f"The scores in {results.path} are optimistic: {how}. Give the run's own folder, whose last weights are "
            "then evaluated."
        )
    results.require_all_cases()
    return results


def _unequal_steps(runs: Collection[TrainedRun], ratio: float) -> str:
    """The steps of each run that records them, if one made over `ratio` times those of another; otherwise empty."""
    lengths = {run.folder: steps for run in runs if (steps := run.steps())}
    if not lengths or max(lengths.values()) <= ratio * min(lengths.values()):
        return ""
    return abbreviate([f"{steps:,} in {folder.name}" for folder, steps in lengths.items()], 10)


def _check_patients(folds: Iterable[Results]) -> None:
    """A patient with cases in two folds has trained the model that scores either."""
    counts = Counter(patient for results in folds for patient in dict.fromkeys(results.patients))
    if spread := [patient for patient, count in counts.items() if patient and count > 1]:
        raise DataError(
            f"The patients of {abbreviate(spread)} have cases in several folds, so the scores would be optimistic. "
            "Train again on folds that keep each patient together, as `--split_file seeded` does."
        )


def _check_alike(runs: Mapping[str, TrainedRun]) -> None:
    """What can be told before any evaluation."""
    for before, run in itertools.pairwise(runs.values()):
        for field in ("task", "labels", "regions"):
            if (before.plan.get(field) or None) != (run.plan.get(field) or None):
                raise DataError(
                    f"{before.folder} and {run.folder} differ in their {field}. Give the folds of one model."
                )
    is_timed = any(run.settings.get("train_time") for run in runs.values())
    if is_timed and (steps := _unequal_steps(runs.values(), _MOST_UNEQUAL)):
        raise DataError(
            f"train_time gave the runs unequal numbers of steps ({steps}), so they are not folds of one "
            "model. Train them with `monai-ext cross-validate` into a new output_dir, or summarize each by itself."
        )
    for run in runs.values():
        run.check_start()
    named = {name: run for name, run in runs.items() if not run.plan.get("data_digest")}
    _refuse_overlaps({name: run.plan.get("validation_cases", ()) for name, run in named.items()})


def _remarks_on_runs(runs: Sequence[TrainedRun]) -> Iterator[str]:
    validated = {case for run in runs for case in run.plan.get("validation_cases", ())}
    if left := sorted({case for run in runs for case in run.plan.get("train_cases", ())} - validated):
        folds = abbreviate(sorted(str(run.settings.get("fold") or 0) for run in runs), 10)
        listed = "" if runs[0].plan.get("data_digest") else f" ({abbreviate(left)})"
        yield (
            f"This is no whole cross-validation: {counted(len(left), 'case')}{listed} trained, and validated in none "
            f"of these runs, which have the folds {folds}."
        )
    recorded = [run.settings for run in runs if run.settings]
    names = [name for name in dict.fromkeys(name for own in recorded for name in own) if name not in _MAY_DIFFER]
    if differing := [name for name in names if any(own.get(name) != recorded[0].get(name) for own in recorded)]:
        yield f"The runs were trained with different settings: {abbreviate(differing, 10)}."
    if steps := _unequal_steps(runs, 1):
        yield f"The runs trained for unequal numbers of steps: {steps}."
    for run in runs:
        if how := run.head_start():
            yield f"{run.folder} began with init_weights that know cases named as its own, which is optimistic: {how}."
    if any(run.plan.get("largest_component") for run in runs):
        yield "The plans' largest_component was chosen on these cases, so the scores are without that step."
    if any(run.plan.get("false_positive_rate") for run in runs):
        yield "The thresholds were chosen on these cases, so the scores are without them: no mask is cleared."


def _remarks_on_scores(results: Collection[Results], given: Iterable[Results]) -> Iterator[str]:
    """The notes on all `results`, and on those among them that were `given` as they are."""
    yield from filter(None, map(Results.gaps, results))
    for item in given:
        if words := item.optimism():
            yield f"The scores in {item.path} {words}."
        yield from item.record.get("notes", ())
    columns = [set(item.scores) for item in results]
    if partly := sorted(set.union(*columns) - set.intersection(*columns)):
        yield f"Only some of the runs have {abbreviate(partly)}, which are therefore of fewer cases."
    unknown = Counter[str]()
    for item in results:
        unknown.update({label: int(cases.sum()) for label, cases in unknown_cases(item.scores).items()})
    if counts := [f"{label} in {counted(count, 'case')}" for label, count in unknown.items() if count]:
        yield f"Not drawn, and so not scored: {abbreviate(counts, 30)}."
    if any(map(Results.has_unknown_distances, results)):
        yield UNKNOWN_DIAGONAL
    if not any(columns):
        yield "These runs have no score for each case, so there are only those of each run."


def _own_scores(results: Results) -> Content:
    """A run's overall scores, some of which, such as an AUC, no case has by itself."""
    record = recounted(results.record, results.scores, results.labels())
    keys = [
        key for key, (_, label) in split_columns(record).items() if not label and key not in (*OPTIONS, "threshold")
    ]
    return {key: record[key] for key in keys if isinstance(record[key], float | None) or key in MISS_COUNTS}


def _rows(folds: Mapping[str, Results]) -> list[Content]:
    """The rows of the pooled `cases.csv`; none if the runs have no score for each case."""
    has_patients = any(any(results.patients) for results in folds.values())
    rows = []
    for run, results in folds.items():
        for name, patient, *values in zip(results.names, results.patients, *results.scores.values(), strict=True):
            row = {"case": name, "patient": patient} if has_patients else {"case": name}
            rows.append({**row, "run": run, **dict(zip(results.scores, values, strict=True))})
    return rows if any(results.scores for results in folds.values()) else []


def _pooled_columns(results: Collection[Results]) -> dict[str, np.ndarray]:
    """The scores of all cases together."""
    return {
        key: np.concatenate([item.scores.get(key, np.full(len(item.names), np.nan)) for item in results])
        for key in dict.fromkeys(key for item in results for key in item.scores)
    }


def summarize_runs(
    sources: Sequence[Path], output: Path, bundle_for: Callable[[str], Bundle], settings: Mapping[str, Any]
) -> str:
    """Write the files of a summary, and return the beginning of its Markdown.

    Args:
        sources: runs, whose last weights are scored; or folders or files of scores, which are taken as they are.
        output: the folder. Evaluations go into its `runs/`.
        bundle_for: gives the bundle that evaluates a task.
        settings: of those evaluations, in place of training's.
    """
    named = dict(zip(_names(sources), sources, strict=True))
    runs = {name: TrainedRun(path) for name, path in named.items() if (path / "models" / "plan.json").is_file()}
    _check_alike(runs)
    given = {name: _as_given(path) for name, path in named.items() if name not in runs}
    evaluated = {
        name: run.last_results(output / "runs" / safe_name(name), bundle_for(str(run.plan.get("task"))), settings)
        for name, run in runs.items()
    }
    folds = {name: given.get(name) or evaluated[name] for name in named}
    _refuse_overlaps({name: results.names for name, results in folds.items() if results.scores})
    _check_patients(evaluated.values())
    rows = _rows(folds)
    patients = [row.get("patient", "") for row in rows]
    columns = _pooled_columns(folds.values())
    summary = {
        **conditions(folds.values(), patients),
        "notes": [*_remarks_on_runs(list(runs.values())), *_remarks_on_scores(folds.values(), given.values())],
        "runs": [
            {"run": name, "source": str(results.path), "cases": len(results.names), "scores": _own_scores(results)}
            for name, results in folds.items()
        ],
        "scores": summarized_scores(columns, patients),
    }
    return write_summary(output, summary, rows, columns)
