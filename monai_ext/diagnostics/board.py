"""Messages between ranks that get through even when their process group is broken or stuck."""

from __future__ import annotations

import datetime
import json
import time
from typing import Any

import torch.distributed as dist

from monai_ext.runtime import launched_size, open_store


class Board:
    """JSON values by topic and rank, over a connection of its own to the launcher's store.

    Args:
        patience: the seconds to wait for another rank.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._store: dist.Store = dist.HashStore()
        self.rank = 0
        self.size = 1
        if launched_size() > 1:
            self._store, self.rank, self.size = open_store(datetime.timedelta(seconds=patience))

    def exchange(self, topic: str, value: Any, patience: float | None = None) -> list[Any]:
        """Every rank's value, in rank order. That of a rank which posts none in time is None."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        deadline = time.monotonic() + (patience or self._patience)
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.02)  # the store's own wait would shut out our other thread
        return [json.loads(self._store.get(key)) if self._store.check([key]) else None for key in keys]
