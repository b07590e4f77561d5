"""What `summarize`, `compare` and `score` share: the conditions of their scores, and a table for each kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_ext.errors import DataError
from monai_ext.evaluation import markdown
from monai_ext.evaluation.results import FRACTIONS, OPTIONS, Results, miss_counts, split_columns
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import count_patients, summarize_values
from monai_ext.reports.page import Number
from monai_ext.reports.wording import (
    FEW_CASES,
    MISSES,
    UNITS_BY_LENGTH,
    counted,
    decimals_for,
    options_in_words,
    title_of,
)

Content = dict[str, Any]  # of `summary.json` or `comparison.json`, or of one of its scores

SUMMARY_TITLES = {"count": "Cases", "mean": "Mean", "std": "SD", "median": "Median", "interval": "95% interval"}
_IN_OWN_UNIT = ("mean", "std", "median", "mean_a", "mean_b", "difference")
_FRACTION_DECIMALS = 4
_P_DECIMALS = 4
_LEAST_P = 0.0001


def conditions(results: Collection[Results], patients: Sequence[str]) -> Content:
    """The counts of cases and `patients`, the `OPTIONS` that all results must share, and their unit of length."""
    content: Content = {"cases": len(patients), "patients": count_patients(patients)}
    first: dict[str, Results] = {}
    for item in results:
        for name in (name for name in OPTIONS if name in item.record):
            content[name] = first.setdefault(name, item).record[name]
            if content[name] != item.record[name]:
                raise DataError(
                    f"{first[name].path} was scored with the {name} {content[name]}, and {item.path} with "
                    f"{item.record[name]}. Score both with the same."
                )
    return content | {"length_unit": "px" if all(item.is_in_pixels() for item in results) else "mm"}


def cases_in_words(content: Content) -> str:
    """As in "12 cases of 9 patients"."""
    cases = counted(content["cases"], "case")
    return f"{cases} of {counted(content['patients'], 'patient')}" if content["patients"] else cases


def _misses(content: Content) -> list[str]:
    """The keys under which the scores count their misses."""
    keys = dict.fromkeys(key for entry in content["scores"].values() for key in entry)
    return [key for key in keys if key.startswith(MISS_COUNTS)]


def caveats(content: Content) -> Iterator[str]:
    """What the reader must know of the scores and their intervals."""
    units = UNITS_BY_LENGTH[content["length_unit"]]
    if options := options_in_words({key: content.get(key) for key in OPTIONS}, units):
        yield f"Scored with {options}."
    if any(key.startswith("invented") for key in _misses(content)):
        yield MISSES
    if (content["patients"] or content["cases"]) < FEW_CASES:
        yield f"An interval from fewer than {FEW_CASES} independent cases holds the true mean less often than 95%."


class ScoreTable(NamedTuple):
    """Of one kind of `score`: its `title`, and its `columns`, each a title and its cells as text."""

    score: str
    title: str
    columns: list[tuple[str, Sequence[Any]]]

    def as_markdown(self) -> str:
        header, cells = zip(*self.columns, strict=True)
        return f"{markdown.heading(self.title)}\n\n{markdown.table(header, zip(*cells, strict=True))}"


def _p_value(value: float) -> Number:
    return Number(f"<{_LEAST_P}") if value < _LEAST_P else Number.of(value, _P_DECIMALS)


def _cells(entries: Sequence[Content], key: str, decimals: int) -> list[Number]:
    if key == "interval":
        return [Number.of_range(entry["low"], entry["high"], decimals) for entry in entries]
    if key in ("p", "p_holm"):
        return [_p_value(entry[key]) for entry in entries]
    return [Number.of(entry.get(key), decimals if key in _IN_OWN_UNIT else 0) for entry in entries]


def score_tables(content: Content, titles: Mapping[str, str]) -> list[ScoreTable]:
    """For each kind of score, a table of its labels. Its columns are the `titles` and the misses.

    All values in the score's own unit have the same decimals.
    """
    titles = {**titles, **{key: key.replace("_", " ").title() for key in _misses(content)}}
    by_score = defaultdict(list)
    for entry in content["scores"].values():
        by_score[entry["score"]].append(entry)
    tables = []
    for score, entries in by_score.items():
        means = (value for entry in entries for key, value in entry.items() if key.startswith("mean"))
        decimals = _FRACTION_DECIMALS if FRACTIONS.match(score) else decimals_for(means)
        columns: list[Any] = [("Label", [entry["label"] or "whole case" for entry in entries])]
        columns += [(title, _cells(entries, key, decimals)) for key, title in titles.items()]
        tables.append(ScoreTable(score, title_of(score, UNITS_BY_LENGTH[content["length_unit"]]), columns))
    return tables


def summarized_scores(columns: Mapping[str, np.ndarray], patients: Sequence[str]) -> Content:
    """By each of the `columns` of scores, the statistics of its cases."""
    return {
        key: {"score": score, "label": label, **summarize_values(columns[key], patients)._asdict()}
        | {kind: int(np.nansum(counts)) for kind, counts in miss_counts(columns, label).items()}
        for key, (score, label) in split_columns(columns).items()
        if score not in MISS_COUNTS
    }
