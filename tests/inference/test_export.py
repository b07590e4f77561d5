"""Exports, run by stock MONAI, against the first release's files and against `Predictor`."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image

from monai_ext import cli
from monai_ext.datasets.video.windows import PADDINGS, FrameWindows
from monai_ext.errors import ExportError, SettingError
from monai_ext.inference import Predictor, export, graphs, stock
from monai_ext.inference.layers import resized_levels
from monai_ext.io.pixels import resized
from monai_ext.tasks import restoration, video_sr
from monai_ext.tasks.segmentation.export import config as stock_config
from monai_ext.utils.files import write_json
from tests.support.models import STORED, pixels, run_stock, saved, segmenter, untrained_export, write_scan
from tests.support.processes import ROOT

DATA = {"segmentation": "images", "restoration": "", "video_sr": "", "detection": "images", "embedding": ""}
WITHOUT_US = """
import sys
sys.modules["monai_ext"] = None
import monai.bundle
for root, data in zip(sys.argv[1::2], sys.argv[2::2]):
    monai.bundle.run(config_file=root + "/configs/inference.json", bundle_root=root, dataset_dir=data, device="cpu")
"""
CT = {"kind": "ct", "low": 100.0, "high": 300.0, "mean": 190.0, "std": 40.0}
NORMALIZE = {"_target_": "monai.transforms.intensity.dictionary.NormalizeIntensityd", "keys": "image", "divisor": 2.0}
BITS = {"labels": {"background": 0, "a": 1, "b": 2}, "regions": {"a": [1], "b": [2]}}
DYNUNET = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 4, 4]}
PLANS = {
    "cropped CT with sides": {
        "crop": True,
        "normalization": [{**CT, "levels": [100.0, 180.0, 200.0, 300.0]}],
        "swapped_labels": [["left", "right"]],
        "largest_component": ["left"],
    },
    "masked channels of several kinds": {
        "crop": True,
        "channels": ["t1", "ct", "pet"],
        "normalization": [{"kind": "volume"}, CT, {"kind": "rescale_to_0_1"}],
    },
    "thick slices one by one": {
        "flat_axis": 1,
        "patch_size": [8, 1, 8],
        "spacing": [1, 5, 1.2],
        "mirror_axes": [0, 1, 2],
    },
    "sparse values and a transform": {
        "labels": {"background": 0, "a": 7, "b": 300},
        "overlays": {"preprocessing": [NORMALIZE]},
    },
    "painted regions": {**BITS, "regions": {"a": [1, 2], "b": [2]}, "painted": [1, 2], "crop": True},
    "overlapping structures": BITS,
    "the long preset": {
        "keeps_thick_slices": False,
        "network_name": "DynUNet",
        "network_args": {**DYNUNET, "deep_supervision": True, "res_block": True},
        "mirror_axes": [1],
    },
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "été 1"
    return {name: export(STORED / name / "trained", folder / name, onnx=True, device="cpu") for name in DATA}


def table(path):
    return {name: np.array(cells, float) for name, *cells in csv.reader(path.read_text().splitlines())}


def check_without_us(exports):
    pairs = [str(part) for name, data in DATA.items() for part in (exports[name], STORED / name / "data" / data)]
    subprocess.run([sys.executable, "-c", WITHOUT_US, *pairs], check=True, capture_output=True)
    for name, folder in exports.items():
        ours, theirs, data = STORED / name / "trained" / "predictions", folder / "predictions", STORED / name / "data"
        for path in [*ours.rglob("*.png"), *ours.glob("*.nii.gz")]:
            stem, ending = str(path.relative_to(ours)).split(".", 1)
            read = pixels if ending == "png" else lambda path: nibabel.load(path).get_fdata()
            distance = np.abs(read(path).astype(float) - read(theirs / f"{stem}_pred.{ending}"))
            assert distance.max() <= (name in ("restoration", "video_sr")), path
        if name == "embedding":
            found, names = table(theirs / "embeddings.csv"), list(csv.DictReader((ours / "embeddings.csv").open()))
            assert np.allclose(
                [found[str(data / row["name"])] for row in names], np.load(ours / "embeddings.npy"), atol=2e-3
            )
        for row in csv.DictReader((ours / "scores.csv").open()) if name == "detection" else ():
            assert table(theirs / "scores.csv")[str(data / row["name"])] == pytest.approx(float(row["score"]), abs=1e-3)
        shutil.rmtree(theirs)


def check_graphs(folder):
    image = json.loads((folder / "configs" / "metadata.json").read_text())["network_data_format"]["inputs"]["image"]
    script, session = (
        torch.jit.load(folder / "models" / "model.ts"),
        graphs.onnx_runtime().InferenceSession(folder / "models" / "model.onnx"),
    )
    for batch, free in ((1, 22), (3, 51)):
        sides = [free + axis if side == "*" else side * batch for axis, side in enumerate(image["spatial_shape"])]
        images = torch.rand(batch, image["num_channels"], *sides, generator=torch.Generator().manual_seed(0))
        assert np.allclose(session.run(None, {"image": images.numpy()})[0], script(images), atol=2e-3)
    with pytest.raises(torch.jit.Error, match="NaN"):
        script(images * torch.nan)
    if image["value_range"] == [0, 1]:
        with pytest.raises(torch.jit.Error, match=r"values in 0\.\.1"):
            script(images * 255)


def check_private(name, folder):
    plan = json.loads((STORED / name / "trained" / "models" / "plan.json").read_text())
    secrets = [
        *plan.get("train_cases", []),
        *plan["validation_cases"],
        str(ROOT),
        sys.prefix,
        "phantom_",
        "slide_",
        "sign_0",
    ]
    contents = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    with zipfile.ZipFile(folder / "models" / "model.ts") as archive:
        contents += map(archive.read, archive.namelist())
    assert not [secret for secret in secrets if any(secret.encode() in content for content in contents)]


def check_zoo(folder, target):
    files = {
        "meta_file": str(folder / "configs" / "metadata.json"),
        "config_file": str(folder / "configs" / "inference.json"),
    }
    monai.bundle.verify_net_in_out("network_def", **files, device="cpu", any=32, bundle_root=str(folder))
    monai.bundle.ckpt_export(
        "network_def", str(target), str(folder / "models" / "model.pt"), **files, bundle_root=str(folder)
    )
    assert torch.jit.load(target).state_dict().keys() >= torch.load(folder / "models" / "model.pt").keys()


def test_the_exports_of_all_bundles(exports, tmp_path):
    """One test, so that one worker makes them."""
    check_without_us(exports)
    for name, folder in exports.items():
        check_graphs(folder)
        assert not graphs.is_tied_to_cpu(torch.jit.load(folder / "models" / "model.ts"))
        check_private(name, folder)
        check_zoo(folder, tmp_path / f"{name}.ts")
        path = min((STORED / name / "data" / DATA[name]).rglob("clip_000" if name == "video_sr" else "*.*"))
        assert np.array_equal(Predictor(folder, "cpu")(path), Predictor(STORED / name / "trained", "cpu")(path))
    directions = [v for k, v in torch.load(exports["embedding"] / "models" / "model.pt").items() if "directions" in k]
    assert directions[0].tolist() == [[0] * 8]
    card = (exports["segmentation"] / "docs" / "README.md").read_text()
    assert "| Dice of liver | 0.9668 |" in card and "| Training cases | 3 |" in card and "optimistic" in card
    assert '"torch<2.16"' in card and "torch>=2.8,!=2.9.*,<2.16" in (ROOT / "setup.cfg").read_text()
    formats = json.loads((exports["segmentation"] / "configs" / "metadata.json").read_text())["network_data_format"]
    assert (
        formats["inputs"]["image"]["spacing"] == [8, 8, 8] and formats["outputs"]["pred"]["channel_def"]["1"] == "liver"
    )


@pytest.mark.parametrize("name", PLANS)
def test_stock_transforms_do_what_the_plan_prescribes(name, tmp_path):
    run, channels = segmenter(tmp_path / "run", **PLANS[name]), len(PLANS[name].get("channels", "1"))
    folder = export(run, tmp_path / "export", device="cpu")
    path = write_scan(tmp_path / "scans" / "a.nii.gz", (13, 19, 7, channels), (1.1, 0.9, 3.7), padding=5)
    ours, file = Predictor(run, "cpu")(path).numpy()[0], nibabel.load(run_stock(folder, path) / "a_pred.nii.gz")
    theirs = file.get_fdata() @ [1, 2] if name == "overlapping structures" else file.get_fdata()
    assert len(np.unique(ours)) > 1 and np.mean(ours != theirs) < 0.001
    assert np.allclose(file.affine, nibabel.load(path).affine, atol=1e-5)
    if name == "the long preset":  # which is traced
        check_zoo(folder, tmp_path / "again.ts")
        assert np.array_equal(Predictor(folder, "cpu")(path)[0], ours)


def test_a_2d_model_reads_images_as_we_do(tmp_path):
    fields = {"channels": ["r", "g", "b"], "normalization": [{"kind": "color"}] * 3, "spacing": [1.3, 1, 1]}
    run = segmenter(
        tmp_path / "run", flat_axis=2, patch_size=[12, 8, 1], takes_pictures=True, mirror_axes=[1], **fields
    )
    image, exif = (
        Image.open(STORED / "restoration" / "data" / "slide_000.png").convert("RGB").crop((0, 0, 29, 21)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    (scans := tmp_path / "scans").mkdir()
    image.save(scans / "turned.JPG", exif=exif)
    Image.fromarray((np.array(image.convert("L"), np.uint16) * 13).astype(">u2")).save(scans / "deep.tif")
    for mode in ("P", "L", "RGBA"):
        image.convert(mode).save(scans / f"{mode}.png")
    written, predictor = run_stock(export(run, tmp_path / "export", device="cpu"), scans), Predictor(run, "cpu")
    for path in scans.iterdir():
        assert predictor(path).any() and np.array_equal(pixels(written / f"{path.stem}_pred.png"), predictor(path))


@pytest.mark.parametrize(("scale", "hounsfield"), [([1, 2, 3], False), ([1, 1, 2], True), ([2, 2], False)])
def test_restoration_keeps_a_files_own_units(scale, hounsfield, tmp_path):
    arguments = {"features": 4, "blocks": 1, "stride": 2}
    plan = restoration.Plan(1, scale, None, 0, {}, hounsfield, [12] * len(scale), "ResidualUpscaler", arguments)
    folder = export(saved(plan, tmp_path / "run"), tmp_path / "export", device="cpu")
    if len(scale) == 3:
        path = write_scan(tmp_path / "a.nii")
        file = nibabel.load(run_stock(folder, path) / "a_pred.nii.gz")
        ours = Predictor(tmp_path / "run", "cpu", overrides={"check_units": False})(path)
        assert np.allclose(file.get_fdata(), ours[0], atol=0.01) and np.allclose(file.affine, ours.affine, atol=1e-5)
    else:  # large enough for the robust span to take a sample
        Image.fromarray(np.random.RandomState(0).randint(4000, size=(401, 341), dtype=np.uint16)).save(
            path := tmp_path / "a.png"
        )
        theirs, ours = pixels(run_stock(folder, path) / "a_pred.png"), Predictor(tmp_path / "run", "cpu")(path).numpy()
        assert theirs.dtype == ours.dtype == np.uint16 and np.abs(theirs.astype(int) - ours).max() <= 1


@pytest.mark.parametrize(("padding", "border_mode"), [*((padding, False) for padding in PADDINGS), ("replicate", True)])
def test_the_windows_of_an_export_are_ours(padding, border_mode):
    clips = STORED / "video_sr" / "data"
    plan = video_sr.Plan(3, 2, 5, padding, border_mode, False, None, 0, {}, 16, {})
    parser = ConfigParser(
        stock.inference_config([".png"], untrained_export(plan).config()) | {"dataset_dir": str(clips)}
    )
    numbers = [[int(path[-7:-4]) for path in item["image"]] for item in parser.get_parsed_content("datalist")]
    assert numbers == [
        item["numbers"].tolist() for item in FrameWindows(clips, padding=padding, border_mode=border_mode)
    ]


@pytest.mark.parametrize("size", [[7, 50], [64, 9], [20, 31]])
def test_the_graphs_resize_is_torchs(size):
    image = torch.randint(256, (3, 20, 31), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert (resized_levels(image[None].float(), size)[0] - resized(image, size)).abs().max() <= 1
    assert torch.allclose(resized_levels(image[None] / 7, size)[0], resized(image / 7, size), atol=1e-3)


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("normalization", lambda plan: []),
        ("_decoding", lambda plan: [stock.step("Lambdad", "pred", func="$lambda x: 0 * x[:1]")]),
    ],
)
def test_an_export_that_differs_from_the_run_is_not_kept(part, fault, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stock_config, part, fault)
    assert cli.main(["export", str(segmenter(tmp_path / "run")), str(tmp_path / "export"), "--device", "cpu"]) == 1
    assert "differs from the run's" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["run"]


def test_what_cannot_be_exported_is_named(tmp_path):
    ours = {"_target_": "monai_ext.transforms.labels.AddLabelNamesd", "keys": "image", "label_names": {"a": 1}}
    with pytest.raises(ExportError, match=r"AddLabelNamesd.*which MONAI lacks"):
        export(segmenter(tmp_path / "fold_0", overlays={"preprocessing": [ours]}), tmp_path / "export")
    with pytest.raises(SettingError, match="not an empty folder"):
        export(segmenter(tmp_path / "fold_1"), tmp_path / "fold_0")
    with pytest.raises(ExportError, match="Smoothd, whose arguments its plan lacks"):
        export(segmenter(tmp_path / "old", overlays={"unknown_postprocessing": ["Smoothd"]}), tmp_path / "export")
    labels = {name: value for value, name in enumerate(["background", *"abcde"])}
    flat = {"flat_axis": 2, "patch_size": [12, 8, 1], "takes_pictures": True}
    run = segmenter(tmp_path / "five", labels=labels, regions={name: [labels[name]] for name in "abcde"}, **flat)
    with pytest.raises(ExportError, match="PNG file cannot hold 5"):
        export(run, tmp_path / "export")
    with pytest.raises(ExportError, match="detection ensemble"):
        export([STORED / "detection" / "trained"] * 2, tmp_path / "export")


def test_a_scan_in_meters_and_untidy_folders(tmp_path):
    run = segmenter(tmp_path / "run", channels=["a", "b"], normalization=[{"kind": "volume"}] * 2)
    folder, scans = export(run, tmp_path / "export", device="cpu"), tmp_path / "scans"
    image = nibabel.load(write_scan(scans / "x_0001.nii"))
    image = nibabel.Nifti1Image(image.get_fdata(), np.diag([1e-3] * 3 + [1]) @ image.affine)
    image.header.set_xyzt_units("meter")
    for number in (1, 2):
        image.to_filename(scans / f"x_000{number}.nii")
    with pytest.raises(SystemExit, match="lack a channel"):
        run_stock(folder, scans)
    (scans / "x_0002.nii").rename(scans / "x_0000.nii")
    ours = Predictor(run, "cpu")(sorted(scans.iterdir()))[0]
    assert np.array_equal(nibabel.load(run_stock(folder, scans) / "x_0000_pred.nii.gz").get_fdata(), ours)
    assert np.array_equal(Predictor(run, "cpu")(monai.transforms.LoadImage()(sorted(scans.iterdir())))[0], ours)
    image.to_filename(scans / "x_0000.nii.gz")
    with pytest.raises(SystemExit, match=r"x_0000.*share one result"):
        run_stock(folder, scans)


def test_a_network_of_one_size_from_an_overlay(tmp_path):
    layers = "$nn.Sequential(nn.LayerNorm([8, 12, 8]), nn.Conv3d(1, 3, 1))"
    (tmp_path / "own.json").write_text(json.dumps({"imports": ["$import torch.nn as nn"], "network_def": layers}))
    run = segmenter(tmp_path / "run")
    plan = json.loads((run / "models" / "plan.json").read_text()) | {"overlays": {"network_def": layers}}
    (run / "models" / "plan.json").write_text(json.dumps(plan))
    torch.save(eval(layers[1:], {"nn": torch.nn}).state_dict(), run / "models" / "model.pt")
    folder = export(run, tmp_path / "export", onnx=True, overlay=tmp_path / "own.json", device="cpu")
    assert "takes only windows of" in (folder / "docs" / "README.md").read_text()
    assert graphs.onnx_runtime().InferenceSession(folder / "models" / "model.onnx").get_inputs()[0].shape == [
        "batch",
        1,
        8,
        12,
        8,
    ]


def test_a_card_shows_no_scores_of_other_weights(tmp_path, caplog):
    run = shutil.copytree(STORED / "embedding" / "trained", tmp_path / "run")
    shutil.copy(run / "models" / "model.pt", run / "models" / "model_final.pt")
    folder = export(run, tmp_path / "export", weights="model_final.pt", device="cpu")
    assert "have not been scored" in (folder / "docs" / "README.md").read_text() and "has no scores" in caplog.text


@pytest.mark.parametrize("is_retrained", [False, True])
def test_a_card_shows_scores_that_were_set_aside_if_the_weights_are_the_same(tmp_path, is_retrained):
    run = shutil.copytree(STORED / "embedding" / "trained", tmp_path / "run")
    for number, accuracy in ((9, 0.25), (10, 0.7654)):
        write_json(run / "earlier" / str(number) / "eval" / "metrics.json", {"accuracy": accuracy})
    write_json(run / "eval" / "metrics.json", {"accuracy": 0.5, "weights": "models/model_final.pt"})
    os.utime(run / "models" / "model.pt", (0, 2**32 * is_retrained))
    card = (export(run, tmp_path / "export", device="cpu") / "docs" / "README.md").read_text()
    assert ("have not been scored" if is_retrained else "| 0.7654 |") in card


def test_an_export_asks_for_its_bundle_root(exports, tmp_path):
    parser = ConfigParser()
    parser.read_config(exports["segmentation"] / "configs" / "inference.json")
    parser["bundle_root"] = str(tmp_path)
    with pytest.raises(SystemExit, match="Add --bundle_root"):
        parser.get_parsed_content("network_def")


def test_a_script_holds_no_date_and_nothing_that_follows_from_the_users_folders(tmp_path):
    folder = export(STORED / "segmentation" / "trained", tmp_path / "bundle", device="cpu")
    with zipfile.ZipFile(folder / "models" / "model.ts") as script:
        assert {entry.date_time[0] for entry in script.infolist()} == {1980}
        assert not any("debug" in name or "serialization_id" in name for name in script.namelist())
