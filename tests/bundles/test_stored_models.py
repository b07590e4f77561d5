"""Models that an earlier release saved must load whole, and give the answers that they gave then."""

import importlib
import json

import monai.bundle
import pytest
import torch

from monai_ext.utils.weights import load_weights
from tests.support import bundles
from tests.support.formats import FIXTURES

FOLDER = FIXTURES / "models_v1"
BUNDLES = ["restoration", "video_sr", "detection", "embedding"]


def answers(bundle, exported=None):
    plan = importlib.import_module(f"monai_ext.tasks.{bundle}").Plan.load(FOLDER / bundle)
    names, sides = plan.network_io()["inputs"]
    shape = torch.Size([1, len(names), *sides])
    with torch.no_grad():
        network = exported or load_weights(plan.build_network(), FOLDER / bundle / "model.pt").eval()
        output = network(torch.arange(shape.numel()).double().mul(0.37).sin().float().view(shape) / 2 + 0.5).flatten()
    return output[:: len(output) // 16 | 1].tolist()


@pytest.mark.parametrize("bundle", BUNDLES)
def test_a_stored_model_still_gives_its_answers(bundle):
    assert answers(bundle) == pytest.approx(json.loads((FOLDER / "expected.json").read_text())[bundle], abs=2e-4)


@pytest.mark.parametrize("bundle", BUNDLES)
def test_it_exports_to_torchscript(bundle, tmp_path):
    config, meta = bundles.config_files(bundle, "inference"), bundles.config_files(bundle, "metadata")[1]
    monai.bundle.ckpt_export(
        "network_def",
        str(tmp_path / "a.ts"),
        str(FOLDER / bundle / "model.pt"),
        meta,
        config,
        model_dir=str(FOLDER / bundle),
    )
    assert answers(bundle, torch.jit.load(tmp_path / "a.ts")) == pytest.approx(answers(bundle), abs=1e-4)
