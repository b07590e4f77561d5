"""A MONAI bundle's weights see what they saw in the bundle, as stock MONAI shows by running the same config."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser
from monai.networks.nets import UNet
from monai.transforms import Compose, Orientation

from monai_ext.cases.scans.reading import read_scan
from monai_ext.cases.table import Table
from monai_ext.errors import DataError
from monai_ext.inference import Predictor
from monai_ext.inference.stock import inference_config
from monai_ext.models.fine_tuning import start_from
from monai_ext.tasks import restoration
from monai_ext.tasks.segmentation import Plan
from monai_ext.tasks.segmentation.cases import _follow_channels
from monai_ext.tasks.segmentation.export.config import stock_config
from monai_ext.tasks.segmentation.planning.stock_networks import derive_network_args
from monai_ext.utils.weights import load_weights
from monai_ext.workflow.model_choice import open_source
from tests.support.formats import FIXTURES
from tests.support.models import segmenter, write_scan


def step(name, keys="image", **arguments):
    return {"_target_": name, "keys": keys, **arguments}


UNET = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}
LOADING = [step("LoadImaged"), step("EnsureChannelFirstd"), step("Orientationd", axcodes="RAS")]
SPACING = step("Spacingd", pixdim="@pixdim", mode="bilinear")
WINDOW = step("ScaleIntensityRanged", a_min=150, a_max=240, b_min=-1, b_max=1, clip=True)
SCALINGS = {
    "window": [WINDOW],
    "ends": [step("NormalizeIntensityd", nonzero=True), step("ScaleIntensityd", minv=-1.0, maxv=1.0)],
    "percentiles": [step("ScaleIntensityRangePercentilesd", lower=5, upper=95, b_min=0, b_max=1, clip=True)],
}
ARGMAX = [step("Activationsd", "pred", softmax=True), step("AsDiscreted", "pred", argmax=True)]
SIGMOID = [step("Activationsd", "pred", sigmoid=True), step("AsDiscreted", "pred", threshold=0.5)]


def write_bundle(folder, steps=(*LOADING, SPACING, WINDOW), closing=ARGMAX, names=("background", "a", "b"), **ids):
    config = {
        "pixdim": [1.1, 0.9, 2.3],
        "network_def": {"_target_": "UNet", **UNET},
        "preprocessing": {"_target_": "Compose", "transforms": list(steps)},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8, 12, 8], "overlap": 0.5, "mode": "gaussian"},
        "postprocessing": {"_target_": "Compose", "transforms": closing},
        **ids,
    }
    formats = {"inputs": {"image": {"modality": "CT"}}, "outputs": {"pred": {"channel_def": dict(enumerate(names))}}}
    for name in ("configs", "models"):
        (folder / name).mkdir()
    (folder / "configs" / "inference.json").write_text(json.dumps(config))
    (folder / "configs" / "metadata.json").write_text(json.dumps({"network_data_format": formats}))
    torch.manual_seed(0)
    state = UNet(**UNET).state_dict()
    for name in state:
        if name.endswith("A.weight"):
            state[name] = torch.tensor([0.6])
    torch.save(state, folder / "models" / "model.pt")
    return config


def source_of(folder, **settings):
    return open_source(Plan, {"init_weights": folder, **settings})


def stock_network(folder):
    network = UNet(**UNET).eval()
    network.load_state_dict(torch.load(folder / "models" / "model.pt"))
    return network


@pytest.mark.parametrize(("scaling", "order"), [("window", "RAS"), ("ends", "LPS")])
def test_the_plan_gives_the_labels_of_stock_monai(scaling, order, tmp_path):
    steps = [*LOADING[:2], step("Orientationd", axcodes=order), SPACING, *SCALINGS[scaling]]
    parser = ConfigParser(write_bundle(tmp_path, steps))
    scan = write_scan(tmp_path / "scan.nii")
    image = parser.get_parsed_content("preprocessing")({"image": scan})["image"]
    with torch.no_grad():
        wanted = parser.get_parsed_content("inferer")(image[None], stock_network(tmp_path))[0].argmax(0).numpy()
    source_of(tmp_path).plan.save(tmp_path / "models")
    labels = Orientation(order)(Predictor(tmp_path, "cpu")(scan))[0].numpy()
    assert len(np.unique(wanted)) == 3 and (labels == wanted).mean() > 0.999


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("is_resampled_first", [False, True])
def test_scaling_keeps_its_side_of_the_resampling_also_in_an_export(scaling, is_resampled_first, tmp_path):
    """At a third of the sides both grids take whole voxels: MONAI's the first of three, and ours the middle one."""
    steps = [SPACING, *SCALINGS[scaling]] if is_resampled_first else [*SCALINGS[scaling], SPACING]
    write_bundle(tmp_path, [*LOADING, *steps], pixdim=[3, 3, 3])
    scan = write_scan(tmp_path / "scan.nii", (12, 15, 9), (1, 1, 1), "RAS")
    scale = Compose([ConfigParser(own).get_parsed_content() for own in SCALINGS[scaling]])
    voxels = nibabel.load(scan).get_fdata(dtype=np.float32)[None]
    if is_resampled_first:
        wanted = scale({"image": voxels[:, 1::3, 1::3, 1::3]})["image"]
    else:
        wanted = scale({"image": voxels})["image"][:, 1::3, 1::3, 1::3]
    plan = source_of(tmp_path).plan
    np.testing.assert_allclose(plan.preprocessing.image(read_scan([scan]), scan), wanted, atol=1e-4)
    exported = ConfigParser(inference_config([], stock_config(plan, [], []))).get_parsed_content("preprocessing")
    np.testing.assert_allclose(exported({"image": scan})["image"], wanted, atol=1e-4)


def test_fine_tuning_keeps_every_tensor_and_matches_labels_by_name(tmp_path):
    write_bundle(tmp_path)
    source = source_of(tmp_path / "models" / "model.pt")
    given = source.plan.network_args
    arguments = derive_network_args("UNet", given, [8, 12, 8], [1, 1, 1]) | given
    plan = Plan({"new": 1, "B": 2, "a": 3}, ["CT"], [1] * 3, source.plan.normalization, [8] * 3, "UNet", arguments)
    network = plan.build_network().eval()
    start_from(network, plan, source)
    image = torch.randn(1, 1, 8, 8, 8)
    torch.testing.assert_close(network(image)[:, [0, 3, 2]], stock_network(tmp_path)(image))
    assert plan.normalization[0].items() >= {"kind": "ct", "low": 150, "high": 240, "mean": 195, "std": 45}.items()


def test_bare_weights_lose_no_tensor_of_a_layer_that_the_network_has(tmp_path):
    write_bundle(tmp_path)
    weights = tmp_path / "models" / "model.pt"
    with pytest.raises(DataError, match=r"LeakyReLU layers have no place for 2 tensor.*'act': 'prelu'"):
        load_weights(UNet(**UNET, act="leakyrelu"), weights, strict=False, whole_layers=True)
    load_weights(UNet(**UNET | {"out_channels": 5}), weights, strict=False, whole_layers=True)


def test_sigmoid_outputs_are_regions(tmp_path):
    closing = [*SIGMOID, step("Lambdad", "pred", func="$lambda x: x[:1]")]
    write_bundle(tmp_path, closing=closing, names=["Tumor core", "Whole tumor", "Enhancing"])
    plan = source_of(tmp_path).plan
    assert plan.keeps_overlaps and plan.outputs == ["Tumor core", "Whole tumor", "Enhancing"]


def test_predicting_is_left_to_monai(tmp_path):
    write_bundle(tmp_path)
    with pytest.raises(DataError, match=r"monai.bundle run --config_file .*inference.json.*monai-ext score"):
        Predictor(tmp_path, "cpu")


def test_without_an_orientation_the_order_is_left_to_the_files_or_a_setting(tmp_path):
    write_bundle(tmp_path, [*LOADING[:2], SPACING])
    assert source_of(tmp_path).plan.axis_order == "unknown"
    assert source_of(tmp_path, axis_order="LPS").plan.axis_order == "LPS"


def test_a_channel_that_the_source_has_in_another_place_is_a_doubt():
    table = Table(channels=["FLAIR", "T1w", "t1gd"])
    table.has_named_files = False
    _follow_channels(table, ["flair", "T1", "T1c"])
    assert not table.doubts
    _follow_channels(table, ["T1c", "T1", "FLAIR"])
    assert len(table.doubts) == 1


def test_a_training_config_in_yaml_is_followed_through_its_references(tmp_path):
    config = json.loads((FIXTURES / "zoo_bundle" / "train.json").read_text())
    config["placing"] = ["%steps#0", step("Spacingd", ["image", "label"], pixdim="$(1, 2, 3)", mode=[1, 0])]
    config["steps"] = [step("monai.transforms.OrientationD", axcodes="@codes")]
    config["codes"] = "RAS"
    config["loading"] += [step("mine.Relabeld", "label"), step("Flipd", _disabled_=True)]
    config["validate"]["preprocessing"]["transforms"] = "$@loading + @placing"
    write_bundle(tmp_path)
    shutil.rmtree(tmp_path / "configs")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "train.yaml").write_text(yaml.safe_dump(config))
    torch.save(ConfigParser(config["network_def"]).get_parsed_content().state_dict(), tmp_path / "models" / "model.pt")
    plan = source_of(tmp_path).plan
    assert (plan.spacing, plan.patch_size, plan.outputs[-1]) == ([1, 2, 3], [8, 8, 8], "label_8")
    assert (plan.normalization[0]["mean"], plan.normalization[0]["std"]) == (-200, 800)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network_def": {"_target_": "scripts.nets.UNet", **UNET}}, "scripts.nets.UNet, which is no class"),
        ({"network_def": {"_target_": "UNet", **UNET, "channels": "$[4] + [8]"}}, r"channels=\$\[4\] \+"),
        ({"network_def": {"_target_": "UNet", **UNET, "spatial_dims": 2}}, "not 3D"),
        ({"network_def": {"_target_": "UNet", **UNET, "act": "relu"}}, "do not fit this network"),
        ({"steps": [*LOADING, SPACING, step("CropForegroundd"), step("mine.Windowd")]}, "(?s)CropForegroundd.*mine"),
        ({"steps": [*LOADING, SPACING, WINDOW | {"a_min": "$-min(1, 2)"}]}, r"a_min=\$-min"),
        ({"steps": [*LOADING, SPACING, WINDOW | {"_disabled_": "$not @on"}]}, "may disable"),
        ({"steps": [*LOADING, SPACING | {"mode": "nearest"}]}, "mode=nearest"),
        ({"steps": [*LOADING, SPACING, step("CastToTyped", dtype="uint8")]}, "CastToTyped"),
        ({"steps": [*LOADING[:2], SPACING, LOADING[2]]}, "before its Orientationd"),
        ({"steps": [*LOADING[:2], step("Orientationd", axcodes="SPL"), SPACING]}, "axis order SPL"),
        ({"steps": LOADING}, "no Spacingd.*--spacing"),
        ({"inferer": {"_target_": "SimpleInferer"}}, "--patch_size"),
        ({"inferer": {"_target_": "SliceInferer"}}, "inferer is SliceInferer"),
        ({"pixdim": "@pixdim"}, "circle of references"),
        ({"names": ["background", "a"]}, "Correct its channel_def"),
        ({"names": ["a", "b", "c"], "closing": []}, "softmax or sigmoid"),
    ],
)
def test_what_cannot_be_taken_over_is_named(changes, message, tmp_path):
    write_bundle(tmp_path, **changes)
    with pytest.raises(DataError, match=message):
        source_of(tmp_path)


def test_an_expression_is_not_evaluated_and_a_setting_stands_in(tmp_path):
    write_bundle(tmp_path, pixdim=f"$open('{tmp_path / 'ran'}', 'w') and [1, 1, 1]")
    with pytest.raises(DataError, match=r"Its pixdim is \$open"):
        source_of(tmp_path)
    assert source_of(tmp_path, spacing=1.5).plan.spacing == [1.5] * 3
    assert not (tmp_path / "ran").exists()


def test_a_plan_comes_before_the_config_and_other_tasks_take_only_the_weights(tmp_path):
    write_bundle(tmp_path)
    assert open_source(restoration.Plan, {"init_weights": tmp_path}) is None
    segmenter(tmp_path)
    assert source_of(tmp_path).plan.network_name == "ResidualUNet"
