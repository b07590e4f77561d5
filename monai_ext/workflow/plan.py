"""`models/plan.json`: what inference needs beside the weights."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from monai.transforms import Compose, MapTransform, Transform
from torch import nn

from monai_ext.errors import DataError, SettingError
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_json, write_json
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.config import Config, describe, exported_weights, rebuild
from monai_ext.workflow.networks import check_network

PlanType = TypeVar("PlanType", bound="StoredPlan")
PLANNED_NETWORK = "$@plan.build_network()"

logger = logging.getLogger(__name__)


def channel_names(count: int) -> list[str]:
    """Of an image."""
    return ["red", "green", "blue"] if count == 3 else ["intensity"]


def require_plan(model_dir: PathLike) -> Path:
    """The path of a trained model's plan."""
    path = Path(model_dir) / "plan.json"
    if not path.exists() and (inner := path.parent / "models").joinpath(path.name).exists():
        raise DataError(f"{path.parent} is a run's output_dir, and its model lies one deeper. Give {inner}.")
    if not path.exists():
        raise DataError(
            f"There is no trained model: {path} is missing. Train first, or give that run's output_dir, or "
            "--model_dir with the folder that holds plan.json and the weights."
        )
    return path


def steps_of(transform: Any) -> Sequence[Any]:
    """The single transforms in a chain, which may be None."""
    return () if transform is None else Compose(transform).flatten().transforms


def overlays_beside(weights: PathLike) -> dict[str, Any] | None:
    """The `overlays` of the plan that lies beside some weights; None if there is none."""
    path = Path(weights).expanduser().with_name("plan.json")
    content = read_json(path) if path.is_file() else None
    return content.get("overlays", {}) if isinstance(content, dict) else None


@dataclasses.dataclass
class StoredPlan:
    """The base of each bundle's plan. Its fields are plain data, checked in `__post_init__`.

    Attributes:
        overlays: the recipes of what the run's config put in place of the bundle's network and preprocessing, and
            the names of the postprocessing's steps that it added.
        sample_digests: of the contents of some cases, by name, which tell them from others with those names.
        trained_digests: of the contents of all cases that the weights have learned, also in the runs that they were
            fine-tuned from. None in a plan that was stored without them.
    """

    task: ClassVar[str]
    format_version: ClassVar[int] = 2
    owners: ClassVar[Mapping[str, str]] = {"network_args": "network_name"}  # a field is void once its owner changes
    network_advice: ClassVar[str] = "Check network_name and network_args."

    overlays: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)
    sample_digests: dict[str, str] = dataclasses.field(default_factory=dict, kw_only=True)
    trained_digests: list[str] | None = dataclasses.field(default=None, kw_only=True)

    def save(self, model_dir: PathLike) -> None:
        content = {"task": self.task, "format_version": self.format_version, **dataclasses.asdict(self)}
        write_json(Path(model_dir) / "plan.json", content)

    @classmethod
    def load(cls: type[PlanType], model_dir: PathLike) -> PlanType:
        path = require_plan(model_dir)
        content = read_json(path)
        if not isinstance(content, dict) or content.pop("task", None) != cls.task:
            raise DataError(f"{path} is not a plan of the {cls.task} bundle. Use the bundle that wrote it.")
        if content.pop("format_version", None) not in range(1, cls.format_version + 1):
            raise DataError(f"{path} has a format that this release does not know. Upgrade monai_ext.")
        try:
            return cls(**content)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise DataError(f"{path} is not a valid plan: {error} Restore the file.") from error

    @classmethod
    def example(cls: type[PlanType]) -> PlanType:
        """The plan that the bundle's own metadata.json describes."""
        raise NotImplementedError

    @classmethod
    def load_or_example(cls: type[PlanType], model_dir: PathLike) -> PlanType:
        """Lets MONAI's bundle checks build `network_def` before any training. Inference itself refuses that.

        An export takes the plan that lies beside its weights, if there is one, and never the example.
        """
        folder = Path(model_dir).expanduser()
        if (weights := exported_weights()) is not None:
            return cls.load(Path(weights).parent if Path(weights).with_name("plan.json").exists() else folder)
        return cls.load(folder) if any(folder.glob("*.pt")) or (folder / "plan.json").exists() else cls.example()

    @classmethod
    def fields_among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a planner's arguments that are fields of the plan."""
        return {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}

    @classmethod
    def fill_in(cls, saved: StoredPlan | None, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The `chosen` settings as JSON data, with the saved plan's in place of unset ones.

        So a run goes on as it began, even under a release that would derive another plan.
        """
        given = json.loads(json.dumps({name: settings.literal(value) for name, value in chosen.items()}))
        for name in (name for name in given if name.endswith("_args")):
            if not isinstance(given[name], dict | None):
                raise SettingError(f"{name} must be a dictionary, as in \"{{'name': 1}}\"; got {given[name]!r}.")
        kept = {} if saved is None else dataclasses.asdict(saved)
        changed = {name for name, value in given.items() if value not in (None, kept.get(name))}
        return {
            name: kept.get(name) if value is None and cls.owners.get(name) not in changed else value
            for name, value in given.items()
        }

    def describe(self) -> str:
        return "\n".join(["Plan:", *(f"  {name}: {value}" for name, value in self.identity().items())])

    def logged(self: PlanType) -> PlanType:
        """Log the plan, and return it."""
        logger.info(self.describe())
        config = Config()
        own = self.overlays.get("network_def") if config.raw("network_def") in (None, PLANNED_NETWORK) else "as given"
        if own is not None:
            level = logging.WARNING if {"network_name", "network_args"} & set(config.flags) else logging.INFO
            job_logger.log(level, "The plan's own network is not used. The network_def is %s.", describe(own))
        return self

    def check_network(self, network: nn.Module) -> nn.Module:
        """Return the network if it has the shapes of `network_io`, and say what is wrong otherwise."""
        takes, gives = ([len(names), *shape] for names, shape in self.network_io().values())
        return check_network(network, takes, gives, self.network_advice)

    def build_network(self) -> nn.Module:
        """The network that was trained: that of a recorded `network_def`, or else the planned one."""
        is_replaced_again = Config().raw("network_def") not in (None, PLANNED_NETWORK)
        if "network_def" not in self.overlays or is_replaced_again:
            return self.planned_network()
        return rebuild("network_def", self.overlays["network_def"], nn.Module)

    def recorded_preprocessing(self) -> Compose:
        """The transforms of the user's own that the model was validated with."""
        chain = Compose(rebuild("preprocessing", self.overlays.get("preprocessing", []), Transform)).flatten()
        for transform in chain.transforms:
            if isinstance(transform, MapTransform):
                transform.allow_missing_keys = True  # inference has no label
        return chain

    def planned_network(self) -> nn.Module:
        """The network that the plan's own fields describe."""
        raise NotImplementedError

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        """For "inputs" and "outputs", the names of the network's channels and a valid spatial shape."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What a resumed run must not change. The cases are watched by their contents, not by their names."""
        records = ("_cases", "_digest", "_digests", "overlays", "_by_path", "_ranges")
        return {name: value for name, value in dataclasses.asdict(self).items() if not name.endswith(records)}
