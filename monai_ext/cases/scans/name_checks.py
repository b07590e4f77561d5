"""What `check` says of the names in label files: who has each, and which seem to be spellings of one structure."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.problems import Problem
from monai_ext.cases.scans.spellings import likely_spellings
from monai_ext.errors import abbreviate
from monai_ext.io.structures import by_name_key, name_key
from monai_ext.labels import LabelTable


def _as_flag(labels: Mapping[str, int]) -> str:
    """`--labels`, quoted for a shell."""
    if any(re.search(r"""["'$`!\\]""", name) for name in labels):
        return f"--labels {shlex.quote(json.dumps(labels, ensure_ascii=False))}"
    return f'--labels "{labels}"'


def _joining_entry(labels: LabelTable, groups: list[list[str]], is_declared: bool) -> dict[str, int]:
    """All the labels, with the names of each group under one value."""
    by_key = by_name_key(labels.spellings)
    members = {value: [name for name, own in labels.spellings.items() if own == value] for value in labels.values[1:]}
    for group in groups:
        first, *others = dict.fromkeys(by_key[name_key(name)] for name in group if by_key.get(name_key(name)))
        names = [name for value in (first, *others) for name in members.pop(value, ())]
        members[first] = names + [name for name in group if name_key(name) not in by_key]
    values = sorted(members)
    return {name: value if is_declared else rank for rank, value in enumerate(values, 1) for name in members[value]}


def check_spellings(table: LabeledTable, labels: LabelTable, is_declared: bool) -> None:
    """Point out names that are probably one structure and are not one label. Nothing is joined.

    Where no labels are declared, each would become a label of its own. Where they are, a spelling that they leave out
    would count as absent, unless the label is unknown in those cases.
    """
    cases_of = {name: cases for name, cases in table.drawn_in.items() if cases}
    for description, (own, _) in table.own_labels.items():
        for name in own.names[1:] if description else ():
            known = next((other for other in cases_of if name_key(other) == name_key(name)), name)
            cases = [case.name for case in table.cases if case.description == description]
            cases_of[known] = [*cases_of.get(known, ()), *cases]
    by_key = by_name_key(labels.spellings)
    unknown = {case.name: case.unknown for case in table.cases}
    groups = []
    is_harmful = not is_declared
    for group in likely_spellings({name: cases for name, cases in cases_of.items() if by_key.get(name_key(name)) != 0}):
        values = {by_key.get(name_key(name)) for name in group}
        if len(values) > 1:
            groups.append(group)
            left_out = [case for name in group if name_key(name) not in by_key for case in cases_of[name]]
            names = {name for name, value in labels.as_dict().items() if value in values}
            is_harmful |= any(names.difference(unknown[case]) for case in left_out)
    if not groups:
        return
    if not is_declared:  # which cases lack these is asked once they have their labels
        grouped = {name_key(name) for group in groups for name in group}
        table.lacking = {name: cases for name, cases in table.lacking.items() if name_key(name) not in grouped}
    lines = ["      " + ", ".join(f"{name} ({len(cases_of[name])})" for name in group) for group in groups]
    otherwise = "give each name a value of its own in --labels"
    if is_declared:
        otherwise += ", or the value 0 after 'background': 0"
    text = "\n".join(
        [
            "The names in each line seem to be one structure, in so many cases:",
            *lines,
            f"    To join them, give {_as_flag(_joining_entry(labels, groups, is_declared))}",
            f"    If they differ, {otherwise}.",
        ]
    )
    (table.doubts if is_harmful else table.notes).append(Problem(None, text))


def doubt_unseen_labels(table: LabeledTable) -> None:
    """Doubt the labels whose names are in no file, where all files have names. They are probably mistyped."""
    if table.labels is None or not table.drawn_in or not all(case.structures for case in table.labeled):
        return
    keys = {name_key(name) for name, cases in table.drawn_in.items() if cases}
    seen = {value for case in table.labeled for name, value in case.structures if name_key(name) in keys}
    seen.update(value for name, value in table.labels.spellings.items() if name_key(name) in keys)
    unseen = [name for name, value in table.labels.as_dict().items() if value and value not in seen]
    if unseen and seen - {0}:
        text = f"No case in {table.root} has {abbreviate(unseen)} drawn. Correct the name, or leave it out of --labels."
        table.add_doubt(text)


def names_summary(table: LabeledTable) -> list[str]:
    """A line for each name in the label files, with the number of cases that have it drawn, and its label."""
    if not table.drawn_in or table.labels is None:
        return []
    labels = dict(zip(table.labels.values, table.labels.names, strict=True))
    by_key = {name_key(name): labels[value] for name, value in table.labels.spellings.items()}
    width = max(map(len, (*table.drawn_in, "name in the files")))
    lines = [f"{'name in the files':<{width}}  cases  label"]
    for name in sorted(table.drawn_in, key=name_key):
        lines.append(f"{name:<{width}}  {len(table.drawn_in[name]):>5}  {by_key.get(name_key(name), '(left out)')}")
    return lines
