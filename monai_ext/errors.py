"""Errors whose message alone tells the user what is wrong and how to fix it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any


class MonaiExtError(Exception):
    """Base of the errors that bundles and the command line print without a traceback."""


class SettingError(MonaiExtError, ValueError):
    """An argument or a bundle setting has a value that cannot work."""


class DataError(MonaiExtError, ValueError):
    """An input file is missing, damaged or inconsistent."""


class ResumeError(MonaiExtError, RuntimeError):
    """The checkpoint folder cannot be continued by this run."""


class WriteError(MonaiExtError, OSError):
    """An output file could not be written; the earlier version of it is whole."""


class NonFiniteError(MonaiExtError, FloatingPointError):
    """Too many steps in a row had a non-finite loss or gradient."""


class ExportError(MonaiExtError, RuntimeError):
    """A model cannot be exported, or its export gives other results than the run."""


class MissingExtraError(MonaiExtError, ImportError):
    """An optional package is not installed."""


def require(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import an optional package, which may come with an `extra` of another name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        wanted = package if extra is None else f'"monai_ext[{extra}]"'
        raise MissingExtraError(f"{purpose} needs {package}. Install it with: pip install {wanted}") from error


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and what it was raised from, outermost first. MONAI wraps errors several times."""
    seen: set[int] = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = current.__cause__


def find_ours(error: BaseException) -> MonaiExtError | None:
    """Return the outermost of our errors among the causes of `error`."""
    return next((cause for cause in causes(error) if isinstance(cause, MonaiExtError)), None)


def abbreviate(names: list[str], limit: int = 5) -> str:
    """Join the first few names for a message, and count the rest."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
