"""MONAI's, Ignite's and torch's own parts, put at each bundle's ids."""

import csv
import json

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from monai_ext.datasets.synthetic.phantoms import write_phantoms
from monai_ext.losses import DetectionLoss
from tests.support import bundles, overlays
from tests.support.overlays import BUNDLES, run

every_bundle = pytest.mark.parametrize("bundle", BUNDLES)
PAIR = "$monai.handlers.from_engine(['pred', 'label'])"
LOSSES = {
    "segmentation": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
    "restoration": {"_target_": "torch.nn.MSELoss"},
    "video_sr": {"_target_": "torch.nn.MSELoss"},
    "detection": {"_target_": "torch.nn.BCEWithLogitsLoss"},
    "embedding": {"_target_": "torch.nn.CrossEntropyLoss"},
}
DICE = {"_target_": "MeanDice", "output_transform": PAIR}
ERROR = {"_target_": "MeanAbsoluteError", "output_transform": PAIR}
METRICS = {
    "segmentation": {**DICE, "num_classes": 9, "include_background": False},
    "restoration": ERROR,
    "video_sr": ERROR,
    "detection": DICE,
    "embedding": {
        "_target_": "ignite.metrics.Average",
        "output_transform": "$lambda out: out['pred'].norm(dim=1).mean()",
    },
}


class FirstBatch:
    """A handler that saves the first step's input and target."""

    def __init__(self, path):
        self.path = path

    def attach(self, engine):
        def save(engine):
            if engine.state.iteration == 1:
                torch.save(
                    [engine.state.output[key].as_subclass(torch.Tensor) for key in ("image", "label")], self.path
                )

        engine.add_event_handler(monai.engines.IterationEvents.MODEL_COMPLETED, save)


def first_batch(bundle, output, transforms):
    spy = {"_target_": f"{__name__}.FirstBatch", "path": str(output / "batch.pt")}
    overlay = {"+train#random_transforms": transforms, "+train#handlers": [spy]}
    if bundle == "segmentation":
        overlay["train#augmentation"] = []
    run(bundle, "train", output, overlay, max_epochs=1).ok()
    return torch.load(output / "batch.pt", weights_only=True)


@every_bundle
def test_a_transform_changes_the_input_and_not_the_target(bundle, tmp_path):
    image, label = first_batch(bundle, tmp_path / "plain", [])
    noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1, "std": 0.2, "sample_std": False}
    noisy, same_label = first_batch(bundle, tmp_path / "noisy", [noise])
    assert torch.equal(label, same_label) and (noisy - image).std() == pytest.approx(0.2, rel=0.1)
    assert not torch.equal((noisy - image)[0].round(decimals=3), (noisy - image)[1].round(decimals=3))
    if bundle != "embedding":
        flip = {"_target_": "Flipd", "keys": ["image", "label"], "spatial_axis": -1}
        torch.testing.assert_close(first_batch(bundle, tmp_path / "flipped", [flip]), [image.flip(-1), label.flip(-1)])


def test_a_detections_class_outlasts_a_transform_that_pads():
    target = torch.zeros(1, 3, 32, 32)
    target[0, 0, 8:20, 8:20], target[0, 2] = 1, 1
    output, moved = torch.randn(1, 3, 32, 32), target.clone()
    moved[0, 2, :3], moved[0, 1] = 0, 0.7
    assert DetectionLoss()(output, moved) == DetectionLoss()(output, target)


@every_bundle
def test_a_loss_a_key_metric_and_a_handler(bundle, tmp_path):
    saver = {"_target_": "MetricsSaver", "save_dir": str(tmp_path / "stock"), "metrics": "*"}
    overlay = {"loss": LOSSES[bundle], "validate#key_metric": {"stock": METRICS[bundle]}, "validate#handlers": [saver]}
    run(bundle, "train", tmp_path, overlay).ok()
    history = [float(row["stock"]) for row in csv.DictReader((tmp_path / "logs" / "validation.csv").open())]
    assert bundles.scores(tmp_path)["stock"] == pytest.approx(max(history))
    assert float((tmp_path / "stock" / "metrics.csv").read_text().split(",")[1]) == pytest.approx(history[-1])
    assert "Validation stock" in bundles.Report(tmp_path).images
    run(bundle, "evaluate", tmp_path, overlay, model_dir=None).ok()
    assert bundles.scores(tmp_path)["stock"] == pytest.approx(max(history))


@every_bundle
def test_an_additional_metric_reaches_the_scores(bundle, tmp_path):
    run(bundle, "evaluate", tmp_path, {"validate#additional_metrics": {"stock": METRICS[bundle]}}).ok()
    scores = bundles.scores(tmp_path)
    assert 0 <= scores["stock"] <= 1.001 and set(bundles.TINY[bundle].scores) < set(scores)
    if bundle == "segmentation":
        assert scores["stock"] == pytest.approx(scores["dice"], abs=1e-5)


def in_space(path):
    image = nibabel.as_closest_canonical(nibabel.load(path))
    return image.affine, image.get_fdata().squeeze()


@pytest.mark.parametrize("bundle", ["segmentation", "restoration"])
def test_save_image_writes_a_scan_where_ours_does(bundle, tmp_path):
    scan = nibabel.load(overlays.data("segmentation") / "images" / "phantom_000.nii").as_reoriented(
        [[2, -1], [0, 1], [1, -1]]
    )
    (tmp_path / "in").mkdir()
    nibabel.save(scan, tmp_path / "in" / "scan.nii.gz")
    model = {}
    if bundle == "restoration":
        data = write_phantoms(tmp_path / "data", 5, (16, 16, 12))
        run(bundle, "train", tmp_path, dataset_dir=data, max_epochs=1, degradation="bicubic").ok()
        model = {"model_dir": str(tmp_path / "models")}
    save = {"_target_": "SaveImaged", "keys": "pred", "output_dir": str(tmp_path / "stock")}
    run(bundle, "inference", tmp_path, {"+postprocessing#transforms": [save]}, tmp_path / "in", **model).ok()
    ours, stock = (
        in_space(tmp_path / "predictions" / "scan.nii.gz"),
        in_space(tmp_path / "stock/scan/scan_trans.nii.gz"),
    )
    np.testing.assert_allclose(stock[0], ours[0], atol=1e-4)
    assert np.array_equal(stock[1], ours[1]) and abs(stock[0][0, 0]) == (8 if bundle == "segmentation" else 4)


@pytest.mark.parametrize("bundle", ["restoration", "video_sr", "detection"])
def test_save_image_writes_each_2d_prediction_under_its_name(bundle, tmp_path):
    save = {"_target_": "SaveImaged", "keys": "pred", "output_dir": str(tmp_path / "stock"), "separate_folder": False}
    run(bundle, "inference", tmp_path, {"+postprocessing#transforms": [{**save, "output_postfix": ""}]}).ok()
    ours = sorted((tmp_path / "predictions").rglob("*.png"))
    assert len(ours) == len(list((tmp_path / "stock").iterdir())) > 1
    for path in ours:
        name = "_".join(path.relative_to(tmp_path / "predictions").with_suffix(".nii.gz").parts)
        stock = nibabel.load(tmp_path / "stock" / name).get_fdata().squeeze() * (1 if bundle == "restoration" else 255)
        np.testing.assert_allclose(stock, np.asarray(Image.open(path)), atol=0.01)


def add_two_blobs(pred):
    pred = pred * 0
    pred[:, :4, :4], pred[:, 9:11, 9:11] = 1, 1
    return pred


@pytest.mark.parametrize("bundle", ["segmentation", "detection"])
def test_keep_largest_component_reaches_the_saved_file(bundle, tmp_path):
    blobs = {
        "_target_": "Lambdad",
        "keys": "pred",
        "func": {"_target_": f"{__name__}.add_two_blobs", "_mode_": "callable"},
    }
    keep = {"_target_": "KeepLargestConnectedComponentd", "keys": "pred"}
    run(bundle, "inference", tmp_path, {"+postprocessing#transforms": [blobs, keep]}).ok()
    path = sorted((tmp_path / "predictions").glob("*_000.*"))[0]
    mask = np.asarray(Image.open(path) if bundle == "detection" else nibabel.load(path).dataobj)
    assert ndimage.label(mask)[1] == 1 and mask[:4, :4].all()


class TwoOutputs(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        output = self.network(images)
        return output, output.mean()


@every_bundle
def test_of_several_outputs_the_first_is_the_prediction(bundle, tmp_path):
    overlay = {"network_def": {"_target_": f"{__name__}.TwoOutputs", "network": "$@plan.build_network()"}}
    run(bundle, "train", tmp_path, overlay).ok()
    run(bundle, "train", tmp_path / "plain").ok()
    ours, plain = (
        [float(row["loss"]) for row in csv.DictReader((folder / "logs" / "train.csv").open())]
        for folder in (tmp_path, tmp_path / "plain")
    )
    assert ours == pytest.approx(plain, rel=1e-4)
    model = {"model_dir": str(tmp_path / "models")}
    assert "Give this command that network_def too" in run(bundle, "inference", tmp_path, **model).log
    run(bundle, "inference", tmp_path, overlay, **model).ok()


@pytest.mark.parametrize("loss", [None, {"_target_": "DeepSupervisionLoss", "loss": LOSSES["segmentation"]}])
def test_a_network_with_deep_supervision(tmp_path, loss):
    arguments = {"dsdepth": 2, "init_filters": 4, "blocks_down": [1, 1, 1]}
    settings = {"network_name": "SegResNetDS", "network_args": arguments, "max_epochs": 1}
    run("segmentation", "train", tmp_path, loss and {"loss": loss}, **settings).ok()
    assert json.loads((tmp_path / "eval" / "metrics.json").read_text())["dice"] >= 0


def test_an_ensemble_takes_the_configs_windows(tmp_path):
    def predictions(name, mode, **settings):
        run("segmentation", mode, tmp_path / name, **settings).ok()
        return overlays.files(tmp_path / name / "predictions")

    small, models = {"windows#roi_size": [8, 8, 8]}, {"model_dirs": [overlays.model_dir("segmentation")]}
    alone = predictions("alone", "inference", **small)
    assert predictions("small", "ensemble", **small, **models) == alone != predictions("usual", "ensemble", **models)
