"""What a predictor is given: files, or values in memory, which are then read as files of their type would be."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_ext.errors import DataError, SettingError
from monai_ext.io.geometry import LPS, Grid, Volume, check_affine, check_sides
from monai_ext.io.nifti import MM_PER_UNIT
from monai_ext.io.pixels import count_non_finite
from monai_ext.utils import settings
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.outputs import placed
from monai_ext.workflow.verdicts import Verdict

IN_MEMORY = Path("The array")  # in messages
_MOST_CHANNELS = 16


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _existing(value: Any) -> Path:
    if not (path := Path(value).expanduser()).exists():
        raise DataError(f"{path} does not exist. Check the path.")
    return path


def _array_of(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().as_subclass(torch.Tensor).cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "buif":
        kind = value.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise SettingError(f"A predictor takes a path, or an array or a tensor of real numbers; got {kind}.")
    check_sides(IN_MEMORY, value.shape)
    return value.astype(np.uint8 if value.dtype == bool else value.dtype.newbyteorder("="), copy=False)


def _channels_first(array: np.ndarray, meta: Mapping[str, Any]) -> np.ndarray:
    """LoadImage leaves a file's channels last, unless it is told otherwise."""
    sides = tuple(np.ravel(meta.get("spatial_shape", ())).tolist())
    are_last = bool(sides) and array.shape[:-1] == sides != array.shape[1:]
    return np.moveaxis(array, -1, 0) if are_last else array


@functools.cache
def _mention_columns_first() -> None:
    job_logger.warning(
        "A MetaTensor of a 2D image is taken with its columns first, as LoadImage gives it by default. If yours has "
        "its rows first, give its as_tensor()."
    )


def _has_columns_first(image: MetaTensor, sides: tuple[int, ...]) -> bool:
    """As a 2D image from LoadImage has. Only its sides can show otherwise, since Transpose leaves no record."""
    if "width" not in image.meta:
        return False
    own = image.meta["width"], image.meta["height"]
    if own[0] != own[1] and not image.applied_operations and sides in (own, own[::-1]):
        return sides == own
    _mention_columns_first()
    return True


def _to_ras_millimeters(meta: Mapping[str, Any]) -> np.ndarray:
    """From a MetaTensor's space. MONAI passes over a NIfTI file's unit."""
    unit = MM_PER_UNIT.get(int(meta.get("xyzt_units", 0)) & 7, 1.0)
    return np.diag([unit, unit, unit, 1]) @ (LPS if meta.get("space") == "LPS" else np.eye(4))


class Source:
    """One input of a predictor.

    Args:
        value: a path, a list of them, an array, a tensor or a MetaTensor.
        spacing: mm for each voxel of a volume in memory, whose axes then run to the right, anterior and superior.
        affine: in place of `spacing`, from voxel indices to RAS+ millimeters.

    Attributes:
        paths: empty for values in memory.
        name: the first path, or `IN_MEMORY`.
        notes: the warnings about it so far.
    """

    def __init__(self, value: Any, spacing: Any = None, affine: Any = None) -> None:
        listed = value if isinstance(value, list | tuple) else [value]
        self.paths = [_existing(path) for path in listed] if all(map(_is_path, listed)) else []
        self.name = self.paths[0] if self.paths else IN_MEMORY
        self.notes: list[str] = []
        self._meta = getattr(value, "meta", {})
        self._array = np.empty(0) if self.paths else _channels_first(_array_of(value), self._meta)
        self._affine = self._geometry(value, spacing, affine)
        self._is_placed_by_hand = spacing is not None or affine is not None
        self._is_transposed = isinstance(value, MetaTensor) and _has_columns_first(value, self._array.shape[-2:])

    def _geometry(self, value: Any, spacing: Any, affine: Any) -> np.ndarray | None:
        own = np.asarray(value.affine.cpu(), float) if isinstance(value, MetaTensor) else None
        is_placed = bool(self.paths) or (own is not None and not np.array_equal(own, np.eye(len(own))))
        if not is_placed and "original_affine" not in self._meta:  # any transform gives an array the identity
            own = None
        if [is_placed, spacing is not None, affine is not None].count(True) > 1:
            raise SettingError("Give one of spacing and affine, and only for values that have no geometry themselves.")
        if spacing is not None:
            sides = settings.per_axis("spacing", np.asarray(spacing).tolist(), 3)
            return np.diag([*(settings.positive("spacing", side) for side in sides), 1.0])
        if affine is not None:
            return np.asarray(affine, float)
        return own if own is None or own.shape != (4, 4) else _to_ras_millimeters(self._meta) @ own

    def warn(self, notes: Iterable[str]) -> None:
        """Log warnings about this input, and keep them for its result."""
        for note in notes:
            job_logger.warning("%s", note)
            self.notes.append(note)

    def only_path(self) -> Path:
        if len(self.paths) > 1:
            raise SettingError(f"This model takes one input at a time, and got {len(self.paths)}. Call it for each.")
        return self.paths[0]

    def volume(self) -> Volume:
        """Values (X, Y, Z) or (channels, X, Y, Z)."""
        array = self._array
        affine = self._affine
        if array.ndim not in (3, 4):
            raise DataError(f"The model takes (X, Y, Z) or (channels, X, Y, Z), and got the shape {array.shape}.")
        if array.ndim == 4 and array.shape[0] > _MOST_CHANNELS >= array.shape[3]:
            raise DataError(f"The array has the shape {array.shape}. Put its channels first.")
        if affine is None:
            raise SettingError("An array has no geometry. Give its spacing in mm or its affine, or give the file.")
        if affine.shape != (4, 4):
            raise SettingError(f"affine must have the shape (4, 4), got {affine.shape}.")
        check_affine(IN_MEMORY, affine)
        array = array.reshape(-1, *array.shape[-3:])
        return Volume(array, Grid(array.shape[1:], len(array), affine), digest="")

    def _typed(self, array: np.ndarray) -> torch.Tensor:
        """As uint8, uint16 or float32. LoadImage makes floats of the first two, which are turned back."""
        if self._is_placed_by_hand:
            raise SettingError("This model takes 2D images, and counts in pixels. Give it no spacing or affine.")
        if bad := count_non_finite(array):
            raise DataError(f"The array has {bad:,} NaN or infinite values. Replace them, as np.nan_to_num does.")
        stored = {**dict.fromkeys(("L", "LA", "RGB", "RGBA"), np.uint8), "I;16": np.uint16}.get(
            self._meta.get("mode", "")[:4]
        )
        if stored is not None and np.array_equal(array, array.astype(stored)):
            array = array.astype(stored)
        array = array.swapaxes(-1, -2) if self._is_transposed else array
        return torch.from_numpy(np.array(array, array.dtype if array.dtype in (np.uint8, np.uint16) else np.float32))

    def image(self) -> torch.Tensor:
        """Values (rows, columns) or (1 or 3, rows, columns), as the latter."""
        shape = self._array.shape
        if len(shape) == 3 and (self._meta.get("mode"), shape[0]) in (("RGBA", 4), ("LA", 2)):  # as in a file
            return self._typed(self._array[:-1])
        if len(shape) != 2 and not (len(shape) == 3 and shape[0] in (1, 3)):
            raise DataError(
                f"The model takes (rows, columns) or (1 or 3, rows, columns), and got the shape {shape}. "
                "Put the colors first, as transpose(2, 0, 1) does."
            )
        return self._typed(self._array.reshape(-1, *shape[-2:]))

    def image_with_alpha(self) -> torch.Tensor:
        """`image`, which also takes and keeps the alpha of RGBA, and of gray that `LoadImage` read with one."""
        shape = self._array.shape
        if len(shape) != 3 or (self._meta.get("mode", "RGBA"), shape[0]) not in (("RGBA", 4), ("LA", 2)):
            return self.image()
        planes = self._typed(self._array)
        if planes.is_floating_point() and not torch.equal(planes[-1], planes[-1].clamp(0, 1)):
            raise DataError("The array's last channel counts as alpha, and is not in 0..1. Give uint8 or uint16.")
        return planes

    def frames(self) -> torch.Tensor:
        """Values (frames, rows, columns) or (frames, 1 or 3, rows, columns), as the latter."""
        shape = self._array.shape
        if len(shape) != 3 and not (len(shape) == 4 and shape[1] in (1, 3)):
            raise DataError(f"The model takes (frames, [1 or 3,] rows, columns), and got the shape {shape}.")
        return self._typed(self._array.reshape(shape[0], -1, *shape[-2:]))

    def result(self, values: torch.Tensor, affine: np.ndarray | None = None) -> MetaTensor:
        """A result with this input's name and warnings. Without an `affine`, its last axes are rows and columns."""
        values = values.as_subclass(torch.Tensor).cpu()
        values = values.mT if affine is None and self._is_transposed and values.ndim > 2 else values
        result = placed(values, self.name if self.paths else self._meta.get("filename_or_obj", "array"), affine)
        result.meta.update(Verdict(self.notes).cells())
        return result
