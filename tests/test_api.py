"""What users' programs and configs rely on. All that `public_api.json` records must keep working.

Adding is free: a name, a trailing or keyword-only argument with a default, a setting, a flag. After that,
`python -m tests.test_api` records it. A release's own record is never written again, so that hides no removal.
"""

import importlib
import inspect
import json
import pydoc
import re
import subprocess
import sys

import pytest

from monai_ext.aliases import MOVED, RENAMED_ARGUMENTS
from monai_ext.cli.new import BUNDLES, bundle_names
from tests.support.processes import ROOT

RECORD = ROOT / "tests" / "fixtures" / "public_api.json"
RELEASED = json.loads((RECORD.parent / "release_1" / "api.json").read_text())
PACKAGES = [
    ".".join(path.parent.relative_to(ROOT).parts)
    for path in sorted((ROOT / "monai_ext").rglob("__init__.py"))
    if "__all__" in path.read_text()
]
SINGLES = [
    "monai_ext.runtime.Runtime",
    "monai_ext.labels.LabelTable",
    "monai_ext.datasets.synthetic.phantoms.write_phantoms",
]
# What the transforms' released catch-alls stood for; tests/transforms/test_arguments.py holds each effect's settings.
SPELLED_OUT = {
    "*args": ["keys"],
    "**kwargs": ["allow_missing_keys=False"],
    "**options": ["keyword severity=None", "keyword prob=1.0", "keyword target_key=None", "keyword record=True"],
}
# Released defaults that the plan now fills in, so that a config which refers to them still gets a number.
PLANNED = {"segmentation/train.json": {"max_epochs=20": "max_epochs=null", "val_interval=5": "val_interval=null"}}


def parameters(item):
    """As they are written, without types; a default that is no plain value shows as `...`."""
    shown = []
    for p in inspect.signature(item).parameters.values():
        default = repr(p.default) if isinstance(p.default, str | int | float | tuple | None) else "..."
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**", p.KEYWORD_ONLY: "keyword "}.get(p.kind, "")
        shown.append(stars + p.name + ("" if p.default is p.empty else f"={default}"))
    return shown


def signatures():
    """Of all public names, and of the released ones that now stand elsewhere."""
    names = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    found = {}
    for name in dict.fromkeys([*names, *SINGLES, *RELEASED["signatures"]]):
        module, _, last = name.rpartition(".")
        item = getattr(importlib.import_module(module), last)
        is_plain = not callable(item) or (inspect.isclass(item) and issubclass(item, BaseException))
        found[name] = [] if is_plain else parameters(item)
    return found


def settings():
    """Each config's ids, at the levels that overrides name, and the defaults of its settings."""
    found = {}
    for bundle in bundle_names():
        for path in sorted((BUNDLES / bundle / "configs").glob("*.json")):
            config = json.loads(path.read_text())
            own = importlib.import_module(f"monai_ext.tasks.{bundle}").TASK.declared
            ids = [f"{key}={json.dumps(value)}" if key in own else key for key, value in config.items()]
            ids += [f"{key}#{inner}" for key in ("train", "validate") for inner in config.get(key, ())]
            found[f"{bundle}/{path.name}"] = ids
    del found["segmentation/long.json"][:]  # a preset may change what it overrides
    return {name: ids for name, ids in found.items() if not name.endswith("metadata.json")}


def flags():
    def shown(*words):
        return subprocess.check_output([sys.executable, "-m", "monai_ext", *words, "--help"], text=True)

    commands = re.findall(r"^    (\w[\w-]*)(?:  |$)", shown(), re.M)
    return {command: sorted(set(re.findall(r"--[\w-]+\w", shown(command)))) for command in commands}


PARTS = {part.__name__: part for part in (signatures, settings, flags)}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_recorded_is_gone_or_changed_and_nothing_is_unrecorded(part):
    recorded, present = json.loads(RECORD.read_text())[part], PARTS[part]()
    for name, entries in (*RELEASED[part].items(), *recorded.items()):
        if name.startswith("monai_ext.transforms."):
            entries = [new for entry in entries for new in SPELLED_OUT.get(entry, [entry])]
        if not any(entry.startswith("**") for entry in present.get(name, ())):  # spelled out as keywords
            entries = [entry for entry in entries if not entry.startswith("**")]
        if part == "signatures" and RENAMED_ARGUMENTS.keys() & entries:
            item = pydoc.locate(name)
            assert hasattr(item.__init__ if inspect.isclass(item) else item, "__wrapped__"), f"{name} renames one"
            entries = [RENAMED_ARGUMENTS.get(entry, entry) for entry in entries]
        if part == "signatures":  # an argument may gain a default
            entries = [next((new for new in present.get(name, ()) if new.startswith(f"{e}=")), e) for e in entries]
        if part == "settings":  # what a file only overrides is an id of the config that it follows
            ids = {entry.partition("=")[0] for entry in present.get(name, ())}
            overrides = not name.endswith(("train.json", "inference.json"))
            entries = [PLANNED.get(name, {}).get(entry, entry) for entry in entries]
            entries = [entry for entry in entries if entry not in ids and not (overrides and "#" in entry)]
        assert name in present and set(entries) <= set(present[name]), f"{name} breaks its users"
        if part == "signatures":
            positional = [entry for entry in entries if not entry.startswith(("keyword ", "*"))]
            assert present[name][: len(positional)] == positional, f"{name} has moved an argument"
            assert all("=" in new or "*" in new for new in set(present[name]) - set(entries)), f"{name} needs more"
    assert recorded == present, "Something was added. Record it with: python -m tests.test_api"


def test_every_released_module_can_be_imported():
    assert [importlib.import_module(name) for name in RELEASED["modules"]]
    assert [importlib.import_module(f"monai_ext.{home}") for homes in MOVED.values() for home in homes.split()]


def test_released_names_and_arguments_reach_the_present_ones():
    from monai_ext.data.layouts import Case
    from monai_ext.data.pictures import read_picture

    import monai_ext
    from monai_ext import settings
    from monai_ext.data import frame_window
    from monai_ext.errors import some

    assert some is monai_ext.errors.abbreviate and monai_ext.files.read_text is monai_ext.utils.files.read_text
    assert "read_text" in vars(monai_ext.files), "a star import takes only what stands in the module"
    assert (Case.__module__, read_picture.__name__) == ("monai_ext.cases.table", "read_raster")
    assert (
        frame_window(centre=2, size=3, length=9, padding="replicate") == [1, 2, 3] and settings.literal("null") is None
    )
    with pytest.raises(ImportError):
        from monai_ext.data.pictures import read_nothing  # noqa: F401


if __name__ == "__main__":
    rows = {name: [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part().items()] for name, part in PARTS.items()}
    RECORD.write_text(
        "{\n" + ",\n".join(f'"{name}": {{\n' + ",\n".join(lines) + "\n}" for name, lines in rows.items()) + "\n}\n"
    )
