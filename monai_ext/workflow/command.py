"""What the user wrote: the flags of `python -m monai.bundle run`, and its config files before they were merged."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_ext.workflow.config import _from_stack

_ENTRY_POINTS = ("init_id", "run_id", "final_id")


def plain_id(written: Any) -> str:
    """An id without the `+` that merges it, and with `#` between its levels."""
    return str(written).lstrip("+").replace("::", "#")


def _paths(config_file: Any) -> list[Path]:
    if isinstance(config_file, str) and not Path(config_file).is_file():
        config_file = config_file.split(",")
    return [Path(path) for path in ensure_tuple(config_file) if isinstance(path, str | Path)]


class Command:
    """The call of MONAI's `run` that is under way. Outside of one, as in a script, it is empty.

    Attributes:
        flags: the values by id, as they were written.
        entry_points: the ids that the command runs in place of `initialize`, `run` and `finalize`.
        bundle: the first config file's content.
        overlays: by each id that a later file sets, that file.
    """

    def __init__(self) -> None:
        args_file = _from_stack("scripts", "args_file")
        in_file = ConfigParser.load_config_file(args_file) if isinstance(args_file, str) else {}
        self.flags: dict[str, Any] = dict(_from_stack("scripts", "override") or {})
        self.entry_points = [_from_stack("scripts", name) or in_file.get(name) for name in _ENTRY_POINTS]
        self._files = _paths(_from_stack("scripts", "config_file") or in_file.get("config_file"))
        contents = [ConfigParser.load_config_file(path) for path in self._files]
        self.bundle: dict[str, Any] = contents[0] if contents else {}
        self.overlays: dict[str, Any] = {}
        for path, content in zip(self._files[1:], contents[1:], strict=True):
            self.overlays |= dict.fromkeys(map(plain_id, content), path)
        arguments = ("config_file", "meta_file", "logging_file", "tracking", *_ENTRY_POINTS)
        self.overlays |= {plain_id(name): args_file for name in in_file if name not in arguments}
        self._text = json.dumps([contents, in_file, self.flags], default=str).replace("::", "#")

    def sets(self, name: str) -> bool:
        """Whether a flag or a later file sets an id."""
        return name in self.overlays or name in map(plain_id, self.flags)

    def copies(self, name: str) -> bool:
        """Whether a `%` macro copies an id. MONAI leaves no trace of that in the merged config."""
        top = name.removeprefix("train#").removeprefix("validate#").partition("#")[0]
        return re.search(rf'"%([^"]*#)?{re.escape(top)}["#]', self._text) is not None

    def mentions(self, name: str) -> bool:
        """Whether anything refers to an id, even a part that a later file replaces."""
        return self.copies(name) or re.search(rf"@{re.escape(name)}(?!\w)", self._text) is not None

    def training_ids(self) -> list[str]:
        """Those of the `train.json` beside another first file: an overlay for training may be given in every mode."""
        paths = [path.with_name("train.json") for path in self._files[:1] if path.name != "train.json"]
        return [name for path in paths if path.is_file() for name in ConfigParser.load_config_file(path)]
