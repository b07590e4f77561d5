"""Random numbers as a pure function of a key such as (seed, position)."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai.transforms import Randomizable
from torch.utils.data import Dataset


def derive_seed(*key: int | str) -> int:
    """Hash a key to 63 bits. Unlike a sum, (seed 1, position 0) and (seed 0, position 1) do not collide.

    Checkpoints rely on these values: changing them would change how every saved run continues.
    """
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _words(seed: int, stream: int) -> tuple[int, int, int]:
    """A key for NumPy's legacy generator, which takes 32 bits at a time."""
    return seed & 0xFFFFFFFF, seed >> 32, stream


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and `random`, and those of `device`'s kind."""
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every back end and is 200 times slower
    np.random.seed(_words(seed, 0))
    random.seed(seed)
    if device is not None and device.type == "cuda":
        for index, generator in enumerate(torch.cuda.default_generators):
            generator.manual_seed(seed if index == device.index else derive_seed(seed, index))
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(seed)


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """Put the global CPU generators back as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        name, key, *rest = states[1]
        as_list: Any = (name, np.asarray(key).tolist(), *rest)  # NumPy reads a list five times faster than an array
        torch.set_rng_state(states[0])
        np.random.set_state(as_list)
        random.setstate(states[2])


def _lists_samples(value: Any) -> bool:
    return isinstance(value, list) and not (value and isinstance(value[0], Dataset))


def _children(node: Any) -> list[Any]:
    if isinstance(node, list | tuple):
        return list(node)
    if isinstance(node, dict):
        return list(node.values())
    if isinstance(node, functools.partial):
        return [node.func, node.args, node.keywords]
    if isinstance(node, types.MethodType):
        return [node.__self__]
    if isinstance(node, torch.Tensor | type | types.ModuleType | types.FunctionType):
        return []
    # Samples hold no transforms, and there may be millions of them.
    is_dataset = isinstance(node, Dataset)
    return [
        value
        for name, value in getattr(node, "__dict__", {}).items()
        if not (is_dataset and name in ("data", "_cache") and _lists_samples(value))
    ]


def find_randomizables(root: Any) -> list[Randomizable]:
    """Every MONAI `Randomizable` that `root` holds, at any depth, in a fixed order."""
    found: list[Randomizable] = []
    seen: set[int] = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, Randomizable):
                found.append(node)
            pending.extend(reversed(_children(node)))
    return found


def _lockstep_key(owner: Randomizable, generators: set[int]) -> Any:
    """Equal for transforms that the user seeded alike, as is done to keep an image's and a label's in step.

    It is noted on the transform when that is first met, since drawing and reseeding then change the generator.
    """
    if "_lockstep_key" not in vars(owner):
        state: Any = owner.R.get_state() if "R" in vars(owner) and id(owner.R) not in generators else None
        vars(owner)["_lockstep_key"] = state and (
            type(owner).__qualname__,
            derive_seed(state[1].tobytes().hex(), state[2]),
        )
        generators.add(id(owner.R))
    return vars(owner)["_lockstep_key"] or id(owner)


class Reseeder:
    """Reseeds all random transforms under `root` in place, 40 times faster than `Compose.set_random_state`."""

    def __init__(self, root: Any) -> None:
        numbers: dict[Any, int] = {}
        generators: set[int] = set()
        self._streams = [
            (owner, numbers.setdefault(_lockstep_key(owner, generators), place), np.random.RandomState(0))
            for place, owner in enumerate(find_randomizables(root), start=1)
        ]

    def __call__(self, seed: int) -> None:
        for owner, number, state in self._streams:
            state.seed(_words(seed, number))
            owner.R = state
