"""Turning what a library raises for a damaged file into an error that names the file and the fix."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from monai_ext.errors import DataError, MonaiExtError

COPY_AGAIN = "Copy or export the file again."


@contextlib.contextmanager
def blaming(path: object, complaint: str = "is truncated or damaged") -> Iterator[None]:
    """Raise any error in here as a `DataError` about the file at `path`, with the `complaint` and the error's text."""
    try:
        yield
    except MonaiExtError:
        raise
    except MemoryError as error:
        raise DataError(
            f"{path} does not fit in memory. Unless it is damaged, crop it or cut it into tiles."
        ) from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except Exception as error:  # decoders raise many kinds
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())[:300] or type(error).__name__
        raise DataError(f"{path} {complaint} ({reason}). {COPY_AGAIN}") from error
