"""Models that an earlier release saved must load whole, and give the answers that they gave then."""

import importlib
import json

import pytest
import torch

from monai_ext.weights import load_weights
from tests.support.formats import FIXTURES

FOLDER = FIXTURES / "models_v1"


def answers(bundle):
    plan = importlib.import_module(f"monai_ext.tasks.{bundle}").Plan.load(FOLDER / bundle)
    names, sides = plan.network_io()["inputs"]
    shape = torch.Size([1, len(names), *sides])
    with torch.no_grad():
        network = load_weights(plan.build_network(), FOLDER / bundle / "model.pt").eval()
        output = network(torch.arange(shape.numel()).double().mul(0.37).sin().float().view(shape) / 2 + 0.5).flatten()
    return output[:: len(output) // 16 | 1].tolist()


@pytest.mark.parametrize("bundle", ["restoration", "video_sr", "detection", "embedding"])
def test_a_stored_model_still_gives_its_answers(bundle):
    assert answers(bundle) == pytest.approx(json.loads((FOLDER / "expected.json").read_text())[bundle], abs=2e-4)
