"""One cache of preprocessed cases for all the ranks of a node."""

from __future__ import annotations

import socket

from monai.data import PersistentDataset

from monai_ext.errors import SettingError
from monai_ext.runtime import Runtime, current_world, launched_size

_CASES_PER_ROUND = 16  # ranks meet this often, so that none waits out the group's timeout


def share_cache(dataset: PersistentDataset) -> PersistentDataset:
    """Fill the cache of a `PersistentDataset`, each case by one rank of each node, and return the data set.

    All ranks then read the same files, which the system keeps in memory once. Left to fill itself, the cache would be
    read by one rank while another writes it. Every rank must call this.

    Args:
        dataset: the same on every rank. Its `cache_dir` lies on the node's own disk or in `/dev/shm`.
    """
    if not isinstance(dataset, PersistentDataset):
        raise SettingError(f"share_cache needs a PersistentDataset, got {type(dataset).__name__}.")
    if dataset.cache_dir is None:
        raise SettingError("The PersistentDataset's cache_dir is None. share_cache needs a folder there.")
    world = current_world()
    if world.size < launched_size():
        world = Runtime().world
    hosts = world.gather(socket.gethostname())
    neighbors = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank]]
    size = _CASES_PER_ROUND * max(map(hosts.count, hosts))
    for start in range(0, len(dataset), size):
        for index in range(start, min(start + size, len(dataset)))[neighbors.index(world.rank) :: len(neighbors)]:
            dataset._cachecheck(dataset.data[index])
        world.sum([0])
    return dataset
