"""The evaluator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.engines import IterationEvents, SupervisedEvaluator, default_metric_cmp_fn, default_prepare_batch
from monai.inferers import Inferer
from monai.utils import CommonKeys as Keys
from monai.utils import ForwardMode

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.plain import PlainLoader
from monai_ext.data.sharding import evaluation_loader
from monai_ext.engines import batches, parallel
from monai_ext.engines.precision import Precision
from monai_ext.engines.ranks import attach_all, even_out_metrics
from monai_ext.errors import SettingError
from monai_ext.runtime import Runtime
from monai_ext.seeding import derive_seed
from monai_ext.utils import settings
from monai_ext.utils.devices import DeviceSpec
from monai_ext.utils.weights import unwrap


def _is_better(compare: Callable[[float, float], bool], current: float, best: float) -> bool:
    """MONAI takes the first score as the best, and nothing compares as better than NaN."""
    return bool(best != best) or compare(current, best)


class SupervisedEvaluatorMGPU(SupervisedEvaluator):
    """`SupervisedEvaluator` that counts each case exactly once on any number of ranks, even more ranks than cases.

    It runs the bare network with rank 0's buffers. Arguments that are not listed here are MONAI's, in MONAI's order.

    Args:
        device: as for `SupervisedTrainerMGPU`.
        val_data_loader: a `KeyedLoader` or a plain loader over all the cases; its batch size counts per process.
        epoch_length: evaluate only this many batches, over all ranks.
        amp: as for `SupervisedTrainerMGPU`.
        distributed: nothing (follow the launcher), true or false.
        channels_last: use that memory layout for kernels and inputs.
        batch_transform: one or a list of transforms of the whole batch, run on the device with draws keyed by case.
        shard_data: false says that each rank's loader holds its own cases already.
    """

    def __init__(
        self,
        device: DeviceSpec = None,
        val_data_loader: Iterable[Any] | None = None,
        network: torch.nn.Module | None = None,
        epoch_length: int | None = None,
        non_blocking: bool = False,
        prepare_batch: Callable[..., Any] = default_prepare_batch,
        iteration_update: Callable[[Engine, Any], Any] | None = None,
        inferer: Inferer | None = None,
        postprocessing: Any = None,
        key_val_metric: dict[str, Metric] | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        metric_cmp_fn: Callable[[float, float], bool] = default_metric_cmp_fn,
        val_handlers: Sequence[Any] | None = None,
        amp: bool | str = False,
        mode: ForwardMode | str = ForwardMode.EVAL,
        event_names: list[Any] | None = None,
        event_to_attr: dict[Any, str] | None = None,
        decollate: bool = True,
        to_kwargs: dict[str, Any] | None = None,
        amp_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        compile_kwargs: dict[str, Any] | None = None,
        *,
        distributed: bool | None = None,
        channels_last: bool = False,
        batch_transform: Callable[[Any], Any] | Sequence[Any] | None = None,
        shard_data: bool = True,
    ) -> None:
        if val_data_loader is None or network is None:
            raise SettingError("SupervisedEvaluatorMGPU needs val_data_loader and network.")
        runtime = Runtime(device, distributed)
        self.world = runtime.world
        self.devices_ = runtime.devices
        self.precision = Precision(amp, runtime.device, amp_kwargs)
        self.channels_last = settings.flag("channels_last", channels_last)
        self.batch_transforms = batches.BatchTransforms(batch_transform)
        self.module = parallel.place(unwrap(network), runtime.device, self.channels_last)
        self._fit = functools.partial(
            evaluation_loader, world=self.world, shard_data=settings.flag("shard_data", shard_data), limit=epoch_length
        )
        loader = self._fit(val_data_loader)
        if isinstance(loader, PlainLoader):
            loader.mention_threads()
        super().__init__(
            device=runtime.device,
            val_data_loader=loader,
            network=parallel.data_parallel(self.module if runtime.distributed else network, runtime.devices),
            epoch_length=len(loader) if isinstance(loader, KeyedLoader) else epoch_length,
            non_blocking=non_blocking,
            prepare_batch=prepare_batch,
            iteration_update=iteration_update,
            inferer=inferer,
            postprocessing=postprocessing,
            metric_cmp_fn=functools.partial(_is_better, metric_cmp_fn),
            amp=self.precision.enabled,
            mode=mode,
            event_names=None if event_names is None else list(event_names),
            event_to_attr=event_to_attr,
            decollate=decollate,
            to_kwargs=to_kwargs,
            amp_kwargs=amp_kwargs,
            compile=settings.flag("compile", compile),
            compile_kwargs=compile_kwargs,
        )
        self.net = self.network
        self._idle_ranks = 0
        self._whole_pass = self.state.epoch_length
        self.add_event_handler(Events.ITERATION_STARTED, self._transform_batch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._prepare_metrics)
        attach_all(self, key_val_metric, additional_metrics, val_handlers)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Evaluate once; `global_epoch` is the trainer's epoch. Every rank must call this."""
        self.world.broadcast_tensors(self.module.buffers())
        if isinstance(self.data_loader, PlainLoader):  # a handler may have changed it
            self.data_loader = self._fit(self.data_loader)
            if self.state.epoch_length == self._whole_pass:
                self.state.epoch_length = len(self.data_loader)
            self._whole_pass = len(self.data_loader)
        if isinstance(self.data_loader, KeyedLoader):
            self.data_loader.step = 0
        idle = self.state.epoch_length == 0
        self._idle_ranks = int(self.world.sum([idle])[0])
        if not idle or self._idle_ranks == self.world.size:
            return super().run(global_epoch)
        # Ignite cannot run on no data, but this rank's metrics and handlers must still meet the others'.
        self._run_without_ignite(global_epoch)

    def _run_without_ignite(self, global_epoch: int, steps: Callable[[], None] | None = None) -> None:
        """Fire the events of a run and its one epoch, with any `steps` in between."""
        self.state.max_epochs = max(global_epoch, 1)
        self.state.epoch = global_epoch - 1
        self.state.iteration = 0
        self.fire_event(Events.STARTED)
        self.state.epoch += 1
        self.fire_event(Events.EPOCH_STARTED)
        if steps is not None:
            steps()
        self.fire_event(Events.EPOCH_COMPLETED)
        self.fire_event(Events.COMPLETED)

    def _prepare_metrics(self) -> None:
        if self.world.size > 1:
            even_out_metrics(self, self._idle_ranks)

    def _transform_batch(self) -> None:
        state = self.state
        loader = self.data_loader
        step = state.iteration - 1
        keys = loader.share(step).seeds if isinstance(loader, KeyedLoader) else [derive_seed("batch", step)]
        state.batch = self.batch_transforms(state.batch, keys, state.device, self.non_blocking)

    def _iteration(self, engine: Any, batchdata: Any) -> dict[Any, Any]:
        inputs, targets, args, kwargs = batches.prepare(self, batchdata)
        self.state.output = {Keys.IMAGE: inputs, Keys.LABEL: targets}
        with self.mode(self.network), self.precision.autocast():
            self.state.output[Keys.PRED] = batches.widen(batches.infer(self, inputs, args, kwargs))
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
