"""Named structures on an image's grid, and putting arrays from other grids there without interpolation."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from nibabel import affines, orientations
from scipy import ndimage

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.geometry import CORNERS, Grid, sides_text
from monai_ext.utils.paths import casefold

Box = tuple[slice, ...]

_TOLERANCE = 0.15  # of a voxel; DICOM slices may lie a tenth off their grid
_MAX_LISTED = 2**16  # SciPy takes memory for each value up to a label map's largest
_MAX_DETAIL = 64  # characters


def name_key(name: str) -> str:
    """The form in which the names of structures are matched: "Left kidney" is "left_kidney".

    A hyphen before a target is a minus, so "Lung-GTV" is not "Lung_GTV".
    """
    text = re.sub(r"(?<=\w)[\s_]*-[\s_]*(?=[pcgi]tv)", " minus ", casefold(name).strip())
    return re.sub(r"[\s_-]+(?=\w)", "_", text)


def by_name_key(values: Mapping[str, int]) -> dict[str, int]:
    """The same values, each under the `name_key` of its name."""
    return {name_key(name): value for name, value in values.items()}


def one_line(name: str) -> str:
    """A name as a header can hold it: no line breaks, and none of the bytes of a file name that are not UTF-8."""
    return " ".join(name.encode(errors="replace").decode().split())


@dataclass
class Structure:
    """A name, its number in the file, and its voxels as masks of boxes. Hundreds of these fit in memory.

    Attributes:
        name: safe to show and to store.
        spellings: empty unless the name in the file holds its patient's name or id. Then they are the names by which
            `recognize` knows the structure, with the file's first. They are never shown.
        is_striped: it is one body, of which only every second or third slice or so is drawn.
        is_drawn: false for an ROI that is listed with no contour. An empty mask or segment is drawn, and absent.
        shared_names: empty unless its file gives its name to others too. Then they are the spellings of that name, by
            which `recognize` knows them all, and `name` has a detail or a number that tells it apart.
    """

    name: str
    value: int | None = None
    pieces: list[tuple[Box, np.ndarray]] = field(default_factory=list)
    spellings: tuple[str, ...] = field(default=(), repr=False)
    is_striped: bool = False
    is_drawn: bool = True
    shared_names: tuple[str, ...] = field(default=(), repr=False)

    @property
    def size(self) -> int:
        return sum(int(np.count_nonzero(mask)) for _, mask in self.pieces)

    def add(self, mask: np.ndarray, start: Sequence[int] = (0, 0, 0)) -> None:
        """Add the true voxels of (X, Y, Z), whose first voxel lies at `start`."""
        box: Box = ()
        for axis in (2, 1, 0):  # Z first, which is quickest if X runs fastest in memory
            used = np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis})))
            if not len(used):
                return
            mask = mask[(slice(None),) * axis + (slice(used[0], used[-1] + 1),)]
            box = (slice(used[0] + start[axis], used[-1] + 1 + start[axis]), *box)
        self.pieces.append((box, mask.copy()))

    def mask(self, shape: Sequence[int]) -> np.ndarray:
        """(X, Y, Z) of 0 and 1, as uint8."""
        whole = np.zeros(shape, np.uint8, order="F")
        for box, mask in self.pieces:
            whole[box] |= mask
        return whole

    def slices(self) -> Iterator[tuple[int, Box, np.ndarray]]:
        """For each Z that has voxels, in rising order: that index, a box in (X, Y), and the mask of that box."""
        parts = defaultdict(list)
        for box, mask in self.pieces:
            for level in np.flatnonzero(mask.any((0, 1))).tolist():
                parts[int(box[2].start) + level].append((box[:2], mask[..., level].astype(bool, copy=False)))
        for level in sorted(parts):
            yield level, *_joined(parts[level])


def _joined(pieces: Sequence[tuple[Box, np.ndarray]]) -> tuple[Box, np.ndarray]:
    """The masks of several boxes as that of one box around them."""
    if len(pieces) == 1:
        return pieces[0]
    starts = np.array([[part.start for part in box] for box, _ in pieces])
    ends = starts + [mask.shape for _, mask in pieces]
    corner = starts.min(0)
    whole = np.zeros(ends.max(0) - corner, bool)
    for start, end, (_, mask) in zip(starts - corner, ends - corner, pieces, strict=True):
        whole[tuple(map(slice, start, end))] |= mask
    return tuple(map(slice, corner, ends.max(0))), whole


class Structures(NamedTuple):
    """What a label file holds, and what is odd about it."""

    items: list[Structure]
    notes: list[str]


def recognize(structures: Iterable[Structure], names: Iterable[str]) -> None:
    """Rename each structure that has one of these `names` among its spellings. Showing it then gives nothing away."""
    keys = set(map(name_key, names))
    for item in structures:
        spellings = (*(item.spellings or [item.name]), *item.shared_names)
        item.name = next((spelling for spelling in spellings if name_key(spelling) in keys), item.name)


def is_wanted(structure: Structure, only: Collection[str] | None) -> bool:
    """Whether the structure is among the names in `only`, by which it is then `recognize`d. None stands for all."""
    if only is None:
        return True
    recognize([structure], only)
    return name_key(structure.name) in map(name_key, only)


def _suffixes(name: str, details: Iterable[Sequence[str]], count: int) -> list[str]:
    """What to add to a name that `count` structures share: the first kind of detail in which all differ, or numbers."""
    for texts in details:
        rests = [one_line(re.sub(re.escape(name), "", text, flags=re.IGNORECASE)).strip(" ,_-") for text in texts]
        if all(0 < len(rest) <= _MAX_DETAIL for rest in rests) and len(set(map(name_key, rests))) == count:
            return rests
    return [str(number) for number in range(1, count + 1)]


def tell_apart(structures: Sequence[Structure], details: Iterable[Sequence[str]] = ()) -> None:
    """Give names of their own to the drawn structures that share one, as "Lung_left" or else "Lung_2".

    Args:
        structures: those of one file or folder.
        details: for each kind of thing that is known of them, such as a description, a text for each structure.
    """
    groups = defaultdict(list)
    for index, item in enumerate(structures):
        if item.is_drawn:
            groups[name_key(item.name)].append(index)
    shared = [group for group in groups.values() if len(group) > 1]
    kinds = list(details) if shared else []
    taken = {name_key(item.name) for item in structures}
    for group in shared:
        texts = [[kind[index] for index in group] for kind in kinds]
        for index, suffix in zip(group, _suffixes(structures[group[0]].name, texts, len(group)), strict=True):
            item = structures[index]
            while name_key(f"{item.name}_{suffix}") in taken:
                suffix += f"_{index + 1}"
            item.shared_names += item.spellings or (item.name,)
            item.spellings = tuple(f"{spelling}_{suffix}" for spelling in item.spellings)
            item.name = f"{item.name}_{suffix}"
            taken.add(name_key(item.name))


def turned(array: np.ndarray, affine: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray] | None:
    """A view of (X, Y, Z, ...) in the axis order of `grid`, and the index there of its first voxel.

    None if its voxels, placed by `affine`, are not voxels of that grid or of its continuation.
    """
    exact = np.linalg.inv(grid.affine) @ affine
    sides = np.array(array.shape[:3])
    whole = np.rint(exact)
    whole[:3, :3] *= sides > 1  # a single slice has no thickness to compare
    for axis, free in zip(np.flatnonzero(sides == 1), np.flatnonzero(~whole[:3, :3].any(1)), strict=False):
        whole[free, axis] = 1
    corners = CORNERS * (sides - 1)
    is_permutation = np.array_equal(whole[:3, :3] @ whole[:3, :3].T, np.eye(3))
    if not is_permutation or not np.abs(affines.apply_affine(exact - whole, corners)).max() <= _TOLERANCE:
        return None
    start = affines.apply_affine(whole, corners).min(0).astype(int)
    return orientations.apply_orientation(array, orientations.io_orientation(whole)), start


def add_placed(structure: Structure, mask: np.ndarray, affine: np.ndarray, grid: Grid, source: object) -> None:
    """Add a mask (X, Y, Z) that may cover only a part of the grid, and have another axis order."""
    if not mask.any():
        return  # Slicer saves an empty segmentation as one voxel, on no image's grid
    if (found := turned(mask, affine, grid)) is None:
        theirs = affines.voxel_sizes(affine)[np.array(mask.shape) > 1]
        raise DataError(
            f"{source} has voxels of {sides_text(theirs)} mm that do not fall on the image's, of "
            f"{sides_text(grid.spacing)} mm. Give the image that it was drawn on, or export it on this one's grid."
        )
    mask, start = found
    first = np.clip(-start, 0, mask.shape)
    end = np.clip(grid.shape - start, 0, mask.shape)
    inside = mask[tuple(map(slice, first, end))]
    if inside.shape != mask.shape and (lost := np.count_nonzero(mask) - np.count_nonzero(inside)):
        raise DataError(
            f"{source} has {lost:,} or more voxels of {structure.name} outside the image. Give the whole image that it "
            "was drawn on."
        )
    structure.add(inside, start + first)


def split_label_map(label_map: np.ndarray, names: Mapping[int, str]) -> list[Structure]:
    """One structure for each value above 0 in (X, Y, Z). Those without a name are called `label_<value>`."""
    values: Sequence[int] = range(int(label_map.max()) + 1)
    ranks = label_map
    if len(values) > _MAX_LISTED:
        values = np.unique(np.concatenate([[0], *map(np.unique, label_map.T)]).astype(int)).tolist()
        kind = np.min_scalar_type(len(values))
        ranks = np.stack([np.searchsorted(values, plane).astype(kind) for plane in label_map.T]).T
    boxes = zip(values[1:], ndimage.find_objects(ranks), strict=True)
    return [
        Structure(names.get(value, f"label_{value}"), value, [(box, label_map[box] == value)])
        for value, box in boxes
        if box is not None
    ]


def numbered(files: Sequence[Sequence[Structure]]) -> dict[str, int]:
    """Name -> value for the structures of some files: their own numbers if all agree, and else from 1 by name.

    A name that is like its own patient's is kept as written if the file of another patient has it too. Structures that
    share a name in their file are one label if another file has a single structure of that name.
    """
    items = [item for file in files for item in file if name_key(item.name) != "background"]
    public = {name_key(item.name) for item in items if not item.spellings}
    spelled: dict[str, str] = {}
    values: dict[str, set[int | None]] = {}
    for item in items:
        if item.spellings and name_key(item.spellings[0]) in public:
            item.name = item.spellings[0]
        item.name = next((name for name in item.shared_names if name_key(name) in public), item.name)
        values.setdefault(spelled.setdefault(name_key(item.name), item.name), set()).add(item.value)
    own = {name: value for name, (value, *others) in values.items() if value and value > 0 and not others}
    if len(set(own.values())) == len(values):
        return own
    return {name: value for value, name in enumerate(sorted(values, key=name_key), 1)}


def paint(structures: Sequence[Structure], values: Mapping[str, int], shape: Sequence[int]) -> tuple[np.ndarray, str]:
    """A label map (X, Y, Z) of those structures whose `name_key` has a value, and which of them overlap, if any.

    Where they overlap the smaller one wins, so that a tumor is kept inside its organ.
    """
    chosen = sorted((item for item in structures if name_key(item.name) in values), key=lambda item: -item.size)
    label_map = np.zeros(shape, np.min_scalar_type(max(values.values(), default=0)), order="F")
    names = {values[name_key(item.name)]: item.name for item in chosen}
    covered = Counter[str]()
    for item in chosen:
        value = values[name_key(item.name)]
        for box, mask in item.pieces if value else ():
            under = label_map[box][mask]
            others, counts = np.unique(under[(under != 0) & (under != value)], return_counts=True)
            for other, count in zip(others, counts, strict=True):
                covered[f"{item.name} over {names[other]}"] += count
            label_map[box][mask] = value
    return label_map, abbreviate([f"{pair} in {count:,} voxels" for pair, count in covered.items()], 3)
