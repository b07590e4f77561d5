"""Finding trained models, and building each from its bundle's `inference.json`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_ext.engines.batches import widen
from monai_ext.engines.parallel import place, to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.errors import DataError, SettingError, find_ours
from monai_ext.metrics.thresholds import Threshold
from monai_ext.seeding import preserved_globals
from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.utils.files import PathLike, read_json
from monai_ext.utils.paths import existing_path
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.networks import keep_first_output
from monai_ext.workflow.processing import checked_preprocessing, mention_lacking_postprocessing
from monai_ext.workflow.thresholds import find_threshold

_PARTS = ("imports", "network_def", "preprocessing", "inferer", "postprocessing", "amp")
_SETTINGS = (
    "check_units",
    "windows",
    "tile_size",
    "padding",
    "channel_order",
    "allow_truncated",
    "decision_threshold",
)  # of some
_OF_WEIGHTS = ("weights_key", "scale", "network_args")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_TASK_WITHOUT_PLAN = "restoration"  # the one that can tell a network from its weights


def _weights_under(path: Path, name: str) -> list[Path]:
    if path.is_file() and path.suffix.lower() in _WEIGHTS_SUFFIXES:
        return [path]
    plans = [plan for folder in (path / "models", path) if (plan := folder / "plan.json").is_file()][:1]
    if plans := plans or sorted(path.glob("fold_*/models/plan.json")):
        return [plan.with_name(name) for plan in plans]
    raise DataError(
        f"{path} holds no trained model: there is no models/plan.json. Give the output_dir of a training run, the "
        "folder of several folds, or an export."
    )


def find_weights(runs: PathLike | Sequence[PathLike], name: str = "model.pt") -> list[Path]:
    """The weights of one or more runs, `models` folders, folders of folds or exports. A weights file is itself."""
    listed = runs if isinstance(runs, list | tuple) else [runs]
    if not listed or any(run in (None, "") for run in listed):
        raise SettingError(f"run must be the folder of a training run, or a list of them; got {runs!r}.")
    return [weights for run in listed for weights in _weights_under(existing_path("run", run), name)]  # type: ignore[arg-type]


def _task_of(folder: Path) -> str:
    path = folder / "plan.json"
    if not path.is_file():
        return _TASK_WITHOUT_PLAN
    content = read_json(path)
    task = content.get("task") if isinstance(content, dict) else None
    if task not in bundle_names():
        raise DataError(f"{path} is not the plan of one of {', '.join(bundle_names())}. Use the bundle that wrote it.")
    return str(task)


def _resolved(parser: ConfigParser, name: str) -> Any:
    try:
        return parser.get_parsed_content(name)
    except RuntimeError as error:  # MONAI's wrapping
        raise find_ours(error) or error from None


class Model:
    """One trained model, with the parts that its bundle's inference config gives it.

    Args:
        weights: a file beside a `plan.json`, which only a restoration model can do without.
        device: where the network runs.
        overrides: values for the config's ids.
    """

    def __init__(self, weights: Path, device: torch.device, overrides: Mapping[str, Any] | None = None) -> None:
        self.weights = weights
        self.device = device
        self.task = _task_of(weights.parent)
        self.overrides = dict(overrides or {})
        kind = importlib.import_module(f"monai_ext.tasks.{self.task}").Plan
        has_plan = (weights.parent / "plan.json").is_file()
        self._of_weights = ("weights_key",) if has_plan else _OF_WEIGHTS
        given = {name: self.overrides.get(name) for name in self._of_weights}
        self.plan = kind.load(weights.parent) if has_plan else kind.of_weights(weights, **given)
        self._parser = self._new_parser()
        self.network = self.new_network()
        self.inferer = self.value("inferer")
        self.postprocessing = self.value("postprocessing")
        self.preprocessing = checked_preprocessing(self.plan, self.value("preprocessing"), self.postprocessing)
        mention_lacking_postprocessing(self.plan, self.postprocessing)
        self.channels_last = self.value("evaluator#channels_last", True)
        self.precision = Precision(self.value("amp"), device, None)
        keep_first_output(place(self.network, device, self.channels_last))
        if expect := getattr(self.inferer, "expect_postprocessing", None):
            expect(self.postprocessing)

    def _new_parser(self) -> ConfigParser:
        parser = ConfigParser({"imports": [], **read_json(BUNDLES / self.task / "configs" / "inference.json")})
        allowed = [name for name in (*_PARTS, *_SETTINGS, *self._of_weights) if name in parser]
        for name in self.overrides:
            if name.replace("::", "#").partition("#")[0] not in allowed:
                raise SettingError(f"{name} has no effect on a {self.task} model. Its ids are {', '.join(allowed)}.")
        parser.update({**self.overrides, "plan": self.plan})
        return parser

    def threshold(self) -> Threshold | None:
        """The one that is given or stored, in a task that decides by one."""
        if "decision_threshold" not in self._parser:
            return None
        return find_threshold(self.value("decision_threshold"), [self.weights.parent], self.network, self.plan)

    def new_network(self) -> torch.nn.Module:
        """With its weights, on the CPU, and without hooks."""
        with preserved_globals():  # it draws its first weights
            network = _resolved(self._new_parser(), "network_def")
            return load_weights(network, self.weights, key=self.overrides.get("weights_key")).eval()

    def value(self, name: str, default: Any = None) -> Any:
        """An id of the config."""
        return _resolved(self._parser, name) if name in self._parser else default

    def batch_of(self, item: Mapping[str, Any]) -> torch.Tensor:
        """An item's image as the network takes it."""
        batch = item["image"][None].to(self.device)
        return to_channels_last(batch) if self.channels_last else batch

    def infer(self, item: Mapping[str, Any], inferer: Any = None) -> dict[str, Any]:
        """The preprocessed item, with the result of the `inferer`, by default the config's, as `pred`."""
        item = self.preprocessing(item)
        inferer = inferer or self.inferer
        with self.precision.autocast():
            return {**item, "pred": widen(inferer(self.batch_of(item), self.network))[0]}
