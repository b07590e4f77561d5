"""What a summary and a comparison share: the conditions of their scores, and a Markdown table for each kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from monai_ext.errors import DataError
from monai_ext.evaluation import markdown
from monai_ext.evaluation.results import OPTIONS, Results
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.metrics.statistics import count_patients
from monai_ext.reports.wording import FEW_CASES, MISSES, UNITS_BY_LENGTH, counted, figure, options_in_words, title_of

Content = dict[str, Any]  # of `summary.json` or `comparison.json`, or of one of its scores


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


def _cell(entry: Content, key: str) -> Any:
    if key == "interval":
        return markdown.interval(entry["low"], entry["high"])
    return figure(entry[key], 2) if key in ("p", "p_holm") else entry.get(key)


def score_tables(content: Content, titles: Mapping[str, str]) -> Iterator[str]:
    """For each kind of score, a heading and a table of its labels. Its columns are the `titles` and the misses."""
    titles = {**titles, **{key: key.replace("_", " ").title() for key in _misses(content)}}
    tables = defaultdict(list)
    for entry in content["scores"].values():
        tables[entry["score"]].append([entry["label"] or "whole case", *(_cell(entry, key) for key in titles)])
    for score, rows in tables.items():
        heading = markdown.heading(title_of(score, UNITS_BY_LENGTH[content["length_unit"]]))
        yield f"{heading}\n\n{markdown.table(['Label', *titles.values()], rows)}"
