"""Telling clean images from low-quality ones by their paths, as the standard restoration sets name them."""

from __future__ import annotations

import collections
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_ext.cases.folders import CLEAN_FOLDERS, LOW_FOLDERS
from monai_ext.cases.names import SIDES, Entry
from monai_ext.errors import SettingError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold

CLEAN, LOW = "clean", "low-quality"
_ROLE_WORDS = {
    CLEAN: re.compile(r"(hr|hq|gt|clean|sharp|highres)(mod\d+|x\d+)?"),
    LOW: re.compile(r"(lr|lq|noisy|degraded|blur|blurry|blurred|lowres)(bic|bicubic|blur)?(x?\d{1,2})?"),
}
_ROLE_FOLDERS = {**dict.fromkeys(CLEAN_FOLDERS, CLEAN), **dict.fromkeys(LOW_FOLDERS, LOW)}
_TWO_WORDS = re.compile(r"(high|low)[ _-]?(?:resolution|res|quality)(?![a-z])")
_SCALE = re.compile(r"(?:(?<![a-z0-9])(?:x|srf_|lr)|(?<=lr)x|(?<=bic)x)([1-9]\d?)(?!\d)")
_SCALE_ENDING = re.compile(r"[ _-]?x([1-9])(?:[md]|w\d)?$")  # DIV2K's 0001x4, 0001x4m and 0001x4w1
_USUAL_SCALE = 4
_LEAST_PAIRED_SHARE = 0.1  # of all images; SelfExSR keeps several methods' results beside each pair

logger = logging.getLogger(__name__)


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[ _.-]+", _TWO_WORDS.sub(r"\1res", casefold(name))) if word]


def _role_of(word: str) -> str:
    return next((role for role, pattern in _ROLE_WORDS.items() if pattern.fullmatch(word)), "")


def _last(values: Iterable[str]) -> str:
    return ["", *filter(None, values)][-1]


def _folder_role(folders: Sequence[str]) -> str:
    """`hr` outweighs the folders in it, and a name as common as `input` counts last."""
    names = [casefold(folder) for folder in folders]
    by_word = _last(_role_of(word) for name in names for word in _words(name))
    return _last(map(_role_of, reversed(names))) or by_word or _last(_ROLE_FOLDERS.get(name, "") for name in names)


def _folder_side(name: str) -> str:
    """That of `val`, `val_set` or `DIV2K_valid_HR`."""
    return _last(SIDES.get(word, "") for word in _words(name))


def _own_words(folder: str) -> tuple[str, ...]:
    """What a folder's name has in common with its partner's: `DIV2K` of `DIV2K_train_LR_bicubic`."""
    words = [] if casefold(folder) in _ROLE_FOLDERS else _words(folder)
    return tuple(word for word in itertools.takewhile(lambda word: not _role_of(word), words) if word not in SIDES)


def pairing_names(path: Path) -> list[str]:
    """A file's name without words such as `_HR` and `_LR`, and then also without an ending such as `x4`."""
    name = "_".join(word for word in _words(name_of(path)) if not _role_of(word))
    return list(dict.fromkeys([name, _SCALE_ENDING.sub("", name)]))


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
        folders, name = path.relative_to(root).parts[:-1], casefold(name_of(path))
        folder_role, own_role = _folder_role(folders), _last(map(_role_of, _words(name)))
        is_named = any(map(_role_of, map(casefold, folders)))  # HR/motion_blur.png is clean
        scales = _SCALE.findall(casefold("/".join(folders))) or _SCALE.findall(name if own_role else "")
        return cls(
            path,
            folder_role if is_named else own_role or folder_role,
            folder_role,
            _last(map(_folder_side, folders)),
            int(scales[-1]) if scales else None,
            pairing_names(path),
            tuple(filter(None, map(_own_words, folders))),
        )


def _with_ending_as_scale(file: _File) -> _File:
    ending = _SCALE_ENDING.search(file.names[0])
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
    index, found = dict[tuple[str, str], dict[object, list[Path]]](), collections.defaultdict[Path, list[_File]](list)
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
    parts = ("_".join(word for word in _words(part) if word not in SIDES) for part in path.resolve().parts)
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


class Layout:
    """The clean images among the `paths` under a `root`, and their low-quality partners.

    Words in the names of folders and files mark them, as in `DIV2K_train_HR`, `LRbicx4` and `img_001_LR.png`. Beside
    marked low-quality images, the unmarked ones are clean unless others are marked so.

    Attributes:
        has_pairs: whether any two images belong together.
        decides: whether the names tell which images are clean: there are pairs, or all lie in folders marked so.
    """

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self.root, self.paths = root, paths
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
            start, parents = _without_sides(low_folder), {low.path.parent for _, low in pairs}
            alike = {parent for parent in parents if _without_sides(parent).startswith(start)}
            pairs = [(clean, low) for clean, low in pairs if low.path.parent in alike]
        scales = {low.scale for _, low in pairs if low.scale}
        if scale := _chosen_scale(self.root, scales, scale):
            pairs = [(clean, low) for clean, low in pairs if low.scale in (None, scale)]
        bicubic = {low.path for _, low in pairs if "bic" in casefold(str(low.path.parent.relative_to(self.root)))}
        have_bicubic, chosen = {clean.parent for clean, low in pairs if low.path in bicubic}, dict[Path, list[Path]]()
        for clean, low in pairs:
            if low.path in bicubic or clean.parent not in have_bicubic:
                chosen.setdefault(clean, []).append(low.path)
        return chosen

    def entries(self, paired: bool, scale: int | None = None, low_folder: Path | None = None) -> list[Entry]:
        """One for each clean image, whose partners follow it in `images` if they are `paired`. Says what is unused."""
        partners = self._chosen(scale, low_folder) if paired else {}
        folders = {path.parent for path in partners}
        cleans = [file for file in self._cleans if not paired or file.path.parent in folders]
        if self.has_pairs and not paired:  # sets such as SelfExSR repeat their clean images for each scale
            cleans = self._at_one_scale(cleans, scale)
        entries = [Entry(name_of(f.path), (f.path, *partners.get(f.path, ())), side=f.side) for f in cleans]
        self._announce(entries)
        self.mention_doubtful(file.path for file in cleans)
        return entries

    def _at_one_scale(self, cleans: list[_File], wanted: int | None) -> list[_File]:
        scales = {file.scale for file in cleans if file.scale}
        kept = next((scale for scale in (wanted, _USUAL_SCALE) if scale in scales), max(scales, default=None))
        return [file for file in cleans if file.scale in (None, kept)]

    def inputs(self, scale: int) -> list[Path]:
        """For inference: all but the clean images of marked pairs and, if there are inputs at this `scale`, others'."""
        names = {file.names[0] for file in self._cleans if file.role == CLEAN and file.path in self._partners}
        if not names:
            return list(self.paths)
        has_scale = any(low.scale == scale for low in self._lows)
        kept = [low.path for low in self._lows if not has_scale or low.scale in (None, scale)]
        kept += [file.path for file in self._files if file.role != LOW and file.names[0] not in names]
        self.mention_unused(kept)
        return kept

    def _announce(self, entries: Sequence[Entry]) -> None:
        cleans, lows = [entry.images[0] for entry in entries], [path for entry in entries for path in entry.images[1:]]
        logger.info("%s: the clean images are in %s.", self.root, _folder_counts(cleans, self.root))
        if lows:
            logger.info("%s: their low-quality partners are in %s.", self.root, _folder_counts(lows, self.root))
        self.mention_unused([*cleans, *lows])

    def mention_doubtful(self, cleans: Iterable[Path]) -> None:
        """A name alone is no reason to refuse a file: `LR` is also a direction of phase encoding."""
        if doubtful := sorted(map(str, {file.path for file in self._lows}.intersection(cleans))):
            job_logger.warning(
                "These are named like low-quality images, but are in no set of pairs, and so count as clean: %s.",
                abbreviate(doubtful),
            )

    def mention_unused(self, used: Iterable[Path]) -> None:
        """Warn of all other images, by their folders."""
        taken = set(used)
        if unused := [path for path in self.paths if path not in taken]:
            job_logger.warning(
                "%s: the other images are not used, in %s.", self.root, _folder_counts(unused, self.root)
            )
