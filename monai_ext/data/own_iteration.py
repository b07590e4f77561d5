"""Running the `__iter__` of a user's loader over our batches, in place of those that torch would load."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from monai.data import ThreadDataLoader
from torch.utils.data import DataLoader

from monai_ext.seeding import Reseeder, preserved_globals, seed_globals

END = object()
_STOCK = (DataLoader.__iter__, ThreadDataLoader.__iter__, list.__iter__, tuple.__iter__)
_LOADED_BY_US = ("dataset", "sampler", "batch_sampler", "collate_fn", "_iterator")


def _loads_itself(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader)._get_iterator is not DataLoader._get_iterator


def has_own_iteration(loader: Any) -> bool:
    """Whether the loader's class changes how batches come out of it."""
    return type(loader).__iter__ not in _STOCK or _loads_itself(loader)


def _supplied_by(loader: Any, supply: Callable[[], Iterator[Any]]) -> Any:
    """A stand-in that shares the loader's attributes, and whose `DataLoader.__iter__` gives `supply()`."""
    if not isinstance(loader, DataLoader) or _loads_itself(loader):
        return loader
    changes = {"_get_iterator": staticmethod(supply), "persistent_workers": property(lambda _: False)}
    stand_in: Any = object.__new__(type(type(loader).__name__, (type(loader),), changes))
    stand_in.__dict__ = loader.__dict__
    return stand_in


class _Calls(Iterator[Any]):
    """Unlike a generator, it goes on after an error, as torch's iterator does."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __next__(self) -> Any:
        return self._function()


class OwnIteration:
    """One run of a loader's `__iter__`, with keyed draws.

    It may fetch from a thread of its own. That thread then works only during `take`, because loading seeds the global
    generators, which the training step draws from.

    Args:
        loader: the user's.
        open_pass: starts a pass of our batches.

    Attributes:
        taken: how many of our batches it has fetched. That stays 0 if it loads in some way of its own.
    """

    def __init__(self, loader: Any, open_pass: Callable[[], Iterator[Any]]) -> None:
        self.taken = 0
        self._loader: Any = _supplied_by(loader, lambda: self._supply(open_pass))
        self._batches: Iterator[Any] | None = None
        own = [value for name, value in getattr(loader, "__dict__", {}).items() if name not in _LOADED_BY_US]
        self._reseed = Reseeder(own)
        self._turn = threading.Lock()
        self._turn.acquire()
        self._taker = threading.current_thread()
        self._error: Exception | None = None

    def _supply(self, open_pass: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return _Calls(functools.partial(self._fetch, functools.cache(open_pass)))

    def _fetch(self, our_batches: Callable[[], Iterator[Any]]) -> Any:
        with self._turn:
            if self._loader is None:
                raise StopIteration
            try:
                batch = next(our_batches())
            except Exception as error:
                if isinstance(error, StopIteration) or threading.current_thread() is self._taker:
                    raise
                self._error = error  # raised in that thread, it would only end the pass early
                raise StopIteration from error
            self.taken += 1
            return batch

    def take(self, seed: int) -> Any:
        """The next batch, or `END`."""
        gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
        self._taker = threading.current_thread()
        with preserved_globals():
            seed_globals(seed, gpu)
            self._reseed(seed)
            self._turn.release()
            try:
                if self._batches is None:
                    self._batches = iter(self._loader)
                batch = next(self._batches, END)
            finally:
                self._turn.acquire()
        if self._error is not None:
            raise self._error
        return batch

    def close(self) -> None:
        """End the run, and with it any thread that waits to fetch."""
        self._loader = None
        self._turn.release()
        self._batches = None
