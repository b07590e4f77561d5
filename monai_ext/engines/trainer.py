"""The trainer."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.engines import IterationEvents, SupervisedTrainer, Workflow, default_metric_cmp_fn, default_prepare_batch
from monai.inferers import Inferer
from monai.utils import CommonKeys as Keys
from torch.nn.parallel import DistributedDataParallel

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.plain import PlainLoader, Position
from monai_ext.data.sampler import RankBatch
from monai_ext.data.sharding import training_loader
from monai_ext.engines import batches, ddp, parallel
from monai_ext.engines.companions import Companion, begin_window, check_companions
from monai_ext.engines.ema import WeightAverage
from monai_ext.engines.gradients import Gradients
from monai_ext.engines.precision import Precision
from monai_ext.engines.ranks import attach_all
from monai_ext.engines.resume import Resumer
from monai_ext.engines.sync_norm import synchronize_batch_norm
from monai_ext.engines.update import LOSS, Outcome, Update, named_losses, refuse_closure
from monai_ext.engines.views import SampleViews
from monai_ext.errors import NonFiniteError, SettingError, abbreviate
from monai_ext.runtime import Runtime
from monai_ext.seeding import derive_seed, seed_globals
from monai_ext.utils import settings
from monai_ext.utils.devices import DeviceSpec
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.weights import unwrap


class SupervisedTrainerMGPU(SupervisedTrainer):
    """`SupervisedTrainer` for one device, DataParallel and DistributedDataParallel, with exact resume.

    Arguments that are not listed here are MONAI's. A step is one iteration of the engine.

    Args:
        train_data_loader: a `KeyedLoader`, whose batch size is global, or a plain loader, whose batch size counts per
            process and whose batches are dealt out to the ranks.
        device: nothing (choose), one device, or a list of ids, strings or devices. Several mean DataParallel.
        loss_function: it may also give a dictionary of terms. Their sum is the loss, and each is in the step's output
            as `loss_<term>`.
        iteration_update: replaces the step, and with it accumulation, clipping, the guard against non-finite values
            and the training of `companions`.
        amp: false; true or "auto" (fp16 on CUDA only, as in MONAI); "fp16" or "bf16" (on any device).
        decollate: as in MONAI, or "views": the step keeps its batches whole, and then `state.output` also reads as
            the list that stock handlers expect. That costs next to nothing, and never waits for the device.
        distributed: nothing (follow the launcher), true or false.
        accumulation_steps: steps per optimizer update. All samples weigh the same, in an epoch's short last window too.
        max_grad_norm: clip the gradients to this total norm.
        ema: a `WeightAverage`, or the decay for a new one.
        sync_batch_norm: take batch statistics over all ranks.
        channels_last: use that memory layout for kernels and inputs.
        batch_transform: one or a list of transforms of the whole batch, run on the device.
        companions: further networks, each with its own optimizer and loss, such as a discriminator.
        ddp_kwargs: arguments for DistributedDataParallel, such as `find_unused_parameters`.
        shard_data: false says that each rank's plain loader holds its own data already.
        seed: keys each step's draws, such as dropout, and a loader without a seed of its own. By default the
            `KeyedLoader`'s, else torch's, which `set_determinism` sets.
        max_skipped_steps: this many non-finite updates in a row raise `NonFiniteError`.
        checkpoint_dir: save checkpoints there, and resume from them when `run` is called.
        checkpoint_interval: steps between checkpoints. A new best score also causes one.
        checkpoint_seconds: the longest time between checkpoints. By default there is one every ten minutes, and after
            each epoch if that is quick, as long as saving takes under 1% of the time.
        checkpoint_objects: name -> object with `state_dict` and `load_state_dict`, for state that no handler holds.
        identity: name -> plain value; a run whose values differ from its checkpoint's is refused.
        time_limit: seconds or HH:MM:SS from now, after which training saves and exits with code 75.

    Attributes:
        net: the wrapped network, which is also `network`.
        module: the bare network.
        devices_: this process's devices.
        world: the ranks, and collectives over them.
        position: where the run stands in a plain loader.
    """

    def __init__(
        self,
        max_epochs: int,
        train_data_loader: Iterable[Any],
        network: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[..., Any],
        device: DeviceSpec = None,
        epoch_length: int | None = None,
        non_blocking: bool = False,
        iteration_update: Callable[[Engine, Any], Any] | None = None,
        inferer: Inferer | None = None,
        postprocessing: Any = None,
        key_train_metric: dict[str, Metric] | None = None,
        additional_metrics: dict[str, Metric] | None = None,
        train_handlers: Sequence[Any] | None = None,
        amp: bool | str = False,
        distributed: bool | None = None,
        *,
        prepare_batch: Callable[..., Any] = default_prepare_batch,
        metric_cmp_fn: Callable[[float, float], bool] = default_metric_cmp_fn,
        event_names: list[Any] | None = None,
        event_to_attr: dict[Any, str] | None = None,
        decollate: bool | str = True,
        optim_set_to_none: bool = False,
        to_kwargs: dict[str, Any] | None = None,
        amp_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        compile_kwargs: dict[str, Any] | None = None,
        accumulation_steps: int = 1,
        max_grad_norm: float | None = None,
        ema: WeightAverage | float | None = None,
        sync_batch_norm: bool = False,
        channels_last: bool = False,
        batch_transform: Callable[[Any], Any] | Sequence[Any] | None = None,
        ddp_kwargs: dict[str, Any] | None = None,
        shard_data: bool = True,
        seed: int | None = None,
        max_skipped_steps: int = 5,
        checkpoint_dir: PathLike | None = None,
        checkpoint_interval: int | None = None,
        checkpoint_seconds: float | None = None,
        checkpoint_objects: Mapping[str, Any] | None = None,
        identity: Mapping[str, Any] | None = None,
        time_limit: float | str | None = None,
        companions: Sequence[Companion] = (),
    ) -> None:
        epoch_length, max_grad_norm, ema, checkpoint_dir, checkpoint_interval, time_limit = map(
            settings.literal, (epoch_length, max_grad_norm, ema, checkpoint_dir, checkpoint_interval, time_limit)
        )
        if checkpoint_dir is None and (checkpoint_interval or checkpoint_objects or time_limit):
            raise SettingError("checkpoint_interval, checkpoint_objects and time_limit need a checkpoint_dir.")
        if iteration_update is None and type(self)._iteration is SupervisedTrainerMGPU._iteration:
            refuse_closure(optimizer)
        self.companions = list(companions)
        check_companions(self.companions, optimizer)
        runtime = Runtime(device, distributed)
        runtime.mention_idle_gpus()
        self.world = runtime.world
        self.devices_ = runtime.devices
        self.precision = Precision(amp, runtime.device, amp_kwargs)
        self.channels_last = settings.flag("channels_last", channels_last)
        self.max_skipped_steps = settings.integer("max_skipped_steps", max_skipped_steps)
        self.batch_transforms = batches.BatchTransforms(batch_transform)
        decollate = settings.choice("decollate", settings.literal(decollate) or False, (False, True, "views"))
        self._gives_views = decollate == "views"
        self.position = Position()
        self.skipped_in_a_row = self._epoch_start = 0
        self._stop_wanted = [0, 0]
        self._made_step = False
        self._is_filler = False
        self._suspects: list[tuple[int, bool]] = []

        if seed is None and isinstance(train_data_loader, KeyedLoader) and train_data_loader.has_seed:
            seed = train_data_loader.seed
        self.seed_is_given = seed is not None
        self.seed = self.world.broadcast(torch.initial_seed() if seed is None else settings.integer("seed", seed, 0))
        self.loader_seed = self.seed
        # With nothing to share or to resume, a plain loader and the global generators are left as MONAI has them.
        has_keyed_loader = isinstance(train_data_loader, KeyedLoader)
        self._keyed = has_keyed_loader or self.seed_is_given or self.world.size > 1 or checkpoint_dir is not None
        self._given_loader = train_data_loader
        self._shard_data = settings.flag("shard_data", shard_data)

        self.module = parallel.place(unwrap(network), runtime.device, self.channels_last)
        if isinstance(loss_function, torch.nn.Module):
            loss_function.to(runtime.device)
        sync_batch_norm = settings.flag("sync_batch_norm", sync_batch_norm)
        for companion in self.companions:
            if runtime.distributed and sync_batch_norm:
                companion.network = synchronize_batch_norm(companion.network, runtime.device)
            companion.place(runtime.device, self.channels_last, self.world)
        self.net = self._wrap(network, runtime, sync_batch_norm, ddp_kwargs)
        self._ddp = next((m for m in self.net.modules() if isinstance(m, DistributedDataParallel)), None)
        self._watch = None if self._ddp is None else ddp.GradientWatch(self._ddp)
        self.own_update = iteration_update
        super().__init__(
            device=runtime.device,
            max_epochs=settings.integer("max_epochs", max_epochs),
            train_data_loader=self._fit(train_data_loader),
            network=self.net,
            optimizer=optimizer,
            loss_function=loss_function,
            epoch_length=None if epoch_length is None else settings.integer("epoch_length", epoch_length, 0),
            non_blocking=non_blocking,
            prepare_batch=prepare_batch,
            iteration_update=None if iteration_update is None else self._run_own_update,
            inferer=inferer,
            postprocessing=postprocessing,
            metric_cmp_fn=metric_cmp_fn,
            amp=self.precision.enabled,
            event_names=None if event_names is None else list(event_names),
            event_to_attr=event_to_attr,
            decollate=bool(decollate) and not self._gives_views,
            optim_set_to_none=optim_set_to_none,
            to_kwargs=to_kwargs,
            amp_kwargs=amp_kwargs,
            compile=settings.flag("compile", compile),
            compile_kwargs=compile_kwargs,
            accumulation_steps=settings.integer("accumulation_steps", accumulation_steps),
        )
        self.net = self.network
        self.scaler: Any = self.precision.make_scaler()
        max_norm = None if max_grad_norm is None else settings.positive("max_grad_norm", max_grad_norm)
        own = Gradients(self.module, optimizer, self.world, max_norm, self._watch)
        others = [Gradients(one.network, one.optimizer, self.world, one.max_grad_norm) for one in self.companions]
        self.update = Update(self.world, [own, *others])
        self.ema = ema if ema is None or isinstance(ema, WeightAverage) else WeightAverage(self.module, ema)
        if self.ema is not None:
            parallel.place(self.ema.network, runtime.device, self.channels_last)

        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.GET_BATCH_STARTED, self._seek_loader)
        self.add_event_handler(Events.ITERATION_STARTED, self._start_step)
        attach_all(self, key_train_metric, additional_metrics, train_handlers)
        self._resumer = None
        if checkpoint_dir is not None:
            self._resumer = Resumer(
                self, checkpoint_dir, checkpoint_interval, checkpoint_seconds, checkpoint_objects, identity, time_limit
            )

    def _wrap(
        self, network: torch.nn.Module, runtime: Runtime, sync_batch_norm: bool, ddp_kwargs: dict[str, Any] | None
    ) -> torch.nn.Module:
        if not runtime.distributed:
            return parallel.data_parallel(network, runtime.devices)
        wrappers = {type(module) for module in network.modules()}
        if DistributedDataParallel in wrappers:
            return network
        if sync_batch_norm:
            self.module = synchronize_batch_norm(self.module, runtime.device)
        inner = self.module if torch.nn.DataParallel in wrappers else network
        return ddp.distributed_data_parallel(inner, runtime.device, ddp_kwargs, self.world.timeout)

    def _fit(self, loader: Any) -> Any:
        if not self._keyed:
            return loader
        is_first = not isinstance(getattr(self, "data_loader", None), PlainLoader)
        is_keyed = isinstance(loader, KeyedLoader) and not isinstance(loader, PlainLoader)
        seed = self.loader_seed if is_keyed else self.seed
        return training_loader(loader, self.world, seed, self._shard_data, self.position, is_first)

    def set_data(self, data: Iterable[Any]) -> None:
        """Switch to another loader, which is shared out like the first."""
        super().set_data(self._fit(data))
        if isinstance(self.state.dataloader, PlainLoader):
            self._setup_dataloader_iter()
        self._seek_loader()

    def _setup_dataloader_iter(self) -> None:
        if isinstance(self.state.dataloader, PlainLoader):
            self._dataloader_iter = self.state.dataloader.next_pass()
        else:
            super()._setup_dataloader_iter()

    @property
    def steps_in_epoch(self) -> int:
        """How many steps of the present epoch have been started."""
        return self.state.iteration - self._epoch_start

    def seek(self, iteration: int, epoch: int, steps_in_epoch: int, seed: int, loader_seed: int | None = None) -> None:
        """Make the next `run` continue after `iteration`, the last of `steps_in_epoch` steps made in `epoch`."""
        loader_seed = seed if loader_seed is None else loader_seed
        over = steps_in_epoch == self.state.epoch_length
        self.state.iteration = iteration
        self.state.epoch = epoch if over else epoch - 1
        self._init_iter = 0 if over else steps_in_epoch
        self.should_terminate = False
        if seed != self.seed or loader_seed != self.loader_seed:
            self.seed = seed
            self.loader_seed = loader_seed
            self.data_loader = self._fit(self._given_loader)
        if isinstance(self.data_loader, PlainLoader):  # for a checkpoint that holds no position
            number, place = divmod(iteration, self.data_loader.dealt)
            vars(self.position).update(vars(Position(number, place, epoch_is_pass=True, is_restored=True)))

    def run(self) -> None:  # type: ignore[override]
        """Train, continuing from `checkpoint_dir` if there is a checkpoint.

        Raises:
            Preempted: a `SystemExit`, after a signal or the time limit; a checkpoint has been saved.
            ResumeError: when the checkpoint belongs to other settings, or another job is using the folder.
            NonFiniteError: after `max_skipped_steps` skipped updates in a row.
        """
        interrupted = self._internal_run_generator is not None
        with contextlib.ExitStack() as stack:
            if self._resumer is not None and not stack.enter_context(self._resumer.running(interrupted)):
                return
            if self.ema is not None:
                stack.enter_context(self.add_event_handler(Events.STARTED, self._start_average))
                stack.enter_context(self.optimizer.register_step_post_hook(self._update_average))
            if self.world.size > 1:  # added last, so that they follow every handler that might ask for a stop
                events = Events.STARTED | Events.EPOCH_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED
                stack.enter_context(self.add_event_handler(events, self._agree_on_stop))
            if self._watch is not None:
                stack.enter_context(self._watch.watching())
            if isinstance(self.data_loader, KeyedLoader):
                stack.callback(self.data_loader.close)
            try:
                Workflow.run(self)  # Trainer.run would replace the scaler, and with it the restored scale
            except BaseException:
                self._internal_run_generator = None
                raise

    def terminate(self, skip_completed: bool = False) -> None:
        """Stop after this step. If any rank asks, all stop."""
        self._stop_wanted[0] = 1 + bool(skip_completed)
        if self.world.size == 1:
            self._agree_on_stop()

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after this step. If any rank asks, all do."""
        self._stop_wanted[1] = 1 + bool(skip_epoch_completed)
        if self.world.size == 1:
            self._agree_on_stop()

    def _agree_on_stop(self) -> None:
        wanted = self._stop_wanted
        self._stop_wanted = [0, 0]
        if any(self.world.sum(wanted)):
            run, epoch = (max(column) for column in zip(*self.world.gather(wanted), strict=True))
            if run:
                super().terminate(run == 2)
            if epoch:
                super().terminate_epoch(epoch == 2)

    def _start_average(self) -> None:
        if self.ema is not None and self.ema.updates == 0:
            self.ema.reset()  # a handler may have loaded weights since the copy was made

    def _update_average(self, *_: Any) -> None:
        if self.ema is not None:
            self.ema.update()

    def _start_epoch(self) -> None:
        done = 0
        if self._dataloader_iter is None and self.state.epoch_length:  # a run's first epoch may be under way
            done = self.state.iteration % self.state.epoch_length if self._init_iter is None else self._init_iter
        self._epoch_start = self.state.iteration - done
        if isinstance(self.state.dataloader, PlainLoader):
            self.state.dataloader.start_epoch(self.state.epoch)

    def _seek_loader(self) -> None:
        if isinstance(self.state.dataloader, KeyedLoader):
            self.state.dataloader.step = self.state.iteration

    def _share(self, iteration: int) -> RankBatch:
        loader = self.data_loader if self.state.dataloader is None else self.state.dataloader
        if isinstance(loader, KeyedLoader):
            return loader.share(iteration - 1)
        return RankBatch([], [derive_seed(self.seed, "sample", iteration, self.world.rank)])

    def _transform(self, batch: Any, iteration: int, share: RankBatch) -> Any:
        if self._keyed:
            seed_globals(derive_seed(self.seed, "step", iteration, self.world.rank), self.state.device)
        return self.batch_transforms(batch, share.seeds, self.state.device, self.non_blocking)

    def _start_step(self) -> None:
        share = self._share(self.state.iteration)
        self.state.batch = self._transform(self.state.batch, self.state.iteration, share)
        self._is_filler = share.filler

    def batch_at(self, step: int) -> Any:
        """Rebuild this rank's batch of a step, as logs number it (from 1), batch transforms included."""
        if not isinstance(self.data_loader, KeyedLoader):
            raise SettingError("Only a keyed run can rebuild a batch. Use a KeyedLoader, or give the trainer a seed.")
        return self._transform(self.data_loader.batch_at(settings.integer("step", step) - 1), step, self._share(step))

    def _run_own_update(self, engine: Engine, batch: Any) -> Any:
        assert self.own_update is not None
        self._made_step = False
        output = self.own_update(engine, batch)
        if self.world.size > 1 and not self._made_step and isinstance(output, dict) and Keys.LOSS in output:
            loss = torch.as_tensor(output[Keys.LOSS]).detach().mean().item()
            output[Keys.LOSS] = self.world.sum([loss])[0] / self.world.size
        return output

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        inputs, targets, args, kwargs = batches.prepare(self, batchdata)
        self.state.output = output = {Keys.IMAGE: inputs, Keys.LABEL: targets}
        samples = 0 if self._is_filler else batches.count_samples(inputs)
        (all_samples,) = self.world.sum([samples])

        place = (self.steps_in_epoch - 1) % self.accumulation_steps
        left_in_epoch = (self.state.epoch_length or math.inf) - self.steps_in_epoch
        left_in_window = min(self.accumulation_steps - 1 - place, left_in_epoch)
        if not all(layer.training for layer in self.network.modules()):  # looking costs less than setting
            self.network.train()
        if place == 0 or not self.update.is_open:
            begin_window(self.companions, self.world)
            self.update.begin((left_in_window + 1) * all_samples, self.optim_set_to_none)
            self._suspects = []
        self.update.count(samples, all_samples)
        syncing = self._ddp.no_sync() if self._ddp is not None and left_in_window else contextlib.nullcontext()
        with syncing, self.update.only(0):
            with self.precision.autocast():
                output[Keys.PRED] = batches.infer(self, inputs, args, kwargs)
                self.fire_event(IterationEvents.FORWARD_COMPLETED)
                losses = named_losses(self.loss_function(output[Keys.PRED], targets))
                output[Keys.LOSS] = losses[LOSS]
                self.fire_event(IterationEvents.LOSS_COMPLETED)
            output = self.state.output
            self.update.backward(0, {**losses, LOSS: output[Keys.LOSS]}, self.scaler)  # a handler may have changed it
        for number, companion in enumerate(self.companions, start=1):
            with self.update.only(number):
                with self.precision.autocast():
                    losses = companion.losses(output)
                self.update.backward(number, losses, self.scaler)
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        outcome = self.update.go_on() if left_in_window else self.update.finish(self.scaler)
        self._suspects.append((self.state.iteration, outcome.is_finite))
        self._put_losses(output, outcome)
        if not left_in_window:
            self._count_skip(outcome.culprit)
        output[Keys.PRED] = batches.widen(output[Keys.PRED])
        self._made_step = True
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return SampleViews(self.state.output) if self._gives_views else self.state.output

    def _put_losses(self, output: dict[str, Any], outcome: Outcome) -> None:
        """They go on the host, so that reading them costs no wait."""
        for name, mean in outcome.losses.items():
            if name != LOSS or self.world.size > 1 or self.state.device.type != "cpu":
                output[name] = torch.tensor(mean, dtype=torch.float32)

    def _count_skip(self, culprit: str | None) -> None:
        self.skipped_in_a_row = 0 if culprit is None else self.skipped_in_a_row + 1
        if culprit is None:
            return
        loader = self.state.dataloader
        steps = [step for step, finite in self._suspects if culprit == "gradient" or not finite]
        own = [case for step in steps for case in loader.cases(step - 1)] if isinstance(loader, KeyedLoader) else []
        cases = abbreviate(list(dict.fromkeys(case for rank in self.world.gather(own) for case in rank)), 64)
        report = f"Step {self.state.iteration} was skipped: its {culprit} is not finite. Cases: {cases or 'unknown'}."
        job_logger.warning(report)
        if self.skipped_in_a_row >= self.max_skipped_steps:
            of_fp16 = "" if self.scaler is None else " If the network overflows fp16, go on with amp bf16 or false."
            raise NonFiniteError(
                f"{report}\nThat makes {self.skipped_in_a_row} in a row, so training stops; none of them reached the "
                "weights. Check those cases (`monai-ext check`, trainer.batch_at(step)), or fine-tune from the "
                f"checkpoint in another folder, at a lower learning rate.{of_fp16}"
            )


def supervised_trainer_multi_gpu(*args: Any, **kwargs: Any) -> SupervisedTrainerMGPU:
    """Build a `SupervisedTrainerMGPU`; the arguments are the same."""
    return SupervisedTrainerMGPU(*args, **kwargs)


vars(supervised_trainer_multi_gpu)["__signature__"] = inspect.signature(SupervisedTrainerMGPU)
