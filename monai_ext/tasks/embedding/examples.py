"""The hardest and the easiest pairs, and the ROC curves."""

from __future__ import annotations

from typing import Any

from monai_ext.handlers.examples import SHOWN, ExampleSaver
from monai_ext.metrics.detection import roc_curve
from monai_ext.reports.charts import plot
from monai_ext.reports.figures import render


class PairExamples(ExampleSaver):
    """Of same and of different pairs, those that the model finds least and most so."""

    def attach(self, engine: Any) -> None:
        super().attach(engine)
        self.images = engine.data_loader.dataset

    def _case(self, row: dict[str, Any]) -> dict[str, Any]:
        name, _, number = row["case"].rpartition("/")
        items = [self.images[place] for place in self.metric.sets[name].items[int(number)].tolist()]
        return {
            "name": row["case"],
            "note": f"{'one identity' if row['same'] else 'two identities'}, at the distance {row['distance']:.3f}",
            "images": {
                f"{n}: {item['name']}": render(item["image"].numpy() / 2 + 0.5) for n, item in enumerate(items, 1)
            },
        }

    def extremes(self, cases: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        near_first = sorted(self.metric.rows(), key=lambda row: row["distance"])
        count = (SHOWN + 1) // 2
        same, different = ([row for row in near_first if row["same"] == kind] for kind in (1, 0))
        sides = {"worst": same[::-1][:count] + different[:count], "best": same[:count] + different[::-1][:count]}
        return {side: [self._case(row) for row in rows] for side, rows in sides.items()}

    def plots(self) -> dict[str, str]:
        rows = self.metric.rows()
        curves = {}
        for name, (_, same) in self.metric.sets.items():
            curves[name] = roc_curve([-row["distance"] for row in rows[: len(same)]], same)
            rows = rows[len(same) :]
        return {"ROC of the pairs": plot(curves, "False accept rate", "True accept rate")}
