"""Saving each prediction as it is made, and the tables that cover all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ignite.engine import Events

from monai_ext.utils.files import PathLike
from monai_ext.workflow.input_faults import fault_of
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.saved_outputs import Row


class PredictionSaver:
    """Saves each prediction of an evaluator, after all postprocessing. A subclass says how.

    Args:
        folder: where the files go.

    Attributes:
        outputs: if set, the tables are written under its lock.
        is_resumable: `outputs` is told of each item, so that a killed run can go on.
        writes_in_background: in inference, a thread saves one batch while the next is predicted. Each item must be
            a whole input.
    """

    writes_in_background = False

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self._rows: list[tuple[str, Row | None]] = []
        self.outputs: Outputs | None = None
        self.is_resumable = False
        self._writing: Future[None] | None = None

    def save(self, sample: dict[str, Any]) -> Row | None:
        """Write the file of one item, whose `pred` is in `sample`. Return its row for `write_tables`, as JSON data."""
        raise NotImplementedError

    def without_image(self, sample: dict[str, Any]) -> dict[str, Any]:
        """What a saver that `writes_in_background` gets of a sample, so that the image's memory is free meanwhile."""
        return {key: sample[key] for key in sample.keys() - {"image", "others"}}

    def write_tables(self, rows: list[Row]) -> None:
        """Write the files that cover all items."""

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._rows.clear)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._wait)
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _add(self, engine: Any) -> None:
        batch = engine.state.batch
        output = engine.state.output
        if isinstance(output, list):
            samples = [{**item, **own} for item, own in zip(batch, output, strict=True)]
        else:
            keys = batch.keys() - {"others"}  # the images of an ensemble's later members
            samples = [{**{key: batch[key][n] for key in keys}, "pred": pred} for n, pred in enumerate(output["pred"])]
        if self.writes_in_background:
            samples = list(map(self.without_image, samples))
        if not (self.writes_in_background and self.is_resumable and self.outputs is not None):
            self._save_all(samples)
            return
        self._wait()
        thread = ThreadPoolExecutor(1, "saving")
        self._writing = thread.submit(self._save_each, samples, self.outputs)
        thread.shutdown(wait=False)

    def _wait(self) -> None:
        """For the batch that is being written, whose error is raised here."""
        writing = self._writing
        self._writing = None
        if writing is not None:
            writing.result()

    def _save_each(self, samples: Sequence[dict[str, Any]], outputs: Outputs) -> None:
        """Leave out an input that is to blame for an error, since the evaluator is at another one by now."""
        for sample in samples:
            try:
                self._save_all([sample])
            except Exception as error:
                fault = fault_of(error)
                if fault is None:
                    raise
                outputs.leave_out(sample["name"], fault)

    def _save_all(self, samples: Sequence[dict[str, Any]]) -> None:
        # A finished item comes again if nothing else is left, in a smaller batch, which may round differently.
        done = {} if self.outputs is None else self.outputs.done
        named = [(sample.get("stem") or sample["name"], sample) for sample in samples]
        rows = [(name, done[name] if name in done else self.save(sample)) for name, sample in named]
        self._rows += [(name, row) for name, row in rows if row is not None]
        if self.outputs is not None and self.is_resumable:
            self.outputs.record(rows)

    def _finish(self, engine: Any) -> None:
        self._wait()  # an engine that is terminated ends no epoch
        rows = [entry for rank in engine.world.gather_on_first(self._rows) for entry in rank]
        if self.outputs is not None and self.outputs.done:
            rows = list((dict.fromkeys(self.outputs.stems) | self.outputs.done | dict(rows)).items())

        if self.outputs is not None:
            self.outputs.share_faults()
            if len(self.outputs.faults) == len(self.outputs.stems) > 0:
                return

        def write() -> None:
            with contextlib.nullcontext() if self.outputs is None else self.outputs.claimed(self.outputs.tables):
                self.write_tables([row for _, row in rows if row is not None])

        engine.world.on_first(write)
