"""Which items make up each step's batch, as pure functions of the step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from monai_ext.errors import SettingError
from monai_ext.seeding import derive_seed, preserved_globals, seed_globals


class Share(NamedTuple):
    """One rank's part of a step.

    Attributes:
        indices: the data set items.
        seeds: for each, the seed of all its random draws.
        filler: the batch only keeps this rank in step with the others, and has no weight.
    """

    indices: list[int]
    seeds: list[int]
    filler: bool = False


class Order(Protocol):
    """A plan of batches. Its length is the number of steps in one pass over the data."""

    def __len__(self) -> int: ...

    def share(self, step: int, rank: int, size: int) -> Share: ...


def block(count: int, rank: int, size: int) -> range:
    """Rank's part of `count` things cut into consecutive blocks; the first ranks take the remainder."""
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


class StreamOrder:
    """An endless stream of passes over the data, cut into full global batches, which may span two passes.

    `blocks` is each item's block and each block's share of a cache. If they do not all fit, a pass takes the blocks in
    a random order, and shuffles together as many as do.
    """

    def __init__(
        self,
        length: int,
        batch_size: int,
        seed: int,
        shuffle: bool,
        blocks: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.blocks = blocks if blocks is not None and blocks[1].sum() > 1 else None
        self.length, self.batch_size, self.seed, self.shuffle = length, batch_size, seed, shuffle
        self._passes: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return -(-self.length // self.batch_size)

    def _shuffled(self, rng: np.random.RandomState) -> np.ndarray:
        order = rng.permutation(self.length)
        if self.blocks is None:
            return order
        block_of, shares = self.blocks
        turns, turn, filled = np.zeros(len(shares), np.int64), 0, 0.0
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

    def share(self, step: int, rank: int, size: int) -> Share:
        if self.batch_size < size:
            raise SettingError(
                f"batch_size is {self.batch_size}, and counts the samples of all processes together, but there are "
                f"{size} processes. Raise batch_size to at least {size}, or start fewer processes."
            )
        positions = [step * self.batch_size + place for place in block(self.batch_size, rank, size)]
        return Share([self._index(p) for p in positions], [derive_seed(self.seed, "sample", p) for p in positions])


def _as_indices(batch: Any) -> list[int]:
    return np.asarray(batch).reshape(-1).tolist()


def draw_batches(batches: Iterable[Any], seed: int, number: int) -> list[list[int]]:
    """List pass `number` of a torch sampler or batch sampler, the same way in every process."""
    key = derive_seed(seed, "order", number)
    for sampler in (batches, getattr(batches, "sampler", None)):
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number + 1)  # MONAI's engines count epochs from 1
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(key)
    with preserved_globals():
        seed_globals(key)
        return [_as_indices(batch) for batch in batches]


class SamplerOrder:
    """The batches of a plain loader's sampler, dealt out to `ways` ranks in turn.

    When they do not come out even, the ranks left over get a filler, so that each batch counts once per pass.
    `ways` is 1 when each rank's sampler or data is its own already.
    """

    def __init__(self, batches: Any, seed: int, ways: int) -> None:
        self.batches, self.seed, self.ways = batches, seed, ways
        self._drawn: dict[int, list[list[int]]] = {}

    def __len__(self) -> int:
        return -(-len(self.batches) // self.ways)

    def share(self, step: int, rank: int, size: int) -> Share:
        number, place = divmod(step, len(self))
        if number not in self._drawn:
            self._drawn = {n: drawn for n, drawn in self._drawn.items() if abs(n - number) == 1}
            self._drawn[number] = draw_batches(self.batches, self.seed, number)
        drawn = self._drawn[number]
        turn = place * self.ways + rank % self.ways
        indices = drawn[turn % len(drawn)]
        seeds = [derive_seed(self.seed, "sample", step, rank, slot) for slot in range(len(indices))]
        return Share(indices, seeds, filler=turn >= len(drawn))


class FixedOrder:
    """One pass over given batches, for evaluation: draws depend on the case alone."""

    def __init__(self, batches: Sequence[Sequence[int]], seed: int) -> None:
        self.batches, self.seed = batches, seed

    def __len__(self) -> int:
        return len(self.batches)

    def share(self, step: int, rank: int, size: int) -> Share:
        indices = list(self.batches[step % len(self)])
        return Share(indices, [derive_seed(self.seed, "case", index) for index in indices])
