"""`models/plan.json`: what inference needs beside the weights."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from monai_ext.errors import DataError
from monai_ext.files import PathLike, read_json, write_json

PlanType = TypeVar("PlanType", bound="StoredPlan")


def require_plan(model_dir: PathLike) -> Path:
    """The path of a trained model's plan."""
    path = Path(model_dir) / "plan.json"
    if not path.exists():
        raise DataError(
            f"There is no trained model: {path} is missing. Train first, or give that run's output_dir, or "
            "--model_dir with the folder that holds plan.json and the weights."
        )
    return path


@dataclasses.dataclass
class StoredPlan:
    """The base of each bundle's plan. Its fields are plain data, checked in `__post_init__`."""

    task: ClassVar[str]
    format_version: ClassVar[int] = 1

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
        """Lets MONAI's bundle checks build `network_def` before any training. Inference itself refuses that."""
        folder = Path(model_dir).expanduser()
        return cls.load(folder) if any(folder.glob("*.pt")) or (folder / "plan.json").exists() else cls.example()

    def network_io(self) -> dict[str, tuple[list[str], list[int]]]:
        """For "inputs" and "outputs", the names of the network's channels and a valid spatial shape."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What a resumed run must not change. The cases are watched by their contents, not by their names."""
        return {name: value for name, value in dataclasses.asdict(self).items() if not name.endswith("_cases")}
