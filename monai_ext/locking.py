"""One job at a time in a folder."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from monai_ext.errors import ResumeError
from monai_ext.files import write_error

_PATIENCE_SECONDS = 3.0  # a job that was just killed may still be on its way out
_held: set[tuple[int, Path]] = set()

logger = logging.getLogger(__name__)


def _acquire(descriptor: int, folder: Path) -> None:
    import fcntl

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            # Unlike flock's, this lock is not inherited by loader workers, which outlive a killed job for a moment.
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return logger.warning("%s cannot be locked (%s): do not start a second job there.", folder, error)
        if time.monotonic() > deadline:
            holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip()
            raise ResumeError(
                f"Another job ({holder}) is using {folder}. Wait for it, stop it, or give this one another output_dir."
            )
        time.sleep(0.1)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` for this process, which may nest the lock. The kernel frees it when the process dies.

    Raises:
        ResumeError: when another process holds it.
    """
    key = os.getpid(), folder.resolve()
    if key in _held or os.name != "posix":
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        _acquire(descriptor, folder)
        _held.add(key)
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)
        yield
    finally:
        _held.discard(key)
        os.close(descriptor)
