"""BasicSR's generators and their weights files, with no training run."""

import dataclasses
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.datasets.synthetic.drawings import write_slides
from monai_ext.errors import DataError, SettingError
from monai_ext.inference import Predictor, export
from monai_ext.inferers import TiledInferer
from monai_ext.io.raster import read_raster, write_raster
from monai_ext.metrics import psnr
from monai_ext.networks import ResidualUpscaler, RRDBNet, SRVGGNetCompact
from monai_ext.tasks.restoration import Plan
from monai_ext.tasks.restoration.datasets import as_input
from monai_ext.tasks.restoration.export import InOwnUnits
from monai_ext.tasks.restoration.generators import generator_to_tune
from tests.support import bundles, faults
from tests.support.formats import FIXTURES
from tests.support.gpus import allow_one_wait_a_step, on_gpus
from tests.support.processes import ROOT, Job

CONFIGS = ROOT / "bundles" / "restoration" / "configs"
LEAKY = {"network_args": {"act_type": "leakyrelu"}}
run = partial(bundles.run, "restoration")


@pytest.fixture(scope="module")
def basicsr(tmp_path_factory):
    shutil.unpack_archive(FIXTURES / "basicsr.zip", folder := tmp_path_factory.mktemp("weights é"))
    return folder


def expected(basicsr, name):
    return torch.from_numpy(np.load(basicsr / "expected.npz")[name])


@pytest.mark.parametrize("name", ["rrdb_x4", "rrdb_x2", "rrdb_x1", "srvgg_x2", "srvgg_leaky_x3"])
def test_inference_is_basicsrs_forward_pass(basicsr, name):
    predictor = Predictor(basicsr / f"{name}.pth", "cpu", overrides=LEAKY if "leaky" in name else {})
    levels, theirs = expected(basicsr, "image"), expected(basicsr, name)
    torch.testing.assert_close(predictor(levels / 255).as_tensor(), theirs, atol=1e-5, rtol=0)
    for peak, image in ((255, levels), (65535, levels.numpy().astype(np.uint16) * 257)):
        assert (predictor(image).as_tensor().float() - peak * theirs.clamp(0, 1)).abs().max() < 0.5 + peak * 1e-5


@pytest.mark.parametrize(
    ("network", "tensors", "parameters"),
    [(RRDBNet, 702, 16_697_987), (partial(SRVGGNetCompact, num_conv=32), 101, 1_213_296)],
)
def test_the_sizes_are_those_of_basicsrs_networks(network, tensors, parameters):
    with torch.device("meta"):
        state = network().state_dict()
    assert (len(state), sum(value.numel() for value in state.values())) == (tensors, parameters)


@pytest.mark.parametrize(("name", "scale"), [("rrdb_x2", 2), ("srvgg_x2", 2)])
def test_tiles_give_the_result_of_one_pass(basicsr, name, scale):
    network, image = Predictor(basicsr / f"{name}.pth", "cpu").model.new_network(), torch.rand(1, 3, 100, 6)
    with torch.no_grad():
        torch.testing.assert_close(TiledInferer([scale] * 2, 10)(image, network), network(image))


@pytest.mark.parametrize(
    ("ends", "window"), [((0, 0.4), (0, 1)), ((9, 4000), (0, 4095)), ((-1000, 900), (-1000, 2047))]
)
def test_the_network_and_its_export_see_values_in_0_to_1(basicsr, ends, window):
    plan, image = Plan.of_weights(basicsr / "rrdb_x1.pth", {}, False), torch.linspace(*ends, 48).view(3, 4, 4)
    assert as_input(plan, image.numpy())["window"][:, 0].flatten().tolist() == list(window)
    darkened = InOwnUnits(torch.nn.Hardtanh(0, 0.25), plan, 1)(image[None])[0]
    torch.testing.assert_close(darkened, image.clamp(max=window[0] + window[1] / 4))


def test_a_plan_says_in_which_range_its_network_takes_values(basicsr):
    assert (Plan.of_weights(basicsr / "srvgg_x2.pth", {}, False).input_range, Plan.example().input_range) == (
        "whole",
        "robust",
    )


def test_our_own_model_needs_no_plan_in_2d(tmp_path, caplog):
    network, image = ResidualUpscaler(2, 1, 3, features=4, blocks=2, stride=2), torch.randint(256, (1, 6, 8))
    torch.nn.init.normal_(network.decoder.last.weight, std=0.1)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    ours = Predictor(tmp_path / "model.pt", "cpu")(image.to(torch.uint8)).as_tensor()
    assert (ours - 255 * network(image[None] / 255)[0].clamp(0, 1)).abs().max() < 0.501 and "no plan" in caplog.text
    with pytest.raises(DataError, match="weights alone do not tell"):
        Predictor(tmp_path / "model.pt", "cpu")(torch.linspace(-1000, 400, 48).view(1, 6, 8))


def test_our_own_weights_alone_are_not_scored_in_hounsfield_units(tmp_path):
    torch.save(ResidualUpscaler(2, 1, 2, features=4, blocks=1).state_dict(), tmp_path / "model.pt")
    for number in range(3):
        image = 1400 * torch.rand(1, 32, 32, generator=torch.Generator().manual_seed(number)) - 1000
        write_raster(tmp_path / "data" / str(number), image, torch.float32)
    weights = str(tmp_path / "model.pt")
    outcome = run("evaluate", tmp_path / "data", tmp_path / "out", weights=weights, degradation="bicubic")
    assert outcome.codes == [1] and "weights alone do not tell" in outcome.log and "Traceback" not in outcome.log


def test_what_the_weights_cannot_tell_is_asked_for(basicsr, tmp_path):
    def refused(content, message, **overrides):
        torch.save(content, tmp_path / "w.pth")
        with pytest.raises((DataError, SettingError), match=message):
            Predictor(tmp_path / "w.pth", "cpu", overrides=overrides)

    rrdb, srvgg, leaky = (
        torch.load(basicsr / f"{name}.pth", weights_only=True)["params"]
        for name in ("rrdb_x4", "srvgg_x2", "srvgg_leaky_x3")
    )
    refused(leaky, "--network_args .*act_type")
    refused(rrdb, r"enlarges by \[4, 4\], and not by \[2, 2\]", scale=2)
    refused(dict(list(rrdb.items())[:-1]), "no plan.json beside it, and its keys")
    refused(ResidualUpscaler(3, 1, 2, 4, 1).state_dict(), "no plan.json beside it, and its keys")
    refused({"large": rrdb, "small": srvgg}, "large, small. Choose one")
    assert Predictor(tmp_path / "w.pth", "cpu", overrides={"weights_key": "small"}).plan.scale == [2, 2]


def test_settings_that_do_not_suit_the_generator_are_named(basicsr):
    plan = Plan.of_weights(basicsr / "rrdb_x2.pth", {}, False)
    for change, message in [
        ({"scale": [3, 3]}, "1, 2 or 4"),
        ({"scale": [2, 1]}, "one scale"),
        ({"patch_size": 30}, "multiple of 4"),
    ]:
        with pytest.raises(SettingError, match=message):
            dataclasses.replace(plan, **change)
    with pytest.raises(SettingError, match="Add --network_name SRVGGNetCompact"):
        generator_to_tune(basicsr / "srvgg_x2.pth", None, "RRDBNet", None)
    with pytest.raises(DataError, match="is a folder"):
        Plan.of_weights(basicsr, {}, False)


def test_an_export_from_weights_alone(basicsr, tmp_path):
    folder = export(basicsr / "rrdb_x2.pth", tmp_path / "export", onnx=True, device="cpu")
    exported = torch.jit.load(folder / "models" / "model.ts")(expected(basicsr, "image")[None].float())[0]
    torch.testing.assert_close(exported / 255, expected(basicsr, "rrdb_x2"), atol=1e-5, rtol=0)


def test_the_bundle_runs_weights_alone(basicsr, tmp_path):
    write_raster(tmp_path / "in" / "a", expected(basicsr, "image"), torch.uint8)
    infer = partial(run, "inference", tmp_path / "in", tmp_path, weights=str(basicsr / "srvgg_x2.pth"))
    assert "under params_ema" in infer().ok().log
    first = read_raster(tmp_path / "predictions" / "a.png")
    assert (first - 255 * expected(basicsr, "srvgg_x2").clamp(0, 1)).abs().max() < 0.501
    infer(weights_key="params").ok()
    assert torch.equal(read_raster(tmp_path / "earlier" / "1" / "predictions" / "a.png"), first)
    assert not torch.equal(read_raster(tmp_path / "predictions" / "a.png"), first)


def test_any_other_upscaler_runs_with_its_network_def(tmp_path):
    network, image = torch.nn.ConvTranspose2d(3, 3, 2, stride=2), torch.randint(256, (3, 6, 8), dtype=torch.uint8)
    torch.save({"params": network.state_dict()}, tmp_path / "w.pth")
    write_raster(tmp_path / "in" / "a", image, torch.uint8)
    given = {"weights": str(tmp_path / "w.pth"), "scale": 2, "network_def": "$torch.nn.ConvTranspose2d(3, 3, 2, 2)"}
    run("inference", tmp_path / "in", tmp_path, **given).ok()
    assert (
        read_raster(tmp_path / "predictions" / "a.png") - 255 * network(image / 255).clamp(0, 1)
    ).abs().max() < 0.501


def test_weights_alone_and_bicubic_are_scored(basicsr, tmp_path):
    (low := tmp_path / "data" / "lr").mkdir(parents=True)
    model, scores = Predictor(basicsr / "srvgg_x2.pth", "cpu"), []
    for path in write_slides(tmp_path / "data" / "hr", 3, 32).iterdir():
        Image.open(path).reduce(2).save(low / path.name)
        enlarged = np.array(Image.open(low / path.name).resize((32, 32), Image.Resampling.BICUBIC)).transpose(2, 0, 1)
        results = model(low / path.name).as_tensor(), enlarged
        scores.append([psnr(result / 255, read_raster(path) / 255) for result in results])
    networks, pillows = np.mean(scores, axis=0)
    run("evaluate", low.parent, tmp_path / "net", weights=str(basicsr / "srvgg_x2.pth")).ok()
    run("evaluate", low.parent, tmp_path / "plain", weights="bicubic").ok()
    net, plain = bundles.scores(tmp_path / "net"), bundles.scores(tmp_path / "plain")
    assert net["psnr"] == pytest.approx(networks, abs=1e-4) and plain["psnr"] == pytest.approx(pillows, abs=0.05)
    assert plain["psnr"] == pytest.approx(net["input_psnr"], abs=1e-3)
    assert any("there are no weights" in text for text in bundles.Report(tmp_path / "plain").texts)


@on_gpus(1)
def test_the_l1_phase_starts_from_basicsrs_weights_and_resumes(gpus, basicsr, tmp_path):
    def train(output, *setup, **settings):
        files = [str(CONFIGS / name) for name in ("train.json", "real_esrgan_l1.json")]
        settings |= {"dataset_dir": str(tmp_path / "data"), "output_dir": str(output), "num_workers": 0}
        settings |= {"patch_size": 32, "batch_size": 2, "max_epochs": 1, "epoch_length": 5, "checkpoint_interval": 2}
        return Job(1, bundles.run_files, files, partial(gpus, allow_one_wait_a_step, *setup), settings).finish()

    write_slides(tmp_path / "data", 3, 34)
    start = basicsr / "rrdb_x2.pth"
    train(tmp_path / "whole", init_weights=str(start)).ok()
    assert any(train(tmp_path / "killed", partial(faults.kill_at_step, 3), init_weights=str(start)).codes)
    assert "Resuming from step 2" in train(tmp_path / "killed").ok().log
    assert bundles.results(tmp_path / "killed") == bundles.results(tmp_path / "whole")
    before = torch.load(start, weights_only=True)["params"]
    after = torch.load(tmp_path / "whole" / "models" / "model.pt", weights_only=True)
    assert list(after) == list(before) and 0 < max((after[key] - before[key]).abs().max() for key in after) < 5 * 3e-4
    assert json.loads((tmp_path / "whole" / "run.json").read_text())["parts"]["loss"] == "L1Loss()"


def test_an_ensemble_whose_networks_take_other_ranges_is_refused(basicsr, tmp_path):
    torch.save(ResidualUpscaler(2, 3, 4, features=4, blocks=1).state_dict(), tmp_path / "own.pt")
    with pytest.raises((DataError, SettingError), match="input_range"):
        Predictor([tmp_path / "own.pt", basicsr / "rrdb_x4.pth"], "cpu")
