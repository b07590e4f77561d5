"""The evaluator of inference, which goes on past an input that is damaged or too large."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.data.fetch import BatchFetcher
from monai_ext.data.sampler import RankBatch
from monai_ext.engines import SupervisedEvaluatorMGPU
from monai_ext.errors import DataError
from monai_ext.workflow.input_faults import fault_of
from monai_ext.workflow.outputs import Outputs


class InferenceEvaluator(SupervisedEvaluatorMGPU):
    """Tells `outputs` of each input that fails between loading and saving, and predicts the others.

    The items of a batch that fails are tried again one at a time, so that only the input at fault is left out. Ignite's
    loop cannot leave an iteration half done, so this class has its own, with the same events.

    Args:
        outputs: the run's.
        stem_of: gives the stem of an item's output, by the item's number in the data set.
        options: for `SupervisedEvaluatorMGPU`. The loader must be a `KeyedLoader`.
    """

    data_loader: Any

    def __init__(self, outputs: Outputs, stem_of: Callable[[int], str], **options: Any) -> None:
        super().__init__(**options)
        self._outputs = outputs
        self._stem_of = stem_of
        self._predict = options.get("iteration_update") or self._iteration
        self._fetcher = BatchFetcher(self.data_loader.dataset, self.data_loader.collate_fn)
        self._share = RankBatch([], [])

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Predict this rank's inputs. Every rank must call this."""
        self.state.dataloader = self.data_loader
        self._run_without_ignite(global_epoch, self._run_steps)

    def _run_steps(self) -> None:
        for step in range(len(self.data_loader)):
            if self.should_terminate:
                break
            self._run_step(step)
        self.data_loader.close()

    def _is_left_out(self, index: int) -> bool:
        return self._stem_of(index) in self._outputs.faults

    def _run_step(self, step: int) -> None:
        share = self.data_loader.share(step)
        if all(map(self._is_left_out, share.indices)):  # the rest of a clip
            return
        self.state.iteration = step + 1
        if self._load(step):
            fault = self._attempt(share)
            if fault is None:
                return
            if len(share.indices) == 1:
                self._leave_out(share.indices[0], fault)
                return
        self._free_memory()
        for index, seed in zip(share.indices, share.seeds, strict=True):
            if not self._is_left_out(index) and (fault := self._attempt_alone(index, seed)):
                self._leave_out(index, fault)

    def _load(self, step: int) -> bool:
        """Take a step's batch from the loader. If that fails, a worker's error does not say what it came from."""
        self.state.batch = None
        self.state.output = None
        self.data_loader.step = step
        self.fire_event(Events.GET_BATCH_STARTED)
        try:
            self.state.batch = next(iter(self.data_loader))
        except Exception as error:
            if fault_of(error) is None:
                raise
            self.data_loader.close()
            return False
        self.fire_event(Events.GET_BATCH_COMPLETED)
        return True

    def _attempt_alone(self, index: int, seed: int) -> str | None:
        """Like `_attempt`, for one item, which is loaded in this process."""
        share = RankBatch([index], [seed])
        batch = self._fetcher[share]
        if not isinstance(batch, DataError):
            self.state.batch = batch
            return self._attempt(share)
        fault = fault_of(batch.__cause__ or batch)
        if fault is None:
            raise batch
        return fault

    def _attempt(self, share: RankBatch) -> str | None:
        """Predict and save the loaded batch. Return its fault, if it has one."""
        self._share = share
        try:
            self.fire_event(Events.ITERATION_STARTED)
            self.state.output = self._predict(self, self.state.batch)
            self.fire_event(Events.ITERATION_COMPLETED)
        except Exception as error:
            fault = fault_of(error)
            if fault is None:
                raise
            return fault
        return None

    def _transform_batch(self) -> None:
        state = self.state
        state.batch = self.batch_transforms(state.batch, self._share.seeds, state.device, self.non_blocking)

    def _leave_out(self, index: int, fault: str) -> None:
        self._outputs.leave_out(self._stem_of(index), fault)
        self._free_memory()

    def _free_memory(self) -> None:
        self.state.batch = None
        self.state.output = None
        gc.collect()  # a traceback holds the tensors of its frames, in cycles
        torch.cuda.empty_cache()
