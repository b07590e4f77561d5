"""A user's plain loader, made to serve one rank and to continue where it was."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from monai.data import ThreadDataLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from monai_ext.data.fetch import BatchFetcher, open_batches, unchanged
from monai_ext.data.fingerprints import fingerprint
from monai_ext.data.loader import KeyedLoader
from monai_ext.data.own_iteration import END, OwnIteration, has_own_iteration
from monai_ext.data.sampler import FixedOrder, RankBatch, deal, draw_batches, samplers_of
from monai_ext.errors import SettingError
from monai_ext.runtime import World
from monai_ext.seeding import derive_seed, find_randomizables
from monai_ext.utils.logs import job_logger

_REMEMBERED_STEPS = 4096

logger = logging.getLogger(__name__)


def can_rebuild(loader: Any) -> bool:
    """Whether this is a list of batches or a `DataLoader` that knows its length, and not a stream."""
    if not isinstance(loader, DataLoader):
        return isinstance(loader, list | tuple)
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    has_lengths = isinstance(batches, Sized) and isinstance(loader.dataset, Sized)
    return has_lengths and not isinstance(loader.dataset, IterableDataset)


@dataclasses.dataclass
class Position:
    """Where a run stands in its plain loaders. Passes need not line up with epochs, or be equally long.

    Attributes:
        number: of the pass, from 0.
        place: how many of its batches have been handed out.
        sampler_epoch: what the sampler's `set_epoch` had been given when the pass was drawn.
        order: a digest of the pass.
        outline: a digest of the loader as it was saved, until a resumed run has compared it.
        epoch_is_pass: `set_epoch` gets the pass's number, as in checkpoints that hold no position.
        is_restored: the next iterator continues this pass, instead of beginning another.
    """

    number: int = 0
    place: int = 0
    sampler_epoch: int | None = None
    order: int | None = None
    outline: str | None = None
    epoch_is_pass: bool = False
    is_restored: bool = False

    def end_pass(self) -> None:
        if self.place:
            self.number = self.number + 1
            self.place = 0


class PlainLoader(KeyedLoader):
    """Gives the batches of a `DataLoader` or a list as MONAI's engines would see them, but with keyed draws.

    Each pass is drawn from the loader as it is then. Attributes that this class lacks are the loader's.

    Args:
        given: the user's loader.
        world: the ranks.
        seed: the key of the order and of all draws.
        position: shared by the loaders that follow each other in a run.

    Attributes:
        ways: the number of ranks to which batches are dealt; 1 when each rank's are its own already.
    """

    keeps_workers = True

    def __init__(self, given: Any, world: World, seed: int, position: Position | None = None) -> None:
        source = given if isinstance(given, DataLoader) else DataLoader(given, batch_size=None, collate_fn=unchanged)
        vars(self).update(source=source, given=given, seed=seed, position=position or Position(), _world=world)
        vars(self)["batch_size"] = (source.batch_size or getattr(self.batches, "batch_size", 1)) * world.size
        self.step = 0
        self.waited = 0.0
        self.ways = 1
        self._handed: dict[int, RankBatch] = {}
        self._orders: dict[int, int] = {}
        self._is_regular = True
        self._may_mention_epoch = True
        self._workers: tuple[list[RankBatch], Iterable[Any]] | None = None

    def __getattr__(self, name: str) -> Any:
        if "source" not in vars(self):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_the_loaders = name not in vars(self) and name in vars(self.source) and name not in ("step", "waited", "ways")
        if is_the_loaders:
            setattr(self.source, name, value)
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        """The length that the loader states, which a subclass may change, scaled to this rank's part."""
        return -(-len(self.given) * self.dealt // max(1, len(self.batches)))

    @property
    def dealt(self) -> int:
        """How many of the sampler's batches this rank gets in a pass."""
        return -(-len(self.batches) // self.ways)

    @property
    def batches(self) -> Any:
        """The sampler that gives each batch's keys, or each item's key if items are batches already."""
        return self.source.sampler if self.source.batch_sampler is None else self.source.batch_sampler

    def _has_thread_workers(self) -> bool:
        worker = getattr(self.source.multiprocessing_context, "Process", None)
        return worker is not None and issubclass(worker, threading.Thread)

    def mention_threads(self) -> None:
        """Warn if the loader would have loaded in threads."""
        source = self.source
        if self._has_thread_workers() or (isinstance(source, ThreadDataLoader) and not source.num_workers):
            job_logger.warning(
                "%s's threads would share the training step's random generators, so batches are loaded between the "
                "steps. To load meanwhile, give it num_workers, without use_thread_workers.",
                type(source).__name__,
            )

    def start_epoch(self, epoch: int) -> None:
        """Do as MONAI's engines do before any handler, but also inside a batch sampler."""
        for sampler in self._distributed_samplers():
            sampler.set_epoch(epoch)

    def _distributed_samplers(self) -> list[DistributedSampler]:
        return [sampler for sampler in samplers_of(self.batches) if isinstance(sampler, DistributedSampler)]

    def _epoch_samplers(self) -> list[Any]:
        return [sampler for sampler in samplers_of(self.batches) if hasattr(sampler, "set_epoch")]

    def sampler_epoch(self) -> int | None:
        """What `set_epoch` was last given, or the sampler has counted up to by itself."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self._epoch_samplers())
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def restore_sampler_epoch(self, epoch: int) -> None:
        for sampler in self._epoch_samplers():
            sampler.set_epoch(epoch)

    def outline(self) -> str:
        """A digest of what a handler is likely to change: sizes, the samplers' settings and the random transforms."""
        settings = [
            value
            for sampler in samplers_of(self.batches)
            for name, value in getattr(sampler, "__dict__", {}).items()
            if not (name == "epoch" and hasattr(sampler, "set_epoch")) and value is not self.dataset
            if isinstance(value, int | float | Sequence | np.ndarray | torch.Tensor)
        ]
        transforms = [type(transform).__name__ for transform in find_randomizables(self.dataset)]
        return fingerprint([len(self.dataset), len(self), settings, transforms])

    def draw(self, number: int, epoch: int | None = None, turn: int = 0) -> list[list[Any]]:
        """The keys of each batch of a pass, over all ranks that it is dealt to. See `draw_batches`."""
        drawn = draw_batches(self.batches, self.seed, (number, turn) if turn else (number,), epoch)
        if self.source.batch_sampler is None:
            return [[key] for key in drawn]
        return [keys.tolist() if hasattr(keys, "tolist") else list(keys) for keys in drawn]

    def _shares(self, drawn: list[list[Any]], first: int) -> list[RankBatch]:
        assert self._world is not None
        return deal(drawn, self.seed, first, self._world.rank, self.ways)

    def _begin_pass(self, first: int) -> list[RankBatch]:
        position = self.position
        samplers = self._epoch_samplers()
        if position.epoch_is_pass:
            position.sampler_epoch = position.number + 1
        elif not position.place:
            position.sampler_epoch = self.sampler_epoch()
        drawn = self.draw(position.number, position.sampler_epoch if position.place or position.epoch_is_pass else None)
        order = derive_seed(repr(drawn))
        is_another_pass = position.place and position.order not in (None, order)
        if position.is_restored and (is_another_pass or position.outline not in (None, self.outline())):
            logger.warning(
                "The loader is not as it was at the checkpoint, so this resume may not be exact. Either its sampler "
                "has a generator or other state of its own, or a handler has changed it. Put what holds that state "
                "into checkpoint_objects, or change the loader at EPOCH_STARTED, going by state.epoch."
            )
        if samplers and order == self._orders.get(position.number - 1):
            self._mention_same_order(samplers[0])
        position.order = order
        position.outline = None
        position.is_restored = False
        self._orders[position.number] = order
        self._is_regular &= first == position.number * self.dealt
        return self._shares(drawn, first)

    def _mention_same_order(self, sampler: Any) -> None:
        if self._distributed_samplers() or not self._may_mention_epoch or not getattr(sampler, "shuffle", True):
            return
        self._may_mention_epoch = False
        job_logger.warning(
            "%s gave the same order twice. As in MONAI, set_epoch is called only on a DistributedSampler. To shuffle "
            "anew, call it in an EPOCH_STARTED handler.",
            type(sampler).__name__,
        )

    def _fetcher(self) -> BatchFetcher:
        return BatchFetcher(self.dataset, self.collate_fn, like=self.source)

    def _load(self, shares: list[RankBatch]) -> Iterator[Any]:
        source = self.source
        if self._workers is None:
            workers = 0 if self._has_thread_workers() else source.num_workers
            names = ("pin_memory", "prefetch_factor", "timeout", "multiprocessing_context", "persistent_workers")
            options = {name: getattr(source, name) for name in names}
            queue: list[RankBatch] = []
            self._workers = queue, open_batches(self._fetcher(), queue, workers, source.worker_init_fn, options)
        queue, batches = self._workers
        queue[:] = shares
        if not (source.persistent_workers and self.keeps_workers):
            self.close()
        return map(self._checked, iter(batches))

    def _stock_pass(self, shares: list[RankBatch], place: int) -> Iterator[tuple[Any, RankBatch, bool]]:
        """From `place` on: each batch, its share, and whether it is the last."""
        repeats = self.source.repeats if isinstance(self.source, ThreadDataLoader) else 1
        for number, batch in enumerate(self._load(shares[place // repeats :]), start=place // repeats):
            for turn in range(max(place, number * repeats), (number + 1) * repeats):
                yield batch, shares[number], turn + 1 == len(shares) * repeats

    def _own_pass(self, shares: list[RankBatch], place: int) -> Iterator[tuple[Any, RankBatch, bool]]:
        """Like `_stock_pass`, through the loader's own `__iter__`, which can reach `place` only from its start."""
        number = self.position.number
        first = self.step - place
        turns = itertools.count()
        name = type(self.given).__name__
        repeats = getattr(self.given, "repeats", 1)
        assert self._world is not None
        rank = self._world.rank

        def open_pass() -> Iterator[Any]:
            turn = next(turns)  # an endless loader opens one pass after another
            more = self._shares(self.draw(number, turn=turn), first + len(shares)) if turn else []
            shares.extend(more)
            return self._load(more if turn else shares)

        if place:
            job_logger.warning("%s has an __iter__ of its own, so its first %d batches are made again.", name, place)
        with contextlib.closing(OwnIteration(self.given, open_pass)) as own:
            taking = (own.take(derive_seed(self.seed, "iteration", number, rank, n)) for n in itertools.count())
            ahead: list[Any] = []
            for turn in itertools.count():
                batch = ahead.pop() if ahead else next(taking)
                if batch is END:
                    return
                if not own.taken and self.ways > 1:
                    raise SettingError(
                        f"{name}.__iter__ does not use DataLoader's, so its batches cannot be dealt to the ranks. "
                        "Build it on super().__iter__(), or give each rank its own data and pass shard_data=False."
                    )
                share = shares[min(turn // repeats, (own.taken or len(shares)) - 1)]
                if own.taken == len(shares) or (not own.taken and turn + 1 >= len(shares)):
                    ahead.append(next(taking))  # to learn whether the pass is over, which spares a resume from it
                if turn >= place:
                    yield batch, share, bool(ahead) and ahead[0] is END

    def _pass(self) -> Iterator[Any]:
        start = time.perf_counter()
        position = self.position
        number = position.number
        place = position.place
        shares = self._begin_pass(self.step - place)
        walk = self._own_pass if has_own_iteration(self.given) else self._stock_pass
        for batch, share, is_last in walk(shares, place):
            self._handed[self.step] = share
            self._handed.pop(self.step - _REMEMBERED_STEPS, None)
            self.step = self.step + 1
            place = place + 1
            position.number = number
            position.place = place
            if is_last:
                position.end_pass()
            self.waited = time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def next_pass(self) -> Iterator[Any]:
        """The engine's iterator, which alone moves the run's position."""
        if not self.position.is_restored:
            self.position.end_pass()
        return self._pass()

    def __iter__(self) -> Iterator[Any]:
        """A look at the next pass, as a handler may take."""
        look = object.__new__(PlainLoader)
        position = dataclasses.replace(self.position, is_restored=False)
        vars(look).update(vars(self), position=position, _handed={}, _orders={}, _workers=None)
        return look.next_pass()

    def share(self, step: int) -> RankBatch:
        if step in self._handed:
            return self._handed[step]
        number, place = divmod(step, self.dealt)
        is_told_epoch = self.position.epoch_is_pass or self._distributed_samplers()
        drawn = self.draw(number, number + 1 if is_told_epoch else self.sampler_epoch())
        if not self._is_regular or self._orders.get(number) not in (None, derive_seed(repr(drawn))):
            raise SettingError(f"The loader has changed during the run, so step {step + 1} cannot be rebuilt.")
        return self._shares(drawn, step - place)[place]

    def batch_at(self, step: int) -> Any:
        if has_own_iteration(self.given):
            raise SettingError(f"{type(self.given).__name__} has an __iter__ of its own, so no batch can be rebuilt.")
        return super().batch_at(step)

    def close(self) -> None:
        """Let go of persistent workers. A pass that is under way keeps its own."""
        self._workers = None


class PlainEvaluationLoader(PlainLoader):
    """One pass over the batches in `order`, with draws keyed by the case."""

    order: FixedOrder
    keeps_workers = False  # idle ones would hold whole prefetched volumes

    @property
    def dealt(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Any]:
        return self.next_pass()

    def _begin_pass(self, first: int) -> list[RankBatch]:
        self.position.number = 0
        return [self.order.share(step, 0, 1) for step in range(self.dealt)]

    def share(self, step: int) -> RankBatch:
        return self._handed.get(step) or self.order.share(step, 0, 1)
