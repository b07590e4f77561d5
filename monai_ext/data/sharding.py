"""Fitting whatever loader an engine is given to the ranks of a job."""

from __future__ import annotations

import logging
from typing import Any

from monai.data import CacheDataset, Dataset
from torch.utils.data import DistributedSampler, Subset

from monai_ext.data.fingerprints import fingerprint, listed_images, listed_indices
from monai_ext.data.loader import KeyedLoader
from monai_ext.data.plain import PlainEvaluationLoader, PlainLoader, Position, can_rebuild
from monai_ext.data.sampler import FixedOrder, block, samplers_of
from monai_ext.errors import SettingError
from monai_ext.runtime import World
from monai_ext.seeding import derive_seed
from monai_ext.utils.launcher import local_size
from monai_ext.utils.logs import announce

logger = logging.getLogger(__name__)


def _refuse_overlap(listed: set[Any], world: World) -> None:
    """Stop if the ranks have most of what is `listed` in common. Their parts of a data set would have little."""
    first, *others = world.gather(listed)
    if any(2 * len(first & other) > len(first) for other in others):
        raise SettingError(
            "The ranks list mostly the same cases, but not in the same order or not all the same. Sort the file list "
            "and seed the split, so that every rank has the same data set. If that is meant, pass shard_data=False."
        )


def _differs_by_rank(dataset: Any, world: World) -> bool:
    """Whether each rank was given its own part of the data, as with `partition_dataset`."""
    if world.size == 1 or len(set(world.gather(fingerprint(dataset)))) == 1:
        return False
    while isinstance(dataset, Dataset) and isinstance(dataset.data, Dataset | Subset):
        dataset = dataset.data
    if not all(world.gather(isinstance(dataset, Subset))):
        _refuse_overlap(listed_images(dataset), world)
    elif not _differs_by_rank(dataset.dataset, world):
        _refuse_overlap(set(map(int, dataset.indices)), world)
    return True


def _has_rank_sampler(batches: Any) -> bool:
    return any(isinstance(s, DistributedSampler) or getattr(s, "num_replicas", 1) > 1 for s in samplers_of(batches))


def _picks_differ_by_rank(plain: PlainLoader, world: World) -> bool:
    """Whether each rank's sampler picks its own cases, as `sampler=range(rank, count, size)` does."""
    if world.size == 1:
        return False
    picked = sorted(repr(key) for batch in plain.draw(0, plain.sampler_epoch()) for key in batch)
    if len(set(world.gather(derive_seed(*picked)))) == 1:
        return False
    _refuse_overlap(set(listed_indices(samplers_of(plain.batches))), world)
    return True


def _refuse_stream(loader: Any, world: World, shard_data: bool) -> None:
    if world.size > 1 and shard_data:
        raise SettingError(
            f"This {type(loader).__name__} cannot be shared out, so all {world.size} ranks might read the same data. "
            "That needs a DataLoader itself, with no wrapper, whose sampler has a length and whose data set has a "
            "length and indexing. If each rank's data is its own already, pass shard_data=False."
        )


def _mention_copies_of_cache(dataset: Any) -> None:
    if local_size() > 1 and isinstance(dataset, CacheDataset) and dataset.cache_num:
        logger.info(
            "Each of this node's %d ranks holds a CacheDataset of its own. To hold the cases once, use "
            "monai_ext.data.share_cache with a PersistentDataset.",
            local_size(),
        )


def _keyed_for_training(loader: KeyedLoader, world: World, seed: int, shard_data: bool) -> KeyedLoader:
    if shard_data and _differs_by_rank(loader.dataset, world):
        raise SettingError(
            "The ranks hold different data sets, but KeyedLoader shares out the data itself. Give every rank the "
            "whole data set, in the same order (sort file lists, seed the split)."
        )
    bound = loader.bound(world, seed=seed)
    if len(bound):
        bound.share(0)  # refuses a batch that is smaller than the world
    _mention_copies_of_cache(loader.dataset)
    return bound


def training_loader(
    loader: Any, world: World, seed: int, shard_data: bool, position: Position | None = None, is_first: bool = True
) -> Any:
    """Return this rank's keyed loader. A plain loader keeps its sampler, and its batch size counts per process.

    What becomes of a plain loader is said only if it `is_first` in its run.
    """
    loader = loader.given if isinstance(loader, PlainLoader) else loader
    if isinstance(loader, KeyedLoader):
        return _keyed_for_training(loader, world, seed, shard_data)
    if not can_rebuild(loader):
        _refuse_stream(loader, world, shard_data)
        return loader
    plain = PlainLoader(loader, world, seed, position)
    if is_first:
        plain.mention_threads()
    say = announce if is_first else logger.debug
    say("Shuffling and augmentation follow from seed %d and the step. MONAI's trainer would draw others.", seed)
    is_shared_out = not shard_data or _has_rank_sampler(plain.batches) or _differs_by_rank(plain.dataset, world)
    if world.size > 1 and (is_shared_out or _picks_differ_by_rank(plain, world)):
        say("Each rank is taken to have its own part of the data; the global batch is %d.", plain.batch_size)
    elif world.size > 1:
        plain.ways = world.size
        say(
            "The loader's %d batches are dealt to the ranks, so a pass has %d steps, and the global batch is %d. "
            "With a KeyedLoader, neither depends on the number of ranks.",
            *(len(plain.batches), len(plain), plain.batch_size),
        )
        _mention_copies_of_cache(plain.dataset)
    if len(set(lengths := world.gather(len(plain)))) > 1:
        raise SettingError(
            f"The ranks' loaders have {lengths} batches, so some ranks would wait for ever. "
            "Give every rank the whole data set and let the trainer share it out."
        )
    return plain


def _in_order(count: int, batch_size: int) -> list[Any]:
    return [range(first, min(first + batch_size, count)) for first in range(0, count, batch_size)]


def _own_part(plan: list[Any], world: World, deal: bool, seed: int) -> FixedOrder:
    return FixedOrder([plan[number] for number in block(len(plan), world.rank, world.size)] if deal else plan, seed)


def evaluation_loader(loader: Any, world: World, shard_data: bool, limit: int | None) -> Any:
    """Return this rank's part of one pass, with no case repeated. It may be empty.

    Ranks take consecutive runs of whole batches, so the batches are those of a single process, and results gathered
    in rank order stand in data set order. `limit` cuts the pass to that many batches over all ranks.
    """
    loader = loader.given if isinstance(loader, PlainLoader) else loader
    has_workers = getattr(loader, "num_workers", 0) > 0  # only ours outlive the signal that asks for a checkpoint
    if not isinstance(loader, KeyedLoader) and not ((world.size > 1 or has_workers) and can_rebuild(loader)):
        _refuse_stream(loader, world, shard_data)
        return loader
    if isinstance(loader, KeyedLoader):
        deal = shard_data and not _differs_by_rank(loader.dataset, world)
        plan = _in_order(len(loader.dataset), loader.batch_size)
        keyed = loader.bound(world, _own_part(plan[:limit], world, deal, loader.seed))
        keyed.persistent_workers = False  # idle workers would hold whole prefetched volumes
        return keyed
    plain = PlainEvaluationLoader(loader, world, 0)
    deal = shard_data and not _differs_by_rank(plain.dataset, world)
    if deal and world.size > 1 and _has_rank_sampler(plain.batches):  # DistributedSampler pads with repeated cases
        plan = _in_order(len(plain.dataset), plain.batch_size // world.size)
    else:
        plan = plain.draw(0)
        deal = deal and not _picks_differ_by_rank(plain, world)
    plain.ways = world.size if deal else 1
    plain.order = _own_part(plan[:limit], world, deal, 0)
    return plain
