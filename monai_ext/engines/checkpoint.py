"""The checkpoint files of a run, and their format."""

from __future__ import annotations

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping
from enum import Enum, EnumMeta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext import __version__
from monai_ext.errors import DataError, ResumeError
from monai_ext.migrations import CHECKPOINT_FORMAT, migrate_checkpoint
from monai_ext.utils.files import PathLike
from monai_ext.utils.weights import load_file, save_file

_TAG = "__monai_ext__"

logger = logging.getLogger(__name__)


def encode(value: Any, where: str) -> Any:
    """Copy state into what `weights_only=True` loads: plain data and CPU tensors.

    Raises:
        ResumeError: for anything else; `where` names its owner.
    """
    if torch.nn.parameter.is_lazy(value):
        raise ResumeError(f"{where} is of a lazy layer, and has no values to save. Pass a batch through it first.")
    if isinstance(value, torch.Tensor):
        tensor = value.detach().as_subclass(torch.Tensor)
        return tensor if tensor.device.type == "cpu" else {_TAG: "device", "value": tensor.cpu()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {_TAG: "numpy", "value": torch.from_numpy(np.array(value)), "scalar": isinstance(value, np.generic)}
    if isinstance(value, Mapping):
        plain = {encode(key, where): encode(item, f"{where}.{key}") for key, item in value.items()}
        return Counter(plain) if isinstance(value, Counter) else plain
    if isinstance(value, list | tuple | set):
        kind = next(kind for kind in (list, tuple, set) if isinstance(value, kind))
        return kind(encode(item, where) for item in value)
    if isinstance(value, str | os.PathLike):
        return str.__str__(value) if isinstance(value, str) else os.fspath(value)
    if isinstance(value, Enum):  # a tuple, since it may be a key
        return _TAG, type(value).__module__, type(value).__name__, value.name
    if value is None or type(value) in (bool, int, float, bytes, torch.dtype, torch.device):
        return value
    raise ResumeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold safely. "
        "Make its state_dict() return tensors, arrays and plain Python data."
    )


def decode(value: Any, device: torch.device) -> Any:
    """Undo `encode`; tensors that came from an accelerator go to `device`. The result shares no memory with `value`."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        if value.get(_TAG) == "device":
            return value["value"].to(device, copy=True)
        if value.get(_TAG) == "numpy":
            array = value["value"].numpy().copy()
            return array[()] if value["scalar"] else array
        return type(value)({decode(key, device): decode(item, device) for key, item in value.items()})
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == _TAG:
        kind = getattr(sys.modules.get(value[1]), value[2], None)  # nothing is imported or called
        if not isinstance(kind, EnumMeta):
            raise ValueError(f"the enumeration {value[1]}.{value[2]} is not loaded")
        return kind[value[3]]
    return type(value)(decode(item, device) for item in value) if type(value) in (list, tuple) else value


class CheckpointFolder:
    """The newest checkpoint and the one before it."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.newest = self.folder / "checkpoint.pt"
        self.previous = self.folder / "checkpoint_previous.pt"
        self._newest_is_damaged = False

    def exists(self) -> bool:
        return self.newest.exists() or self.previous.exists()

    def save(self, content: dict[str, Any]) -> None:
        """Write the newest checkpoint. At every moment a whole one is on the disk, and a damaged one never ousts it."""
        keep_as = self.newest.with_suffix(".damaged") if self._newest_is_damaged else self.previous
        save_file({"format_version": CHECKPOINT_FORMAT, "written_by": __version__, **content}, self.newest, keep_as)
        self._newest_is_damaged = False

    def load(self, quiet: bool = False) -> dict[str, Any] | None:
        """Read the newest whole checkpoint. None if there is none, or it was saved before the first step.

        Raises:
            ResumeError: when all are damaged, or the format is from a later release.
        """
        damage: list[str] = []
        for path in filter(Path.exists, (self.newest, self.previous)):
            try:
                content = load_file(path)
            except DataError as error:
                damage.append(str(error))
                self._newest_is_damaged |= path == self.newest
                continue
            if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
                raise ResumeError(f"{path} is not a monai_ext checkpoint. Move it away, or use another folder.")
            if content["format_version"] > CHECKPOINT_FORMAT:
                raise ResumeError(
                    f"{path} has format version {content['format_version']}, and this release reads up to "
                    f"{CHECKPOINT_FORMAT}. Install monai_ext {content.get('written_by', '')} or later."
                )
            if damage and not quiet:
                logger.warning("%s Using the previous checkpoint, from step %d.", damage[0], content["iteration"])
            return migrate_checkpoint(content) if content["iteration"] > 0 else None
        if damage:
            raise ResumeError(f"{' '.join(damage)} Restore a copy, or start afresh in another folder.")
        return None
