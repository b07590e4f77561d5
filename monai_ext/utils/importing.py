"""Finding the class that a stored run names, without running a file that may have come with that run."""

from __future__ import annotations

import importlib
import importlib.util
import site
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_PLANS = ("plan.json", "models/plan.json", "fold_*/models/plan.json")


def _holds_a_run(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _PLANS)


def _is_apart_from_runs(spec: ModuleSpec) -> bool:
    """Whether a module is installed, or lies where the user has told Python to look, outside of any run's folder.

    Python searches the working directory and the script's folder unasked, and a run may have been unpacked there.
    """
    if spec.origin is None:  # a folder with no code of its own
        return True
    file = Path(spec.origin).absolute()
    depth = spec.name.count(".")
    if spec.submodule_search_locations is not None:
        depth += 1
    searched = file.parents[min(depth, len(file.parents) - 1)].resolve()
    if any(searched == Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())):
        return True
    unasked = [Path.cwd(), *(Path(script).resolve().parent for script in sys.argv[:1])]
    return searched not in unasked and not any(map(_holds_a_run, file.parents))


def find_class(name: str) -> Any:
    """What a dotted name stands for. None if there is no such thing, or its module is not safe to import.

    A module is safe if it is imported already, is part of MONAI, torch or this package, or lies apart from runs.
    """
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    is_stock = parts[0] in ("monai", "monai_ext", "torch")
    found: Any = None
    for count, part in enumerate(parts, 1):
        module = ".".join(parts[:count])
        can_hold_modules = count == 1 or hasattr(sys.modules.get(module.rpartition(".")[0]), "__path__")
        if module in sys.modules:
            found = sys.modules[module]
        elif can_hold_modules and (spec := importlib.util.find_spec(module)):
            if not is_stock and not _is_apart_from_runs(spec):
                return None
            found = importlib.import_module(module)
        else:
            found = getattr(found, part, None)
    return found
