"""Which weights gave some scores, and whether those weights know the scored cases."""

from __future__ import annotations

import contextlib
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_ext.errors import DataError, abbreviate
from monai_ext.models.files import BEST_WEIGHTS, is_described, read_record, read_settings
from monai_ext.utils.files import read_text

LAST_WEIGHTS = "model_final.pt"


def locate_weights(listed: str, output_dir: Path) -> list[Path]:
    """The files that a run's records name; an ensemble has several.

    A relative path starts at `output_dir`, or where the command was typed, which is likely above that or here.
    """
    starts = [output_dir.absolute(), *output_dir.absolute().parents, Path.cwd()]
    found = []
    for name in filter(None, listed.split("; ")):
        places = [start / name for start in starts]
        found.append(next((path for path in places if is_described(path)), places[0]))
    return found


def weights_of_predictions(folder: Path, files: Iterable[Path]) -> list[Path]:
    """Those that made some `files` in a run's `predictions/`; none for any other folder."""
    table = folder.absolute().parent / "predictions.csv"
    listed: dict[str, None] = {}
    if folder.absolute().name != "predictions" or not table.is_file():
        return []
    entries = {file.relative_to(folder).parts[0] for file in files}
    with contextlib.suppress(DataError, csv.Error):  # the table may be somebody else's
        for row in csv.DictReader(io.StringIO(read_text(table), newline=""), restval=""):
            if not entries.isdisjoint(name.split("/")[0] for name in row.get("output", "").split("; ")):
                listed[row.get("weights", "")] = None
    return locate_weights("; ".join(listed), table.parent)


class Model:
    """A file of `weights`, with the `plan` beside it and the `settings` and `data` of its training, where known."""

    def __init__(self, weights: Path) -> None:
        self.weights = weights
        self.plan = read_record(weights.parent / "plan.json")
        self.settings = read_settings(weights.parent.parent)
        self.data: str | None = self.settings.get("dataset_dir")

    def is_from_elsewhere(self, data: str | None) -> bool:
        """Whether it is known to be trained on another folder than this."""
        if self.data is None or data is None:
            return False
        own, other = (Path(path).expanduser().resolve() for path in (self.data, data))
        return not other.is_relative_to(own.parent if own.is_file() else own)

    def knowledge_of(self, names: Sequence[str], data: str | None) -> str:
        """How it was trained or chosen on cases of these `names`, which lie in `data`; empty if it was not."""
        trained = set(self.plan.get("train_cases", ()))
        if seen := [name for name in names if name in trained]:
            return f"{self.weights} was trained on {abbreviate(seen)}"
        is_own_data = self.plan.get("data_digest") and self.data == data  # such a plan does not hold its cases' names
        if set(self.plan.get("validation_cases", ())).isdisjoint(names) and not is_own_data:
            return ""
        if self.weights.name == BEST_WEIGHTS:
            return f"{self.weights} did best on these cases"
        return "its largest_component was chosen on these cases" if self.plan.get("largest_component") else ""
