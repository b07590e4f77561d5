"""Finding what is attached to an engine and has state, stock MONAI and Ignite handlers included."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import ignite.distributed as idist
from ignite.base import Serializable
from ignite.engine import Engine
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Metric
from monai.metrics import Cumulative
from monai.transforms import Randomizable
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.plain import PlainLoader
from monai_ext.engines.changes import ChangedNumbers, Changes, FrozenParameters, UsedGenerators
from monai_ext.engines.checkpoint import encode
from monai_ext.engines.scheduler_state import SchedulerState
from monai_ext.errors import ResumeError
from monai_ext.seeding import find_randomizables
from monai_ext.utils.weights import unwrap

_HELD_TYPES = (LRScheduler, Serializable, nn.Module)  # Serializable covers engines, Checkpoint and EarlyStopping


def _has_state(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict") and not inspect.isclass(item)


def attached(engine: Engine) -> Iterator[Any]:
    """The objects behind an engine's event handlers, and the arguments that they were registered with."""
    for name in sorted(engine._event_handlers, key=str):
        for function, args, kwargs in engine._event_handlers[name]:
            function = inspect.unwrap(function)
            if isinstance(function, functools.partial):
                args = (*args, *function.args, *function.keywords.values())
                function = function.func
            yield getattr(function, "__self__", function)
            yield from (item for item in (*args, *kwargs.values()) if isinstance(item, LRScheduler | Engine))


def _used_by(function: Any) -> list[Any]:
    """The values of the outer variables that a function names."""
    try:
        used = inspect.getclosurevars(function)
    except (ValueError, TypeError):  # a variable has no value yet, or this is no function of Python's
        return []
    return [item for _, item in sorted({**used.globals, **used.nonlocals}.items())]


def _held(owner: Any) -> list[Any]:
    """The stateful things that a handler refers to."""
    if inspect.isfunction(owner):
        return [item for item in _used_by(owner) if isinstance(item, LRScheduler | Engine | nn.Module)]
    return [item for item in getattr(owner, "__dict__", {}).values() if isinstance(item, _HELD_TYPES)]


class EngineState:
    """An engine's best score and latest metrics."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = self.engine.state
        metrics = {}
        for name, value in state.metrics.items():
            with contextlib.suppress(ResumeError):  # a metric may be any object, and is computed again anyway
                encode(value, name)
                metrics[name] = value
        keys = ["best_metric", "best_metric_epoch", *self.engine.state_dict_user_keys]
        return {"metrics": metrics, **{key: getattr(state, key) for key in keys if hasattr(state, key)}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for key, value in saved.items():
            setattr(self.engine.state, key, value)


class MetricState:
    """What a metric has gathered on this rank so far. Ignite's own `state_dict` is a collective."""

    def __init__(self, metric: Metric) -> None:
        inner = vars(metric).get("metric_fn")  # getattr finds every name on an Ignite metric
        self.owner = inner if isinstance(inner, Cumulative) else metric
        keys = ("_buffers",) if isinstance(inner, Cumulative) else getattr(metric, "_state_dict_all_req_keys", ())
        self.keys = [key for key in keys if not isinstance(vars(self.owner).get(key), Metric)]

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self.owner, key) for key in self.keys if key in vars(self.owner)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for key, value in saved.items():
            setattr(self.owner, key, value)


class LoaderState:
    """Where the trainer stands in a plain loader. A `KeyedLoader` needs only the step."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        loader = self.trainer.state.dataloader
        if not isinstance(loader, PlainLoader):
            return {}
        is_epoch_over = trainer.steps_in_epoch == trainer.state.epoch_length  # the next one may change the loader
        return {
            "position": {
                **dataclasses.asdict(trainer.position),
                "outline": None if is_epoch_over else loader.outline(),
            },
            "sampler_epoch": loader.sampler_epoch(),
            "ranks": trainer.world.size,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        loader = trainer.data_loader if trainer.state.dataloader is None else trainer.state.dataloader
        vars(trainer.position).update(saved.get("position", {}), is_restored=bool(saved))
        if saved.get("ranks") != trainer.world.size:  # then the batches are rightly cut in another way
            trainer.position.order = trainer.position.outline = None
        if saved.get("sampler_epoch") is not None and isinstance(loader, PlainLoader):
            loader.restore_sampler_epoch(saved["sampler_epoch"])


def _make_safe(checkpoint: Checkpoint) -> None:
    """Make a stock saver write atomically, never delete a file that it is about to replace, and bear a replay."""
    saver = checkpoint.save_handler
    if not isinstance(saver, DiskSaver):
        return

    def remove(filename: str) -> None:
        if getattr(saver, "filename", None) is None and idist.get_rank() == saver.save_on_rank:
            (saver.dirname / filename).unlink(missing_ok=True)

    saver._atomic = True
    vars(saver)["remove"] = remove


def find_parts(trainer: Engine, also: Iterable[Any], known: Sequence[Any]) -> dict[str, Any]:
    """Name everything stateful that hangs on the trainer or on the engines that it runs.

    Names are a class and a count, so that adding a handler of another kind does not shift them.

    Args:
        trainer: where the search starts.
        also: further objects to look at.
        known: objects that are saved separately.
    """
    parts: dict[str, Any] = {}
    seen = {id(item) for item in known}
    of_functions: list[nn.Module] = []
    counts = Counter[str]()

    def visit(item: Any, engine: Engine) -> None:
        if isinstance(item, nn.Module):  # a loss keeps its name in a checkpoint when it is wrapped
            item = getattr(item, "inner_loss", item)
        item = unwrap(item) if isinstance(item, nn.Module) else item
        if id(item) in seen or (isinstance(item, Metric) and engine is not trainer):
            return
        seen.add(id(item))
        if isinstance(item, Checkpoint):
            _make_safe(item)
        if not _has_state(item):
            for held in _held(item):
                if inspect.isfunction(item) and isinstance(held, nn.Module):
                    of_functions.append(held)
                else:
                    visit(held, engine)
            return
        kind = "Trainer" if item is trainer else "Evaluator" if isinstance(item, Engine) else type(item).__name__
        name = f"{kind}.{counts[kind]}"
        counts[kind] += 1
        if isinstance(item, Engine):
            parts[name] = EngineState(item)
            for owner in attached(item):
                visit(owner, item)
        else:
            adapter: Any = MetricState if isinstance(item, Metric) else SchedulerState
            parts[name] = adapter(item) if isinstance(item, Metric | LRScheduler) else item
            for held in _held(item):
                if isinstance(held, Engine):
                    visit(held, engine)

    for start in (trainer, *also):
        visit(start, trainer)
    # These come last, so that they take no name that a stored run has given to another part.
    saved = [item for item in (*known, *parts.values()) if isinstance(item, nn.Module)]
    seen |= {id(layer) for network in saved for layer in network.modules()}
    for module in of_functions:
        visit(module, trainer)
    return parts


def _unkeyed_transforms(trainer: Any, engines: Iterable[Engine]) -> list[Randomizable]:
    """The random ones in a `prepare_batch`, an `iteration_update`, or an evaluator's plain loader."""
    functions = [trainer.own_update]
    datasets = []
    for engine in engines:
        functions.append(getattr(engine, "prepare_batch", None))
        loader = getattr(engine, "data_loader", None)
        if not isinstance(loader, KeyedLoader):
            datasets.append(getattr(loader, "dataset", None))
    used = [item for function in functions for item in _used_by(function) if isinstance(item, Randomizable)]
    return find_randomizables([functions, used, datasets])


def find_changes(trainer: Any, parts: Mapping[str, Any]) -> dict[str, Changes]:
    """Begin to watch what may change in the trainer and in the engines among its `parts`."""
    learners = [trainer, *trainer.companions]
    networks = [trainer.module, *(companion.network for companion in trainer.companions)]
    losses = [learner.loss_function for learner in learners if isinstance(learner.loss_function, nn.Module)]
    layers = [layer for network in networks for layer in network.modules()]
    loader = trainer.data_loader
    is_copied = getattr(loader, "num_workers", 0) and getattr(loader, "persistent_workers", False)
    dataset = None if is_copied else getattr(loader, "dataset", None)  # lasting workers never see a handler's change
    transforms = find_randomizables([dataset, trainer.batch_transforms.transforms])
    engines = [part.engine for part in parts.values() if isinstance(part, EngineState)]
    return {
        "trainable": FrozenParameters(networks),
        "numbers": ChangedNumbers([part for loss in losses for part in loss.modules()], [*layers, *transforms]),
        "generators": UsedGenerators(_unkeyed_transforms(trainer, engines)),
    }
