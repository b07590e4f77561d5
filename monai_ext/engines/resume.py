"""Saving a trainer's whole state between steps, and continuing from it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import ParamScheduler
from monai.data import SmartCacheDataset
from monai.handlers import ValidationHandler
from torch.optim.lr_scheduler import LRScheduler

from monai_ext.data.fingerprints import fingerprint, inner_fingerprint
from monai_ext.data.loader import KeyedLoader
from monai_ext.data.plain import PlainLoader
from monai_ext.data.sampler import samplers_of
from monai_ext.engines.changes import Changes, UsedGenerators
from monai_ext.engines.checkpoint import CheckpointFolder, decode, encode
from monai_ext.engines.checkpoint_schedule import CheckpointSchedule
from monai_ext.engines.identity import check_identity, loss_identity, optimizer_identity
from monai_ext.engines.parts import EngineState, LoaderState, MetricState, attached, find_changes, find_parts
from monai_ext.engines.preemption import Preempted, StopRequest, describe
from monai_ext.engines.scheduler_state import SchedulerState
from monai_ext.errors import ResumeError, abbreviate
from monai_ext.utils import settings
from monai_ext.utils.devices import CPU
from monai_ext.utils.files import PathLike, remove_partial_files
from monai_ext.utils.locking import locked
from monai_ext.utils.logs import announce, job_logger


class Resumer:
    """Checkpoints a `SupervisedTrainerMGPU`; its arguments are described there.

    State is saved just before a batch is fetched: by then the previous step is over, and so are its epoch's scheduler
    step and validation. It is restored at that same point, which undoes whatever the second firing of `STARTED` and
    `EPOCH_STARTED` did, such as resetting a metric or loading initial weights.
    """

    def __init__(
        self,
        trainer: Any,
        folder: PathLike,
        interval: int | None,
        seconds: float | None,
        objects: Mapping[str, Any] | None,
        identity: Mapping[str, Any] | None,
        time_limit: float | str | None,
    ) -> None:
        self.trainer = trainer
        self.world = trainer.world
        self.files = CheckpointFolder(folder)
        self.schedule = CheckpointSchedule(trainer, interval, seconds)
        self.objects = dict(objects or {})
        self.identity = encode({**self._own_identity(), **(identity or {})}, "identity")
        self.stop = StopRequest(None if time_limit is None else settings.duration("time_limit", time_limit))
        self._parts: dict[str, Any] = {}
        self._changes: dict[str, Changes] = {}
        self._pending: dict[str, Any] | None = None
        self._saved_best = ""
        self._exit_code = 0

    def _own_identity(self) -> dict[str, Any]:
        trainer = self.trainer
        loader = self.trainer.data_loader
        identity = {"accumulation_steps": trainer.accumulation_steps, **optimizer_identity(trainer.optimizer)}
        identity |= self.world.broadcast(loss_identity(trainer.loss_function))  # ranks may weigh by their own data
        identity["companions"] = ", ".join(companion.name for companion in trainer.companions) or "none"
        for companion in trainer.companions:
            identity |= {f"{companion.name}: {name}": v for name, v in optimizer_identity(companion.optimizer).items()}
        if trainer.state.epoch_length is not None:
            identity["epoch_length"] = trainer.state.epoch_length
        if trainer.seed_is_given or trainer.seed < 2**32:  # a seed that torch chose itself has 64 bits
            identity["seed"] = trainer.seed
        if not isinstance(loader, KeyedLoader):
            job_logger.warning(
                "This %s is a stream, with no length or no indexing. After a resume it starts from its beginning, so "
                "that is not exact.",
                type(loader).__name__,
            )
            return identity
        if isinstance(loader.dataset, SmartCacheDataset):
            job_logger.warning("After a resume SmartCacheDataset starts from its first cases again, and is not exact.")
        if not isinstance(loader, PlainLoader):
            identity["loader's seed"] = loader.seed
        samplers = samplers_of(loader.batches) if isinstance(loader, PlainLoader) else []
        return {
            **identity,
            "batch_size": loader.batch_size,
            "data set": self.world.broadcast(fingerprint(loader.dataset)),
            "cases within the data set": self.world.broadcast(inner_fingerprint(loader.dataset, samplers)),
        }

    def _shared(self) -> dict[str, Any]:
        """The parts that are alike on all ranks."""
        trainer = self.trainer
        parts = {
            "network": trainer.module,
            "optimizer": trainer.optimizer,
            "scaler": trainer.scaler,
            "ema": trainer.ema,
        }
        for companion in trainer.companions:
            parts[f"companion.{companion.name}"] = companion.network
            parts[f"companion.{companion.name}.optimizer"] = companion.optimizer
        return {name: part for name, part in parts.items() if part is not None}

    def _find_parts(self) -> None:
        trainer = self.trainer
        named = {name: item for name, item in self.objects.items() if not isinstance(item, Engine)}
        known = [self, trainer.module, trainer.ema and trainer.ema.network, *named.values()]
        also = [trainer.loss_function, *trainer.batch_transforms.transforms, *self.objects.values()]
        known += [companion.network for companion in trainer.companions]
        also += [companion.loss_function for companion in trainer.companions]
        self._parts = find_parts(trainer, also, known)
        for changes in self._changes.values():
            changes.is_in_memory = True
        self._changes = self._changes or find_changes(trainer, self._parts)
        self._parts |= self._changes
        for name, item in named.items():
            self._parts[f"object.{name}"] = SchedulerState(item) if isinstance(item, LRScheduler) else item
        self._parts["loader"] = LoaderState(trainer)
        if self._lacks_scheduler():
            job_logger.warning(
                "The optimizer's scheduler was not found among the handlers, so this run cannot be resumed. Add it to "
                "checkpoint_objects."
            )

    def _lacks_scheduler(self) -> bool:
        is_scheduled = any("initial_lr" in group for group in self.trainer.optimizer.param_groups)
        kinds = SchedulerState | ParamScheduler
        return is_scheduled and not any(isinstance(part, kinds) for part in self._parts.values())

    def _best(self) -> str:
        """Changes whenever an evaluator has a new best score, and so whenever a best model may have been written."""
        engines = [part.engine for part in self._parts.values() if isinstance(part, EngineState)]
        return repr([getattr(engine.state, "best_metric", None) for engine in engines if engine is not self.trainer])

    def _mark_saved(self) -> None:
        self.schedule.mark_saved()
        self._saved_best = self._best()

    def _save(self, finished: bool) -> None:
        trainer = self.trainer
        state = self.trainer.state
        start = time.monotonic()
        own = {name: encode(part.state_dict(), name) for name, part in self._parts.items()}
        ranks = self.world.gather_on_first(own)

        def write() -> None:
            content = {name: encode(part.state_dict(), name) for name, part in self._shared().items()}
            content["network"] = decode(content["network"], CPU)  # a plain state dict, for any tool to read
            content |= {
                "identity": self.identity,
                "seed": trainer.seed,
                "loader_seed": trainer.loader_seed,
                "iteration": state.iteration,
                "epoch": state.epoch,
                "steps_in_epoch": trainer.steps_in_epoch,
                "epoch_length": state.epoch_length,
                "max_epochs": state.max_epochs,
                "finished": finished,
                "skipped_in_a_row": trainer.skipped_in_a_row,
                "has_gradient": [parameter.grad is not None for parameter in trainer.update.parameters()],
                "ranks": ranks,
            }
            self.files.save(content)

        self.world.on_first(write)
        self.schedule.count_save(time.monotonic() - start)
        self._mark_saved()

    def _restore(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        device = self.trainer.state.device
        same_world = len(saved["ranks"]) == self.world.size
        own = saved["ranks"][self.world.rank if same_world else 0]
        work = [(name, part, saved) for name, part in self._shared().items()]
        work += [(name, part, own) for name, part in self._parts.items()]
        for name, part, source in work:
            if name not in source or (isinstance(part, MetricState | UsedGenerators) and not same_world):
                continue
            try:
                part.load_state_dict(decode(source[name], device))
            except (RuntimeError, ValueError, KeyError) as error:
                of_groups = " If a handler added a parameter group, add it before run." if name == "optimizer" else ""
                raise ResumeError(
                    f"The {name} in {self.files.folder} does not fit this run's: {' '.join(str(error).split())[:300]}\n"
                    "Restore the earlier settings, or choose another output_dir (checkpoint_dir in a script)."
                    f"{of_groups}"
                ) from error
        self._follow_schedules(saved["max_epochs"])
        # An optimizer treats a gradient of zero and no gradient differently.
        for parameter, has_gradient in zip(trainer.update.parameters(), saved["has_gradient"], strict=True):
            if has_gradient and not trainer.optim_set_to_none and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        trainer.skipped_in_a_row = saved["skipped_in_a_row"]
        self._mark_saved()

    def _follow_schedules(self, saved_epochs: int) -> None:
        schedules = [part for part in self._parts.values() if isinstance(part, SchedulerState)]
        if saved_epochs != self.trainer.state.max_epochs:
            for schedule in schedules:
                schedule.follow_new_length()
        optimizers = [id(schedule.scheduler.optimizer) for schedule in schedules]
        if any(one.is_replayed and optimizers.count(id(one.scheduler.optimizer)) > 1 for one in schedules):
            raise ResumeError(
                f"The run in {self.files.folder} has several schedulers on one optimizer, and one has other settings "
                "now. Restore those, or start a new run from its weights. Nothing was changed."
            )

    def _check_global_batch(self, saved: dict[str, Any]) -> None:
        loader = self.trainer.data_loader
        before = len(saved["ranks"])
        is_other_world = isinstance(loader, PlainLoader) and before != self.world.size
        if is_other_world and saved["identity"].get("batch_size", loader.batch_size) != loader.batch_size:
            raise ResumeError(
                f"The number of processes of the run in {self.files.folder} was {before}, and is now "
                f"{self.world.size}. A plain DataLoader's batch size counts per process, so the global batch would go "
                f"from {saved['identity']['batch_size']} to {loader.batch_size}. Start as many processes as before. "
                "A run with a KeyedLoader continues on any number. Nothing was changed."
            )

    def _begin(self) -> bool:
        """Load the checkpoint, if there is one. False when nothing is left to do."""
        trainer = self.trainer
        state = self.trainer.state
        self._find_parts()
        saved = self.world.on_first(self.files.load)
        if saved is None:
            return True
        self._check_global_batch(saved)
        if "loader's seed" in self.identity and not trainer.data_loader.has_seed:
            self.identity["loader's seed"] = saved["loader_seed"]  # which it is about to get
        check_identity(saved["identity"], self.identity, self.files.folder)
        done = saved["finished"] and state.max_epochs <= saved["max_epochs"]
        if not done and saved["epoch"] > state.max_epochs:
            raise ResumeError(
                f"The run in {self.files.folder} is in epoch {saved['epoch']}, past max_epochs {state.max_epochs}. "
                "Raise max_epochs, or choose another output_dir (checkpoint_dir in a script)."
            )
        state.epoch_length = saved["epoch_length"]
        trainer.seek(saved["iteration"], saved["epoch"], saved["steps_in_epoch"], saved["seed"], saved["loader_seed"])
        self._restore(saved)
        if done:
            state.epoch = saved["epoch"]
            job_logger.warning(
                "The run in %s is already finished (%d epochs, %d steps): nothing to do. Raise max_epochs to go on.",
                *(self.files.folder, saved["epoch"], saved["iteration"]),
            )
            return False
        if self._lacks_scheduler():
            raise ResumeError(
                f"The run in {self.files.folder} has a scheduler that is not among the handlers. If you took it out, "
                f"put it back. Otherwise bring it to epoch {saved['epoch']}, step {saved['iteration']}, and add it to "
                "checkpoint_objects."
            )
        known = {*saved, *saved["ranks"][0], "loader", *self._changes}  # without a state, these follow from the step
        if new := [name for name in (*self._shared(), *self._parts) if name not in known]:
            job_logger.warning("The checkpoint has no state for %s, which start afresh.", abbreviate(new))
        if len(saved["ranks"]) != self.world.size:
            announce("The number of processes was %d, and is now %d.", len(saved["ranks"]), self.world.size)
        announce("Resuming from step %d (epoch %d) in %s.", saved["iteration"], saved["epoch"], self.files.folder)
        self._pending = saved
        for handler in list(attached(trainer)):  # exec_at_start had its turn in the first process
            if isinstance(handler, ValidationHandler) and trainer.has_event_handler(handler, Events.STARTED):
                trainer.remove_event_handler(handler, Events.STARTED)
        return True

    def _started(self) -> None:
        if self._pending is not None and self.trainer.state.epoch == self._pending["epoch"]:
            self._restore(self._pending)  # it was saved at the end of a run, before the next epoch had started
            self._pending = None

    def _before_batch(self) -> None:
        trainer = self.trainer
        step = self.trainer.state.iteration
        if self._pending is not None:
            self._restore(self._pending)
            self._pending = None
        if step == self.schedule.saved_step or trainer.steps_in_epoch % trainer.accumulation_steps:
            return
        due = self.schedule.is_due() or self._best() != self._saved_best
        exit_code = self.stop.exit_code() if step else 0  # every call makes progress, however short its time limit
        due_anywhere, stop_anywhere = self.world.sum([due, exit_code])
        if due_anywhere or stop_anywhere:
            self._save(finished=False)
        if stop_anywhere:
            self._exit_code = max(self.world.gather(exit_code))
            trainer.should_terminate = "skip_completed"

    def _completed(self) -> None:
        self._save(finished=True)

    @contextlib.contextmanager
    def running(self, continued: bool) -> Iterator[bool]:
        """Hold the folder and checkpoint the run inside. Yields whether there is anything to run.

        Args:
            continued: the engine was only interrupted, and has all its state in memory.
        """
        trainer = self.trainer
        self._exit_code = 0
        with contextlib.ExitStack() as stack:

            def claim() -> None:
                stack.enter_context(locked(self.files.folder))
                remove_partial_files(self.files.folder, exclusive=True)

            self.world.on_first(claim)
            stack.enter_context(self.stop.listening())
            has_work = continued or self._begin()
            stack.enter_context(trainer.add_event_handler(Events.STARTED, self._started))
            stack.enter_context(trainer.add_event_handler(Events.GET_BATCH_STARTED, self._before_batch))
            stack.enter_context(trainer.add_event_handler(Events.COMPLETED, self._completed))
            yield has_work
        if self._exit_code:
            job_logger.warning(
                "Stopped by %s after step %d, which is saved in %s. Run the same command again to continue.",
                *(describe(self._exit_code), trainer.state.iteration, self.files.folder),
            )
            raise Preempted(self._exit_code)
