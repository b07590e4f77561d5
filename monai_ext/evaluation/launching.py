"""Running a bundle in a process of its own."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_ext.errors import SettingError
from monai_ext.utils.files import read_text

_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
_PASSED_ON = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def verbatim(path: object) -> str:
    """A path as a config's expression, or MONAI would take `#`, `@`, `%` and `$` in it for its own signs."""
    return "$" + repr(str(path)).replace("#", r"\x23").replace("@", r"\x40")


def call(arguments: Sequence[str]) -> int:
    """Run Python and return its exit code. A request to stop reaches it, and it gets the time to save."""
    with subprocess.Popen([sys.executable, "-W", "ignore:parsing config_file", *arguments]) as process:
        received = []

        def note(number: int, _frame: object) -> None:
            received.append(number)
            if number != signal.SIGINT:  # the terminal sends Ctrl-C to both, and a second one would abort the saving
                process.send_signal(number)

        numbers = [*_PASSED_ON, signal.SIGINT] if threading.current_thread() is threading.main_thread() else []
        before = [signal.signal(number, note) for number in numbers]
        try:
            code = process.wait()
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
    return 128 + received[0] if received else 128 - code if code < 0 else code


@dataclass
class Bundle:
    """A bundle's `folder`, and the user's config files that go over its own."""

    folder: Path
    overlays: Sequence[Path] = ()

    def __post_init__(self) -> None:
        for path in self.files("evaluate"):
            if not path.is_file():
                raise SettingError(f"{path} is missing. Check --bundle and --overlay.")

    def files(self, mode: str) -> list[Path]:
        """The configs for "train" or "evaluate"."""
        train, evaluate = (self.folder / "configs" / f"{name}.json" for name in ("train", "evaluate"))
        return [train, *self.overlays, *[evaluate] * (mode == "evaluate")]

    def contents(self) -> list[str]:
        return [read_text(path) for path in self.files("evaluate")]

    def run(self, mode: str, overlays: Sequence[Path] = (), flags: Sequence[str] = (), processes: int = 1) -> int:
        """Run it with further `overlays` and command-line `flags`, under torchrun for several `processes`."""
        files = json.dumps([str(path) for path in (*self.files(mode), *overlays)], ensure_ascii=False)
        launcher = [*_TORCHRUN, f"--nproc_per_node={processes}"] * (processes > 1)
        return call([*launcher, "-m", "monai.bundle", "run", "--config_file", files, *flags])
