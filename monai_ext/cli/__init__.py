"""The `monai-ext` command. Each subcommand imports torch only when it runs."""

from __future__ import annotations

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from monai_ext import __version__
from monai_ext.cli import (
    check,
    compare,
    convert,
    cross_validate,
    degrade,
    demo,
    doctor,
    evaluate,
    export,
    neighbors,
    new,
    plan,
    predict,
    score,
    summarize,
    train,
)
from monai_ext.errors import find_ours

_COMMANDS = (
    *(demo, train, evaluate, predict, new, doctor, check, plan, degrade, convert),
    *(cross_validate, score, summarize, compare, neighbors, export),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="monai-ext", description="Train, score and use the models of the monai_ext bundles."
    )
    parser.add_argument("--version", action="version", version=f"monai_ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rsplit(".", 1)[1].replace("_", "-")
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments, others = parser.parse_known_args(argv)
    if others and "settings" not in arguments:  # which a command declares if it passes flags on to a bundle
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.settings = others
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold letters that the terminal's encoding lacks
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (ours := find_ours(error)) is None:
            raise
        print(f"Error: {ours}", file=sys.stderr)
        return 1
