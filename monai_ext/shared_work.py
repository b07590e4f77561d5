"""Sharing per-case work among the ranks and their threads."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from monai_ext.runtime import World
from monai_ext.utils.launcher import local_size, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 4  # each holds a whole volume
_CASES_PER_ROUND = 64  # ranks meet this often, so that none waits out the group's timeout
_LOG_SECONDS = 15

logger = logging.getLogger(__name__)


def map_shared(work: Callable[[Item], Result], items: Sequence[Item], world: World, what: str) -> list[Result]:
    """Apply `work` to each item on one of the ranks, and give every rank all results, in order."""
    threads = max(1, min(_MAX_THREADS, usable_cores() // local_size()))
    results: list[Result] = []
    logged = time.monotonic()
    size = _CASES_PER_ROUND * world.size
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), size):
            batch = items[start : start + size]
            ranks = world.gather(list(pool.map(work, batch[world.rank :: world.size])))
            results += [ranks[i % world.size][i // world.size] for i in range(len(batch))]
            if time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                logger.info("%s: %d of %d", what, len(results), len(items))
    return results
