"""Running a bundle's configs in this process, as `python -m monai.bundle run` does."""

from __future__ import annotations

import argparse
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.errors import SettingError


def add_bundle_arguments(parser: argparse.ArgumentParser, has_model: bool) -> None:
    """The arguments that `train`, `evaluate` and `predict` share. The last two take a model first."""
    parser.epilog = "Any other flag, such as --device cpu, is a setting of the bundle."
    parser.allow_abbrev = False
    parser.set_defaults(settings=[])
    overlay = "a config file of your own, or the name of one of the bundle's, such as long.json; may be repeated"
    parser.add_argument("--overlay", type=Path, action="append", default=[], metavar="FILE", help=overlay)
    if has_model:
        parser.add_argument("model", metavar="MODEL", type=Path, help="a run, a cross-validation, an export or weights")
        parser.add_argument("--bundle", help="the folder of your own bundle; by default the installed one")


def model_settings(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The task of the command's MODEL, and the setting that names it."""
    from monai_ext.models.files import find_weights, task_of

    model = arguments.model.expanduser()
    return task_of(find_weights(model)[0]), {"weights" if model.is_file() else "model_dir": model}


def _refuse_ids_of_training(overlays: Sequence[Path]) -> None:
    """MONAI would stop at them with a bare KeyError."""
    from monai.bundle import ConfigParser

    for path in overlays:
        for name in ConfigParser.load_config_file(path):
            if re.match(r"\+?(train|validate)(#|::)", name):
                raise SettingError(
                    f"{path} sets {name}, which inference lacks. Leave it out: the plan has what the model was "
                    "validated with. Inference's own ids are preprocessing and postprocessing."
                )


def run_bundle(name: str | None, task: str, mode: str, paths: Mapping[str, Any], arguments: argparse.Namespace) -> int:
    """Run a `mode` of the bundle with this `name`, or of the `task`'s, with some `paths` and the command's flags."""
    import fire
    import monai.bundle

    from monai_ext.evaluation.launching import Bundle, verbatim
    from monai_ext.utils.launcher import is_torchrun

    bundle = Bundle.find(name, task, arguments.overlay)
    if mode == "inference":
        _refuse_ids_of_training(bundle.overlays)
    files = json.dumps(list(map(str, [*Bundle(bundle.folder).files(mode), *bundle.overlays])), ensure_ascii=False)
    flags = [f"--{setting}={verbatim(path)}" for setting, path in paths.items()]
    warnings.filterwarnings("ignore", "parsing config_file")
    try:
        fire.Fire(monai.bundle.run, ["--config_file", files, *flags, *arguments.settings])
    except Exception:
        if is_torchrun():  # the run's hook ends this rank at once, since the others may be waiting for it
            sys.excepthook(*sys.exc_info())
        raise
    return 0
