"""Networks whose activations pass 65,504, the largest number of fp16."""

import json
import re
from functools import partial

import pytest
import torch
from monai.inferers import SlidingWindowInferer

from monai_ext.models.network_io import keep_first_output
from monai_ext.networks import ResidualUNet
from monai_ext.tasks.segmentation import LabelMapInferer, Plan
from monai_ext.utils.bundles import bundle_names
from tests.support import bundles
from tests.support.bundles import TINY
from tests.support.gpus import Gpus, on_gpus

BRIEF = {"max_epochs": 1, "epoch_length": 6, "batch_size": 4}


def overflow_convolutions():
    """Each computes what it did, by way of values that are 2**20 times as large."""
    for kind in (torch.nn.Conv2d, torch.nn.Conv3d):
        kind.forward = lambda layer, x, forward=kind.forward: forward(layer, x) * 2.0**10 * 2.0**10 / 2.0**20


def print_training_types():
    def hook(layer, _, output):
        if isinstance(layer, torch.nn.Conv3d) and output.requires_grad and not output.is_meta:
            print("Trained in", output.dtype)

    torch.nn.modules.module.register_module_forward_hook(hook)


def without_bf16():
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation


@on_gpus(1)
@pytest.mark.parametrize("bundle", bundle_names())
def test_a_model_from_a_cpu_scores_the_same_on_a_gpu(bundle, gpus, tmp_path):
    data = TINY[bundle].write(tmp_path / "data")
    bundles.run(bundle, "train", data, tmp_path / "cpu", **BRIEF, **TINY[bundle].settings).ok()
    settings = {"setup": partial(gpus, overflow_convolutions), "device": None, "model_dir": str(tmp_path / "cpu")}
    assert "run again in float32" in bundles.run(bundle, "evaluate", data, tmp_path / "gpu", **settings).ok().log
    expected = bundles.scores(tmp_path / "cpu")
    found = bundles.scores(tmp_path / "gpu")
    assert all(found[key] == pytest.approx(expected[key], abs=0.01) for key in TINY[bundle].scores)


@on_gpus(2)
@pytest.mark.parametrize("placement", [{"size": 2, "device": None}, {"device": [0, 1]}], ids=["ranks", "DataParallel"])
def test_on_two_gpus(placement, gpus, phantoms, tmp_path):
    bundles.run("segmentation", "train", phantoms, tmp_path / "cpu", **BRIEF, **TINY["segmentation"].settings).ok()
    settings = {"setup": partial(gpus, overflow_convolutions), "model_dir": str(tmp_path / "cpu"), **placement}
    log = bundles.run("segmentation", "evaluate", phantoms, tmp_path / "gpu", **settings).ok().log
    assert "run again in float32" in log
    assert bundles.scores(tmp_path / "gpu")["dice"] == pytest.approx(bundles.scores(tmp_path / "cpu")["dice"], abs=1e-3)


def predict_from_last_features():
    labels = {f"label_{value}": value for value in range(6)}
    plan = Plan(labels, ["c"], [1] * 3, [{"kind": "none"}], [8] * 3, "", {})
    torch.manual_seed(0)
    network = ResidualUNet(3, 1, 6, [4, 4], [2], norm="instance").eval().to("cuda")
    network.decoder[0].mix[0].weight.data *= 2e5
    image = torch.randn(1, 1, 8, 8, 16).to("cuda")
    inferer = LabelMapInferer(plan, SlidingWindowInferer(plan.patch_size, 4, 0.25))
    expected = inferer(image, network)
    with torch.autocast("cuda"):
        assert not network(image).isfinite().all()
        assert torch.equal(inferer(image, network), expected) and len(expected.unique()) > 1


@on_gpus(1)
def test_more_labels_than_last_features(gpus):
    gpus.launch(1, predict_from_last_features).ok()


def test_a_networks_own_hooks_act_once_on_what_is_run_again():
    network = torch.nn.Linear(1, 1, bias=False).eval()
    torch.nn.init.constant_(network.weight, 1e3)
    network.register_forward_pre_hook(lambda _, args: args[0] * 2)
    network.register_forward_hook(lambda _, __, output: output / 1e5)
    keep_first_output(network)
    with torch.autocast("cpu", torch.float16):
        assert network(torch.tensor([100.0])).item() == 2


def train_overflowing(gpus, data, output, *faults, **settings):
    setup = partial(gpus, overflow_convolutions, *faults)
    settings = BRIEF | TINY["segmentation"].settings | settings
    return bundles.run("segmentation", "train", data, output, setup=setup, device=None, **settings)


@on_gpus(1)
@pytest.mark.parametrize(("faults", "dtype"), [((), "bfloat16"), ((without_bf16,), "float32")])
def test_segmentation_trains_with_or_without_bf16(faults, dtype, gpus, phantoms, tmp_path):
    log = train_overflowing(gpus, phantoms, tmp_path, print_training_types, *faults).ok().log
    assert "was skipped" not in log and set(re.findall(r"Trained in torch.(\w+)", log)) == {dtype}
    assert ("has no bf16" in log) == (dtype == "float32")
    assert json.loads((tmp_path / "models" / "plan.json").read_text())["network_args"]["norm_shortcuts"]


def test_a_run_that_stops_in_fp16_goes_on_as_its_message_says(phantoms, tmp_path):
    stopped = train_overflowing(Gpus(1), phantoms, tmp_path, amp="fp16", checkpoint_interval=2)
    assert stopped.codes == [1] and "go on with amp bf16" in stopped.log
    assert "Resuming from step 4" in train_overflowing(Gpus(1), phantoms, tmp_path, amp="bf16").ok().log


def largest_feature(norm_shortcuts):
    """With weights ten times their first size, as ConvMuon makes them within a few hundred steps."""
    torch.manual_seed(0)
    network = ResidualUNet(3, 1, 2, [8] * 6, [2] * 5, norm="instance", norm_shortcuts=norm_shortcuts)
    found = []
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            layer.weight.data *= 10
            layer.register_forward_hook(lambda _, __, output: found.append(output.abs().max().item()))
    network(torch.randn(1, 1, 64, 32, 32))
    return max(found)


def test_normalized_shortcuts_keep_a_deep_networks_features_small():
    assert 50 * largest_feature(True) < largest_feature(False)
