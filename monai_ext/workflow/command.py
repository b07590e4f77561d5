"""What the user wrote: the flags of `python -m monai.bundle run`, and its config files before they were merged."""

from __future__ import annotations

import inspect
import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_ext.errors import SettingError
from monai_ext.models.config import Config

_ENTRY_POINTS = ("init_id", "run_id", "final_id")
_MONAIS_ARGUMENTS = ("config_file", "meta_file", "logging_file", "tracking", *_ENTRY_POINTS)


def plain_id(written: Any) -> str:
    """An id without the `+` that merges it, and with `#` between its levels."""
    return str(written).lstrip("+").replace("::", "#")


def _monais_call() -> tuple[ConfigParser | None, dict[str, Any]]:
    """The parser that is building the caller, and the arguments of the MONAI command that made it.

    MONAI gives a component no way to see its config, so this one function looks at the callers. Without that, a
    mistyped flag could not be refused, and a plan could not record the user's network and transforms.
    """
    parser = None
    arguments: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "monai.bundle.config_parser" and parser is None:
            parser = frame.f_locals.get("self")
        elif module == "monai.bundle.scripts":
            arguments |= frame.f_locals
        elif module == "monai.bundle.workflows":
            arguments["config_dir"] = getattr(frame.f_locals.get("self"), "config_root_path", None)
        frame = frame.f_back
    return parser, arguments


class Command:
    """The MONAI command that is under way. Outside of one, as in a script, it is empty.

    Attributes:
        config: all that it has merged.
        files: its config files; the first is in `config_dir`.
        flags: the values by id, as they were written.
        overlays: by each id that a later file sets, that file.
        entry_points: the ids that it runs in place of `initialize`, `run` and `finalize`.
        exported_weights: the `ckpt_file`, if it is one of MONAI's exports.
    """

    def __init__(self) -> None:
        parser, arguments = _monais_call()
        args_file = arguments.get("args_file")
        in_file = ConfigParser.load_config_file(args_file) if isinstance(args_file, str) else {}
        given = in_file | {name: value for name, value in arguments.items() if value is not None}
        files = given.get("config_file", ())
        if isinstance(files, str) and not Path(files).is_file():
            files = files.split(",")
        self.config = Config(parser)
        self.files = [Path(path) for path in ensure_tuple(files) if isinstance(path, str | Path)]
        self.config_dir = Path(given.get("config_dir", "configs"))
        self.flags: dict[str, Any] = dict(given.get("override", {}))
        self.entry_points = [given.get(name) for name in _ENTRY_POINTS]
        self.exported_weights: str | None = given.get("ckpt_file_")
        contents = [ConfigParser.load_config_file(path) for path in self.files]
        self.overlays: dict[str, Any] = {}
        for path, content in zip(self.files[1:], contents[1:], strict=True):
            self.overlays |= dict.fromkeys(map(plain_id, content), path)
        self.overlays |= {plain_id(name): args_file for name in in_file if name not in _MONAIS_ARGUMENTS}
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

    def is_of_bundle(self, name: str) -> bool:
        """Whether the first file has an id, or the `train.json` beside it: an overlay for training suits every mode."""
        paths = {*self.files[:1], *(path.with_name("train.json") for path in self.files[:1])}
        return any(name in ConfigParser(ConfigParser.load_config_file(path)) for path in paths if path.is_file())

    def as_typed(self, name: str, value: Any) -> Any:
        """A path as the command line has it.

        Fire cuts `run#2` at the `#`, and reads `2024_01_16` as a number. MONAI turns any `#` that reaches it into `::`.
        """
        flag = str(self.flags.get(name))
        if "#" in flag and flag.replace("#", "::") == str(value):
            return self.flags[name]
        words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
        typed = [text for word, text in itertools.pairwise(words) if word.replace("-", "_") == f"__{name}"]
        if not typed or typed[-1].startswith(("'", '"', "[")) or not isinstance(value, str | int | float):
            return value
        return typed[-1] if DefaultParseValue(typed[-1]) == value else value


def include(file: str) -> None:
    """Complete the config with the ids that it lacks, from the `file` of that name beside its first file.

    As a config's `initialize`, this lets a file work both alone and after the one that it builds on.
    """
    command = Command()
    config = command.config
    if "runtime" in config:
        return
    path = command.config_dir / file
    if not path.is_file():
        raise SettingError(f"This config builds on {path}, which is missing. Keep a bundle's configs together.")
    for name, value in ConfigParser.load_config_file(path).items():
        if name not in config:
            config.parser[name] = value
        elif name in ("train", "validate"):
            config.parser[name] = value | config.raw(name)
