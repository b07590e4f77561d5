"""Which items make up each step's batch, as pure functions of the step."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from monai_ext.errors import SettingError
from monai_ext.seeding import derive_seed, preserved_globals, seed_globals

_LONGER_THAN_STATED = 100  # times; a sampler's length may be an estimate


class RankBatch(NamedTuple):
    """One rank's part of a step.

    Attributes:
        indices: the data set items. A plain loader's sampler may give keys of any kind.
        seeds: for each, the seed of all its random draws.
        filler: the batch only keeps this rank in step with the others, and has no weight.
    """

    indices: list[Any]
    seeds: list[int]
    filler: bool = False


class Order(Protocol):
    """A plan of batches. Its length is the number of steps in one pass over the data."""

    def __len__(self) -> int: ...

    def share(self, step: int, rank: int, size: int) -> RankBatch: ...


def block(count: int, rank: int, size: int) -> range:
    """Rank's part of `count` things cut into consecutive blocks; the first ranks take the remainder."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


class StreamOrder:
    """An endless stream of passes over the data, cut into full global batches, which may span two passes.

    `blocks` is each item's block and each block's share of a cache. If they do not all fit, a pass takes the blocks in
    a random order, and shuffles together as many as do. With `ends_passes`, a pass's last batch is short instead.
    """

    def __init__(
        self,
        length: int,
        batch_size: int,
        seed: int,
        shuffle: bool,
        blocks: tuple[np.ndarray, np.ndarray] | None = None,
        ends_passes: bool = False,
    ) -> None:
        self.ends_passes = ends_passes
        self.blocks = blocks if blocks is not None and blocks[1].sum() > 1 else None
        self.length = length
        self.batch_size = batch_size
        self.seed = seed
        self.shuffle = shuffle
        self._passes: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return -(-self.length // self.batch_size)

    def _shuffled(self, rng: np.random.RandomState) -> np.ndarray:
        order = rng.permutation(self.length)
        if self.blocks is None:
            return order
        block_of, shares = self.blocks
        turns = np.zeros(len(shares), np.int64)
        turn = 0
        filled = 0.0
        for number in rng.permutation(len(shares)):
            turn, filled = (
                (turn + 1, shares[number]) if filled + shares[number] > 1 else (turn, filled + shares[number])
            )
            turns[number] = turn
        return order[np.argsort(turns[block_of[order]], kind="stable")]

    def _index(self, position: int) -> int:
        number, place = divmod(position, self.length)
        if not self.shuffle:
            return place
        if number not in self._passes:
            self._passes = {n: order for n, order in self._passes.items() if abs(n - number) == 1}
            # Unlike Generator, RandomState promises the same numbers in every NumPy release.
            key = divmod(derive_seed(self.seed, "order", number), 2**32)
            self._passes[number] = self._shuffled(np.random.RandomState(key))
        return int(self._passes[number][place])

    def share(self, step: int, rank: int, size: int) -> RankBatch:
        if self.batch_size < size:
            raise SettingError(
                f"batch_size is {self.batch_size}, and counts the samples of all processes together, but there are "
                f"{size} processes. Raise batch_size to at least {size}, or start fewer processes."
            )
        first = step * self.batch_size
        count = self.batch_size
        if self.ends_passes:
            number, batch = divmod(step, len(self))
            first = number * self.length + batch * self.batch_size
            count = max(size, min(count, self.length - batch * self.batch_size))
        positions = [first + place for place in block(count, rank, size)]
        return RankBatch([self._index(p) for p in positions], [derive_seed(self.seed, "sample", p) for p in positions])


def samplers_of(batches: Any) -> list[Any]:
    """A sampler or batch sampler, and the sampler inside it."""
    return [sampler for sampler in (batches, getattr(batches, "sampler", None)) if sampler is not None]


def draw_batches(batches: Any, seed: int, number: Sequence[int], epoch: int | None = None) -> list[Any]:
    """List a pass of a torch sampler or batch sampler, the same way in every process.

    Args:
        batches: the sampler.
        seed: the run's.
        number: which pass.
        epoch: given to `set_epoch`, for this pass only.
    """
    key = derive_seed(seed, "order", *number)
    limit = _LONGER_THAN_STATED * (len(batches) + 1)
    with preserved_globals(), contextlib.ExitStack() as stack:
        for sampler in samplers_of(batches):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                stack.callback(sampler.set_epoch, getattr(sampler, "epoch", epoch))
                sampler.set_epoch(epoch)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(key)
        seed_globals(key)
        drawn = [copy.copy(batch) for batch in itertools.islice(batches, limit)]  # a sampler may refill one list
    if len(drawn) == limit:
        raise SettingError(
            f"{type(batches).__name__} has the length {len(batches)}, but goes on far beyond it. A pass is drawn "
            "before it begins, so make the sampler end."
        )
    return drawn


def deal(drawn: Sequence[list[Any]], seed: int, first: int, rank: int, ways: int) -> list[RankBatch]:
    """One rank's part of a pass that begins at step `first`, when its batches are dealt to `ways` ranks in turn.

    When they do not come out even, the ranks left over get a filler, so that each batch counts once per pass.
    """
    shares = []
    for step, start in enumerate(range(0, len(drawn), ways), start=first):
        turn = start + rank % ways
        keys = drawn[turn % len(drawn)]
        seeds = [derive_seed(seed, "sample", step, rank, slot) for slot in range(len(keys))]
        shares.append(RankBatch(keys, seeds, filler=turn >= len(drawn)))
    return shares


class FixedOrder:
    """One pass over given batches, for evaluation: draws depend on the case alone."""

    def __init__(self, batches: Sequence[Sequence[int]], seed: int) -> None:
        self.batches = batches
        self.seed = seed

    def __len__(self) -> int:
        return len(self.batches)

    def share(self, step: int, rank: int, size: int) -> RankBatch:
        indices = list(self.batches[step % len(self)])
        return RankBatch(indices, [derive_seed(self.seed, "case", index) for index in indices])
