"""Copy a bundle into a folder of your own."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
from pathlib import Path

from monai_ext.utils.bundles import BUNDLES, bundle_names
from monai_ext.utils.files import atomic_folder, write_text

_LINK = re.compile(r"\[(?P<words>[^]]+)\]\((?P<file>[^):#]+)(?P<heading>[^):]*)\)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", choices=bundle_names())
    parser.add_argument("folder", type=Path, help="a new or empty folder")


def _relinked(page: Path, copied: dict[Path, str]) -> str:
    """A page's text with its links led to the `copied` pages. Any other link leaves its words and the page's name."""

    def relink(link: re.Match[str]) -> str:
        target = (page.parent / link["file"]).resolve()
        if target in copied:
            return f"[{link['words']}]({copied[target]}{link['heading']})"
        home = BUNDLES.resolve().parent
        return f"{link['words']} (`{Path(os.path.relpath(target, home)).as_posix()}` in monai_ext's manual)"

    return _LINK.sub(relink, page.read_text(encoding="utf-8"))


def run(arguments: argparse.Namespace) -> int:
    source = BUNDLES / arguments.bundle
    pages = {page.resolve(): page.name for page in (source / "docs" / "README.md", BUNDLES / "common.md")}
    with atomic_folder(arguments.folder) as folder:
        shutil.copytree(source / "configs", folder / "configs")
        shutil.copy(source / "LICENSE", folder)
        for page, name in pages.items():
            write_text(folder / "docs" / name, _relinked(page, pages))
    print(f"Train with:\n  monai-ext train {shlex.quote(str(arguments.folder))} DATA OUT")
    return 0
