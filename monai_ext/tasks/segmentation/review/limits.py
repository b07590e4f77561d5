"""`models/limits.json`: what is usual for the results of one set of weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from monai_ext.models.model import Model
from monai_ext.models.weight_notes import read_notes, store_note, weights_digest
from monai_ext.utils import settings

LIMITS_FILE = "limits.json"


@dataclass
class StructureLimits:
    """Of one label or region. A check whose limit is None is not made.

    Attributes:
        true_volumes: the least and the greatest in the labeled cases that have it.
        volumes: the ends of what is not doubted.
        is_always_there: in every labeled case in which it is drawn.
        large_parts: the most that are not doubted.
        edges: those of a scan that it may reach.
        confidence: the least that is not doubted; `agreement` likewise.
    """

    true_volumes: list[float] | None = None
    volumes: list[float] | None = None
    is_always_there: bool = False
    large_parts: int | None = None
    edges: list[str] | None = None
    confidence: float | None = None
    agreement: float | None = None


@dataclass
class Limits:
    """Of a model. A check whose limit is None is not made.

    Attributes:
        cases: how many were scored to choose them.
        failed_cases: how many of those had a Dice under one half.
        is_never_empty: every labeled case has some structure.
        confidence: of a whole result, the least that is not doubted; `agreement` likewise.
        appearance: for each channel and each of its measures, the ends of what is not doubted.
        structures: by name.
    """

    cases: int = 0
    failed_cases: int = 0
    is_never_empty: bool = False
    confidence: float | None = None
    agreement: float | None = None
    appearance: list[list[list[float]]] | None = None
    structures: dict[str, StructureLimits] = field(default_factory=dict)

    @property
    def has_mostly_failed(self) -> bool:
        return 2 * self.failed_cases > self.cases


def _parsed(entry: dict[str, Any]) -> Limits:
    structures = {name: StructureLimits(**own) for name, own in entry["structures"].items()}
    limits = dataclasses.replace(Limits(**entry), structures=structures)
    checked: list[Any] = [limits, *structures.values()]
    for own in checked:
        for name in ("confidence", "agreement"):
            if getattr(own, name) is not None:
                setattr(own, name, settings.number(name, getattr(own, name), 0, 1))
    return limits


def stored_limits(folder: Path, *networks: nn.Module) -> Limits | None:
    """Those that the `folder` has for these very `networks` together."""
    entries = read_notes(folder / LIMITS_FILE, _parsed).values()
    digest = weights_digest(*networks) if entries else None
    return next((limits for other, limits in entries if other == digest), None)


def store_limits(folder: Path, name: str, networks: Sequence[nn.Module], limits: Limits) -> None:
    """Enter the limits of these `networks` together, under the `name` of their weights."""
    store_note(folder / LIMITS_FILE, [name], weights_digest(*networks), dataclasses.asdict(limits))


def _median(values: Iterable[Any]) -> Any:
    known = [value for value in values if value is not None]
    return np.median(known, axis=0).tolist() if known else None


def _union(ranges: Iterable[list[float] | None]) -> list[float] | None:
    ends = [end for own in ranges for end in own or ()]
    return [min(ends), max(ends)] if ends else None


def _pooled_structure(members: Sequence[StructureLimits]) -> StructureLimits:
    edges = [member.edges for member in members if member.edges is not None]
    return StructureLimits(
        _union(member.true_volumes for member in members),
        _union(member.volumes for member in members),
        all(member.is_always_there for member in members),
        max((member.large_parts for member in members if member.large_parts is not None), default=None),
        sorted({edge for own in edges for edge in own}) if edges else None,
        _median(member.confidence for member in members),
        _median(member.agreement for member in members),
    )


def _pooled(members: Sequence[Limits]) -> Limits:
    """An ensemble's, from those of its members."""
    names = dict.fromkeys(name for member in members for name in member.structures)
    return Limits(
        sum(member.cases for member in members),
        sum(member.failed_cases for member in members),
        all(member.is_never_empty for member in members),
        _median(member.confidence for member in members),
        _median(member.agreement for member in members),
        members[0].appearance,  # which is measured on the first member's input
        {
            name: _pooled_structure([own.structures[name] for own in members if name in own.structures])
            for name in names
        },
    )


def widened(limits: Limits, earlier: Limits | None) -> Limits:
    """New `limits` that also allow what the labeled cases behind the `earlier` ones have."""
    if earlier is None:
        return limits
    structures = {}
    for name, own in limits.structures.items():
        known = [one for one in (own, earlier.structures.get(name)) if one is not None and one.true_volumes]
        pooled = _pooled_structure(known) if known else own
        structures[name] = dataclasses.replace(pooled, confidence=own.confidence, agreement=own.agreement)
    is_never_empty = limits.is_never_empty and earlier.is_never_empty
    return dataclasses.replace(limits, is_never_empty=is_never_empty, structures=structures)


def find_limits(model: Model, networks: Sequence[nn.Module]) -> Limits | None:
    """Those that are stored for a `model` with these `networks`. An ensemble without its own pools its members'."""
    folders = [weights.parent for weights in model.weights]
    own = stored_limits(folders[0], *networks)
    if own is not None or not model.is_ensemble:
        return own
    members = list(map(stored_limits, folders, networks))
    if not any(members):
        return None
    return _pooled([members[0] or Limits(is_never_empty=True), *filter(None, members[1:])])
