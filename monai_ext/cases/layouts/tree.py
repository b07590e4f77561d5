"""Finding the cases in a tree of folders that has no list of them."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from monai_ext.cases.folders import Skipped, side_of_folder, side_of_path, subfolders, walk
from monai_ext.cases.groups import group_by
from monai_ext.cases.layouts.matching import match_folders, match_siblings
from monai_ext.cases.manifests import stated_side
from monai_ext.cases.names import is_label_name, with_distinct_names, without_twins
from monai_ext.cases.pairing import by_reference, dicom_labels, note_unused_dicom, series_of
from monai_ext.cases.problems import Problem
from monai_ext.cases.table import TEST, Case, Table
from monai_ext.errors import abbreviate
from monai_ext.io.dicom.folders import joined
from monai_ext.io.dicom.headers import Header
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.io.volumes import list_volumes, stem
from monai_ext.utils.paths import casefold, locate

PAIRED_FOLDERS = (("imagesTr", "labelsTr"), ("images", "labels"), ("images", "masks"))
_LISTS = ("dataset.json", "meta.csv")


def paired_folders_in(folder: Path) -> tuple[Path, Path] | None:
    """Its folders of images and of labels, if it has both."""
    for images, labels in PAIRED_FOLDERS:
        if (image_dir := locate(folder, images)).is_dir() and (label_dir := locate(folder, labels)).is_dir():
            return image_dir, label_dir
    return None


class Tree(Table):
    """The table of the volumes under a folder: the labeled cases, then a row for each other. It reads only headers.

    Attributes:
        has_test_list: the data set names its test cases in a table, and not only by a folder.
        spare_labels: folders of labels that belong to no case, each with the reason. They hold no scans.
        inner_lists: each `dataset.json` and `meta.csv` in a subfolder.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.has_test_list = False
        self.spare_labels: dict[Path, Problem] = {}
        self.inner_lists: list[Path] = []
        self._images = defaultdict[Path, list[Path]](list)
        self._labels = defaultdict[Path, list[Path]](list)

    def search(self, without: Skipped) -> None:
        """Fill the table from the folders under its root, `without` some."""
        folders = []
        for folder, inner in walk(self.root, without):
            folders.append(folder)
            if pair := paired_folders_in(folder):
                match_folders(*pair, self)
                inner[:] = [entry for entry in inner if entry not in pair]
        references = [header for folder in folders for header in dicom_labels(folder)]
        self._sort_volumes(folders, {header.series for header in references} - {""})
        note_unused_dicom(folders, self)
        drawn_on = self._match_references(references)
        self._match_names()
        self.inner_lists = [path for folder in folders[1:] for name in _LISTS if (path := folder / name).is_file()]
        labeled = with_distinct_names([case for case in self.cases if case.label])
        self.cases = labeled + [case for case in self.cases if not case.label]
        self._refuse_several_labels(drawn_on)
        stated = self._stated_sides()
        for number, case in enumerate(self.cases):
            parts = case.images[0].relative_to(self.root).parts
            side = stated.get(casefold("".join(parts[:1]))) or side_of_path(parts[:-1])
            self.cases[number] = case._replace(split=side)
        self.has_test_list = TEST in stated.values()

    def _sort_volumes(self, folders: list[Path], drawn_on: set[str]) -> None:
        """Tell images from labels, by the folder that they lie in. A folder of masks counts as one file.

        A series whose UID is among the `drawn_on` ones is an image, whatever it is called.
        """
        root = self.root
        listed = {folder: list_volumes(folder) for folder in folders}
        homes = {path: folder for folder, paths in listed.items() if len(paths) > 1 for path in paths}
        for path in without_twins(joined([path for paths in listed.values() for path in paths]), self):
            home = homes.get(path, root if path == root else path.parent)
            is_label = path != root and is_label_name(path) and not (drawn_on and series_of(path) in drawn_on)
            (self._labels if is_label else self._images)[home].append(path)
        for folder in folders[1:]:
            if is_label_name(folder) and self._images.get(folder.parent) and listed[folder] not in ([], [folder]):
                self._take_volumes(folder)
                self._labels[folder.parent].append(folder)
        # A folder that is named as other cases' folders of masks are holds masks too.
        known = {path for paths in self._labels.values() for path in paths if path.is_dir()}
        names = {path.name for path in known}
        for folder in folders[1:]:
            is_alone = folder.name in names and folder not in known and not self._images.get(folder.parent)
            if is_alone and self._take_volumes(folder):
                self.add_problem(f"{folder} has no image beside it. Add it, or move the case.", stem(folder.parent))
                self.spare_labels[folder] = self.problems[-1]

    def _take_volumes(self, folder: Path) -> list[Path]:
        """Remove a folder's volumes from those that are still to be matched, and return them."""
        return self._images.pop(folder, []) + self._labels.pop(folder, [])

    def _top_name(self, image: Path) -> str:
        parts = [part for part in image.relative_to(self.root).parts if not side_of_folder(part)]
        return stem(parts[0] if parts else image)

    def _match_references(self, references: list[Header]) -> dict[Path, list[Path]]:
        """Take the series that SEG and RTSTRUCT files refer to, and return each with those files.

        The other such files go by their folders and names.
        """
        pairs = by_reference(references, [path for paths in self._images.values() for path in paths])
        for header in references:
            if header.path not in pairs:
                self._labels[header.path.parent].append(header.path)
        drawn_on = group_by(pairs, pairs.__getitem__)
        for image, labels in drawn_on.items():
            name = stem(labels[0]) if image.is_file() and image.parent == self.root else self._top_name(image)
            self.cases.append(Case(name, (image,), labels[0]))
        for paths in self._images.values():
            paths[:] = [path for path in paths if path not in drawn_on]
        return drawn_on

    def _refuse_several_labels(self, drawn_on: dict[Path, list[Path]]) -> None:
        """Once the cases have their final names."""
        for case in self.cases:
            labels = drawn_on.get(case.images[0], [])
            if len(labels) > 1:
                listed = abbreviate(list(map(str, labels)))
                text = f"Several files label {case.images[0]}: {listed}. Name one, or a folder of them, in a manifest."
                self.add_problem(text, case.name)
                self.add_doubt(text, case.name)  # so that a written table has it

    def _match_names(self) -> None:
        complete = set()
        for folder in self._images | self._labels:
            if folder.parent in complete and self._labels[folder] and not self._images[folder]:
                self.add_note(f"{folder} holds further labels of the case, which are left out.", stem(folder.parent))
                self.spare_labels[folder] = self.notes[-1]
                continue
            found = match_siblings(folder, self._images[folder], self._labels[folder], self)
            if any(case.label and case.name == stem(folder) for case in found):
                complete.add(folder)
            self.cases += found

    def _stated_sides(self) -> dict[str, str]:
        """The `split` of each `image_id` in TotalSegmentator's `meta.csv`."""
        source = locate(self.root, "meta.csv")
        if not source.is_file() or not (found := read_table(source, ["imageid"])):
            return {}
        header, rows = found
        keys = list(map(column_key, header))
        if "split" not in keys:
            return {}
        sides = {}
        for number, cells in rows:
            side = stated_side(cells[keys.index("split")], f"{source}, line {number}")
            sides[casefold(cells[keys.index("imageid")])] = side
        if absent := len(sides.keys() - {casefold(folder.name) for folder in subfolders(self.root)}):
            self.add_note(f"{source} lists {absent} case(s) that have no folder here.")
        for case in self.cases:
            if case.label and casefold(case.name) not in sides:
                self.add_note(f"{source} does not list it, so it trains.", case.name)
        return sides
