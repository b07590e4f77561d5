"""Detection and embedding on a pretrained backbone."""

import json
import shutil
from functools import partial

import pytest
import torch

from monai_ext.inference import export
from tests.support import bundles, faults
from tests.support.backbones import write_backbone
from tests.support.gpus import Gpus

STEPS = {"batch_size": 4, "max_epochs": 1, "epoch_length": 4, "checkpoint_interval": 2}


def weights(output):
    return torch.load(output / "models" / "model.pt", weights_only=True)


def in_turn(*setups):
    for setup in setups:
        setup()


def test_stages_freeze_only_the_published_weights_and_the_model_needs_no_download(tmp_path):
    published = write_backbone(tmp_path / "resnet", "resnet").state_dict()
    data = bundles.TINY["detection"].write(tmp_path / "data")
    train = partial(bundles.run, "detection", "train", data, held_out=1.0, **STEPS)
    assert (
        "no weights to start from"
        not in train(tmp_path / "cls", stage="cls", pretrained_backbone=str(tmp_path / "resnet")).ok().log
    )
    shutil.rmtree(tmp_path / "resnet")
    assert "are of the backbone" in train(tmp_path / "seg", stage="seg", pretrained_backbone=str(data)).log
    train(tmp_path / "seg", stage="seg").ok()
    first, second = weights(tmp_path / "cls"), weights(tmp_path / "seg")
    torch.testing.assert_close({key: second[f"backbone.model.{key}"] for key in published}, dict(published))
    changed = {key for key in first if not torch.allclose(first[key], second[key], atol=1e-6)}
    assert changed == {key for key in first if key.startswith("mask_head.")}
    assert (export(tmp_path / "seg", tmp_path / "export", onnx=True) / "models" / "model.onnx").is_file()
    assert not any(str(tmp_path).encode() in content for content in bundles.snapshot(tmp_path / "export").values())
    assert "pretrained model resnet" in (tmp_path / "export" / "docs" / "README.md").read_text()


@pytest.mark.parametrize(("bundle", "kind"), [("detection", "dinov2"), ("embedding", "resnet")])
@pytest.mark.parametrize(
    "gpus", [pytest.param(Gpus(2), id="simulated"), pytest.param(Gpus(2, True), id="real", marks=pytest.mark.gpu(2))]
)
def test_two_gpus_resume_exactly_without_the_source(bundle, kind, gpus, tmp_path):
    write_backbone(tmp_path / kind, kind)
    data = bundles.TINY[bundle].write(tmp_path / "data")
    train = partial(
        bundles.run, bundle, "train", data, size=2, device=None, pretrained_backbone=str(tmp_path / kind), **STEPS
    )
    train(tmp_path / "whole", setup=gpus).ok()
    assert any(train(tmp_path / "killed", setup=partial(in_turn, gpus, partial(faults.kill_at_step, 3))).codes)
    shutil.rmtree(tmp_path / kind)
    assert "Resuming from step 2" in train(tmp_path / "killed", setup=gpus).ok().log
    assert bundles.results(tmp_path / "killed") == bundles.results(tmp_path / "whole")


def test_a_stage_that_embedding_leaves_out_stays_as_it_came_under_sync_batch_norm(tmp_path):
    write_backbone(tmp_path / "resnet", "resnet")
    first, second = tmp_path / "detection", tmp_path / "embedding"
    data = bundles.TINY["detection"].write(tmp_path / "slides")
    bundles.run("detection", "train", data, first, pretrained_backbone=str(tmp_path / "resnet"), **STEPS).ok()
    start = {key.replace("backbone.", "backbone.encoder.", 1): value for key, value in weights(first).items()}
    torch.save(start, first / "models" / "start.pt")
    settings = {"init_weights": str(first / "models" / "start.pt"), "image_size": 16, "sync_batch_norm": True}
    data = bundles.TINY["embedding"].write(tmp_path / "signs")
    bundles.run("embedding", "train", data, second, size=2, setup=Gpus(2), device=None, **settings, **STEPS).ok()
    stages = {key: value for key, value in weights(second).items() if ".stages." in key}
    unchanged = {key for key, value in stages.items() if torch.allclose(value, start[key], atol=1e-6)}
    assert unchanged >= {key for key in stages if ".stages.1." in key} > set()
    assert not any(".stages.0." in key and "running_mean" in key for key in unchanged)
    assert "transformers" in json.loads((second / "run.json").read_text())["versions"]


@pytest.mark.parametrize("other", [{"network_name": "ResNet"}, {"network_def": {"_target_": "torch.nn.Identity"}}])
def test_a_backbone_beside_another_network_is_refused(other, tmp_path):
    data = bundles.TINY["embedding"].write(tmp_path / "data")
    outcome = bundles.run("embedding", "train", data, tmp_path / "out", pretrained_backbone=str(tmp_path), **other)
    assert any(outcome.codes) and f"so {next(iter(other))} has no use" in outcome.log
