"""Per-case scores as an evaluation or `score` has left them, and writing results without losing earlier ones."""

from __future__ import annotations

import functools
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.provenance import BEST_WEIGHTS, Model, locate_weights, read_record
from monai_ext.handlers.savers import set_aside
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.metrics.base import mean_of_known
from monai_ext.metrics.fidelity import MAX_PSNR
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.reports.cases import CaseColumns
from monai_ext.utils.files import read_text, write_text
from monai_ext.utils.locking import locked

OPTIONS = ("surface_tolerance", "lesion_iou", "y_channel", "crop_border", "data_range")  # they change what scores mean
# Numbers, but no scores.
_FACTS = ("label", "score", "decision", "true_pixels", "marked_pixels", "same", "distance", "run", "fold")
_TEXTS = ("case", "patient", "failure", "first", "second")
_FRACTIONS = re.compile(r"(dice|iou|precision|recall|surface_dice|lesion_f1|f1|ssim)(_|$)")
_MAX_FRACTION = 1.001  # with room for rounding


def clip_of(name: str) -> str:
    """Of a frame, which is called `<clip>/<frame>`. Any other case is a clip by itself."""
    return name.rpartition("/")[0] or name


def clip_means(names: Sequence[str], values: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The clips, and the means of their frames' `values`, which are (frames, ...)."""
    frames: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        frames.setdefault(clip_of(name), []).append(number)
    return list(frames), np.array([mean_of_known(values[numbers]) for numbers in frames.values()])


def split_columns(columns: Sequence[str]) -> dict[str, tuple[str, str | None]]:
    """Each column's score and label, as in `dice_liver`. The label is None for a column of the whole case."""
    labels = {column.removeprefix("dice_") for column in columns if column.startswith("dice_")}
    parts: dict[str, tuple[str, str | None]] = {}
    for column in columns:
        cuts = [at for at, letter in enumerate(column) if letter == "_" and column[at + 1 :] in labels]
        cuts = [at for at in cuts if column[:at] in columns or column[:at].endswith("volume")]
        parts[column] = (column[: cuts[0]], column[cuts[0] + 1 :]) if cuts else (column, None)
    return parts


def miss_columns(label: str | None) -> dict[str, str]:
    """By their kind, the columns that count the misses of a `label`, or with None of the whole case."""
    return {kind: kind if label is None else f"{kind}_{label}" for kind in MISS_COUNTS}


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
        usual = f"models/{BEST_WEIGHTS}" if folder.name == "eval" else ""  # which the first release did not record
        return list(map(Model, locate_weights(str(self.record.get("weights", usual)), folder.parent)))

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


def _check_score(place: str, column: str, cell: str) -> None:
    try:
        value = float(cell)
    except ValueError as error:
        if re.fullmatch(r"[-+\d.,%\sEe]*\d[\s%]*", cell):  # other text may be a patient's name, and is not shown
            raise DataError(
                f"{place} has {cell!r} in the column {column}. Write numbers as in 0.85, with no decimal comma, "
                "thousands separator or percent sign."
            ) from error
        raise DataError(f"{place} has text in the column {column}. Keep only numbers or empty cells there.") from error
    if value > _MAX_FRACTION and _FRACTIONS.match(column):
        raise DataError(f"{place} has {cell} in the column {column}, which ends at 1. Divide percentages by 100.")


def _read_rows(path: Path) -> list[dict[str, Any]]:
    header, body = read_table(path, ["case"], ["patient", "dice", "psnr"]) or ([], [])
    columns = ["case" if column_key(title) == "case" else _column_name(title) for title in header]
    if not body or "case" not in columns:
        raise DataError(f"{path} needs a column `case`, and a row for each case. Give a cases.csv.")
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise DataError(f"{path} has several columns {abbreviate(repeated)}. Keep one of each.")
    lines = io.StringIO(read_text(path), newline=None).readlines()
    rows = []
    for number, cells in body:
        place = f"{path}, line {number}"
        line = lines[number - 1]
        # The reader fills short rows, which would hide that a file is cut off.
        if '"' not in line and len(re.split(r"[,;\t|]", line)) < len(columns):
            raise DataError(f"{place} is shorter than its header. Complete it, or score the cases again.")
        if any(cell and not column for column, cell in zip(columns, cells, strict=True)):
            raise DataError(f"{place} has a value in a column without a name. Name that column, or remove it.")
        row = {column: cell for column, cell in zip(columns, cells, strict=True) if column}
        if not row["case"]:
            raise DataError(f"{place} has nothing in the column `case`. Name the case, or remove the row.")
        for column, cell in row.items():
            if cell and column not in (*_TEXTS, *_FACTS):
                _check_score(place, column, cell)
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
    cases = CaseColumns(_read_rows(path))
    if repeated := [name for name, count in Counter(cases.names).items() if count > 1]:
        raise DataError(f"{path} has several rows for {abbreviate(repeated)}. Keep one for each case.")
    names = cases.names
    patients = cases.patients or [""] * len(cases)
    scores = {key: values for key, values in cases.numbers.items() if key not in (*_FACTS, "failure")}
    failures = [name for name, text in zip(names, cases.texts.get("failure", ()), strict=False) if text]
    if "psnr" in scores:
        scores["psnr"] = scores["psnr"].clip(max=MAX_PSNR)  # other tools give equal images an infinite one
    is_pooled = "run" in {*cases.texts, *cases.numbers}  # so its rows are clips already
    if "psnr" in scores and not is_pooled and any("/" in name for name in names):
        by_clip = dict(zip(map(clip_of, names), patients, strict=True))
        names, means = clip_means(names, np.stack(list(scores.values()), axis=1))
        patients = list(by_clip.values())
        scores = dict(zip(scores, means.T, strict=True))
        failures = list(dict.fromkeys(map(clip_of, failures)))
        if "missed" in scores:
            scores["missed"] = np.ceil(scores["missed"])  # a clip with any missed frame
    summary = read_record(path.with_name("summary.json")) if is_pooled else {}
    return Results(path, names, patients, scores, failures, summary or read_record(path.with_name("metrics.json")))


def common_options(results: Sequence[Results]) -> dict[str, Any]:
    """The `OPTIONS` that the scores were computed with, which must be the same."""
    found: dict[str, tuple[Any, Path]] = {}
    for item in results:
        for name in (name for name in OPTIONS if name in item.record):
            value, path = found.setdefault(name, (item.record[name], item.path))
            if value != item.record[name]:
                raise DataError(
                    f"{path} was scored with the {name} {value}, and {item.path} with {item.record[name]}. Score both "
                    "with the same."
                )
    return {name: value for name, (value, _) in found.items()}


def length_unit(results: Sequence[Results]) -> str:
    """That of all, "mm" or "px"."""
    return "px" if all(item.is_in_pixels() for item in results) else "mm"


def write_results(folder: Path, texts: Mapping[str, str], following: Sequence[str] = ()) -> None:
    """Write files by name. If any had other contents, all go to `earlier/` first, with those `following` them."""
    with locked(folder):
        present = [folder / name for name in texts if (folder / name).exists()]
        others = [folder / name for name in following if (folder / name).exists()]
        same = (p.is_file() and p.read_bytes() == texts[p.name].encode(errors="backslashreplace") for p in present)
        if not all(same) or (others and not present):
            set_aside(folder, present + others)
        for name, text in texts.items():
            write_text(folder / name, text)
