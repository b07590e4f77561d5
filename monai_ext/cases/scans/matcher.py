"""What one case's stored values and names mean among the labels of its table, and which labels it leaves unknown."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.cases.layouts.labeled import LabeledTable
from monai_ext.cases.scans.drawn import UNKNOWN, annotated_labels, meanings_by_label
from monai_ext.cases.scans.joined_names import incomplete_labels
from monai_ext.cases.table import Case
from monai_ext.io.structures import Structure, by_name_key, name_key
from monai_ext.labels import LabelTable


class Matcher:
    """Completes the cases of one `description`, whose files have that one's own labels or else the table's `labels`.

    Attributes:
        values: by each name that a file may have, its label's value, or 0.
        recoding: the same for each value that a label map may have.
        names: by the `name_key` of each spelling, its label.
        declared: the labels that the description has.
        members: the values of each label or region that is predicted.
    """

    def __init__(self, table: LabeledTable, labels: LabelTable, description: Path | None, missing: Any) -> None:
        self.table = table
        self.labels = labels.as_dict()
        self.members = {name: [value] for name, value in self.labels.items() if value}
        self.values = {"background": 0, **labels.spellings}
        by_key = by_name_key(self.values)
        own, own_ignore = table.own_labels.get(description, (labels, table.ignore_label))
        self.recoding = dict.fromkeys(own.values, 0)
        for name, value in own.spellings.items():
            if value:
                self.recoding[value] = self.recoding[value] or by_key.get(name_key(name), 0)
        for name, value in own.spellings.items():
            if name_key(name) not in by_key:
                self.values[name] = self.recoding[value]
        names = dict(zip(labels.values, labels.names, strict=True))
        self.names = {name_key(name): names[value] for name, value in self.values.items() if value}
        own_names = {stored: names[value] for stored, value in self.recoding.items() if value}
        self.declared = set(own_names.values())
        if table.regions is not None:
            self.members = table.regions.members
            self.names |= {name_key(name): name for name in self.members}
        if table.ignore_label is not None:
            self.values["ignore"] = table.ignore_label
            if own_ignore is not None:
                self.recoding[own_ignore] = table.ignore_label
        self.meanings = meanings_by_label(missing, self.names)
        self.incomplete = incomplete_labels(table.drawn_in, self.names, table.cases)
        others = [*table.drawn_in, *self.values, *(table.replaced.spellings if table.replaced else ())]
        self.listed_names = dict.fromkeys(map(name_key, others), "") | self.names
        self.listed_values = dict.fromkeys(self.recoding, "") | own_names

    def _known(self, case: Case, structures: list[Structure] | None) -> set[str]:
        """The labels that the case has drawn, or that are known to be absent from it."""
        if case.annotated:
            listed = annotated_labels(case.annotated, self.listed_names, self.listed_values)
            return listed & self.declared if structures is None and self.table.regions is None else listed
        if structures is None:
            return self.declared
        if not structures and str(case.label).lower().endswith(".nrrd"):  # as Slicer saves only background
            return {label for label in self.declared if self.meanings.get(label) != UNKNOWN}
        known = {self.names.get(name_key(item.name), "") for item in structures if item.is_drawn}
        known -= self.incomplete.get(case.name, set())
        for label in self.labels:
            if label in self.declared - known:
                if label not in self.meanings:
                    self.table.lacking.setdefault(label, []).append(case.name)
                if self.meanings.get(label) != UNKNOWN:
                    known.add(label)
        return known

    def completed(self, case: Case, structures: list[Structure] | None) -> Case:
        """The case with its unknown labels, and with the values for its `structures` or its label map."""
        known = self._known(case, structures)
        drawn = {self.labels[name] for name in known if name in self.labels}
        unknown = [name for name, values in self.members.items() if name not in known and not drawn.issuperset(values)]
        erased = set() if self.table.regions else {self.labels[name] for name in unknown}

        def kept(values: Mapping[Any, int]) -> tuple[Any, ...]:
            return tuple((key, 0 if value in erased else value) for key, value in values.items())

        case = case._replace(unknown=tuple(unknown))
        if structures is not None:
            return case._replace(structures=kept(self.values))
        recoding = kept(self.recoding)
        return case._replace(recoding=recoding) if any(old != new for old, new in recoding) else case
