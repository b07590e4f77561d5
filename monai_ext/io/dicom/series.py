"""From the files of a series to a volume: the order of the slices, the affine and the values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.damage import blaming
from monai_ext.io.dicom.decoding import read_frames
from monai_ext.io.dicom.folders import Series, header_of, is_radiograph, series_at
from monai_ext.io.dicom.headers import DAMAGED, Frame, Header
from monai_ext.io.dicom.ordering import in_order
from monai_ext.io.dicom.spacing import check_whole, is_even, nearest_slices
from monai_ext.io.geometry import LPS, Grid, Volume, check_sides

_SAME_PLACE_MM = 0.01
_INT16 = np.iinfo(np.int16)


def _without_copies(series: Series, path: Path, notes: list[str]) -> list[Header]:
    unique: dict[object, Header] = {}
    for file in series.files:
        unique.setdefault((file.instance or file.path, file.planes[0].position, *file.marks[0].items()), file)
    if copies := len(series.files) - len(unique):
        notes.append(f"{path} has {copies} file(s) twice. Each is read once.")
    return list(unique.values())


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
    places = [sorted(group.tolist()) for group in groups]
    if len(places) < len(frames):
        places = in_order([frame.marks for frame in frames], [frame.file.path for frame in frames], places, path)
    return [[frames[number] for number in place] for place in places]


def _evenly_spaced(stack: list[list[Frame]], normal: np.ndarray, path: Path, notes: list[str]) -> list[list[Frame]]:
    """The stack itself or, if its spacing changes, the nearest of its slices for each level of an even grid."""
    positions = np.array([[frame.plane.position for frame in frames] for frames in stack])
    offsets = positions - positions[0, 0]
    heights = offsets[:, 0] @ normal
    if not is_even(heights):
        check_whole([frames[0] for frames in stack], heights, path)
    if len(stack) > 1:
        offsets -= np.outer(heights / heights[-1], offsets[-1, 0])[:, None]
    sideways = np.linalg.norm(offsets - np.multiply.outer(offsets @ normal, normal), axis=2).max()
    if sideways > 0.5 * np.linalg.norm(stack[0][0].plane.steps[:3]):
        raise DataError(f"{path} has slices that lie up to {sideways:.3g} mm off to the side. Export one stack.")
    if is_even(heights):
        return stack
    nearest = nearest_slices(heights)
    gaps = np.diff(heights)
    notes.append(
        f"{path} has {len(stack)} slices that lie {gaps.min():.4g} to {gaps.max():.4g} mm apart. It is read as "
        f"{len(nearest)} slices of {heights[-1] / (len(nearest) - 1):.4g} mm, each a copy of the nearest."
    )
    return [stack[number] for number in nearest]


def _check_values(files: Sequence[Header], path: Path, notes: list[str]) -> None:
    """Refuse files in different units, and note those that are inverted."""
    units = {scale.unit: file.path.name for file in files for scale in file.scales if scale.unit}
    if len(units) > 1:
        listed = " and ".join(f"{unit} ({name})" for unit, name in units.items())
        raise DataError(f"{path} mixes images in {listed}. Export the whole series in one unit.")
    if any(file.scales[0].inverted_range for file in files):
        notes.append(f"{path} shows low values as white (MONOCHROME1). It is inverted, so that white is high.")


def _radiograph_grid(path: Path) -> Grid:
    file = header_of(path)
    if not file.is_radiograph:
        raise DataError(f"{path} {file.reason}")
    notes: list[str] = []
    _check_values([file], path, notes)
    return replace(Grid.of(path, file.shape, LPS @ file.planes[0].affine()), notes=tuple(notes), is_placed=False)


def read_grid(path: Path) -> Grid:
    """Its `header` holds the frames, by channel and level. That of a radiograph, which is not placed, is None."""
    if is_radiograph(path):
        return _radiograph_grid(path)
    series = series_at(path)
    for file in (file for file in series.others if file.kind == DAMAGED):
        raise DataError(f"{file.path} {file.reason}")
    notes = [f"{file.path} {file.reason}, and is left out." for file in series.others]
    files = _without_copies(series, path, notes)
    check_sides(path, [*files[0].shape, series.frames])
    _check_values(files, path, notes)
    stack = _by_position([Frame(file, number) for file in files for number in range(len(file.planes))], path)
    affine = stack[0][0].plane.affine()
    normal = affine[:3, 2] / np.linalg.norm(affine[:3, 2])
    stack = _evenly_spaced(stack, normal, path, notes)
    if len(stack) > 1:
        step = np.subtract(stack[-1][0].plane.position, stack[0][0].plane.position) / (len(stack) - 1)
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


def _rescales(files: Sequence[Header]) -> list[list[tuple[float, float]]]:
    """The slope and intercept of each file's frames, such that white is high.

    Inverted frames are all mirrored within one range, or those with slopes of their own would no longer fit together.
    """
    ends = [end for file in files for scale in file.scales for end in scale.inverted_range] or [0.0]
    pivot = min(ends) + max(ends)
    return [
        [
            (-slope, pivot - intercept) if inverted else (slope, intercept)
            for slope, intercept, _, inverted in file.scales
        ]
        for file in files
    ]


def read_volume(path: Path) -> Volume:
    """The values are rescaled, slice by slice. Several volumes at the same positions become the channels."""
    grid = read_grid(path)
    array = None
    places = defaultdict[tuple[Path, int], list[tuple[int, int]]](list)  # the channel and levels of each file's frames
    by_path: dict[Path, Header] = {}
    for channel, frames in enumerate(grid.header or [[Frame(header_of(path), 0)]]):
        for level, (file, number) in enumerate(frames):
            places[file.path, number].append((channel, level))
            by_path[file.path] = file
    files = list(by_path.values())
    for file, rescales in zip(files, _rescales(files), strict=True):
        if file.has_value_table:
            raise DataError(f"{file.path} maps its values by a table (ModalityLUTSequence). Export it with a slope.")
        assert file.pixels is not None
        with blaming(file.path):
            rescaled = zip(read_frames(file.path, file.pixels), rescales, strict=True)
            for number, (values, (slope, intercept)) in enumerate(rescaled):
                place, *repeats = places[file.path, number]
                array = _stored(array, (grid.channels, *grid.shape[::-1]), values, slope, intercept)
                if slope == 1 and array.dtype == np.int16 and abs(intercept) <= _INT16.max:
                    np.add(values, np.int16(intercept), out=array[place], dtype=np.int16, casting="unsafe")
                else:
                    array[place] = values if (slope, intercept) == (1, 0) else values * slope + intercept
                for repeat in repeats:
                    array[repeat] = array[place]
    assert array is not None
    return Volume.of(array.transpose(0, 3, 2, 1), grid)
