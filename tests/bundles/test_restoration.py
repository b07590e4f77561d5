import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.datasets.synthetic.drawings import write_slides
from monai_ext.io.raster import read_raster, write_raster
from monai_ext.metrics import psnr
from tests.support import bundles
from tests.support.images import make_image

QUICK = {"max_epochs": 1, "epoch_length": 2, "network_args": {"features": 8, "blocks": 1}}
STILL = {**QUICK, "learning_rate": 1e-12}  # an untrained upscaler only interpolates


def run(mode, data, output, **settings):
    return bundles.run("restoration", mode, data, output, **settings)


def plan(output):
    return json.loads((output / "models" / "plan.json").read_text())


@pytest.fixture
def pairs(tmp_path):
    """As in DIV2K, with a side that the scale does not divide."""
    (tmp_path / "data" / "LR").mkdir(parents=True)
    for path in write_slides(tmp_path / "data" / "HR", 6, 49).iterdir():
        Image.open(path).crop((0, 0, 48, 48)).reduce(2).save(tmp_path / "data" / "LR" / f"{path.stem}x2.png")
    return tmp_path / "data"


def test_pairs_train_and_the_scores_are_those_of_the_files(pairs, tmp_path):
    settings = {"max_epochs": 1, "epoch_length": 120, "network_args": {"features": 16, "blocks": 1}, "patch_size": 24}
    run("train", pairs, tmp_path, learning_rate=0.005, **settings).ok()
    run("evaluate", pairs, tmp_path, y_channel=True, crop_border=2).ok()
    scores, ours, theirs = bundles.scores(tmp_path), [], []
    for name in plan(tmp_path)["validation_cases"]:
        target = read_raster(pairs / "HR" / f"{name}.png")[:, :48, :48] / 255
        enlarged = np.array(Image.open(pairs / "LR" / f"{name}x2.png").resize((48, 48), Image.Resampling.BICUBIC))
        ours.append(psnr(read_raster(tmp_path / "predictions" / f"{name}.png") / 255, target, True, 2))
        theirs.append(psnr(enlarged.transpose(2, 0, 1) / 255, target, True, 2))
    assert scores["psnr"] == pytest.approx(np.mean(ours), abs=1e-4) and scores["psnr"] > scores["input_psnr"] + 0.5
    assert scores["input_psnr"] == pytest.approx(np.mean(theirs), abs=0.05)
    assert (scores["y_channel"], scores["crop_border"], plan(tmp_path)["scale"]) == (True, 2, [2, 2])


def test_images_keep_their_bit_depth_and_units(tmp_path):
    kinds = {
        "rgb": (3, 255, torch.uint8),
        "ct": (1, 2000, torch.uint16),
        "deep": (3, 60000, torch.uint16),
        "float": (1, -3, torch.float32),
    }
    for name, (channels, peak, dtype) in kinds.items():
        write_raster(tmp_path / "data" / name, make_image(channels, 33, 41) * peak, dtype)
    run("train", tmp_path / "data", tmp_path / "data", scale=2, **STILL).ok()
    for _ in range(2):  # the second time, predictions lie among the inputs
        run("inference", tmp_path / "data", tmp_path / "data", tile_size=16).ok()
    saved = {path.stem: read_raster(path) for path in (tmp_path / "data" / "predictions").iterdir()}
    assert saved.keys() == kinds.keys() and plan(tmp_path / "data")["degradation"] == "real-esrgan"
    for name, (channels, peak, dtype) in kinds.items():
        enlarged = torch.nn.functional.interpolate(make_image(channels, 33, 41)[None], scale_factor=2, mode="bicubic")[
            0
        ]
        assert saved[name].dtype == dtype
        torch.testing.assert_close((saved[name].float() / peak).clamp(0, 1), enlarged.clamp(0, 1), atol=0.003, rtol=0)


def test_volumes_keep_their_units_and_place(phantoms, tmp_path):
    run("train", phantoms, tmp_path, scale=[1, 1, 2], **STILL).ok()
    assert plan(tmp_path)["degradation"] == "ct" and np.isfinite(bundles.scores(tmp_path)["input_psnr"])
    (tmp_path / "in").mkdir()
    upright = nib.load(phantoms / "images" / "phantom_000.nii")
    nib.save(upright.as_reoriented([[2, -1], [0, -1], [1, 1]]), tmp_path / "in" / "turned.nii")
    run("inference", tmp_path / "in", tmp_path).ok()
    restored = nib.as_closest_canonical(nib.load(tmp_path / "predictions" / "turned.nii.gz"))
    assert restored.shape == (16, 16, 24) and restored.get_data_dtype() == np.int16
    np.testing.assert_allclose(restored.affine @ [-0.5, -0.5, -0.5, 1], upright.affine @ [-0.5, -0.5, -0.5, 1])
    np.testing.assert_allclose(restored.header.get_zooms(), (8, 8, 4))
    expected = torch.nn.functional.interpolate(
        torch.tensor(upright.get_fdata())[None, None], (16, 16, 24), mode="trilinear"
    )
    np.testing.assert_allclose(restored.get_fdata(), expected[0, 0], atol=1)


def test_a_monai_network_and_another_loss(phantoms, tmp_path):
    network = {"network_name": "UNet", "network_args": {"channels": [4, 8], "strides": [2]}}
    settings = {**QUICK, **network, "loss": {"_target_": "torch.nn.MSELoss"}, "degradation": "mri", "scale": 2}
    run("train", phantoms, tmp_path, **settings).ok()
    run("evaluate", phantoms, tmp_path, degradation="bicubic").ok()
    assert {nib.load(path).shape for path in (tmp_path / "predictions").iterdir()} == {(16, 16, 12)}


def test_other_data_with_the_same_names(pairs, tmp_path):
    run("train", pairs, tmp_path, seed=3, **QUICK).ok()
    others = write_slides(tmp_path / "others", 7, 48)
    log = run("evaluate", others, tmp_path, degradation="bicubic").ok().log
    assert "count as new" in log and "7 validation cases" in log
    assert "7 validation cases" in run("evaluate", others, tmp_path, split_file="all").ok().log
    assert "others (7)" in run("train", tmp_path, tmp_path / "nested", **QUICK).ok().log


def test_bad_pairs_are_all_named(pairs, tmp_path):
    (pairs / "LR" / "slide_000x2.png").unlink()
    shutil.copy(pairs / "HR" / "slide_001.png", pairs / "LR" / "slide_001x2.png")
    (pairs / "HR" / "slide_002.png").write_bytes(b"")
    log = run("train", pairs, tmp_path, **QUICK).log
    assert all(text in log for text in ("3 problem(s)", "no file named like", "does not fit", "002.png cannot be read"))
    assert "Leave degradation unset" in run("train", pairs, tmp_path, skip_bad_cases=True, degradation="mri").log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"degradation": "blur"}, "one of real-esrgan, bicubic, mri, ct"),
        ({"degradation": "ct"}, "needs Hounsfield units"),
        ({"degradation": "bicubic", "scale": 1}, "needs a scale above 1"),
        ({"degradation_args": {"strength": 1}}, "do not suit real-esrgan"),
        ({"scale": 2.5}, "scale must be a whole number"),
        ({"patch_size": 30}, "multiple of scale"),
        ({"patch_size": 256}, "Lower it"),
        ({"tile_size": -1}, "tile_size must be"),
    ],
)
def test_mistakes_end_in_a_short_message(pairs, tmp_path, settings, message):
    outcome = run("train", pairs / "HR", tmp_path, **settings)
    assert outcome.codes == [1] and message in outcome.log and "Traceback" not in outcome.log
