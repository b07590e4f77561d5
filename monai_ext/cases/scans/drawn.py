"""Which labels a case has drawn, and what it means that it lacks one."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.structures import name_key
from monai_ext.utils import settings

UNKNOWN = "unknown"
ABSENT = "absent"
_LISTED_CASES = 30
_NUMBER = re.compile(r"(?:label_)?(\d{1,9})(?:\.0+)?")


def missing_structures(name: str, value: Any) -> Any:
    """The type of the setting: "unknown", "absent", or a dictionary of those by label."""
    if isinstance(value, Mapping):
        return {str(label): missing_structures(f"{name} of {label}", str(own)) for label, own in value.items()}
    return settings.choice(name, str(value), (UNKNOWN, ABSENT))


def meanings_by_label(given: Any, names: Mapping[str, str]) -> dict[str, str]:
    """By label, what the setting `missing_structures` says. `names` has the label for each spelling's `name_key`."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(names.values(), given) if given else {}
    if others := [name for name in given if name_key(name) not in names]:
        labels = abbreviate(list(dict.fromkeys(names.values())), _LISTED_CASES)
        raise SettingError(f"missing_structures names {abbreviate(others)}, and the labels are {labels}. Correct it.")
    return {names[name_key(name)]: meaning for name, meaning in given.items()}


def question_of(lacking: Mapping[str, Collection[str]]) -> str:
    """Ask what it means that, by label, some cases lack it."""
    lines = [f"      {label}: {abbreviate(list(cases), _LISTED_CASES)}" for label, cases in lacking.items()]
    example = {next(iter(lacking)): UNKNOWN}
    return "\n".join(
        [
            "These labels, or parts of them, have no mask or contour in these cases:",
            *lines,
            "    If nobody drew them there, give --missing_structures unknown: they then count as neither background "
            "nor foreground. If they are not in those scans, give --missing_structures absent. A dictionary such as "
            f"{example} says it for each label, and --labels leaves structures out.",
        ]
    )


def _entries(cell: str, known: Collection[str]) -> list[str]:
    """The names and values in a cell, by `name_key`. Spaces separate them only where no `known` name has them."""
    if name_key(cell) in known:
        return [name_key(cell)]
    entries = []
    for part in re.split(r"[;,|\n]", cell):
        part = part.strip(" \t\r[](){}'\"")
        words = [part] if name_key(part) in known else re.split(r"[\s+/]+", part)
        entries += [name_key(word) for word in words if word]
    return entries


def annotated_values(cell: str) -> list[int] | None:
    """The values in a cell of `annotated`; None if it has a name, too."""
    matches = [_NUMBER.fullmatch(entry) for entry in _entries(cell, ()) if entry not in ("all", "none")]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def annotated_labels(cell: str, names: Mapping[str, str], values: Mapping[int, str]) -> set[str]:
    """The labels that a cell of `annotated` lists, by the `name_key` of one of their `names` or by their `values`.

    Both may give "" for a structure that is no label.
    """
    labels = set()
    for entry in _entries(cell, names):
        number = _NUMBER.fullmatch(entry)
        if entry in names:
            labels.add(names[entry])
        elif number and int(number[1]) in values:
            labels.add(values[int(number[1])])
        elif entry == "all":
            labels.update(names.values())
        elif entry not in ("none", "background", "0"):
            raise DataError(
                f"Its annotated has {entry!r}, which is none of the labels "
                f"{abbreviate([name for name in dict.fromkeys(names.values()) if name])}. List names or values, with ; "
                "between them."
            )
    return labels - {""}
