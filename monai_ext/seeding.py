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
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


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
    is_dataset = isinstance(node, torch.utils.data.Dataset)
    return [
        value
        for name, value in getattr(node, "__dict__", {}).items()
        if not (is_dataset and name in ("data", "_cache") and isinstance(value, list))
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


class Reseeder:
    """Reseeds all random transforms under `root` in place, 40 times faster than `Compose.set_random_state`."""

    def __init__(self, root: Any) -> None:
        self._streams = [(owner, np.random.RandomState(0)) for owner in find_randomizables(root)]

    def __call__(self, seed: int) -> None:
        for stream, (owner, state) in enumerate(self._streams, start=1):
            state.seed(_words(seed, stream))
            owner.R = state
