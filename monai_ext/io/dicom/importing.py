"""Importing pydicom, whatever the working directory holds."""

from __future__ import annotations

import functools
import sys
from typing import Any

from monai_ext.errors import require

_PYTHON_2_MODULES = ("dl", "DLFCN")


@functools.cache
def library() -> Any:
    """pydicom.

    It imports GDCM, which looks for modules of Python 2, and fails if it finds a user's folder or script of that name.
    """
    if "pydicom" not in sys.modules:  # MONAI passes over such a failure, which leaves parts of the package behind
        for name in [name for name in sys.modules if name.startswith("pydicom.")]:
            del sys.modules[name]
    modules: dict[str, Any] = sys.modules
    hidden = {name: modules[name] for name in _PYTHON_2_MODULES if name in modules}
    modules.update(dict.fromkeys(_PYTHON_2_MODULES))  # None makes an import fail
    try:
        return require("pydicom", "Reading DICOM", "dicom")
    finally:
        for name in _PYTHON_2_MODULES:
            modules.pop(name, None)
        modules.update(hidden)
