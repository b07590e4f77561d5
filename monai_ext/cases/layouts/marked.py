"""Telling clean images from low-quality ones by their paths, as the standard restoration sets name them."""

from __future__ import annotations

import collections
import itertools
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_ext.cases.folders import CLEAN_FOLDERS, LOW_FOLDERS, SIDES, side_of_path
from monai_ext.cases.groups import group_by
from monai_ext.cases.names import CLEAN, LOW, SCALE_ENDING, quality_of, quality_words, without_quality, without_scale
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
    """The last that is not empty, if any."""
    return ["", *filter(None, values)][-1]


def _own_words(folder: str) -> tuple[str, ...]:
    """What a folder's name has in common with its partner's: `DIV2K` of `DIV2K_train_LR_bicubic`."""
    words = () if folder in _ROLE_FOLDERS else quality_words(folder)
    return tuple(word for word in itertools.takewhile(lambda word: not quality_of(word), words) if word not in SIDES)


class _File:
    """What the `path` of an image under a data set's `root` says of it.

    Attributes:
        role: CLEAN, LOW or empty. `folder_role` is what its folders alone give.
        name: without the words that mark its role. `short_name` also lacks an ending such as `x4`.
        context: the words of its folders that tell it from its namesakes.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self.folder = path.parent
        parts = self.folder.relative_to(root).parts
        folders = list(map(casefold, parts))
        words = [word for folder in folders for word in quality_words(folder)]
        name = casefold(name_of(path))
        # `hr` outweighs the folders in it and `motion_blur.png`, and a name as common as `input` counts last.
        stated = _last(map(quality_of, reversed(folders)))
        common = _last(_ROLE_FOLDERS.get(folder, "") for folder in folders)
        self.folder_role = stated or _last(map(quality_of, words)) or common
        own_role = _last(map(quality_of, quality_words(name)))
        self.role = stated or own_role or self.folder_role
        self.side = side_of_path(parts) or _last(SIDES.get(word, "") for word in words)
        scales = _SCALE.findall("/".join(folders)) or _SCALE.findall(name if own_role else "")
        self.scale = int(scales[-1]) if scales else None
        self.name = without_quality(name)
        self.short_name = without_scale(name)
        self.context = tuple(filter(None, map(_own_words, folders)))
        self.is_bicubic = "bic" in "/".join(folders)


_Pair = tuple[_File, _File]  # a clean image and a low-quality one


def _described(paths: Sequence[Path], root: Path) -> list[_File]:
    """`0001x4` counts as low-quality where there is a `0001`. The ending is no scale where a clean image has it too.

    BasicSR cuts the images of a folder into patches in `<folder>_sub`. Those would count each image again, and go.
    """
    files = [_File(path, root) for path in paths]
    are_numbered = any(file.role == CLEAN and file.scale == 1 for file in files)  # hr/x1 and hr/x2 are no scales
    names = {file.name for file in files if file.role != LOW}
    for file in files:
        if are_numbered:
            file.scale = None
        if not file.role and file.short_name != file.name and file.short_name in names:
            file.role = LOW
    names = {file.name for file in files if file.role != LOW}
    for file in files:
        if not file.scale and file.name not in names and (ending := SCALE_ENDING.search(file.name)):
            file.scale = int(ending[1])
    patches = {f"{file.folder}_sub" for file in files}
    return [file for file in files if str(file.folder) not in patches]


def _pairs(cleans: Sequence[_File], lows: Sequence[_File]) -> list[_Pair]:
    """Each low-quality image with the clean one of its name and side, if any. Among namesakes, folders decide.

    Only the low-quality images may be divided into sides, as with `lr/val` beside a flat `hr`.
    """
    by_name = group_by(cleans, lambda clean: (clean.side, clean.name))
    index = {key: group_by(files, lambda clean: clean.context) for key, files in by_name.items()}
    pairs = []
    for low in lows:
        sides = [low.side, ""] if low.side else ["", *SIDES.values()]
        keys = itertools.product(sides, (low.name, low.short_name))
        namesakes = next(filter(None, map(index.get, keys)), {})
        counts = range(len(low.context), -1, -1)
        contexts = (context for count in counts for context in itertools.combinations(low.context, count))
        found = next(filter(None, map(namesakes.get, namesakes if len(namesakes) == 1 else contexts)), [])
        exact = [clean for clean in found if name_of(clean.path) == name_of(low.path)]
        pairs += [(clean, low) for clean in exact or found]
    served = {clean for clean, low in pairs if not low.side}
    return [(clean, low) for clean, low in pairs if clean.side or not low.side or clean not in served]


def _are_accidental(pairs: Sequence[_Pair], cleans: int, count: int) -> bool:
    """Whether few or none of `count` images are named like pairs, as `beach` and `beach_blur` happen to be."""
    paired = len(dict(pairs))
    are_few = 2 * paired <= cleans or paired + len(pairs) < _LEAST_PAIRED_SHARE * count
    return are_few and all(low.folder_role != LOW for _, low in pairs)


def _without_sides(path: Path) -> str:
    parts = ("_".join(word for word in quality_words(part) if word not in SIDES) for part in path.resolve().parts)
    return "/".join(filter(None, parts)) + "/"


def _at_one_scale(root: Path, pairs: list[_Pair], wanted: int | None) -> list[_Pair]:
    """Of pairs at several scales, those at the `wanted` or else the usual one."""
    scales = sorted({low.scale for _, low in pairs if low.scale})
    if len(scales) < 2:
        return pairs
    scale = wanted or _USUAL_SCALE
    if scale not in scales:
        raise SettingError(f"{root} has pairs at the scales {scales}, and none at the scale {scale}. Set --scale.")
    logger.info("%s has the scales %s. Taking %d; --scale chooses.", root, scales, scale)
    return [(clean, low) for clean, low in pairs if low.scale in (None, scale)]


def _folder_counts(paths: Iterable[Path], root: Path) -> str:
    """For messages: `HR (800), LR/X4 (800)`."""
    counts = collections.Counter(path.parent.relative_to(root).as_posix() for path in paths)
    return abbreviate([f"{root.name if name == '.' else name} ({count:,})" for name, count in counts.items()], 12)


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
        self._files = _described(paths, root)
        by_role = group_by(self._files, lambda file: file.role)
        self._lows = by_role[LOW]
        for role in (CLEAN, ""):
            self._cleans = by_role[role]
            self._pairs = _pairs(self._cleans, self._lows)
            if not _are_accidental(self._pairs, len(self._cleans), len(self._files)):
                break
        else:
            self._pairs = []
            self._cleans = [file for file in self._files if file.folder_role != LOW]
        self.has_pairs = bool(self._pairs)
        self.decides = self.has_pairs or {file.folder_role for file in self._cleans} == {CLEAN}

    def input_folders(self) -> set[Path]:
        """The folders that are marked as low-quality, unless all are."""
        return {file.folder for file in self._lows if file.folder_role == LOW and self._cleans}

    def holds_inputs_in(self, folder: Path) -> bool:
        """Whether paired low-quality images lie in a folder."""
        return any(own.resolve().is_relative_to(folder.resolve()) for own in {low.folder for _, low in self._pairs})

    def pairs(self, scale: int | None = None, low_folder: Path | None = None) -> dict[Path, list[Path]]:
        """For each clean image in a folder that has pairs, the files at one scale that may be its partner.

        Of several kinds, they are those that are like `low_folder`'s, or else bicubic.
        """
        pairs = self._pairs
        if low_folder is not None:
            start = _without_sides(low_folder)
            alike = {folder for folder in {low.folder for _, low in pairs} if _without_sides(folder).startswith(start)}
            pairs = [(clean, low) for clean, low in pairs if low.folder in alike]
        pairs = _at_one_scale(self.root, pairs, scale)
        folders = {clean.folder for clean, _ in pairs}
        have_bicubic = {clean.folder for clean, low in pairs if low.is_bicubic}
        partners: dict[Path, list[Path]] = {file.path: [] for file in self._cleans if file.folder in folders}
        for clean, low in pairs:
            if low.is_bicubic or clean.folder not in have_bicubic:
                partners[clean.path].append(low.path)
        return partners

    def clean_images(self) -> list[Path]:
        """The clean images, each once, though sets of pairs such as SelfExSR repeat them for each scale."""
        scales = {file.scale for file in self._cleans if file.scale}
        kept = _USUAL_SCALE if _USUAL_SCALE in scales else max(scales, default=None)
        return [file.path for file in self._cleans if file.scale in (None, kept) or not self.has_pairs]

    def sides(self) -> dict[Path, str]:
        """The side that each image's folders give."""
        return {file.path: file.side for file in self._files}

    def inputs(self, scale: int) -> list[Path]:
        """For inference: all but the clean images of marked pairs and, if there are inputs at this `scale`, others'."""
        names = {clean.name for clean, _ in self._pairs if clean.role == CLEAN}
        if not names:
            return list(self.paths)
        has_scale = any(low.scale == scale for low in self._lows)
        kept = [low.path for low in self._lows if not has_scale or low.scale in (None, scale)]
        kept += [file.path for file in self._files if file.role != LOW and file.name not in names]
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
