"""Running a bundle in a process of its own."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_ext.errors import SettingError
from monai_ext.utils.bundles import BUNDLES, find_bundle
from monai_ext.utils.failures import catching_signals
from monai_ext.utils.files import read_text

_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
_PASSED_ON = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

_NO_SETTINGS = ("bundle_root", "mode", "imports", "initialize", "run", "finalize")


def verbatim(value: Any) -> str:
    """A path or JSON data as a config's expression that gives just that.

    Written plainly, MONAI would act on `#`, `@`, `%`, `$` and `_target_` in it.
    """
    data = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return "$" + ascii(data).replace("#", r"\x23").replace("@", r"\x40")


def _is_data(value: Any) -> bool:
    """Whether a config's entry holds no component, reference, macro or expression."""
    if isinstance(value, dict):
        return "_target_" not in value and all(map(_is_data, value.values()))
    if isinstance(value, list):
        return all(map(_is_data, value))
    return not str(value).startswith(("$", "@", "%"))


def _is_working_in_a_run() -> bool:
    """Whether the working folder is a run, a part of one, or a cross-validation."""
    here = Path.cwd()
    return any((folder / "run.json").is_file() for folder in (here, *here.parents, *here.glob("fold_*")))


def call(arguments: Sequence[str]) -> int:
    """Run Python and return its exit code. A request to stop reaches it, and it gets the time to save."""
    with subprocess.Popen([sys.executable, "-W", "ignore:parsing config_file", *arguments]) as process:
        received = []

        def note(number: int, _frame: object) -> None:
            received.append(number)
            if number != signal.SIGINT:  # the terminal sends Ctrl-C to both, and a second one would abort the saving
                process.send_signal(number)

        with catching_signals([*_PASSED_ON, signal.SIGINT], note):
            code = process.wait()
    if received:
        return 128 + received[0]
    return 128 - code if code < 0 else code


@dataclass
class Bundle:
    """A bundle's `folder`, and the user's config files that go over its own."""

    folder: Path
    overlays: Sequence[Path] = ()

    @classmethod
    def find(cls, given: str | None, task: str, overlays: Sequence[Path]) -> Bundle:
        """The bundle that `find_bundle` gives. An overlay may be the name of one of its own configs."""
        folder = find_bundle(given, task)
        found = [path if path.exists() else folder / "configs" / path for path in overlays]
        for path, file in zip(overlays, found, strict=True):
            if not file.is_file():
                raise SettingError(f"{path} is missing. Check --overlay.")
        return cls(folder, found)

    def files(self, mode: str) -> list[Path]:
        """The configs for "train", "evaluate" or "inference". The overlays follow the first."""
        names = ["train", mode] if mode == "evaluate" else [mode]
        files = [self.folder / "configs" / f"{name}.json" for name in names]
        if missing := [path for path in files if not path.is_file()]:
            raise SettingError(f"{missing[0]} is missing. Check the bundle's folder.")
        return [files[0], *self.overlays, *files[1:]]

    def contents(self) -> list[str]:
        return [read_text(path) for path in self.files("evaluate")]

    def setting_names(self) -> set[str]:
        """The ids that its configs give plain values. Any other id is a part of the program."""
        entries: dict[str, Any] = {}
        for path in self.files("evaluate"):
            entries |= ConfigParser.load_config_file(str(path))
        names = {name for name, value in entries.items() if str(name).isidentifier() and _is_data(value)}
        return names.difference(_NO_SETTINGS)

    def run(self, mode: str, overlays: Sequence[Path] = (), flags: Sequence[str] = (), processes: int = 1) -> int:
        """Run it with further `overlays` and command-line `flags`, under torchrun for several `processes`."""
        files = json.dumps([str(path) for path in (*self.files(mode), *overlays)], ensure_ascii=False)
        launcher = [*_TORCHRUN, f"--nproc_per_node={processes}"] if processes > 1 else []
        if mode == "evaluate" and self.folder.parent == BUNDLES and not self.overlays and _is_working_in_a_run():
            launcher = ["-P", *launcher]  # or a numpy.py that came with the run would be imported
        return call([*launcher, "-m", "monai.bundle", "run", "--config_file", files, *flags])
