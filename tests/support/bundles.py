"""Calling the bundles as `python -m monai.bundle run` does."""

import base64
import hashlib
import io
import json
import re
from functools import partial
from html.parser import HTMLParser
from typing import Any, NamedTuple
from xml.etree import ElementTree

import monai.bundle
import torch
from PIL import Image

from monai_ext.datasets.synthetic import drawings, phantoms
from monai_ext.reports.assets import SCRIPT
from tests.support.processes import ROOT, Job


class Tiny(NamedTuple):
    """A bundle's smallest data set and settings, its documented scores, and how many files inference writes."""

    write: Any
    settings: dict
    scores: tuple
    predictions: int


RECIPE = "classification"  # the manual's recipe for a task of one's own
FIDELITY, NARROW = ("psnr", "ssim", "input_psnr"), {"features": 8, "blocks": 1}
TINY = {
    "segmentation": Tiny(
        partial(phantoms.write_phantoms, count=8, shape=(16, 16, 12)),
        {"network_args": {"features": [4, 8]}},
        ("dice", "dice_liver"),
        8,
    ),
    "restoration": Tiny(
        partial(drawings.write_slides, count=8, side=50), {"network_args": NARROW, "scale": 2}, FIDELITY, 8
    ),
    "video_sr": Tiny(
        partial(drawings.write_clips, count=3, frames=5, side=32),
        {"network_args": NARROW, "scale": 2, "noise": 5},
        FIDELITY,
        15,
    ),
    "detection": Tiny(
        partial(drawings.write_marked_slides, count=20, side=32), {}, ("auc", "f1", "iou", "overall"), 21
    ),
    "embedding": Tiny(partial(drawings.write_signs, classes=10, each=5, side=16), {}, ("accuracy", "tar"), 53),
    RECIPE: Tiny(partial(drawings.write_signs, classes=3, each=10, side=16), {"image_size": 16}, ("accuracy",), 1),
}


def config_files(bundle, mode):
    configs = ROOT / ("docs" if bundle == RECIPE else "bundles") / bundle / "configs"
    names = [mode] if mode in ("train", "inference") else ["inference" if mode == "ensemble" else "train", mode]
    return [str(configs / f"{name}.json") for name in names]


def arguments(bundle, mode, data, output, overlay=(), **settings):
    """What follows `-m monai.bundle` on a command line."""
    files = json.dumps([*config_files(bundle, mode), *map(str, overlay)])
    settings = {"config_file": files, "dataset_dir": data, "output_dir": output, **settings}
    return ["run", *(f"--{name}={value}" for name, value in settings.items())]


def run_files(files, setup, settings):
    if setup is not None:
        setup()
    monai.bundle.run(config_file=files, **settings)


def start(bundle, mode, data, output, size=1, threads=1, setup=None, **settings):
    """`setup` runs in each rank first, to plant a fault."""
    settings = {"dataset_dir": data and str(data), "output_dir": str(output), "device": "cpu", **settings}
    return Job(size, run_files, config_files(bundle, mode), setup, {"num_workers": 0, **settings}, threads=threads)


def run(*args, **kwargs):
    return start(*args, **kwargs).finish()


def scores(output):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((output / "eval" / "metrics.json").read_text(), parse_constant=refuse)


def results(output):
    """Everything that must not depend on how often a run was killed."""
    found = {}
    for name in ("model.pt", "model_final.pt"):
        state = torch.load(output / "models" / name, weights_only=True)
        found[name] = hashlib.sha256(b"".join(value.numpy().tobytes() for value in state.values())).hexdigest()
    for name in ("eval/metrics.json", "eval/cases.csv", "logs/train.csv", "logs/validation.csv"):
        found[name] = (output / name).read_text()
    return found


def snapshot(folder):
    files = [
        path for path in folder.rglob("*") if path.is_file() and path.name != ".lock" and "cache" not in path.parts
    ]
    return {path: path.read_bytes() for path in files}


class Report(HTMLParser):
    """The texts, images and sortable tables of a report.html, which must need no other file.

    Its one script must be ours, and the only one that its policy allows. An SVG image is given as its texts.
    """

    def __init__(self, output, name="report.html"):
        super().__init__()
        self.texts, self.images, self.tables, self._cells = [], {}, [], None
        source = (output / name).read_text()
        self.feed(source)
        digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
        assert source.count("<script") == source.count(f"<script>{SCRIPT}</script>") == 1
        assert "default-src 'none'" in source and f"script-src 'sha256-{digest}'\"" in source

    def table(self, first_heading):
        """Its rows, as dictionaries."""
        header, *rows = next(table for table in self.tables if table[0][0] == first_heading)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def handle_data(self, data):
        self.texts.append(data)
        if self._cells and self._cells[-1]:
            self._cells[-1][-1] += data.strip("\n")

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        assert tag not in ("link", "a", "iframe") and not any(name.startswith("on") for name in attrs)
        if tag == "img":
            kind, text = re.fullmatch(r"data:image/([\w+]+);base64,(.*)", attrs["src"]).groups()
            self.images[attrs["alt"]] = picture = decoded(text)
            assert kind == ("svg+xml" if isinstance(picture, list) else picture.format.lower())
        elif tag == "thead":
            self._cells = []
            self.tables.append(self._cells)
        elif self._cells is not None and tag == "tr":
            self._cells.append([])
        elif self._cells is not None and tag in ("th", "td"):
            self._cells[-1].append("")

    def handle_endtag(self, tag):
        self._cells = None if tag == "table" else self._cells


def decoded(text):
    """An image from its base64 text; of an SVG file, its texts."""
    file = base64.b64decode(text, validate=True)
    if file.startswith(b"<svg"):
        return [element.text for element in ElementTree.fromstring(file).findall(".//{*}text")]
    return Image.open(io.BytesIO(file))
