"""Training on degraded patches, and scoring a model on degraded scans."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.engine import Events
from monai.data import MetaTensor

from monai_ext.cases.scans.reading import read_scan
from monai_ext.errors import SettingError
from monai_ext.handlers.savers import set_aside
from monai_ext.metrics import LabelScores
from monai_ext.metrics.overlap import MISS_COUNTS
from monai_ext.reports.curves import save_curves
from monai_ext.seeding import derive_seed
from monai_ext.tasks.segmentation.datasets import truth_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.transforms import RandCTDegradationd, RandMRIDegradationd
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, csv_text, write_csv
from monai_ext.workflow.run import Run

CHAINS: dict[str, Any] = {"mri": RandMRIDegradationd, "ct": RandCTDegradationd}
SEVERITIES = range(1, 6)
_TRAINING_PROB = 0.75  # the other patches stay clean

logger = logging.getLogger(__name__)


def training_degradation(plan: Plan, kind: str | None) -> Any:
    """The batch transform for a `kind` of degradation, in the `plan`'s spacing and units; None if it is unset."""
    if settings.literal(kind) is None:
        return None
    options: dict[str, Any] = {"spacing": plan.network_spacing, "prob": _TRAINING_PROB}
    if (kind := settings.choice("degradation", kind, CHAINS)) == "ct":
        units = {rule["std"] if rule["kind"] == "ct" else rule["kind"] for rule in plan.normalization}
        is_rescaled = "none" in units and "steps" in plan.normalization[0]
        if len(units) > 1 or is_rescaled or units & {"volume", "color", "rescale_to_0_1", "rgb_to_0_1"}:
            raise SettingError(
                "degradation ct needs Hounsfield units: set normalization to ct, or use degradation mri."
            )
        options["hu_per_unit"] = 1.0 if "none" in units else units.pop()
    return CHAINS[kind]("image", **options)


class Condition(NamedTuple):
    """An effect at a severity; "clean"; or "all", every effect at once with strengths from its default range."""

    effect: str
    severity: int | None


class DegradedCases(Sequence[dict[str, Any]]):
    """Every case under every condition, condition by condition, as evaluation items.

    A scan is degraded as it is in its file, and then preprocessed, just as a poor scan would be. Draws are keyed by the
    seed, the case's name and the effect, so along a curve only the strength changes.

    Args:
        run: has the cases and the seed. Its `degradation` is by default "ct" if the plan normalizes as CT.
        plan: the model's.
        effects: names of the effects to try, or "all" for the whole chain; by default each of these.
    """

    def __init__(self, run: Run, plan: Plan, effects: Any = None) -> None:
        self.plan = plan
        self.cases = [case for case, _ in run.cases.validation]
        self.seed = run.seed
        kind = run.settings["degradation"] or ("ct" if plan.normalization[0]["kind"] == "ct" else "mri")
        self.chain = CHAINS[settings.choice("degradation", kind, CHAINS)]
        known = [*self.chain.table, "all"]
        self.conditions = [Condition("clean", 0)]
        for given in dict.fromkeys(np.ravel(settings.literal(effects) or known).tolist()):
            effect = settings.choice("effects", given, known)
            self.conditions += [Condition(effect, severity) for severity in ([None] if effect == "all" else SEVERITIES)]
        logger.info("Scoring %d cases under %d conditions.", len(self.cases), len(self.conditions))

    def __len__(self) -> int:
        return len(self.conditions) * len(self.cases)

    def record(self, index: int) -> dict[str, Any]:
        case = self.cases[index % len(self.cases)]
        return {"name": case.name, "image": list(case.images), "label": case.label}

    def __getitem__(self, index: Any) -> Any:
        effect, severity = self.conditions[index // len(self.cases)]
        case = self.cases[index % len(self.cases)]
        volumes = read_scan(case.images)
        if effect != "clean":
            transform = self.chain("image", 1, effects=None if effect == "all" else effect, severity=severity)
            transform.set_random_state(derive_seed(self.seed, case.name, effect))
            channels = np.concatenate([volume.array for volume in volumes], dtype=np.float32)
            degraded = transform({"image": MetaTensor(channels, affine=torch.from_numpy(volumes[0].grid.affine))})
            volumes = [dataclasses.replace(volumes[0], array=degraded["image"].numpy())]
        return {**self.plan.prepare(volumes, case.images[0]), **truth_of(case, self.plan)}


class RobustnessSaver:
    """Writes `robustness.csv`, with the `metric`'s Dice for each condition of the `cases`, and a plot in `folder`."""

    def __init__(self, folder: PathLike, cases: DegradedCases, metric: LabelScores) -> None:
        self.folder = Path(folder)
        self.cases = cases
        self.metric = metric

    def attach(self, engine: Any) -> None:
        if engine.state.rank == 0:
            engine.add_event_handler(Events.COMPLETED, self._write)

    def _write(self) -> None:
        count = len(self.cases.cases)
        names = self.metric.table.names[1:]
        keys = {"mean": "dice", **{f"label {name}": f"dice_{name}" for name in names}}
        rows: list[dict[str, Any]] = []
        for number, condition in enumerate(self.cases.conditions):
            scores = self.metric.scores_of(slice(number * count, (number + 1) * count))
            rows.append({**condition._asdict(), **{key: scores[key] for key in (*keys.values(), *MISS_COUNTS)}})
        table = self.folder / "robustness.csv"
        if table.exists() and table.read_bytes() != csv_text(rows).encode():
            set_aside(self.folder.parent, list(filter(Path.exists, [table, table.with_suffix(".png")])))
        write_csv(table, rows)
        panels = {}
        for effect in dict.fromkeys(row["effect"] for row in rows):
            own = [row for row in rows if row["effect"] == effect]
            logger.info("Dice, %s: %s", effect, " ".join(f"{row['dice']:.4f}" for row in own))
            if len(own) > 1:
                panels[effect] = {title: [row[key] for row in (rows[0], *own)] for title, key in keys.items()}
        if panels:
            save_curves(self.folder / "robustness.png", panels, range(6), "severity (0 is clean)", "Dice")
        logger.info("The scores of each label are in %s.", table)
