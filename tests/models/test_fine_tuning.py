"""A run with `init_weights` goes on from its source: with its plan, and with each class's own weights."""

import dataclasses
import json

import nibabel
import numpy as np
import pytest
import torch

from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.errors import DataError
from monai_ext.models.config import Config
from monai_ext.models.fine_tuning import start_from
from monai_ext.models.model import Model
from monai_ext.models.network_io import first_output
from monai_ext.tasks import embedding, segmentation
from tests.support import bundles, overlays
from tests.support.models import saved, segmenter

BOXES = {"bright": (np.s_[4:12, 2:7, 4:12], 200), "dark": (np.s_[4:12, 9:14, 4:12], -200), "dot": (np.s_[13:, :3], 0)}
WIDER = {"_target_": "monai_ext.networks.ResidualUNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3}
WIDER |= {"features": [12, 24], "strides": [2]}
STILL = {"max_epochs": 1, "epoch_length": 1, "learning_rate": 1e-9, "ema_decay": 1}
NETWORKS = {
    "planned": {"network_args": {"features": [4, 8, 8], "strides": [2, 2], "heads": 2}, "patch_size": [8, 16, 8]},
    "UNet": {"network_name": "UNet", "network_args": {"channels": [4, 8], "strides": [2], "num_res_units": 2}},
    "recorded": {
        "overlays": {
            "network_def": {
                "_target_": "monai.networks.nets.SegResNet",
                **{"out_channels": 3, "blocks_down": [1, 1], "blocks_up": [1]},
            }
        }
    },
}


def plan_of(run):
    return json.loads((run / "models" / "plan.json").read_text())


def logits(network, shape=(1, 1, 8, 16, 8)):
    with torch.no_grad():
        return first_output(network.eval()(torch.randn(shape, generator=torch.Generator().manual_seed(0))))[0]


def tuned(run, plan):
    source = Model([run / "models" / "model.pt"], type(plan), Config(), {})
    if "network_def" in source.plan.overlays:
        plan.adopt_network(source.plan)
    network = plan.build_network()
    start_from(network, plan, source)
    return source.load_into(source.plan.build_network()), network


def relabeled(run, **fields):
    return segmentation.Plan(
        **{key: plan_of(run)[key] for key in plan_of(run).keys() - {"task", "format_version"}} | fields
    )


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("labels", "rows"),
    [
        ({"Right": 1, "left": 5}, [0, 2, 1]),
        ({"new": 1, "right": 2, "left": 3}, [0, None, 2, 1]),
        ({"label_1": 1, "label_2": 2, "label_3": 3}, [0, 1, 2, None]),
    ],
)
def test_an_old_label_keeps_its_logits_and_a_new_one_never_wins(network, labels, rows, tmp_path):
    run = segmenter(tmp_path, **NETWORKS[network])
    before, after = map(logits, tuned(run, relabeled(run, labels=labels)))
    for own, row in zip(after, rows, strict=True):
        if row is not None:
            torch.testing.assert_close(own, before[row], atol=1e-5, rtol=1e-4)
        else:
            assert (own < before.amax(0)).all()


def test_a_new_region_starts_nowhere(tmp_path):
    run = segmenter(tmp_path, regions={"both": [1, 2], "right": [2]}, painted=[1, 2])
    plan = relabeled(run, regions={"both": [1, 2], "left": [1], "right": [2]}, painted=[1, 1, 2])
    before, after = map(logits, tuned(run, plan))
    torch.testing.assert_close(after[[0, 2]], before)
    assert after[1].max() < 0


def test_a_network_whose_outputs_cannot_be_found_is_refused(tmp_path):
    run = segmenter(tmp_path)
    path = run / "models" / "plan.json"
    path.write_text(json.dumps(plan_of(run) | {"overlays": {"network_def": "$mine()"}}))
    plan = relabeled(run, labels={"right": 1, "left": 2}, overlays={})
    with pytest.raises(DataError, match="Number the labels as the source has them"):
        start_from(plan.build_network(), plan, Model([path.with_name("model.pt")], type(plan), Config(), {}))


def test_an_identity_keeps_its_direction(tmp_path):
    def plan(*names):
        cases = [f"{name}/{len(names)}.png" for name in names]
        return embedding.Plan(
            [16, 16], 8, len(names), False, "Regressor", {"channels": [4], "strides": [2]}, train_cases=cases
        )

    saved(plan("a", "b", "c"), tmp_path)
    for names, rows in (("cba", [2, 1, 0]), ("cazb", [2, 0, None, 1])):
        before, after = tuned(tmp_path, plan(*names))
        assert all(
            row is None or torch.equal(after.directions[n], before.directions[row]) for n, row in enumerate(rows)
        )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for number in range(6):
        (folder := root / "data" / f"c{number}" / "masks").mkdir(parents=True)
        scan = np.random.default_rng(number).normal(300, 20, (16, 16, 16)).astype(np.float32)
        for name, (box, contrast) in BOXES.items():
            mask = np.zeros(scan.shape, np.uint8)
            mask[box] = 1
            scan[box] += contrast
            nibabel.Nifti1Image(mask, np.eye(4)).to_filename(folder / f"{name}.nii")
        nibabel.Nifti1Image(scan, np.eye(4)).to_filename(folder.parent / "mr.nii")
    settings = {"max_epochs": 1, "epoch_length": 80, "batch_size": 2, "ema_decay": 0.8, "spacing": 1.1}
    settings |= {"labels": {"bright": 1, "dark": 2}, "network_args": {"features": [12, 20]}}
    bundles.run("segmentation", "train", root / "data", root / "run", **settings).ok()
    return root


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({"labels": {"dark": 1, "bright": 2}}, 0.001),
        ({"labels": {"dot": 1, "bright": 2, "dark": 3}}, 0.01),
        ({"labels": {"dark": 1, "bright": 2}, "network_args": {"features": [12, 24]}}, 0.01),
        ({"labels": {"dark": 1, "bright": 2}, "network_def": WIDER}, 0.01),
    ],
)
def test_the_rate_is_lower_where_nothing_starts_afresh(source, settings, rate, tmp_path):
    brief = {"max_epochs": 1, "epoch_length": 1, "batch_size": 2}
    run = ("segmentation", "train", source / "data", tmp_path)
    bundles.run(*run, init_weights=str(source / "run"), **brief, **settings).ok()
    assert CheckpointFolder(tmp_path / "models").load()["identity"]["learning_rate"] == rate
    if rate < 0.01:
        assert "Resuming" in bundles.run(*run, **settings, **brief | {"max_epochs": 2}).ok().log


@pytest.mark.parametrize("labels", [{"dark": 1, "bright": 2}, {"dot": 1, "bright": 2, "dark": 3}])
def test_fine_tuning_starts_at_its_sources_dice_and_resumes_without_it(source, labels, tmp_path):
    run = ("segmentation", "train", source / "data", tmp_path)
    bundles.run(*run, init_weights=str(source / "run"), labels=labels, batch_size=2, **STILL).ok()
    before, after = bundles.scores(source / "run"), bundles.scores(tmp_path)
    for name in ("dice_bright", "dice_dark"):
        assert before[name] > 0.8 and after[name] == pytest.approx(before[name], abs=0.01)
    assert "Resuming" in bundles.run(*run, labels=labels, **STILL | {"max_epochs": 2}).ok().log


def test_scans_in_other_units_do_not_inherit_the_normalization_unasked(source, tmp_path):
    start = {"init_weights": overlays.model_dir("segmentation"), **STILL}
    run = ("segmentation", "train", source / "data", tmp_path)
    assert "set normalization and spacing" in bundles.run(*run, **start).log
    bundles.run(*run, normalization="volume", spacing=1, batch_size=2, **start).ok()


@pytest.mark.parametrize(
    ("bundle", "fields", "setting"),
    [
        ("segmentation", ("spacing", "normalization", "network_name", "network_args"), {"patch_size": [8, 8, 8]}),
        ("restoration", ("scale", "channels", "network_name", "network_args"), {"patch_size": [20, 20]}),
        ("video_sr", ("scale", "frames", "noise", "network_args"), {"patch_size": 8}),
        ("detection", ("image_size", "patch_size", "network_args"), {"crop_size": [16, 16]}),
        ("embedding", ("image_size", "embedding_size", "network_args"), {}),
    ],
)
def test_every_bundle_inherits_what_is_not_set(bundle, fields, setting, tmp_path):
    stored = overlays.data(bundle).parent / "trained"
    start = {"init_weights": str(stored), "batch_size": 4, **STILL}
    log = bundles.run(bundle, "train", overlays.data(bundle), tmp_path, **start, **setting).ok().log
    assert "start afresh" not in log
    assert plan_of(tmp_path).items() >= ({name: plan_of(stored)[name] for name in fields} | setting).items()


def test_a_label_keeps_its_voxels_between_a_softmax_and_sigmoids(tmp_path):
    exclusive = dataclasses.replace(segmentation.Plan.example(), labels={"background": 0, "organ": 1})
    overlapping = dataclasses.replace(exclusive, labels={"new": 1, "organ": 2}, regions={"new": [1], "organ": [2]})
    image = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))

    def organ(plan, network):
        logits = network.eval()(image)[0]
        return logits[1] > 0 if plan.regions else logits.argmax(0) == 1

    for number, (old, new) in enumerate([(exclusive, overlapping), (overlapping, exclusive)]):
        torch.manual_seed(0)
        source, network = old.build_network(), new.build_network()
        source.heads[0].bias.data -= source.eval()(image).mean((0, 2, 3, 4)).detach() + 3 * (not old.regions)
        old.save(tmp_path / str(number))
        torch.save(source.state_dict(), tmp_path / str(number) / "model.pt")
        start_from(network, new, Model([tmp_path / str(number) / "model.pt"], segmentation.Plan, Config(), {}))
        assert torch.equal(organ(new, network), organ(old, source)) and 0.1 < organ(old, source).float().mean() < 0.9
