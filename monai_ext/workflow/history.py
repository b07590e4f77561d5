"""Which cases of a table a stored model has seen."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError, abbreviate
from monai_ext.utils.files import read_json
from monai_ext.utils.logs import job_logger
from monai_ext.utils.work import map_shared
from monai_ext.workflow.run import Run

_SAMPLED_CASES = 32


@dataclasses.dataclass(frozen=True)
class Record:
    """The fields in which a plan of any task lists its cases."""

    train_cases: Sequence[str] = ()
    validation_cases: Sequence[str] = ()
    sample_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    trained_digests: Sequence[str] | None = None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Record:
        """From a plan's fields, of which it may lack any."""
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if fields.get(field.name)})


def source_plan(run: Run) -> dict[str, Any]:
    """The fields of the plan beside the run's `init_weights`; none if there is no such plan."""
    weights = run.settings.get("init_weights")
    path = Path(str(weights)).expanduser().with_name("plan.json") if weights else None
    content = read_json(path) if path and path.is_file() else None
    return content if isinstance(content, dict) else {}


def _digests(run: Run, names: Sequence[str], digest: Callable[[str], str]) -> dict[str, str]:
    def try_digest(name: str) -> str:
        try:
            return digest(name)
        except DataError:  # reported if the case is used
            return ""

    found = map_shared(try_digest, names, run.world, "Sampling")
    return {name: value for name, value in zip(names, found, strict=True) if value}


def other_contents(run: Run, record: Record, names: Sequence[str], digest: Callable[[str], str]) -> set[str]:
    """Those of `names` that are not the `record`'s cases of those names. Outside its sample, the majority decides."""
    digests = _digests(run, sorted(record.sample_digests.keys() & names), digest)
    others = {name for name, found in digests.items() if found != record.sample_digests[name]}
    if others:
        job_logger.warning(
            "Cases such as %s have other contents than the model's cases of those names, so they count as new.",
            abbreviate(sorted(others)),
        )
    if 2 * len(others) > len(digests):
        others |= set(names) - set(digests)
    return others


def namesakes(run: Run, plan: Any, names: Sequence[str], digest: Callable[[str], str]) -> set[str]:
    """Those of `names` that the model knows, but with other contents. In training, a sample is noted for that.

    Args:
        run: the bundle's run.
        plan: the model's.
        names: of the data set's cases.
        digest: of a case's contents, by its name.
    """
    if run.mode == "train":
        run.sample_digests = _digests(run, names[:: len(names) // _SAMPLED_CASES + 1], digest)
        return set()
    return set() if plan is None else other_contents(run, Record.of(vars(plan)), names, digest)


def chooses_as_stored(run: Run) -> bool:
    """Whether the settings that choose cases are those in the `run.json` of the model that is resumed or scored."""
    stored: Mapping[str, Any] = {}
    with contextlib.suppress(DataError, KeyError, TypeError, ValueError):  # then only unset ones are known to agree
        stored = dict(read_json(run.model_dir.parent / "run.json")["settings"])
    names = [name for name, setting in run.task.declared.items() if setting.chooses_cases and name in run.settings]
    return all(str(run.settings[name] or "") == str(stored.get(name) or "") for name in names)
