"""Whether a person should look at a result, and the files that say so for all results in a folder."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ext.reports.review import Result, save_review
from monai_ext.reports.wording import counted
from monai_ext.utils.files import read_text, remove_partial_versions, write_csv, write_text

STRUCTURES_FILE = "structures.csv"
REVIEW_FILE = "review.html"
NO_CHECKS = "No checks ran, since the bundle's own evaluator did not save it."
_STRUCTURE_COLUMNS = ("label", "volume_ml", "parts", "confidence", "agreement", "voxels", "reason")

Row = Mapping[str, Any]


@dataclass
class Verdict:
    """On one result.

    Attributes:
        reasons: to review it, as sentences. With none, no check has found anything, which does not make it correct.
        caveat: says that not all checks ran.
        confidence: of the whole result; NaN if there is none.
        structures: for each label, its cells of `structures.csv`, and its `usual_volumes`.
        drawing: the `images`, `legend` and `remark` of a result that is to be reviewed.
    """

    reasons: list[str] = field(default_factory=list)
    caveat: str = ""
    confidence: float = math.nan
    structures: list[dict[str, Any]] = field(default_factory=list)
    drawing: dict[str, Any] = field(default_factory=dict)

    def cells(self) -> dict[str, Any]:
        """Those of its row in `predictions.csv`."""
        return {"review": int(bool(self.reasons)), "reason": " ".join([*self.reasons, self.caveat]).strip()}

    def structure_rows(self) -> list[dict[str, Any]]:
        return [{name: row[name] for name in _STRUCTURE_COLUMNS} for row in self.structures]


def tally_of(verdicts: Collection[Verdict]) -> str:
    """As in "2 of 9 results to review"."""
    tally = f"{sum(bool(verdict.reasons) for verdict in verdicts)} of {counted(len(verdicts), 'result')} to review"
    return f"{tally}, but not all checks ran" if any(verdict.caveat for verdict in verdicts) else tally


class VerdictFolder:
    """Keeps each verdict under the key of its result, so that the report covers all calls into an `output_dir`."""

    def __init__(self, output_dir: Path, has_structures: bool) -> None:
        self.output_dir = output_dir
        self.has_structures = has_structures
        self.folder = output_dir / ".verdicts"

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.json"

    def has(self, key: str) -> bool:
        return self._path(key).is_file()

    def keep(self, key: str, verdict: Verdict) -> None:
        write_text(self._path(key), json.dumps(dataclasses.asdict(verdict)))

    def read(self, rows: Iterable[Row]) -> dict[str, Verdict]:
        """By their keys, the verdicts of those rows of `predictions.csv` that have one."""
        kept = {path.stem: path for path in self.folder.glob("*.json")}
        return {key: Verdict(**json.loads(read_text(kept[key]))) for row in rows if (key := row["key"]) in kept}

    def forget(self, keys: Collection[str]) -> None:
        """Delete these verdicts, and the files that show them until `write_summaries` makes new ones."""
        kept = list(filter(Path.is_file, map(self._path, keys))) if self.folder.is_dir() else []
        for path in [*self.summaries(), *kept] if kept else ():
            path.unlink()

    def summaries(self) -> list[Path]:
        """The files in the place of those that `write_summaries` writes."""
        paths = [self.output_dir / name for name in (STRUCTURES_FILE, REVIEW_FILE) if self.has_structures]
        return list(filter(Path.exists, paths))

    def write_summaries(self, rows: Iterable[Row], verdicts: Mapping[str, Verdict], folder: Path) -> None:
        """Write `structures.csv` and the report of these rows into `folder`, if their task has structures."""
        if not self.has_structures:
            return
        structures = []
        results = []
        for row in rows:
            verdict = verdicts.get(row["key"], Verdict())
            structures += [{"input": row["input"], **own} for own in verdict.structure_rows()]
            if not (row["key"] in verdicts or row["output"]):
                verdict.reasons = [row.get("reason") or "It has no prediction yet."]
            elif row["key"] not in verdicts:
                verdict.reasons = [row["reason"]] if row.get("review") in (1, "1") else []
                verdict.caveat = "What was measured of it is no longer there. Predict it again."
            name = row["stem"].removeprefix("'")
            results.append(Result(name, str(row["input"]), bool(row["output"]), **vars(verdict)))
        if structures:
            write_csv(folder / STRUCTURES_FILE, structures)
            save_review(folder / REVIEW_FILE, results)
            remove_partial_versions([folder / STRUCTURES_FILE, folder / REVIEW_FILE, *map(self._path, verdicts)])
