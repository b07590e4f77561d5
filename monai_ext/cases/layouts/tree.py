"""Finding the cases in a tree of folders that has no list of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from monai_ext.cases.channels import modalities
from monai_ext.cases.folders import SIDES, side_of_folder, side_of_path
from monai_ext.cases.manifests import read_list
from monai_ext.cases.names import is_label_name, with_distinct_names, without_twins, words
from monai_ext.cases.pairing import Listing, by_reference, dicom_labels, match_folders, match_siblings, unused_dicom
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import TEST, Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.dicom.folders import joined
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.io.volumes import list_volumes, stem
from monai_ext.utils.paths import MAX_DEPTH, casefold, locate, visible

PAIRED_FOLDERS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))


def paired_folders_in(folder: Path) -> tuple[Path, Path] | None:
    """Its folders of images and of labels, if it has both."""
    for images, labels in PAIRED_FOLDERS:
        if (image_dir := locate(folder, images)).is_dir() and (label_dir := locate(folder, labels)).is_dir():
            return image_dir, label_dir
    return None


class _Tree:
    """The volumes under a folder, by the folder that they lie in. A folder of masks counts as one file."""

    def __init__(self, root: Path, without: Collection[Path]) -> None:
        self.root = root
        self.listing = Listing()
        self._without = {folder.resolve() for folder in without}
        self.images = defaultdict[Path, list[Path]](list)
        self.labels = defaultdict[Path, list[Path]](list)
        self.inner_lists: list[Path] = []
        folders = list(self._walk(root, MAX_DEPTH))
        self.references = [header for folder in folders for header in dicom_labels(folder)]
        listed = {folder: list_volumes(folder) for folder in folders}
        homes = {path: folder for folder, paths in listed.items() if len(paths) > 1 for path in paths}
        for path in without_twins(joined([path for paths in listed.values() for path in paths]), self.listing.notes):
            home = homes.get(path, root if path == root else path.parent)
            (self.labels if path != root and is_label_name(path) else self.images)[home].append(path)
        for folder in folders[1:]:
            if is_label_name(folder) and self.images.get(folder.parent) and listed[folder] not in ([], [folder]):
                self.images.pop(folder, None)
                self.labels.pop(folder, None)
                self.labels[folder.parent].append(folder)
        self._report_masks_without_image(folders[1:])
        self.listing.notes += [note for folder in folders for note in unused_dicom(folder)]

    def _report_masks_without_image(self, folders: list[Path]) -> None:
        """A folder that is named as other cases' folders of masks are holds masks too."""
        known = {path for paths in self.labels.values() for path in paths if path.is_dir()}
        names = {path.name for path in known}
        for folder in folders:
            if folder.name not in names or folder in known or self.images.get(folder.parent):
                continue
            masks = self.images.pop(folder, []) + self.labels.pop(folder, [])
            if masks:
                problem = Problem(stem(folder.parent), f"{folder} has no image beside it. Add it, or move the case.")
                self.listing.problems.append(problem)
                self.listing.spare_labels[folder] = problem

    def _walk(self, folder: Path, depth: int) -> Iterator[Path]:
        pair = paired_folders_in(folder)
        if pair is not None:
            match_folders(*pair, self.listing)
        if folder != self.root:
            self.inner_lists += [path for name in ("dataset.json", "meta.csv") if (path := folder / name).is_file()]
        yield folder
        for inner in visible(folder) if depth else ():
            if inner.is_dir() and inner not in (pair or ()) and inner.resolve() not in self._without:
                yield from self._walk(inner, depth - 1)

    def _top_name(self, image: Path) -> str:
        parts = [part for part in image.relative_to(self.root).parts if not side_of_folder(part)]
        return stem(parts[0] if parts else image)

    def match_references(self) -> None:
        """Take the series that SEG and RTSTRUCT files refer to. The other such files go by their folders and names."""
        pairs = by_reference(self.references, [path for paths in self.images.values() for path in paths])
        drawn_on = defaultdict[Path, list[Path]](list)
        for label in (header.path for header in self.references):
            (drawn_on[pairs[label]] if label in pairs else self.labels[label.parent]).append(label)
        for image, (label, *others) in drawn_on.items():
            name = stem(label) if image.is_file() and image.parent == self.root else self._top_name(image)
            if not others:
                self.listing.cases.append(Case(name, (image,), label))
            else:
                listed = abbreviate([str(path) for path in (label, *others)])
                text = f"Several files label {image}: {listed}. Name one, or a folder of them, in a manifest."
                self.listing.problems.append(Problem(name, text))
        for paths in self.images.values():
            paths[:] = [path for path in paths if path not in drawn_on]

    def match_names(self) -> None:
        complete = set[Path]()
        for folder in dict.fromkeys([*self.images, *self.labels]):
            if folder.parent in complete and self.labels[folder] and not self.images[folder]:
                note = Problem(stem(folder.parent), f"{folder} holds further labels of the case, which are left out.")
                self.listing.notes.append(note)
                self.listing.spare_labels[folder] = note
                continue
            found = match_siblings(folder, self.images[folder], self.labels[folder], folder == self.root)
            if any(entry.label is not None and entry.name == stem(folder) for entry in found.cases):
                complete.add(folder)
            self.listing.cases += found.cases
            self.listing.problems += found.problems
            self.listing.notes += found.notes


def _stated_sides(root: Path, listing: Listing) -> dict[str, str]:
    """The `split` of each `image_id` in TotalSegmentator's `meta.csv`."""
    source = locate(root, "meta.csv")
    header, rows = (read_table(source, ["imageid"]) if source.is_file() else None) or ([], [])
    keys = [column_key(name) for name in header]
    if "split" not in keys:
        return {}
    sides = {}
    for number, cells in rows:
        if (word := cells[keys.index("split")].lower()) and word not in SIDES:
            raise DataError(f"{source}, line {number}: the split must be train, val or test. Correct it.")
        sides[casefold(cells[keys.index("imageid")])] = SIDES.get(word, "")
    folders = {casefold(entry.name): entry.name for entry in visible(root) if entry.is_dir()}
    if absent := len(sides.keys() - folders.keys()):
        listing.notes.append(Problem(None, f"{source} lists {absent} case(s) that have no folder here."))
    unlisted = [entry.name for entry in listing.cases if entry.label and casefold(entry.name) not in sides]
    listing.notes += [Problem(name, f"{source} does not list it, so it trains.") for name in unlisted]
    return sides


def _name_channels(listing: Listing) -> None:
    """Most cases' files decide which channels there are."""
    labeled = [entry for entry in listing.cases if entry.label is not None]
    found = [modalities(entry.images) for entry in labeled]
    usual = Counter(found).most_common(1)[0][0]
    for entry, own in zip(labeled, found, strict=True):
        if own != usual:
            theirs = ", ".join(usual) or "one image"
            listed = abbreviate([path.name for path in entry.images], 8)
            text = f"{entry.images[0].parent} has {listed}, where most cases have {theirs}. Add or remove files."
            listing.problems.append(Problem(entry.name, text))
    if len(usual) > 1 and not all(map(str.isdecimal, usual)):
        listing.channels = list(usual)
    elif all(words(stem(path))[-1:] == ("ct",) for entry in labeled for path in entry.images):
        listing.channels = ["CT"]


def _holds_only_names(source: Path) -> bool:
    """Whether passing over a `dataset.json` or `meta.csv` loses no test case and no value to ignore."""
    if source.suffix != ".json":
        return False
    try:
        listed = read_list(source)
    except DataError:
        return True
    labels = str(listed.description.get("labels")).lower()
    return "ignore" not in labels and not any(case.split == TEST and case.label for case in listed.cases)


def _report_inner_lists(sources: list[Path], listing: Listing) -> None:
    """Several data sets may give one value to different labels."""
    for source in sources:
        text = f"{source} is not read, so its labels and split are not used. To use them, give {source.parent}."
        if len(sources) == 1 and _holds_only_names(source):
            listing.notes.append(Problem(None, text))
        else:
            listing.doubts.append(Problem(None, f"{text} To join data sets, list their cases in a manifest."))


def discover(root: Path, without: Collection[Path] = ()) -> Listing:
    """Every volume under `root`, as a labeled case or as an entry without a label. Nothing but headers is read."""
    tree = _Tree(root, without)
    tree.match_references()
    tree.match_names()
    listing = tree.listing
    _report_inner_lists(tree.inner_lists, listing)
    labeled = with_distinct_names([entry for entry in listing.cases if entry.label is not None])
    listing.cases = labeled + [entry for entry in listing.cases if entry.label is None]
    if labeled:
        _name_channels(listing)
    stated = _stated_sides(root, listing)
    for number, entry in enumerate(listing.cases):
        parts = entry.images[0].relative_to(root).parts
        side = stated.get(casefold("".join(parts[:1]))) or side_of_path(parts[:-1])
        listing.cases[number] = entry._replace(split=side)
    listing.has_test_list = TEST in stated.values()
    return listing
