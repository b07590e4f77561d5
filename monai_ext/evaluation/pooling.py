"""`monai-ext summarize`: the cases of several runs, each once, with intervals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation import markdown
from monai_ext.evaluation.last_weights import TrainedRun
from monai_ext.evaluation.launching import Bundle
from monai_ext.evaluation.results import (
    OPTIONS,
    Results,
    common_options,
    length_unit,
    miss_columns,
    read_results,
    split_columns,
    write_results,
)
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import summarize_values
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import FEW_CASES, MISSES, PIXEL_UNITS, UNITS, UNKNOWN_DIAGONAL, counted, title_of
from monai_ext.utils.files import csv_text, json_text
from monai_ext.utils.paths import safe_name

WHOLE_CASE = "whole case"
_MOST_UNEQUAL = 1.25  # the steps of the longest run over those of the shortest, where a clock chose them
_MAY_DIFFER = (
    *("output_dir", "dataset_dir", "cache_dir", "fold", "device", "distributed", "num_workers", "timeout"),
    *("time_limit", "checkpoint_interval", "epoch_length", "init_weights", "compile", "plan_sizes"),
)


class Fold(NamedTuple):
    """One of the things that are pooled. `run` is None for scores that were given as they are."""

    name: str
    results: Results
    run: TrainedRun | None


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


def _lengths(runs: Sequence[TrainedRun]) -> dict[Path, int]:
    """By folder, the steps of those runs that record them."""
    return {run.folder: steps for run in runs if (steps := run.steps())}


def _listed(lengths: Mapping[Path, int]) -> str:
    return abbreviate([f"{steps:,} in {folder.name}" for folder, steps in lengths.items()], 10)


def _check_patients(folds: Sequence[Fold]) -> None:
    """A patient with cases in two folds has trained the model that scores either."""
    homes = defaultdict[str, set[str]](set)
    for fold in (fold for fold in folds if fold.run):
        for patient in filter(None, fold.results.patients):
            homes[patient].add(fold.name)
    if spread := [patient for patient, names in homes.items() if len(names) > 1]:
        raise DataError(
            f"The patients of {abbreviate(spread)} have cases in several folds, so the scores would be optimistic. "
            "Train again on folds that keep each patient together, as `--split_file seeded` does."
        )


def _check_alike(runs: Mapping[str, TrainedRun]) -> None:
    """What can be told before any evaluation."""
    for field in ("task", "labels", "regions"):
        values = [(run.folder, run.plan.get(field) or None) for run in runs.values()]
        if other := next((folder for folder, value in values if value != values[0][1]), None):
            raise DataError(f"{values[0][0]} and {other} differ in their {field}. Give the folds of one model.")
    lengths = _lengths(list(runs.values()))
    is_timed = any(run.settings.get("train_time") for run in runs.values())
    if is_timed and lengths and max(lengths.values()) > _MOST_UNEQUAL * min(lengths.values()):
        raise DataError(
            f"train_time gave the runs unequal numbers of steps ({_listed(lengths)}), so they are not folds of one "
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
    if len(set((lengths := _lengths(runs)).values())) > 1:
        yield f"The runs trained for unequal numbers of steps: {_listed(lengths)}."
    for run in runs:
        if how := run.head_start():
            yield f"{run.folder} began with init_weights that know cases named as its own, which is optimistic: {how}."
    if any(run.plan.get("largest_component") for run in runs):
        yield "The plans' largest_component was chosen on these cases, so the scores are without that step."
    if any(run.plan.get("false_positive_rate") for run in runs):
        yield "The thresholds were chosen on these cases, so the scores are without them: no mask is cleared."


def _remarks(folds: Sequence[Fold]) -> Iterator[str]:
    yield from _remarks_on_runs([fold.run for fold in folds if fold.run])
    yield from filter(None, (fold.results.gaps() for fold in folds))
    for results in (fold.results for fold in folds if not fold.run):
        if words := results.optimism():
            yield f"The scores in {results.path} {words}."
        yield from results.record.get("notes", ())
    columns = [set(fold.results.scores) for fold in folds]
    if partly := sorted(set.union(*columns) - set.intersection(*columns)):
        yield f"Only some of the runs have {abbreviate(partly)}, which are therefore of fewer cases."
    if any(fold.results.has_unknown_distances() for fold in folds):
        yield UNKNOWN_DIAGONAL
    if not any(columns):
        yield "These runs have no score for each case, so there are only those of each run."


def _own_scores(results: Results) -> dict[str, Any]:
    """A run's overall scores, some of which, such as an AUC, no case has by itself."""
    settings = (*OPTIONS, "threshold")
    record = recounted(results.record, results.scores, results.labels()) if results.record else {}
    parts = split_columns(list(record))
    numbers = {key: v for key, v in record.items() if isinstance(v, float) or v is None or key in MISS_COUNTS}
    return {key: value for key, value in numbers.items() if parts[key][1] is None and key not in settings}


def _pooled(folds: Sequence[Fold]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The content of `summary.json`, and the rows of `cases.csv`."""
    results = [fold.results for fold in folds]
    columns = {
        key: np.concatenate([item.scores.get(key, np.full(len(item.names), np.nan)) for item in results])
        for key in dict.fromkeys(key for item in results for key in item.scores)
    }
    cases = [(fold.name, name) for fold in folds for name in fold.results.names] if columns else []
    patients = [patient for item in results for patient in item.patients] if columns else []
    rows = [
        {"case": name, **({"patient": patient} if any(patients) else {}), "run": run}
        | dict(zip(columns, values, strict=True))
        for (run, name), patient, values in zip(
            cases, patients, np.transpose(list(columns.values())).tolist(), strict=True
        )
    ]
    scores = {
        key: {"score": score, "label": label, **summarize_values(columns[key], patients)._asdict()}
        | {kind: int(np.nansum(columns[name])) for kind, name in miss_columns(label).items() if name in columns}
        for key, (score, label) in split_columns(list(columns)).items()
        if score not in MISS_COUNTS
    }
    runs = [
        {"run": name, "source": str(item.path), "cases": len(item.names), "scores": _own_scores(item)}
        for name, item, _ in folds
    ]
    people = len(set(patients) - {""}) + patients.count("") if any(patients) else None
    about = {"cases": len(rows), "patients": people, **common_options(results), "length_unit": length_unit(results)}
    return {**about, "notes": list(_remarks(folds)), "runs": runs, "scores": scores}, rows


def _units(content: Mapping[str, Any]) -> Mapping[str, str]:
    return PIXEL_UNITS if content["length_unit"] == "px" else UNITS


def conditions(content: Mapping[str, Any]) -> list[str]:
    """What the reader of a summary or a comparison must know of its scores and intervals."""
    units = _units(content)
    options = [f"{key} {content[key]} {units.get(key, '')}".strip() for key in OPTIONS if content.get(key) is not None]
    count = content["patients"] or content["cases"]
    rough = f"An interval from fewer than {FEW_CASES} independent cases holds the true mean less often than 95%."
    lines = []
    if options:
        lines.append(f"Scored with {', '.join(options)}.")
    if any(key.startswith("invented") for entry in content["scores"].values() for key in entry):
        lines.append(MISSES)
    if count < FEW_CASES:
        lines.append(rough)
    return lines


def counted_misses(content: Mapping[str, Any]) -> list[str]:
    """The keys under which the scores of a summary or a comparison count their misses."""
    keys = (key for entry in content["scores"].values() for key in entry)
    return list(dict.fromkeys(key for key in keys if key.startswith(MISS_COUNTS)))


def score_tables(
    content: Mapping[str, Any], header: Sequence[str], cells: Callable[[Any], Sequence[Any]]
) -> Iterator[str]:
    """For each kind of score in a summary or a comparison, a heading and a table with the `cells` of each label."""
    kinds = defaultdict[str, list[Mapping[str, Any]]](list)
    for entry in content["scores"].values():
        kinds[entry["score"]].append(entry)
    for kind, entries in kinds.items():
        rows = ([entry["label"] or WHOLE_CASE, *cells(entry)] for entry in entries)
        yield f"{markdown.heading(title_of(kind, _units(content)))}\n\n{markdown.table(['Label', *header], rows)}"


def _markdown(summary: Mapping[str, Any]) -> list[str]:
    """The title with the notes, and then the tables, the headline score's first."""
    runs = summary["runs"]
    unit = "patients" if summary["patients"] else "cases"
    people = f" of {counted(summary['patients'], 'patient')}" if summary["patients"] else ""
    lines = [f"{counted(summary['cases'], 'case')}{people}. Intervals are of the mean, by a bootstrap of the {unit}."]
    misses = counted_misses(summary)

    def cells(entry: Mapping[str, Any]) -> list[Any]:
        figures = [entry[key] for key in ("count", "mean", "std", "median")]
        return [*figures, markdown.interval(entry["low"], entry["high"]), *map(entry.get, misses)]

    tables = score_tables(summary, ["Cases", "Mean", "SD", "Median", "95% interval", *map(title_of, misses)], cells)
    keys = list(dict.fromkeys(key for run in runs for key in run["scores"]))
    by_run = markdown.table(
        ["Run", "Cases", *(title_of(key, _units(summary)) for key in keys)],
        ([run["run"], run["cases"], *map(run["scores"].get, keys)] for run in runs),
    )
    notes = markdown.bullets((lines + conditions(summary)) * bool(summary["cases"]) + summary["notes"])
    return [markdown.heading(f"Summary of {counted(len(runs), 'run')}", 1), notes, *tables, f"## Each run\n\n{by_run}"]


def summarize_runs(
    sources: Sequence[Path], output: Path, bundle_for: Callable[[str], Bundle], settings: Mapping[str, Any]
) -> str:
    """Write `summary.json`, `.csv` and `.md`, and the pooled `cases.csv`. Return the beginning of the Markdown.

    Args:
        sources: runs, whose last weights are scored; or folders or files of scores, which are taken as they are.
        output: the folder. Evaluations go into its `runs/`.
        bundle_for: gives the bundle that evaluates a task.
        settings: of those evaluations, in place of training's.
    """
    named = dict(zip(_names(sources), sources, strict=True))
    runs = {name: TrainedRun(path) for name, path in named.items() if (path / "models" / "plan.json").is_file()}
    _check_alike(runs)
    found = {name: _as_given(path) for name, path in named.items() if name not in runs}
    for name, run in runs.items():
        found[name] = run.last_results(
            output / "runs" / safe_name(name), bundle_for(str(run.plan.get("task"))), settings
        )
    folds = [Fold(name, found[name], runs.get(name)) for name in named]
    _refuse_overlaps({fold.name: fold.results.names for fold in folds if fold.results.scores})
    _check_patients(folds)
    summary, rows = _pooled(folds)
    parts = _markdown(summary)
    tables = {"summary.csv": csv_text(list(summary["scores"].values())), "cases.csv": csv_text(rows)} if rows else {}
    texts = {**tables, "summary.md": markdown.document(parts), "summary.json": json_text(summary)}
    write_results(output, texts, following=[] if rows else ["summary.csv", "cases.csv"])
    return markdown.document(parts[:3])
