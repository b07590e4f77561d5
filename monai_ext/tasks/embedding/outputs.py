"""Embedding images, and saving the embeddings with their names."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.inferers import Inferer

from monai_ext.io.arrays import save_array
from monai_ext.metrics.thresholds import Threshold
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, write_csv, write_json
from monai_ext.workflow.outputs import Row
from monai_ext.workflow.saving import PredictionSaver


class EmbeddingInferer(Inferer):
    """Embeddings of unit length. With `mirror`, that of the mirror image is added first, as InsightFace does."""

    def __init__(self, mirror: bool = False) -> None:
        self.mirror = settings.flag("mirror", mirror)

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        total = network(inputs, *args, **kwargs).float()
        return F.normalize(total + network(inputs.flip(-1), *args, **kwargs) if self.mirror else total)


class EmbeddingSaver(PredictionSaver):
    """Writes `embeddings.npy`, with a row for each input, and `embeddings.csv`, which names the rows.

    The model's threshold on the cosine, if it has one, goes into `threshold.json`.

    Args:
        folder: where they go.
        file_per_input: also write each row as `<stem>.embedding.npy`.
    """

    def __init__(self, folder: PathLike, file_per_input: bool = True) -> None:
        super().__init__(folder)
        self.file_per_input = settings.flag("file_per_input", file_per_input)
        self.threshold: Threshold | None = None

    def use_threshold(self, threshold: Threshold | None) -> None:
        self.threshold = threshold

    def save(self, sample: Mapping[Any, Any]) -> Row:
        embedding = sample["pred"].as_subclass(torch.Tensor).float().cpu().numpy()
        if self.file_per_input:
            save_array(self.folder / f"{sample['stem']}.embedding.npy", embedding, durable=False)
        return {"name": sample["name"], "bytes": base64.b64encode(embedding.tobytes()).decode()}

    def write_tables(self, rows: list[Row]) -> None:
        embeddings = np.frombuffer(b"".join(base64.b64decode(row["bytes"]) for row in rows), np.float32)
        save_array(self.folder / "embeddings.npy", embeddings.reshape(len(rows), -1))
        write_csv(self.folder / "embeddings.csv", [{"row": n, "name": row["name"]} for n, row in enumerate(rows)])
        if self.threshold is not None:
            write_json(self.folder / "threshold.json", self.threshold._asdict())
