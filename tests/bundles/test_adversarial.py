"""The restoration bundle's adversarial phase."""

import csv
from functools import partial

import pytest
import torch

from monai_ext.datasets.synthetic.drawings import write_slides
from monai_ext.inference import Predictor
from monai_ext.networks import UNetDiscriminator
from tests.support import bundles, faults
from tests.support.gpus import Gpus, allow_one_wait_a_step
from tests.support.processes import ROOT, Job
from tests.support.vgg import write_vgg

CONFIGS = ROOT / "bundles" / "restoration" / "configs"
TERMS = ["pixel", "perceptual", "adversarial", "discriminator", "discriminator_real", "discriminator_fake"]
SMALL = {"patch_size": 16, "scale": 2, "network_args": {"features": 4, "blocks": 1}, "discriminator_def#features": 2}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adversarial")
    write_slides(folder / "data", 4, 34)
    write_vgg(folder / "vgg.pth")
    return folder


def train(home, output, size=1, setup=None, **settings):
    files = [str(CONFIGS / name) for name in ("train.json", "adversarial.json")]
    paths = {"dataset_dir": str(home / "data"), "output_dir": str(output), "vgg": str(home / "vgg.pth")}
    steps = {"batch_size": 2, "max_epochs": 2, "epoch_length": 4, "val_interval": 1, "checkpoint_interval": 2}
    return Job(
        size, bundles.run_files, files, setup, {**paths, **steps, **SMALL, "num_workers": 0, **settings}
    ).finish()


def in_turn(*setups):
    for setup in setups:
        setup()


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    "first",
    [
        pytest.param([], id="cpus"),
        pytest.param([Gpus(2), allow_one_wait_a_step], id="2 simulated"),
        pytest.param([Gpus(2, True)], id="2 real", marks=pytest.mark.gpu(2)),
    ],
)
def test_two_ranks_resume_exactly_and_log_every_loss(first, home, tmp_path):
    run = partial(train, home, size=2, accumulation_steps=2)
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert "has learned nothing" in run(whole, setup=partial(in_turn, *first)).ok().log
    assert any(run(killed, setup=partial(in_turn, *first, partial(faults.kill_at_step, 7))).codes)
    assert "Resuming from step 6" in run(killed, setup=partial(in_turn, *first)).ok().log
    assert bundles.results(killed) == bundles.results(whole)
    critics = [torch.load(output / "models" / "discriminator.pt", weights_only=True) for output in (whole, killed)]
    torch.testing.assert_close(*critics, atol=0, rtol=0)
    for row in rows(whole / "logs" / "train.csv"):
        pixel, perceptual, adversarial, critic, real, fake = (float(row[f"loss_{term}"]) for term in TERMS)
        assert [pixel + perceptual + adversarial, real + fake] == pytest.approx([float(row["loss"]), critic], rel=1e-4)
    distances = [float(row["feature_distance"]) for row in rows(whole / "logs" / "validation.csv")]
    assert bundles.scores(whole)["feature_distance"] == pytest.approx(min(distances), rel=1e-5)


def test_it_goes_on_from_trained_networks_and_predicts_without_them(home, tmp_path):
    train(home, tmp_path / "a", max_epochs=1).ok()
    first = {"init_weights": "model.pt", "discriminator_weights": "discriminator.pt"}
    first = {setting: str(tmp_path / "a" / "models" / name) for setting, name in first.items()}
    assert "learned nothing" not in train(home, tmp_path / "b", max_epochs=1, seed=1, **first).ok().log
    before, after = (torch.load(tmp_path / name / "models" / "discriminator.pt", weights_only=True) for name in "ab")
    assert 0 < (after["conv0.weight"] - before["conv0.weight"]).abs().max() < 1e-3
    assert Predictor(tmp_path / "b", "cpu")(torch.rand(3, 9, 8)).shape == (3, 18, 16)
    refused = train(home, tmp_path / "b", seed=1, adversarial_weight=0.5)
    assert any(refused.codes) and "the config's loss" in refused.log
    train(home, tmp_path / "b", seed=1).ok()
    bundles.run("restoration", "evaluate", home / "data", tmp_path / "b").ok()
    assert "Validation feature_distance" in bundles.Report(tmp_path / "b").images


def test_the_discriminator_has_basicsrs_size_and_takes_any_shape():
    network = UNetDiscriminator()
    assert sum(parameter.numel() for parameter in network.parameters()) == 4_376_897
    assert network(torch.rand(1, 3, 9, 21)).shape == (1, 1, 9, 21)
