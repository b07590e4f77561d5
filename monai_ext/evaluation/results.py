"""Per-case scores as an evaluation or `score` has left them, and writing results without losing earlier ones."""

from __future__ import annotations

import functools
import io
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.provenance import Model, locate_weights
from monai_ext.handlers.savers import set_aside
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.fidelity import MAX_PSNR
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.migrations import migrate_scores
from monai_ext.models.files import read_record
from monai_ext.reports.cases import CaseColumns
from monai_ext.utils.files import read_text, write_text
from monai_ext.utils.locking import locked

OPTIONS = ("surface_tolerance", "lesion_iou", "y_channel", "crop_border", "data_range")  # they change what scores mean
# Numbers, but no scores.
_FACTS = ("label", "score", "decision", "true_pixels", "marked_pixels", "same", "distance", "run", "fold")
_TEXTS = ("case", "patient", "failure", "first", "second")
FRACTIONS = re.compile(r"(dice|iou|precision|recall|surface_dice|lesion_f1|f1|ssim)(_|$)")
_OF_LABELS = ("dice", "iou", "hd95", "surface_dice", "lesion_f1")
_MAX_FRACTION = 1.001  # with room for rounding


def frames_by_clip(names: Iterable[str]) -> dict[str, list[int]]:
    """The numbers of each clip's cases. Frames are called `<clip>/<frame>`, and any other case is a clip by itself."""
    frames = defaultdict(list)
    for number, name in enumerate(names):
        frames[name.rpartition("/")[0] or name].append(number)
    return frames


def _repeated(names: Iterable[str]) -> str:
    """Those that occur several times, for a message; empty if none does."""
    return abbreviate([name for name, count in Counter(names).items() if name and count > 1])


def _is_of_label(score: str, label: str, columns: Collection[str]) -> bool:
    if f"dice_{label}" in columns and (score in columns or score.endswith(("volume", "precision", "recall"))):
        return True
    return score in _OF_LABELS and sum(column.startswith(f"{score}_") for column in columns) > 1


def split_columns(columns: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """Each column's score and label, as in `dice_liver`. The label is None for a column of the whole case."""
    parts: dict[str, tuple[str, str | None]] = {}
    for column in columns:
        cuts = ((column[:at], column[at + 1 :]) for at, letter in enumerate(column) if letter == "_")
        fitting = ((score, label) for score, label in cuts if _is_of_label(score, label, columns))
        parts[column] = next(fitting, (column, None))
    return parts


def miss_counts(columns: Mapping[str, np.ndarray], label: str | None) -> dict[str, np.ndarray]:
    """By their kind, those of the `columns` that count the misses of a `label`, or with None of the whole case."""
    ending = "" if label is None else f"_{label}"
    return {kind: columns[kind + ending] for kind in MISS_COUNTS if kind + ending in columns}


@dataclass
class Results:
    """A `cases.csv`. A video's frames are averaged, so that a clip is a case.

    Attributes:
        path: the file.
        names: of its cases.
        patients: for each, a pseudonym or "".
        scores: by column, with NaN for an empty cell.
        failures: the names of the cases that could not be scored.
        record: the `metrics.json` or `summary.json` beside it.
    """

    path: Path
    names: list[str]
    patients: list[str]
    scores: dict[str, np.ndarray]
    failures: list[str]
    record: dict[str, Any]

    def labels(self) -> list[str]:
        """Those that have columns of their own."""
        return [key.removeprefix("dice_") for key in self.scores if key.startswith("dice_")]

    def require_all_cases(self) -> None:
        """Stop if any case failed, since the others alone would flatter."""
        if self.failures:
            raise DataError(f"{self.path} has no scores for {abbreviate(self.failures)}. Fix those, and score again.")

    def has_unknown_distances(self) -> bool:
        """Whether any HD95 is infinite, for want of its scan's diagonal."""
        return any(np.isinf(values).any() for key, values in self.scores.items() if key.startswith("hd95"))

    def gaps(self) -> str:
        """What `score --missing` did about cases without a prediction; empty if there were none."""
        failed = self.record.get("failures", ())
        if not (missing := [name for name in self.record.get("missing", ()) if name not in failed]):
            return ""
        how = "are scored as empty" if missing[0] in self.names else "are left out"
        return f"In {self.path}, {len(missing)} case(s) had no prediction, and {how}: {abbreviate(missing)}."

    @functools.cached_property
    def models(self) -> list[Model]:
        """Those that were scored, as far as is known."""
        folder = self.path.absolute().parent
        return list(map(Model, locate_weights(str(self.record.get("weights", "")), folder.parent)))

    def selection(self, is_certain: bool = False) -> str:
        """How a model was trained or chosen on cases of these names; empty if none was.

        Args:
            is_certain: pass over models from another data set, whose cases may only be named alike.
        """
        if self.record.get("stage") == "validation":
            return "they are those of the best validation"
        data = self.record.get("dataset_dir", self.record.get("truth"))
        models = (model for model in self.models if not (is_certain and model.is_from_elsewhere(data)))
        return next(filter(None, (model.knowledge_of(self.names, data) for model in models)), "")

    def optimism(self) -> str:
        """Words on the `selection`, to follow "The scores"; empty if there was none."""
        if how := self.selection(is_certain=True):
            return f"are optimistic: {how}"
        how = self.selection()
        return how and f"are optimistic, unless the cases are others of the same names: {how}"

    def is_in_pixels(self) -> bool:
        """Whether the images have no pixel size, so that lengths are not in mm."""
        return self.record.get("length_unit") == "px" or any(model.plan.get("takes_pictures") for model in self.models)


def _column_name(title: str) -> str:
    """`Dice` is `dice`, and `Surface Dice` is `surface_dice`. A label, as in `dice_Liver`, keeps its spelling."""
    score, separator, label = title.partition("_")
    return "_".join(score.casefold().split()) + separator + label


def _check_cell(place: str, column: str, cell: str) -> None:
    if column == "case" and not cell:
        raise DataError(f"{place} has nothing in the column `case`. Name the case, or remove the row.")
    if not cell or column in _TEXTS + _FACTS:
        return
    try:
        value = float(cell)
    except ValueError as error:
        if re.fullmatch(r"[-+\d.,%\sEe]*\d[\s%]*", cell):  # other text may be a patient's name, and is not shown
            raise DataError(
                f"{place} has {cell!r} in the column {column}. Write numbers as in 0.85, with no decimal comma, "
                "thousands separator or percent sign."
            ) from error
        raise DataError(f"{place} has text in the column {column}. Keep only numbers or empty cells there.") from error
    if value > _MAX_FRACTION and FRACTIONS.match(column):
        raise DataError(f"{place} has {cell} in the column {column}, which ends at 1. Divide percentages by 100.")


def _read_rows(path: Path) -> list[dict[str, Any]]:
    header, body = read_table(path, ["case"], ["patient", "dice", "psnr"]) or ([], [])
    columns = ["case" if column_key(title) == "case" else _column_name(title) for title in header]
    if not body or "case" not in columns:
        raise DataError(f"{path} needs a column `case`, and a row for each case. Give a cases.csv.")
    if repeated := _repeated(columns):
        raise DataError(f"{path} has several columns {repeated}. Keep one of each.")
    lines = io.StringIO(read_text(path), newline=None).readlines()
    rows = []
    for number, cells in body:
        place = f"{path}, line {number}"
        line = lines[number - 1]
        # The reader fills short rows, which would hide that a file is cut off.
        if '"' not in line and len(re.split(r"[,;\t|]", line)) < len(columns):
            raise DataError(f"{place} is shorter than its header. Complete it, or score the cases again.")
        row = {}
        for column, cell in zip(columns, cells, strict=True):
            if column:
                row[column] = cell
                _check_cell(place, column, cell)
            elif cell:
                raise DataError(f"{place} has a value in a column without a name. Name that column, or remove it.")
        rows.append(row)
    return rows


def _find_table(source: Path) -> Path:
    """A cross-validation's folder never stands for scores, since an ensemble may have been evaluated there too."""
    if source.is_file():
        return source
    own, evaluated, summary = (source / name / "cases.csv" for name in ("", "eval", "summary"))
    found = [path for path in (own, evaluated, summary) if path.is_file()]
    if any(map(Path.is_dir, source.glob("fold_*"))) and not own.is_file():
        pooled = f"Give {summary.parent}" if summary in found else "Give the output of `monai-ext summarize`"
        other = (
            f", or {evaluated.parent} for what was evaluated there, such as an ensemble" if evaluated in found else ""
        )
        raise DataError(f"{source} holds a cross-validation. {pooled} for the folds' scores{other}.")
    if len(found) > 1:
        raise DataError(f"{source} holds several results: {', '.join(map(str, found))}. Give one of those files.")
    if not found or found == [summary]:
        fix = summary.parent if found else "the output of `score`, `summarize` or an evaluation"
        raise DataError(f"{source} has no cases.csv. Give {fix}.")
    return found[0]


def read_results(source: Path) -> Results:
    """Read a `cases.csv`, that of a folder, or that in a run's `eval/`."""
    path = _find_table(source)
    rows = _read_rows(path)
    cases = CaseColumns(rows)
    if repeated := _repeated(cases.names):
        raise DataError(f"{path} has several rows for {repeated}. Keep one for each case.")
    scores = {key: values for key, values in cases.numbers.items() if key not in (*_FACTS, "failure")}
    is_pooled = "run" in rows[0]  # so its rows are clips already
    members = {name: [number] for number, name in enumerate(cases.names)}
    if "psnr" in scores:
        scores["psnr"] = scores["psnr"].clip(max=MAX_PSNR)  # other tools give equal images an infinite one
        if not is_pooled:
            members = frames_by_clip(cases.names)
            scores = {key: np.array([mean_of_known(x[own]) for own in members.values()]) for key, x in scores.items()}
        if "missed" in scores:
            scores["missed"] = np.ceil(scores["missed"])  # a clip with any missed frame
    patients = [cases.patients[own[-1]] for own in members.values()]
    failures = [name for name, own in members.items() if any(rows[number].get("failure") for number in own)]
    summary = read_record(path.with_name("summary.json")) if is_pooled else {}
    record = summary or migrate_scores(read_record(path.with_name("metrics.json")), path)
    return Results(path, list(members), patients, scores, failures, record)


def write_results(folder: Path, texts: Mapping[str, str], following: Sequence[str] = ()) -> None:
    """Write files by name. If any had other contents, all go to `earlier/` first, with those `following` them."""
    with locked(folder):
        present, others = (
            [folder / name for name in names if (folder / name).exists()] for names in (texts, following)
        )
        same = (p.is_file() and p.read_bytes() == texts[p.name].encode(errors="backslashreplace") for p in present)
        if not all(same) or (others and not present):
            set_aside(folder, present + others)
        for name, text in texts.items():
            write_text(folder / name, text)
