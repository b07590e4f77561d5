"""Loading one batch from its keys, the same way in a worker and in the main process."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from monai_ext.data.fingerprints import describe_case
from monai_ext.data.sampler import RankBatch
from monai_ext.data.workers import follow_trainer, signals_held
from monai_ext.errors import DataError, causes, find_ours
from monai_ext.seeding import Reseeder, derive_seed, preserved_globals, seed_globals


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """Use one thread, as workers do: sums come out differently in the last bit with more."""
    threads = torch.get_num_threads()
    with preserved_globals():
        if threads > 1:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)


def _explain(error: Exception, what: str) -> DataError:
    root = list(causes(error))[-1]
    if ours := find_ours(error):
        reason = str(ours)
    else:
        frame = traceback.extract_tb(root.__traceback__)[-1]
        reason = f"{type(root).__name__}: {root} (raised at {frame.filename}:{frame.lineno})"
    explained = DataError(f"Cannot load {what}: {reason}")
    explained.__cause__ = error
    return explained


def _has_getitems(dataset: Any) -> bool:
    """Whether the data set loads a batch in a way of its own. A `Subset`'s way is that of the data set inside."""
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return _has_getitems(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


class BatchFetcher(torch.utils.data.Dataset):
    """Maps a `RankBatch` to a collated batch, seeding every random source before each sample.

    It sits outside the user's data set, so that the seeds reach transforms behind a cache and in persistent workers.
    A failure is returned, not raised: torch would bury its message in the text of a worker's traceback.

    Args:
        dataset: the user's.
        collate_fn: turns samples into a batch.
        like: a plain loader. As there, items may be batches already, and the data set's `__getitems__` is used.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], like: DataLoader | None = None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self._reseed = Reseeder([dataset, collate_fn])
        self._items_are_batches = like is not None and like.batch_sampler is None
        self._loads_together = like is not None and not self._items_are_batches and _has_getitems(dataset)

    def _load(self, load: Callable[[Any], Any], key: Any, seed: int) -> Any:
        seed_globals(seed)
        self._reseed(seed)
        return load(key)

    def __getitem__(self, share: RankBatch) -> Any:
        samples = []
        suspects = share.indices
        with _like_a_worker():
            try:
                if self._loads_together:
                    samples = self._load(self.dataset.__getitems__, share.indices, derive_seed(*share.seeds))
                else:
                    for index, seed in zip(share.indices, share.seeds, strict=True):
                        suspects = [index]
                        samples.append(self._load(self.dataset.__getitem__, index, seed))
                suspects = share.indices
                return self.collate_fn(samples[0] if self._items_are_batches else samples)
            except Exception as error:
                names = ", ".join(describe_case(self.dataset, index) for index in suspects)
                return _explain(error, f"a batch of {names}" if suspects is share.indices else names)


def unchanged(batch: Any) -> Any:
    return batch


class _SignalProofLoader(DataLoader):
    def __iter__(self) -> Any:
        with signals_held(self.multiprocessing_context) if self.num_workers else contextlib.nullcontext():
            return super().__iter__()


def start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Tie a worker to its trainer, then run the user's `worker_init_fn`."""
    follow_trainer()
    if user_init is not None:
        info = torch.utils.data.get_worker_info()
        assert info is not None and isinstance(info.dataset, BatchFetcher)
        object.__setattr__(info, "dataset", info.dataset.dataset)  # what the user's function expects to find
        user_init(worker_id)


def open_batches(
    fetcher: BatchFetcher,
    shares: Iterable[RankBatch],
    num_workers: int,
    worker_init_fn: Callable[[int], None] | None,
    options: Mapping[str, Any],
) -> Iterable[Any]:
    """The batch of each share, or its `DataError`. `options` are for torch's `DataLoader`."""
    if not num_workers and not options.get("pin_memory"):
        return map(fetcher.__getitem__, shares)
    return _SignalProofLoader(
        fetcher,
        batch_size=None,
        sampler=shares,
        num_workers=num_workers,
        collate_fn=unchanged,
        worker_init_fn=functools.partial(start_worker, worker_init_fn),
        generator=torch.Generator(),  # or torch draws the workers' seed from the global generator
        **(options if num_workers else {"pin_memory": options["pin_memory"]}),
    )
