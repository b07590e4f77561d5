"""`models/plan.json`: what gives a model's weights their meaning."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from monai_ext.errors import DataError, SettingError
from monai_ext.migrations import PLAN_FORMAT
from monai_ext.models.files import PLAN_FILE, read_plan
from monai_ext.models.network_io import check_shapes
from monai_ext.models.stored_parts import rebuild
from monai_ext.utils.files import PathLike, write_json

PlanType = TypeVar("PlanType", bound="StoredPlan")
_KINDS: dict[str, Any] = {}  # by their tasks' names


def channel_names(count: int) -> list[str]:
    """The names of the channels of a gray or a color image."""
    return ["red", "green", "blue"] if count == 3 else ["intensity"]


def check_dictionary(name: str, value: Any) -> None:
    """Refuse a setting that is set to anything else."""
    if not isinstance(value, dict | None):
        raise SettingError(f"{name} must be a dictionary, as in \"{{'name': 1}}\"; got {value!r}.")


@dataclasses.dataclass
class StoredPlan:
    """The base of each bundle's plan. Its fields are plain data, checked in `__post_init__`.

    A subclass sets `task`, and may set these tuples of its fields' names: `inherited`, which fine-tuning takes from its
    source; `shared`, in which the members of an ensemble must agree; and `records`, which a resumed run may change.

    Attributes:
        overlays: the recipes of the network, preprocessing and postprocessing that the run's config put in.
        sample_digests: of the contents of some cases, by name, which tell them from others with those names.
        trained_digests: of the contents of the cases that the weights have learned, also in the runs that they were
            fine-tuned from.
    """

    task: ClassVar[str]
    inherited: ClassVar[tuple[str, ...]] = ()
    shared: ClassVar[tuple[str, ...]] = ()
    records: ClassVar[tuple[str, ...]] = ()
    owners: ClassVar[dict[str, str]] = {"network_args": "network_name"}  # a field is void once its owner changes
    network_advice: ClassVar[str] = "Check network_name and network_args."
    is_scored_as_written: ClassVar[bool] = True  # a prediction has the same units with and without a label

    # These belong to a model in use, and are not stored.
    is_network_given = False  # by the config, so that `build_network` is only asked for a part of it
    translate = None  # type: Any  # turns another tool's state dict into that of the planned network
    other_plans = ()  # type: Sequence[Any]  # of the later members, if this is the plan of an ensemble

    overlays: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)
    sample_digests: dict[str, str] = dataclasses.field(default_factory=dict, kw_only=True)
    trained_digests: list[str] = dataclasses.field(default_factory=list, kw_only=True)

    def __init_subclass__(cls) -> None:
        if "task" in vars(cls):
            _KINDS[cls.task] = cls

    def save(self, model_dir: PathLike) -> None:
        content = {"task": self.task, "format_version": PLAN_FORMAT, **dataclasses.asdict(self)}
        write_json(Path(model_dir, PLAN_FILE), content)

    @classmethod
    def has_task(cls, task: str) -> bool:
        """Whether the plans of this task are known, and of this class or of a subclass."""
        return task in _KINDS and issubclass(_KINDS[task], cls)

    @classmethod
    def load(cls: type[PlanType], model_dir: PathLike) -> PlanType:
        """The plan in a folder, which must be of this class or of a subclass."""
        path = Path(model_dir, PLAN_FILE)
        content = read_plan(model_dir)
        task = content.pop("task")
        del content["format_version"]
        if not cls.has_task(task):
            raise DataError(f"{path} is a plan of the {task} bundle. Use the bundle that wrote it.")
        try:
            return _KINDS[task](**content)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise DataError(f"{path} is not a valid plan: {error} Restore the file.") from error

    @classmethod
    def example(cls: type[PlanType]) -> PlanType:
        """The plan that the bundle's own metadata.json describes."""
        raise DataError("There is no trained model. Train first, or give a run as --model_dir.")

    @classmethod
    def of_weights(cls: type[PlanType], weights: Path, settings: Mapping[str, Any], gives_network: bool) -> PlanType:
        """The plan for `weights` that have none, in a task that can tell it from them and the bundle's `settings`."""
        raise DataError(
            f"{weights} has no {PLAN_FILE} beside it, and this bundle cannot tell from weights how inputs were "
            f"prepared. Give the folder with their run's {PLAN_FILE} as --model_dir. If they come from elsewhere, "
            "train with them as --init_weights."
        )

    def under(self: PlanType, settings: Mapping[str, Any]) -> PlanType:
        """A trained model's plan under the `settings` of an evaluation or inference."""
        return self

    @classmethod
    def chosen_fields(
        cls, settings: Mapping[str, Any], saved: StoredPlan | None, source: StoredPlan | None
    ) -> dict[str, Any]:
        """The fields that are settings too, as JSON data. None stands for those that are still to be planned.

        Args:
            settings: the run's.
            saved: the plan that it resumes or evaluates, which fills in what is unset. So a run goes on as it began,
                even under a release that would derive another plan.
            source: the plan that it fine-tunes, whose `inherited` fields do the same.
        """
        names = [field.name for field in dataclasses.fields(cls) if field.name in settings]
        given = json.loads(json.dumps({name: settings[name] for name in names}))
        kept = {}
        if saved is not None:
            kept = dataclasses.asdict(saved)
        elif source is not None:
            kept = {name: getattr(source, name) for name in cls.inherited}
        changed = {name for name, value in given.items() if value not in (None, kept.get(name))}
        for name, value in given.items():
            if name.endswith("_args"):
                check_dictionary(name, value)
            if cls.owners.get(name) in changed or kept.get(name) is None:
                continue
            if value is None:
                given[name] = kept[name]
            elif name == "network_args":
                given[name] = kept[name] | value
        return given

    def describe(self) -> str:
        return "\n".join(["Plan:", *(f"  {name}: {value}" for name, value in self.identity().items())])

    def identity(self) -> dict[str, Any]:
        """What a resumed run must not change. The cases are watched by their contents, not by their names."""
        fields = dataclasses.asdict(self)
        endings = ("_cases", "_digest", "_digests", "overlays", *self.records)
        return {name: value for name, value in fields.items() if not name.endswith(endings)}

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        """For "inputs" and "outputs", the names of the network's channels and a valid spatial shape."""
        raise NotImplementedError

    def planned_network(self) -> nn.Module:
        """The network that the plan's own fields describe."""
        raise NotImplementedError

    def build_network(self) -> nn.Module:
        """The network that was trained: that of a recorded `network_def`, or else the planned one."""
        if "network_def" not in self.overlays or self.is_network_given:
            return self.planned_network()
        return rebuild("network_def", self.overlays["network_def"], nn.Module)

    def adopt_network(self, source: StoredPlan) -> None:
        """Take the recorded `network_def` of another plan, with as many inputs and outputs as this one has."""
        recipe = source.overlays["network_def"]
        for argument, side in (("in_channels", "inputs"), ("out_channels", "outputs")):
            if isinstance(recipe, dict) and recipe.get(argument) == len(source.network_io()[side][0]):
                recipe = recipe | {argument: len(self.network_io()[side][0])}
        self.overlays = {"network_def": recipe}

    def check_network(self, network: nn.Module) -> nn.Module:
        """Return the network if it has the shapes of `network_io`, and say what is wrong otherwise."""
        takes, gives = ([len(names), *shape] for names, shape in self.network_io().values())
        check_shapes(network, takes, gives, self.network_advice)
        return network

    def training_amp(self, amp: Any, device: torch.device) -> Any:
        """The trainer's `amp` on this device, for the setting of that name."""
        return amp

    def class_names(self) -> list[str]:
        """What the rows of the network's last layer stand for. Fine-tuning matches them by these names."""
        return self.network_io()["outputs"][0]

    def activation(self) -> str:
        """How the classes' outputs decide: by a "softmax", each by its "sigmoid", or by the largest "cosine"."""
        return "softmax"

    def rows_in(self, source: Any) -> list[int | None]:
        """For each of `class_names`, its place among those of the `source` plan; None for a new one."""
        places = {name: place for place, name in enumerate(source.class_names())}
        return [places.get(name) for name in self.class_names()]

    def with_another_class(self) -> StoredPlan | None:
        """A plan whose network has one more class, and so shows which axes of the weights are by class."""
        return None

    def combine(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """An ensemble's prediction, from the `outputs` of its members for one batch."""
        return torch.stack(list(outputs)).mean(0)

    def join(self, others: Sequence[Any]) -> None:
        """Make this the plan of an ensemble with the `others`. It has learned every case that any of them has."""
        self.other_plans = others
        fields = vars(self)
        for other in others:
            self.sample_digests |= other.sample_digests
            for name in fields.keys() & {"train_cases", "trained_digests"}:
                fields[name] = list(dict.fromkeys(fields[name] + getattr(other, name)))
        if "validation_cases" in fields:
            fields["validation_cases"] = sorted(set(fields["validation_cases"]) - set(fields["train_cases"]))

    def other_images(self, prepare: Callable[[Any], torch.Tensor]) -> dict[str, Any]:
        """An item's entry `others`: its image as each later member of an ensemble takes it. `prepare` gets its plan."""
        images = {str(number): prepare(plan) for number, plan in enumerate(self.other_plans)}
        return {"others": images} if images else {}
