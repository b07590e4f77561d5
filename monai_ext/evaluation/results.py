"""Per-case scores as an evaluation or `score` has left them, and writing results without losing earlier ones."""

from __future__ import annotations

import csv
import functools
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.evaluation.provenance import BEST_WEIGHTS, Model, locate_weights, read_record
from monai_ext.handlers.savers import set_aside
from monai_ext.metrics.base import mean_of_known
from monai_ext.reports.cases import CaseColumns
from monai_ext.utils.files import read_text, write_text
from monai_ext.utils.locking import locked

OPTIONS = ("surface_tolerance", "lesion_iou", "y_channel", "crop_border", "data_range")  # they change what scores mean
_FACTS = ("label", "score", "true_pixels", "marked_pixels", "same", "distance", "run", "fold")  # numbers, but no scores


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


def _read_rows(path: Path) -> list[dict[str, Any]]:
    try:
        rows = list(csv.DictReader(io.StringIO(read_text(path), newline=""), strict=True))
    except csv.Error as error:
        raise DataError(f"{path} is no CSV file: {error}. Score the cases again.") from error
    if not rows or "case" not in rows[0]:
        raise DataError(f"{path} needs a column `case`, and a row for each case. Give a cases.csv.")
    if any(None in row or None in row.values() for row in rows):
        raise DataError(f"{path} has a row that is longer or shorter than its header. Score the cases again.")
    return rows


def read_results(source: Path) -> Results:
    """Read a `cases.csv`, that of a folder, or that in a run's `eval/`."""
    path = next(filter(Path.is_file, (source, source / "eval" / "cases.csv", source / "cases.csv")), None)
    if path is None:
        raise DataError(f"{source} has no cases.csv. Give the output of `score`, `summarize` or an evaluation.")
    cases = CaseColumns(_read_rows(path))
    if repeated := [name for name, count in Counter(cases.names).items() if count > 1]:
        raise DataError(f"{path} has several rows for {abbreviate(repeated)}. Keep one for each case.")
    if spoiled := [key for key in cases.texts if key not in ("failure", "first", "second", *_FACTS)]:
        raise DataError(f"{path} has text in the column {abbreviate(spoiled)}. Keep only numbers there.")
    names, patients = cases.names, cases.patients or [""] * len(cases)
    scores = {key: values for key, values in cases.numbers.items() if key not in (*_FACTS, "failure")}
    failures = [name for name, text in zip(names, cases.texts.get("failure", ()), strict=False) if text]
    is_pooled = "run" in {*cases.texts, *cases.numbers}  # so its rows are clips already
    if "psnr" in scores and not is_pooled and any("/" in name for name in names):
        by_clip = dict(zip(map(clip_of, names), patients, strict=True))
        names, means = clip_means(names, np.stack(list(scores.values()), axis=1))
        patients, scores = list(by_clip.values()), dict(zip(scores, means.T, strict=True))
        failures = list(dict.fromkeys(map(clip_of, failures)))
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
