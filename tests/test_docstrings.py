"""Docstrings are complete, their examples run, and the API reference shows them as they are."""

import doctest
import importlib
import re

import numpy as np
import pytest
import torch

from docs import make_api
from monai_ext.engines import SupervisedTrainerMGPU, supervised_trainer_multi_gpu
from tests.support.processes import ROOT

PUBLIC = {f"{package.__name__}.{name}": (package, name) for package in make_api.packages() for name in package.__all__}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "monai_ext").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize(("package", "name"), PUBLIC.values(), ids=PUBLIC)
def test_a_public_name_documents_each_argument(package, name):
    """As an entry of `Args`, alone or with others, or in backticks in the text. A base class's docstring counts."""
    item = getattr(package, name)
    if not make_api.has_docstring(item):
        assert f"`{name}`" in package.__doc__, f"Describe {name} in its package's docstring."
        return
    assert item.__doc__, f"{name} has no docstring of its own."
    if item is supervised_trainer_multi_gpu:
        item = SupervisedTrainerMGPU
    text = "\n".join(kind.__doc__ or "" for kind in getattr(item, "__mro__", [item]))
    mentions = re.findall(r"^ +[\w*, ]+:|`[^`]+`", text, re.M)
    mentioned = set(re.findall(r"\w+", " ".join(mentions)))
    missing = [parameter.name for parameter in make_api.parameters(item) if parameter.name not in mentioned]
    assert not missing, f"{name} does not document {', '.join(missing)}."


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs={"torch": torch, "np": np})
    assert attempted and not failed


def test_the_reference_is_current():
    for path, text in make_api.pages().items():
        is_current = path.read_text(encoding="utf-8") == text
        assert is_current, f"{path.name} is stale. Write it anew with: python -m docs.make_api"
