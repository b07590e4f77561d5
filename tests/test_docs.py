import os
import re

import pytest
import torch

from monai_ext import transforms
from tests.support.gpus import on_gpus
from tests.support.models import STORED
from tests.support.processes import ROOT, launch

PAGES = [
    *ROOT.glob("[CR]*.md"),
    ROOT / "bundles" / "common.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("bundles/*/docs/*.md")),
]
EXAMPLES = {page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}


def run_example(folder, blocks):
    os.chdir(folder)
    for block in blocks:
        exec(block, {})


@pytest.mark.parametrize(("page", "size"), [*((page, 1) for page in EXAMPLES), ("trainer.md", 2), ("drop_in.md", 2)])
def test_examples_run(tmp_path, page, size):
    if page in ("export.md", "review.md"):
        (tmp_path / "OUT").symlink_to(STORED / "segmentation" / "trained")
        (tmp_path / "scan.nii").symlink_to(STORED / "segmentation" / "data" / "images" / "phantom_000.nii")
    launch(size, run_example, tmp_path, EXAMPLES[page]).ok()


@on_gpus(1, 2)
@pytest.mark.parametrize("page", ["trainer.md", "drop_in.md"])
def test_the_scripts_run_on_gpus(tmp_path, page, gpus):
    gpus.launch(gpus.count, run_example, tmp_path, EXAMPLES[page][:1]).ok()
    saved = torch.load(next(tmp_path.rglob("checkpoint.pt")), "cpu", weights_only=True)
    assert saved["finished"] and saved["scaler"]["scale"] > 1


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^):]+)\)", page.read_text()):
            name, _, heading = target.partition("#")
            assert (page.parent / name).exists(), (page, target)
            if heading:
                assert heading in anchors(page.parent / (name or page.name)), (page, target)


def test_each_effect_is_listed_by_its_name():
    text = (ROOT / "docs" / "degradation.md").read_text()
    for name in transforms.__all__:
        if effect := getattr(getattr(transforms, name), "effect", None):
            assert f"`{effect}` (`{name}`)" in text
