"""Telling clean images from low-quality ones by their paths, as the standard restoration sets name them."""

from __future__ import annotations

import collections
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.cases.folders import CLEAN_FOLDERS, LOW_FOLDERS, SIDES, side_of_path
from monai_ext.cases.names import CLEAN, LOW, SCALE_ENDING, bare_names, quality_of, quality_words
from monai_ext.cases.problems import Problem, warn_of
from monai_ext.cases.table import Case
from monai_ext.errors import SettingError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.utils.paths import casefold

_ROLE_FOLDERS = {**dict.fromkeys(CLEAN_FOLDERS, CLEAN), **dict.fromkeys(LOW_FOLDERS, LOW)}
_SCALE = re.compile(r"(?:(?<![a-z0-9])(?:x|srf_|lr)|(?<=lr)x|(?<=bic)x)([1-9]\d?)(?!\d)")
_USUAL_SCALE = 4
_LEAST_PAIRED_SHARE = 0.1  # of all images; SelfExSR keeps several methods' results beside each pair

logger = logging.getLogger(__name__)


def _last(values: Iterable[str]) -> str:
    return ["", *filter(None, values)][-1]


def _folder_role(folders: Sequence[str]) -> str:
    """`hr` outweighs the folders in it, and a name as common as `input` counts last."""
    names = [casefold(folder) for folder in folders]
    by_word = _last(quality_of(word) for name in names for word in quality_words(name))
    return _last(map(quality_of, reversed(names))) or by_word or _last(_ROLE_FOLDERS.get(name, "") for name in names)


def _folder_side(name: str) -> str:
    """That of `val`, `val_set` or `DIV2K_valid_HR`."""
    return _last(SIDES.get(word, "") for word in quality_words(name))


def _own_words(folder: str) -> tuple[str, ...]:
    """What a folder's name has in common with its partner's: `DIV2K` of `DIV2K_train_LR_bicubic`."""
    words = () if casefold(folder) in _ROLE_FOLDERS else quality_words(folder)
    return tuple(word for word in itertools.takewhile(lambda word: not quality_of(word), words) if word not in SIDES)


class _File(NamedTuple):
    """What the path of an image under the data set's root says of it. `context` tells equal `names` apart."""

    path: Path
    role: str
    folder_role: str
    side: str
    scale: int | None
    names: list[str]
    context: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, path: Path, root: Path) -> _File:
        folders = path.relative_to(root).parts[:-1]
        name = casefold(name_of(path))
        folder_role = _folder_role(folders)
        own_role = _last(map(quality_of, quality_words(name)))
        is_named = any(map(quality_of, map(casefold, folders)))  # HR/motion_blur.png is clean
        scales = _SCALE.findall(casefold("/".join(folders))) or _SCALE.findall(name if own_role else "")
        return cls(
            path,
            folder_role if is_named else own_role or folder_role,
            folder_role,
            side_of_path(folders) or _last(map(_folder_side, folders)),
            int(scales[-1]) if scales else None,
            bare_names(name),
            tuple(filter(None, map(_own_words, folders))),
        )


def _with_ending_as_scale(file: _File) -> _File:
    ending = SCALE_ENDING.search(file.names[0])
    return file._replace(scale=int(ending[1])) if ending else file


def _described(paths: Sequence[Path], root: Path) -> list[_File]:
    """`0001x4` counts as low-quality where there is a `0001`. The ending is no scale where a clean image has it too."""
    files = [_File.of(path, root) for path in paths]
    if any(file.role == CLEAN and file.scale == 1 for file in files):  # hr/x1 and hr/x2 only number folders
        files = [file._replace(scale=None) for file in files]
    plain = {file.names[0] for file in files if file.role != LOW}
    files = [file._replace(role=LOW) if not file.role and plain & {*file.names[1:]} else file for file in files]
    clean_names = {file.names[0] for file in files if file.role != LOW}
    return [file if file.scale or file.names[0] in clean_names else _with_ending_as_scale(file) for file in files]


def _shortened(context: Sequence[tuple[str, ...]]) -> Iterator[tuple[tuple[str, ...], ...]]:
    """The context without any of its folders, the longest first."""
    for count in range(len(context), -1, -1):
        yield from itertools.combinations(context, count)


def _candidates(cleans: Sequence[_File], lows: Sequence[_File]) -> dict[Path, list[_File]]:
    """For each clean image, the low-quality ones of its name and side, if any. Among namesakes, folders decide."""
    index: dict[tuple[str, str], dict[object, list[Path]]] = {}
    found = collections.defaultdict[Path, list[_File]](list)
    for clean in cleans:
        index.setdefault((clean.side, clean.names[0]), {}).setdefault(clean.context, []).append(clean.path)
    for low in lows:
        sides = [low.side] if low.side else ["", *dict.fromkeys(SIDES.values())]
        namesakes = next((index[key] for key in itertools.product(sides, low.names) if key in index), {})
        contexts = namesakes if len(namesakes) == 1 else _shortened(low.context)
        paths = next((namesakes[context] for context in contexts if context in namesakes), [])
        for path in [path for path in paths if name_of(path) == name_of(low.path)] or paths:
            found[path].append(low)
    return dict(found)


def _partners_of(cleans: Sequence[_File], lows: Sequence[_File]) -> dict[Path, list[_File]]:
    """Only the low-quality images may be divided into sides, as with `lr/val` beside a flat `hr`."""
    found = _candidates(cleans, lows)
    taken = {low.path for own in found.values() for low in own}
    others = [low._replace(side="") for low in lows if low.path not in taken]
    return _candidates([clean for clean in cleans if not clean.side], others) | found


def _are_accidental(partners: dict[Path, list[_File]], cleans: int, count: int) -> bool:
    """Whether a few of `count` images only happen to be named like pairs, as `beach` and `beach_blur` are."""
    lows = [low for own in partners.values() for low in own]
    are_few = 2 * len(partners) <= cleans or len(partners) + len(lows) < _LEAST_PAIRED_SHARE * count
    return are_few and all(low.folder_role != LOW for low in lows)


def _without_sides(path: Path) -> str:
    parts = ("_".join(word for word in quality_words(part) if word not in SIDES) for part in path.resolve().parts)
    return "/".join(filter(None, parts)) + "/"


def _chosen_scale(root: Path, scales: set[int], wanted: int | None) -> int | None:
    """None if the paths leave no choice."""
    if len(scales) < 2:
        return None
    if (wanted or _USUAL_SCALE) not in scales:
        instead = f", and none at the scale {wanted}" if wanted else ""
        raise SettingError(f"{root} has pairs at the scales {sorted(scales)}{instead}. Choose one with --scale.")
    logger.info("%s has the scales %s. Taking %d; --scale chooses.", root, sorted(scales), wanted or _USUAL_SCALE)
    return wanted or _USUAL_SCALE


def _folder_counts(paths: Iterable[Path], root: Path) -> str:
    """For messages: `HR (800), LR/X4 (800)`."""
    counts = collections.Counter(path.parent.relative_to(root).as_posix() for path in paths)
    return abbreviate([f"{root.name if name == '.' else name} ({count:,})" for name, count in counts.items()], 12)


def _without_patches(files: list[_File]) -> list[_File]:
    """BasicSR cuts the images of a folder into patches in `<folder>_sub`, which would count each image again."""
    folders = {str(file.path.parent) for file in files}
    copies = {f"{folder}_sub" for folder in folders}
    return [file for file in files if str(file.path.parent) not in copies]


class MarkedImages:
    """The clean images among the `paths` under a `root`, and their low-quality partners.

    Words in the names of folders and files mark them, as in `DIV2K_train_HR`, `LRbicx4` and `img_001_LR.png`. Beside
    marked low-quality images, the unmarked ones are clean unless others are marked so.

    Attributes:
        has_pairs: whether any two images belong together.
        decides: whether the names tell which images are clean: there are pairs, or all lie in folders marked so.
    """

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root = root
        self.paths = paths
        self._files = _without_patches(_described(paths, root))
        self._lows = [file for file in self._files if file.role == LOW]
        for role in (CLEAN, ""):
            self._cleans = [file for file in self._files if file.role == role]
            self._partners = _partners_of(self._cleans, self._lows)
            if self._partners and not _are_accidental(self._partners, len(self._cleans), len(self._files)):
                break
        else:
            self._partners = {}
            self._cleans = [file for file in self._files if file.folder_role != LOW]
        self.has_pairs = bool(self._partners)
        self.decides = self.has_pairs or {file.folder_role for file in self._cleans} == {CLEAN}

    def input_folders(self) -> list[Path]:
        """Those that are marked as low-quality, unless all are."""
        return list({file.path.parent for file in self._lows if file.folder_role == LOW and self._cleans})

    def holds_inputs_in(self, folder: Path) -> bool:
        """Whether paired low-quality images lie in it."""
        inside = folder.resolve()
        parents = {low.path.parent for lows in self._partners.values() for low in lows}
        return any(parent.resolve().is_relative_to(inside) for parent in parents)

    def _chosen(self, scale: int | None, low_folder: Path | None) -> dict[Path, list[Path]]:
        """The partners at one scale. Of several kinds, those that are like `low_folder`'s, or else bicubic."""
        pairs = [(clean, low) for clean, lows in self._partners.items() for low in lows]
        if low_folder is not None:
            start = _without_sides(low_folder)
            parents = {low.path.parent for _, low in pairs}
            alike = {parent for parent in parents if _without_sides(parent).startswith(start)}
            pairs = [(clean, low) for clean, low in pairs if low.path.parent in alike]
        scales = {low.scale for _, low in pairs if low.scale}
        if scale := _chosen_scale(self.root, scales, scale):
            pairs = [(clean, low) for clean, low in pairs if low.scale in (None, scale)]
        bicubic = {low.path for _, low in pairs if "bic" in casefold(str(low.path.parent.relative_to(self.root)))}
        have_bicubic = {clean.parent for clean, low in pairs if low.path in bicubic}
        chosen: dict[Path, list[Path]] = {}
        for clean, low in pairs:
            if low.path in bicubic or clean.parent not in have_bicubic:
                chosen.setdefault(clean, []).append(low.path)
        return chosen

    def pairs(self, scale: int | None = None, low_folder: Path | None = None) -> dict[Path, list[Path]]:
        """For each clean image in a folder that has pairs, the files that may be its partner."""
        partners = self._chosen(scale, low_folder)
        folders = {path.parent for path in partners}
        return {file.path: partners.get(file.path, []) for file in self._cleans if file.path.parent in folders}

    def clean_images(self) -> list[Path]:
        """Each once, though sets such as SelfExSR repeat them for each scale."""
        return [file.path for file in (self._at_one_scale(self._cleans) if self.has_pairs else self._cleans)]

    def sides(self) -> dict[Path, str]:
        """The side that each image's folders give."""
        return {file.path: file.side for file in self._files}

    def _at_one_scale(self, cleans: list[_File]) -> list[_File]:
        scales = {file.scale for file in cleans if file.scale}
        kept = _USUAL_SCALE if _USUAL_SCALE in scales else max(scales, default=None)
        return [file for file in cleans if file.scale in (None, kept)]

    def inputs(self, scale: int) -> list[Path]:
        """For inference: all but the clean images of marked pairs and, if there are inputs at this `scale`, others'."""
        names = {file.names[0] for file in self._cleans if file.role == CLEAN and file.path in self._partners}
        if not names:
            return list(self.paths)
        has_scale = any(low.scale == scale for low in self._lows)
        kept = [low.path for low in self._lows if not has_scale or low.scale in (None, scale)]
        kept += [file.path for file in self._files if file.role != LOW and file.names[0] not in names]
        warn_of(self.unused(kept))
        return kept

    def announce(self, cases: Sequence[Case]) -> None:
        """Log the folders that the cases come from."""
        cleans = [case.images[0] for case in cases]
        logger.info("%s: the clean images are in %s.", self.root, _folder_counts(cleans, self.root))
        if lows := [case.low_quality for case in cases if case.low_quality]:
            logger.info("%s: their low-quality partners are in %s.", self.root, _folder_counts(lows, self.root))

    def named_like_inputs(self, cleans: Iterable[Path]) -> list[Problem]:
        """A note on those. A name alone is no reason to refuse a file: `LR` is also a direction of phase encoding."""
        doubtful = abbreviate(sorted(map(str, {file.path for file in self._lows}.intersection(cleans))))
        text = "These are named like low-quality images, but are in no set of pairs, and so count as clean"
        return [Problem(None, f"{text}: {doubtful}.")] if doubtful else []

    def unused(self, used: Iterable[Path | None]) -> list[Problem]:
        """A note on all other images, by their folders."""
        taken = set(used)
        folders = _folder_counts((path for path in self.paths if path not in taken), self.root)
        return [Problem(None, f"{self.root}: the other images are not used, in {folders}.")] if folders else []
