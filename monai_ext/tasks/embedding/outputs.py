"""Embedding images, and saving the embeddings with their names."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from ignite.engine import Events
from monai.inferers import Inferer

from monai_ext.io.arrays import save_array
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, write_csv


class EmbeddingInferer(Inferer):
    """Embeddings of unit length. With `mirror`, that of the mirror image is added first, as InsightFace does."""

    def __init__(self, mirror: bool = False) -> None:
        self.mirror = settings.flag("mirror", mirror)

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        total = network(inputs, *args, **kwargs).float()
        return F.normalize(total + network(inputs.flip(-1), *args, **kwargs) if self.mirror else total)


class EmbeddingSaver:
    """Writes `embeddings.npy`, with a row for each input, and `embeddings.csv`, which names the rows.

    Args:
        folder: where they go.
        file_per_input: also write each row as `<stem>.embedding.npy`.
    """

    def __init__(self, folder: PathLike, file_per_input: bool = True) -> None:
        self.folder, self.file_per_input = Path(folder), settings.flag("file_per_input", file_per_input)
        self._batches: list[tuple[list[str], np.ndarray]] = []

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._batches.clear)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.COMPLETED, self._write)

    def _add(self, engine: Any) -> None:
        batch, rows = engine.state.batch, engine.state.output["pred"].cpu().numpy()
        self._batches.append((batch["name"], rows))
        for stem, row in zip(batch["stem"], rows, strict=True) if self.file_per_input else ():
            save_array(self.folder / f"{stem}.embedding.npy", row, durable=False)

    def _write(self, engine: Any) -> None:
        batches = [batch for rank in engine.world.gather_on_first(self._batches) for batch in rank]

        def write() -> None:
            names = [name for batch in batches for name in batch[0]]
            save_array(self.folder / "embeddings.npy", np.concatenate([batch[1] for batch in batches]))
            write_csv(self.folder / "embeddings.csv", [{"row": row, "name": name} for row, name in enumerate(names)])

        engine.world.on_first(write)
