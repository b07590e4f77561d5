"""Fitting whatever loader an engine is given to the ranks of a job."""

from __future__ import annotations

import logging
import operator
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from monai_ext.data.cases import fingerprint, listed_images
from monai_ext.data.loader import KeyedLoader
from monai_ext.data.sampler import FixedOrder, SamplerOrder, block, draw_batches
from monai_ext.errors import SettingError
from monai_ext.runtime import World

logger = logging.getLogger(__name__)


def _as_keyed(loader: Any, seed: int) -> tuple[KeyedLoader, Any] | None:
    """Rebuild a plain loader, or a list of batches, as a keyed one and its batch sampler. None for a stream."""
    if isinstance(loader, list | tuple):
        return KeyedLoader(loader, seed=seed, collate_fn=operator.itemgetter(0)), range(len(loader))
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    batched = loader.batch_sampler is not None
    batches = loader.batch_sampler if batched else loader.sampler
    if not isinstance(batches, Sized) or not isinstance(loader.dataset, Sized):
        return None
    keyed = KeyedLoader(
        loader.dataset,
        loader.batch_size or getattr(batches, "batch_size", 1),
        seed=seed,
        num_workers=0 if getattr(loader, "use_thread_workers", False) else loader.num_workers,
        collate_fn=loader.collate_fn if batched else _Single(loader.collate_fn),
        persistent_workers=loader.persistent_workers,
        worker_init_fn=loader.worker_init_fn,
        pin_memory=loader.pin_memory,
        prefetch_factor=loader.prefetch_factor,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return keyed, batches


class _Single:
    """The collation of a loader with `batch_size=None`, whose items are batches already."""

    def __init__(self, convert: Any) -> None:
        self.convert = convert

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def _differs_by_rank(dataset: Any, world: World) -> bool:
    """Whether each rank was given its own part of the data, as with `partition_dataset`."""
    if world.size == 1 or len(set(world.gather(fingerprint(dataset)))) == 1:
        return False
    first, *others = world.gather(listed_images(dataset))
    if any(2 * len(first & other) > len(first) for other in others):
        raise SettingError(
            "The ranks list mostly the same cases, but not in the same order or not all the same. "
            "Sort the file list and seed the split, so that every rank has the same data set."
        )
    return True


def _has_rank_sampler(batches: Any) -> bool:
    samplers = (batches, getattr(batches, "sampler", None))
    return any(isinstance(s, DistributedSampler) or getattr(s, "num_replicas", 1) > 1 for s in samplers)


def _picks_differ_by_rank(batches: Any, seed: int, world: World) -> bool:
    """Whether each rank's sampler picks its own cases, as `sampler=range(rank, count, size)` does."""
    if world.size == 1:
        return False
    picked = sorted(index for batch in draw_batches(batches, seed, 0) for index in batch)
    return len(set(world.gather(hash(tuple(picked))))) > 1


def _refuse_stream(loader: Any, world: World, shard_data: bool) -> None:
    if world.size > 1 and shard_data:
        raise SettingError(
            f"A {type(getattr(loader, 'dataset', loader)).__name__} cannot be shared out, so all {world.size} ranks "
            "might read the same data. Use a data set with a length and indexing, or, if each rank's stream is its "
            "own already, pass shard_data=False."
        )


def training_loader(loader: Any, world: World, seed: int, shard_data: bool) -> Any:
    """Return this rank's keyed loader. A plain loader keeps its sampler, and its batch size counts per process."""
    if isinstance(loader, KeyedLoader):
        if shard_data and _differs_by_rank(loader.dataset, world):
            raise SettingError(
                "The ranks hold different data sets, but KeyedLoader shares out the data itself. Give every rank the "
                "whole data set, in the same order (sort file lists, seed the split)."
            )
        bound = loader.bound(world)
        if len(bound):
            bound.share(0)  # refuses a batch that is smaller than the world
        return bound
    converted = _as_keyed(loader, seed)
    if converted is None:
        _refuse_stream(loader, world, shard_data)
        return loader
    keyed, batches = converted
    deal = shard_data and not _has_rank_sampler(batches) and not _differs_by_rank(keyed.dataset, world)
    deal = deal and not _picks_differ_by_rank(batches, seed, world)
    keyed = keyed.bound(world, SamplerOrder(batches, seed, world.size if deal else 1))
    keyed.batch_size *= world.size
    if world.size > 1:
        how = "dealing its batches to the ranks" if deal else "taking it that each rank has its own part of the data"
        logger.info("Plain loader: %s; the global batch is %d.", how, keyed.batch_size)
    if len(set(lengths := world.gather(len(keyed)))) > 1:
        raise SettingError(
            f"The ranks' loaders have {lengths} batches, so some ranks would wait for ever. "
            "Give every rank the whole data set and let the trainer share it out."
        )
    return keyed


def evaluation_loader(loader: Any, world: World, shard_data: bool, limit: int | None) -> Any:
    """Return this rank's part of one pass, with no case repeated. It may be empty.

    Ranks take consecutive runs of whole batches, so the batches are those of a single process, and results gathered
    in rank order stand in data set order. `limit` cuts the pass to that many batches over all ranks.
    """
    has_workers = getattr(loader, "num_workers", 0) > 0  # only ours outlive the signal that asks for a checkpoint
    if isinstance(loader, KeyedLoader):
        keyed, batches = loader, None
    elif (world.size > 1 or has_workers) and (converted := _as_keyed(loader, 0)) is not None:
        keyed, batches = converted
    else:
        _refuse_stream(loader, world, shard_data)
        return loader
    deal = shard_data and not _differs_by_rank(keyed.dataset, world)
    if batches is None or (
        deal and world.size > 1 and _has_rank_sampler(batches)
    ):  # DistributedSampler pads with repeated cases
        count = len(keyed.dataset)
        plan: list[Any] = [range(i, min(i + keyed.batch_size, count)) for i in range(0, count, keyed.batch_size)]
    else:
        plan = draw_batches(batches, keyed.seed, 0)
        deal = deal and not _picks_differ_by_rank(batches, keyed.seed, world)
    plan = plan[:limit]
    if deal:
        plan = [plan[number] for number in block(len(plan), world.rank, world.size)]
    keyed = keyed.bound(world, FixedOrder(plan, keyed.seed))
    keyed.persistent_workers = False  # idle workers would hold whole prefetched volumes
    return keyed
