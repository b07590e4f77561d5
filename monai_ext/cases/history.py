"""Which cases of a table a stored model has seen."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from monai_ext.cases.problems import read_each
from monai_ext.errors import abbreviate
from monai_ext.utils.logs import job_logger

_SAMPLED_CASES = 32


@dataclasses.dataclass(frozen=True)
class Record:
    """The fields in which a plan of any task lists its cases."""

    train_cases: Sequence[str] = ()
    validation_cases: Sequence[str] = ()
    sample_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    trained_digests: Sequence[str] = ()

    @classmethod
    def of(cls, plan: Any) -> Record:
        """From a plan, which may lack any of the fields, or be None."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(plan, name) for name in names if getattr(plan, name, None)})


class Selecting(Protocol):
    """What choosing cases reads from a bundle's `Run`, and notes in it."""

    mode: str
    seed: int
    world: Any
    settings: dict[str, Any]
    checks_only: bool
    table: Any
    split: Any
    patients: dict[str, str]
    sample_digests: dict[str, str]
    trained_digests: list[str]

    @property
    def source_plan(self) -> Any: ...

    def chooses_as_stored(self) -> bool: ...


def pixel_digest(image: Any) -> str:
    """The same for the same pixels, whatever file they came from."""
    return hashlib.blake2b(image.numpy().tobytes(), digest_size=8).hexdigest()


def other_contents(run: Selecting, record: Record, names: Sequence[str], digest: Callable[[str], str]) -> set[str]:
    """Those of `names` that are not the `record`'s cases of those names. Outside its sample, the majority decides."""
    digests = read_each(digest, sorted(record.sample_digests.keys() & names), run.world, "Sampling")
    others = {name for name, found in digests.items() if found != record.sample_digests[name]}
    if others:
        job_logger.warning(
            "Cases such as %s have other contents than the model's cases of those names, so they count as new.",
            abbreviate(sorted(others)),
        )
    if 2 * len(others) > len(digests):
        others |= set(names) - set(digests)
    return others


def namesakes(run: Selecting, plan: Any, names: Sequence[str], digest: Callable[[str], str]) -> set[str]:
    """Those of `names` that the model knows, but with other contents. In training, a sample is noted for that.

    Args:
        run: the bundle's run.
        plan: the model's.
        names: of the data set's cases.
        digest: of a case's contents, by its name.
    """
    if run.mode == "train":
        run.sample_digests = read_each(digest, names[:: len(names) // _SAMPLED_CASES + 1], run.world, "Sampling")
        return set()
    return set() if plan is None else other_contents(run, Record.of(plan), names, digest)
