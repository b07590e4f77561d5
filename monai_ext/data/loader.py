"""The loader whose position is one integer."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sized
from typing import Any

from monai.data import SmartCacheDataset, list_data_collate
from torch.utils.data import IterableDataset

from monai_ext.data.fetch import BatchFetcher, open_batches
from monai_ext.data.fingerprints import blocks_of, describe_case
from monai_ext.data.sampler import Order, RankBatch, StreamOrder
from monai_ext.errors import DataError, SettingError
from monai_ext.runtime import World, current_world
from monai_ext.utils import settings


class KeyedLoader:
    """A loader whose batches, with their augmentations, depend on the seed and the step alone.

    For our trainer the data is an endless stream of shuffled passes, cut into full batches. Every draw for a sample
    (MONAI's random transforms; the torch, NumPy and `random` globals) is keyed by its position in the stream, so
    neither the number of workers nor of processes changes a global batch.

    Iterating gives the next pass, with each case once, so that its last batch may be short. If that has fewer cases
    than there are processes, it is filled up from the next pass. `SupervisedEvaluatorMGPU` reads each case once, in
    order, `batch_size` at a time in each process, with draws keyed by the case.

    Args:
        dataset: anything with a length and integer indexing.
        batch_size: samples per step, over all processes. If it does not divide, the first ranks take one more.
        shuffle: draw a new order for each pass.
        seed: the key of the order and of all draws. By default our trainer's, and elsewhere 0.
        num_workers: loading processes for each rank.
        collate_fn: MONAI's `list_data_collate` by default.
        persistent_workers: keep the workers, and their prefetching, from one pass to the next. Turn it off for a
            data set that changes between epochs. For `SmartCacheDataset` it is always off.
        worker_init_fn: called in each worker; it need not seed anything.
        drop_last: iterating gives no short batch, but the full ones that our trainer gets. No case is dropped.
        loader_kwargs: `pin_memory`, `prefetch_factor`, `timeout` or `multiprocessing_context`, as in torch.

    Attributes:
        step: the number of batches handed out so far, which is all of the loader's state. Set it to seek.
        waited: the seconds that it took to get the latest batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        persistent_workers: bool = True,
        worker_init_fn: Callable[[int], None] | None = None,
        drop_last: bool = False,
        **loader_kwargs: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise SettingError(
                f"KeyedLoader needs a data set with a length and indexing, got {type(dataset).__name__}."
            )
        if unknown := set(loader_kwargs) - {"pin_memory", "prefetch_factor", "timeout", "multiprocessing_context"}:
            raise SettingError(
                f"KeyedLoader orders and shards the data itself and takes no {', '.join(sorted(unknown))}. "
                "Remove that, or give the trainer a plain DataLoader."
            )
        self.dataset = dataset
        self.batch_size = settings.integer("batch_size", batch_size)
        self.has_seed = seed is not None
        self.seed = settings.integer("seed", seed, 0) if self.has_seed else 0
        self.shuffle = settings.flag("shuffle", shuffle)
        self.num_workers = settings.integer("num_workers", num_workers, 0)
        self.collate_fn = collate_fn or list_data_collate
        self.persistent_workers = persistent_workers and not isinstance(dataset, SmartCacheDataset)
        self.worker_init_fn = worker_init_fn
        self.loader_kwargs = loader_kwargs
        self.order: Order = self._stream_order(ends_passes=not settings.flag("drop_last", drop_last))
        self.step = 0
        self.waited = 0.0
        self._world: World | None = None
        self._stream: Iterator[Any] | None = None
        self._stream_step = 0

    def __repr__(self) -> str:
        return f"KeyedLoader({len(self.dataset)} items, batch_size={self.batch_size}, seed={self.seed})"

    def __len__(self) -> int:
        return len(self.order)

    def _stream_order(self, ends_passes: bool) -> StreamOrder:
        blocks = blocks_of(self.dataset)
        return StreamOrder(len(self.dataset), self.batch_size, self.seed, self.shuffle, blocks, ends_passes)

    def bound(self, world: World, order: Order | None = None, seed: int | None = None) -> KeyedLoader:
        """A copy at step 0 that serves one rank of `world`, in full batches or in another `order`.

        It takes the `seed` if it has none of its own.
        """
        loader = copy.copy(self)
        loader.step = 0
        loader._stream = None
        loader._world = world
        if seed is not None and not self.has_seed:
            loader.seed = seed
        loader.order = loader._stream_order(ends_passes=False) if order is None else order
        return loader

    def share(self, step: int) -> RankBatch:
        """This rank's part of a step. Steps count from 0 here; the trainer's iteration is one more."""
        world = self._world or current_world()
        return self.order.share(step, world.rank, world.size)

    def cases(self, step: int) -> list[str]:
        """The names and files of this rank's samples in a step."""
        return [describe_case(self.dataset, index) for index in self.share(step).indices]

    def batch_at(self, step: int) -> Any:
        """Rebuild this rank's batch of any step, augmentations included, without moving the loader."""
        return next(self.batches_from(step))

    def batches_from(self, step: int) -> Iterator[Any]:
        """`batch_at` for this step and all later ones, at the cost that they have in training without workers."""
        fetcher = self._fetcher()
        return (self._checked(fetcher[self.share(number)]) for number in itertools.count(step))

    def _fetcher(self) -> BatchFetcher:
        return BatchFetcher(self.dataset, self.collate_fn)

    def _checked(self, batch: Any) -> Any:
        if isinstance(batch, DataError):
            self.close()
            raise batch
        return batch

    def _open(self, end: int) -> Iterator[Any]:
        world = self._world or current_world()
        order = self.order
        steps = itertools.count(self.step) if self.persistent_workers else range(self.step, end)
        shares = (order.share(step, world.rank, world.size) for step in steps)
        return iter(open_batches(self._fetcher(), shares, self.num_workers, self.worker_init_fn, self.loader_kwargs))

    def __iter__(self) -> Iterator[Any]:
        if len(self) == 0:
            return
        end = (self.step // len(self) + 1) * len(self)
        while self.step < end:
            start = time.perf_counter()
            if self._stream is None or self._stream_step != self.step:
                self._stream = self._open(end)
            batch = self._checked(next(self._stream))
            self.waited = time.perf_counter() - start
            self._stream_step = self.step = self.step + 1
            if self.step == end and not self.persistent_workers:
                self.close()
            yield batch

    def close(self) -> None:
        """Stop the workers. Iterating starts them again, at the same step."""
        self._stream = None
