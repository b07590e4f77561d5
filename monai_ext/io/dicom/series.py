"""From the files of a series to a volume: the order of the slices, the affine and the values."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.decoding import read_frames
from monai_ext.io.dicom.folders import Series, series_at
from monai_ext.io.dicom.headers import DAMAGED, Header, Plane
from monai_ext.io.geometry import LPS, Grid, Volume, check_sides

_SAME_PLACE_MM = 0.01
_UNEVEN = 0.1  # of the step; positions are often stored with few digits
_INT16 = np.iinfo(np.int16)


class Frame(NamedTuple):
    """A slice: its file, and its number there from 0."""

    file: Header
    number: int

    @property
    def plane(self) -> Plane:
        return self.file.planes[self.number]


def _without_copies(series: Series, path: Path, notes: list[str]) -> list[Header]:
    unique: dict[object, Header] = {}
    for file in series.files:
        unique.setdefault((file.instance or file.path, file.planes[0].position, file.order), file)
    if copies := len(series.files) - len(unique):
        notes.append(f"{path} has {copies} file(s) twice. Each is read once.")
    return sorted(unique.values(), key=lambda file: file.order)


def _by_position(frames: list[Frame], path: Path) -> list[list[Frame]]:
    """The frames at each position along the normal, each list in the order of time, echo and number."""
    steps = np.array([frame.plane.steps for frame in frames])
    if np.ptp(steps, axis=0).max() > 0.01 * np.abs(steps[0]).max():
        raise DataError(f"{path} has frames of several orientations or pixel sizes. Export one stack of slices.")
    normal = frames[0].plane._replace(thickness=1).affine()[:3, 2]
    heights = np.array([frame.plane.position for frame in frames]) @ normal
    order = np.argsort(heights, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_PLACE_MM) + 1)
    if len(counts := Counter(map(len, groups))) > 1:
        listed = abbreviate([f"{images} at {places} position(s)" for images, places in counts.most_common()])
        raise DataError(
            f"{path} has unequal numbers of images at its slice positions: {listed}. It mixes acquisitions, or files "
            "are missing. Export one whole acquisition."
        )
    return [[frames[number] for number in sorted(group)] for group in groups]


def _slice_step(stack: list[list[Frame]], normal: np.ndarray, path: Path) -> np.ndarray:
    """From one slice to the next, if they lie evenly on a line."""
    positions = np.array([[frame.plane.position for frame in frames] for frames in stack])
    step = (positions[-1, 0] - positions[0, 0]) / max(1, len(stack) - 1)
    offsets = positions - positions[0, 0] - np.arange(len(stack))[:, None, None] * step
    if len(stack) > 1 and np.abs(offsets @ normal).max() > _UNEVEN * (step @ normal):
        gaps = np.diff(positions[:, 0] @ normal)
        usual = np.quantile(gaps, 0.5, method="lower")
        worst = int(gaps.argmax())
        ratios = gaps / usual
        is_missing = np.abs(ratios - ratios.round()).max() < _UNEVEN and ratios.round().min() == 1
        cause = f"{int(ratios.round().sum()) - len(gaps)} slice(s) seem to be missing" if is_missing else "It is uneven"
        raise DataError(
            f"{path} has {len(stack)} slices that lie {gaps.min():.4g} to {gaps.max():.4g} mm apart, mostly "
            f"{usual:.4g}. {cause}; the widest gap follows {stack[worst][0].file.path.name}. Export the whole series "
            "again, or resample it to one spacing."
        )
    sideways = np.linalg.norm(offsets - np.multiply.outer(offsets @ normal, normal), axis=2).max()
    if sideways > 0.5 * np.linalg.norm(stack[0][0].plane.steps[:3]):
        raise DataError(f"{path} has slices that lie up to {sideways:.3g} mm off to the side. Export one stack.")
    return step


def read_grid(path: Path) -> Grid:
    """Its `header` holds the frames, by channel and slice."""
    series = series_at(path)
    for file in (file for file in series.others if file.kind == DAMAGED):
        raise DataError(f"{file.path} {file.reason}")
    notes = [f"{file.path} {file.reason}, and is left out." for file in series.others]
    files = _without_copies(series, path, notes)
    check_sides(path, [*files[0].shape, series.frames])
    stack = _by_position([Frame(file, number) for file in files for number in range(len(file.planes))], path)
    affine = stack[0][0].plane.affine()
    normal = affine[:3, 2] / np.linalg.norm(affine[:3, 2])
    step = _slice_step(stack, normal, path)
    if len(stack) > 1:
        apart = step @ normal
        sideways = np.linalg.norm(step - apart * normal)
        is_tilted = sideways * (len(stack) - 1) > 0.05 * min(apart, *np.linalg.norm(affine[:3, :2], axis=0))
        affine[:3, 2] = step if is_tilted else apart * normal
        if is_tilted:
            notes.append(
                f"{path} has {np.degrees(np.arctan2(sideways, apart)):.3g} degrees of gantry tilt, with slices "
                f"{apart:.3g} mm apart along their normal. It is not resampled: the tilt is a shear in the affine."
            )
    elif not stack[0][0].plane.thickness:
        notes.append(f"{path} is one slice with no thickness, and is read with 1 mm.")
    if (channels := len(stack[0])) > 1:
        notes.append(f"{path} has {channels} volumes of {len(stack)} slice(s), such as times or echoes, as channels.")
    frames = [list(volume) for volume in zip(*stack, strict=True)]
    return replace(Grid.of(path, [*files[0].shape, len(stack), channels], LPS @ affine, frames), notes=tuple(notes))


def _stored(
    array: np.ndarray | None, shape: tuple[int, ...], values: np.ndarray, slope: float, intercept: float
) -> np.ndarray:
    """The array in a type that holds this frame too: the stored one, int16 for whole numbers that fit, or float32."""
    wanted = values.dtype.newbyteorder("=")
    if (slope, intercept) != (1, 0) or (array is not None and array.dtype != wanted):
        is_whole = values.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
        ends = [int(end) * slope + intercept for end in (values.min(), values.max())] if is_whole else [np.inf]
        wanted = np.dtype(np.int16 if all(_INT16.min <= end <= _INT16.max for end in ends) else np.float32)
    if array is None:
        return np.zeros(shape, wanted)
    return array if array.dtype in (wanted, np.float32) else array.astype(np.float32)


def read_volume(path: Path) -> Volume:
    """The values are rescaled, slice by slice. Several volumes at the same positions become the channels."""
    grid = read_grid(path)
    array = None
    places: dict[tuple[Path, int], tuple[int, int]] = {}  # the channel and slice of each file's frames
    files: dict[Path, Header] = {}
    for channel, frames in enumerate(grid.header):
        for level, (file, number) in enumerate(frames):
            places[file.path, number] = channel, level
            files[file.path] = file
    for file in files.values():
        if file.has_value_table:
            raise DataError(f"{file.path} maps its values by a table (ModalityLUTSequence). Export it with a slope.")
        assert file.pixels is not None
        with blaming(file.path):
            rescaled = zip(read_frames(file.path, file.pixels), file.rescales, strict=True)
            for number, (values, (slope, intercept)) in enumerate(rescaled):
                place = places[file.path, number]
                array = _stored(array, (grid.channels, *grid.shape[::-1]), values, slope, intercept)
                if slope == 1 and array.dtype == np.int16 and abs(intercept) <= _INT16.max:
                    np.add(values, np.int16(intercept), out=array[place], dtype=np.int16, casting="unsafe")
                else:
                    array[place] = values if (slope, intercept) == (1, 0) else values * slope + intercept
    assert array is not None
    return Volume.of(array.transpose(0, 3, 2, 1), grid)
