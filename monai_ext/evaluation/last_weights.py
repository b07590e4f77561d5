"""A run's scores on its validation cases, from weights and a plan that were not chosen on them."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext import __version__
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.evaluation.data_stamp import data_stamp
from monai_ext.evaluation.launching import Bundle, verbatim
from monai_ext.evaluation.provenance import LAST_WEIGHTS, Model
from monai_ext.evaluation.results import Results, read_results
from monai_ext.models.files import read_record
from monai_ext.utils.files import atomic_write, write_json
from monai_ext.utils.weights import load_file
from monai_ext.workflow.model_choice import initial_weights

_OF_THE_MACHINE = ("device", "distributed", "num_workers", "timeout", "amp", "time_limit", "compile")
_OF_THE_RUN = ("output_dir", "model_dir", "weights", "init_weights", "weights_key", "cache_dir")

logger = logging.getLogger(__name__)


def is_finished(run: Path) -> bool:
    """Whether a run has its last weights, and has not been taken further since."""
    weights = run / "models" / LAST_WEIGHTS
    checkpoint = run / "models" / "checkpoint.pt"
    return weights.is_file() and (not checkpoint.is_file() or bool(load_file(checkpoint).get("finished", True)))


class TrainedRun(Model):
    """The last weights of the run in a `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "models" / LAST_WEIGHTS)
        self.folder = folder
        if not is_finished(folder):
            raise DataError(f"{folder} is not finished, so it has no last weights. Run its training command again.")
        if self.settings.get("fold") == "all":
            raise DataError(f"{folder} was trained on all its cases (fold all), so none can score it. Leave it out.")

    def steps(self) -> int | None:
        """How many it trained for; None if it does not say."""
        length = self.settings.get("epoch_length")
        epochs = self.settings.get("max_epochs")
        return length * epochs if isinstance(length, int) and isinstance(epochs, int) else None

    def _start(self) -> Model | None:
        """The model that it began with, if their cases can be compared by name."""
        with contextlib.suppress(DataError):  # which says that it is gone
            if (weights := initial_weights(self.settings)) and not self.plan.get("data_digest"):
                return Model(weights)
        return None

    def head_start(self) -> str:
        """How the weights that it began with know its validation cases; empty if they do not."""
        start = self._start()
        return "" if start is None else start.knowledge_of(self.plan.get("validation_cases", ()), None)

    def check_start(self) -> None:
        """Stop if the weights that it began with were trained on its validation cases, in the same data set."""
        start = self._start()
        if start is None or start.data is None or start.is_from_elsewhere(self.data):
            return
        if seen := sorted(set(start.plan.get("train_cases", ())) & set(self.plan.get("validation_cases", ()))):
            raise DataError(
                f"{self.folder} began with {start.weights}, which was trained on its validation cases "
                f"{abbreviate(seen)}. Train it again from weights that have not seen them, or evaluate it on new data."
            )

    def _cache(self) -> Path:
        """Its cache, which a cross-validation keeps beside the folds. The run may not choose any other folder."""
        recorded = Path(str(self.settings.get("cache_dir")))
        is_shared = os.path.realpath(recorded) == os.path.realpath(self.folder.resolve().parent / "cache")
        return recorded if is_shared else self.folder / "cache"

    def _evaluation_settings(self, bundle: Bundle, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of training, so that the data is read alike. What is no setting of the `bundle` is left out."""
        knows_its_cases = self.plan.get("sample_digests") and self.plan.get("validation_cases")
        dropped = (*_OF_THE_MACHINE, *_OF_THE_RUN, *(("fold", "split_file") if knows_its_cases else ()))
        names = bundle.setting_names().difference(dropped) | {"dataset_dir"}
        settings = {name: v for name, v in self.settings.items() if name in names and v is not None} | dict(given)
        if not isinstance(settings.get("dataset_dir"), str):
            raise SettingError(f"{self.folder} does not say where its data is. Give that with --dataset-dir.")
        return settings

    def _evaluate(self, folder: Path, bundle: Bundle, settings: dict[str, Any]) -> None:
        if not os.path.exists(data := os.path.expanduser(settings["dataset_dir"])):
            raise DataError(f"{self.folder} is to be scored on {data}, which is not there. Give --dataset-dir.")
        logger.info("Evaluating %s into %s.", self.weights, folder)
        unselected: dict[str, Any] = {"largest_component": []} if self.plan.get("largest_component") else {}
        if self.plan.get("false_positive_rate"):  # its threshold stays behind, since it was chosen on these cases
            unselected["false_positive_rate"] = None
        weights = folder / "models" / LAST_WEIGHTS  # a copy, since weights go with the plan that lies beside them
        write_json(weights.with_name("plan.json"), self.plan | unselected)
        with open(self.weights, "rb") as source, atomic_write(weights) as copy:
            shutil.copyfileobj(source, copy)
        values = {**settings, "output_dir": folder, "weights": weights}
        if os.access(self._cache(), os.W_OK):
            values["cache_dir"] = self._cache()
        overlay = folder / "settings.json"
        write_json(overlay, {name: verbatim(value) for name, value in values.items()})
        try:
            code = bundle.run("evaluate", [overlay])
        finally:
            weights.unlink()
        if code:
            raise DataError(f"The evaluation of {self.folder} failed with exit code {code}. Fix what it says above.")

    def last_results(self, folder: Path, bundle: Bundle, given: Mapping[str, Any]) -> Results:
        """Evaluate into `folder`, with the `given` settings, unless that has the scores of the same data already.

        The run's own `eval/` never serves, since it does not record the overlays and settings that it was made with.
        """
        settings = self._evaluation_settings(bundle, given)
        digest = hashlib.sha256(self.weights.read_bytes())
        digest.update(ascii((__version__, self.plan, {**settings, "device": None}, bundle.contents())).encode())
        data = data_stamp(settings, excluded=[folder.parents[1], folder.parent, self._cache()])
        stamp = folder / "evaluated.json"
        done = {"digest": digest.hexdigest(), "data": data}
        if data is None or read_record(stamp) != done or not (folder / "eval" / "cases.csv").is_file():
            stamp.unlink(missing_ok=True)
            self._evaluate(folder, bundle, settings)
            write_json(stamp, done)
        results = read_results(folder)
        self._check_cases(results)
        return results

    def _validated_names(self) -> set[str]:
        """Those of its validation cases, from its plan or else from training's own scores; none if neither has them."""
        if not self.plan.get("data_digest"):
            return set(self.plan.get("validation_cases", ()))
        for folder in (self.folder / "eval", *self.folder.glob("earlier/*/eval")):
            if (folder / "cases.csv").is_file() and read_record(folder / "metrics.json").get("stage") == "validation":
                return set(read_results(folder).names)
        return set()

    def _check_cases(self, results: Results) -> None:
        """The scored cases must be the validated ones. Changed data counts as new, and is then scored whole."""
        validated = self._validated_names()
        scored = set(results.names)
        if validated and validated != scored:
            raise DataError(
                f"{results.path} is not of the cases that {self.folder} was validated on; they differ in "
                f"{abbreviate(sorted(validated ^ scored))}. Give the data set as it was, with --dataset-dir."
            )
