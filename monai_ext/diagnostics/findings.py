"""What a check found, and the table of all findings."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

OK, SKIPPED, WARNING, FAILED = _RESULTS = ("ok", "skipped", "warning", "FAILED")
_INDENT = 24  # of the last column
_WRAPPER = textwrap.TextWrapper(120 - _INDENT, break_long_words=False, break_on_hyphens=False)
_SHOWN = 8  # different findings of one check


class Finding(NamedTuple):
    """One rank's result of one check. A warning or a failure has a `fix`."""

    result: str
    detail: str
    fix: str = ""


def worst(findings: Sequence[Finding]) -> str:
    return max((finding.result for finding in findings), key=_RESULTS.index)


def _name_ranks(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    is_run = ranks[-1] - ranks[0] == len(ranks) - 1
    return f"ranks {ranks[0]}-{ranks[-1]}" if is_run else f"ranks {', '.join(map(str, ranks))}"


def _statements(findings: Sequence[Finding]) -> list[str]:
    """Each of the ranks' worst findings once, and then their fixes."""
    result = worst(findings)
    ranks: dict[str, list[int]] = {}
    for rank, finding in enumerate(findings):
        if finding.result == result and finding.detail:
            ranks.setdefault(finding.detail, []).append(rank)
    stating = sum(bool(finding.detail) for finding in findings)
    lines = [text if len(own) == stating else f"{_name_ranks(own)}: {text}" for text, own in ranks.items()]
    if result == OK and len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"and {len(lines) - _SHOWN} more"]
    fixes = dict.fromkeys(finding.fix for finding in findings if finding.result == result and finding.fix)
    return [*lines, *(f"Fix: {fix}" for fix in fixes)]


def table(checks: Mapping[str, Sequence[Finding]]) -> str:
    """A row for each check, from every rank's finding, and a verdict."""
    lines = ["Check          Result   Found"]
    for name, findings in checks.items():
        wrapped = [line for text in _statements(findings) for line in _WRAPPER.wrap(text)]
        lines.append(f"{name:<15}{worst(findings):<9}" + ("\n" + " " * _INDENT).join(wrapped))
    failed = [name for name, own in checks.items() if worst(own) == FAILED]
    return "\n".join([*lines, "", f"Not ready: fix {', '.join(failed)}." if failed else "Ready to train."])
