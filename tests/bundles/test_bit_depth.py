"""Images that use only some of their 16 bits keep their levels, their relative brightness and their units.

Most tests store 8-bit values in other units, so that the 8-bit original says what is right.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext import cli
from monai_ext.datasets import ClassFolders, FrameWindows, MaskFolders, VerificationPairs
from monai_ext.inference import Predictor, export
from monai_ext.tasks import detection, embedding, video_sr
from tests.support import bundles
from tests.support.formats import FIXTURES
from tests.support.models import pixels, saved
from tests.support.videos import write_cine

RELEASE = FIXTURES / "release_2"
PLANS = {"detection": detection.Plan, "embedding": embedding.Plan, "video_sr": video_sr.Plan}
ONE_STEP = {"max_epochs": 1, "epoch_length": 1, "batch_size": 4}
RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(values).astype(np.uint16)).save(path)
    return path


def gray_copy(source, target, white):
    """In 8 bits if `white` is None. One pixel of each image is white."""
    shutil.copytree(source, target)
    for path in target.rglob("*.png"):
        if path.parent.name not in ("masks", "labels"):
            values = np.array(Image.open(path).convert("L"))
            values[0, 0] = 255
            if white is None:
                Image.fromarray(values).save(path)
            else:
                write(path, values * (white / 255))
    return target


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_readers_give_a_data_set_one_white(tmp_path, white):
    write(tmp_path / "images" / "0.png", RAMP * white / 8)
    write(tmp_path / "images" / "1.png", RAMP * white)
    (tmp_path / "pairs.txt").write_text("images/0.png,images/1.png,1\n")
    found = [
        [item["image"][0] / 2 + 0.5 for item in ClassFolders(tmp_path)],
        [item["image"][0] / 2 + 0.5 for item in VerificationPairs(tmp_path / "pairs.txt")],
        [item["image"][0] for item in MaskFolders(tmp_path)],
        [item["label"][0] for item in FrameWindows(tmp_path / "images", 1)],
    ]
    for images in found:
        np.testing.assert_allclose(torch.stack(images), [RAMP / 8, RAMP], atol=0.003)


def test_a_clip_that_is_brighter_than_the_model_knows_does_not_flicker(tmp_path):
    for number, highest in enumerate([200, 900, 4000]):
        write(tmp_path / f"{number}.png", RAMP * highest)
    windows = FrameWindows(tmp_path, 1, white_level=255)
    assert [float(item["label"].max()) * 4095 for item in windows] == pytest.approx([200, 900, 4000])


@pytest.mark.parametrize(("bits", "brightest"), [(12, 900 / 4095), (16, 900 / 1023)])
def test_a_cine_is_measured_only_if_it_claims_all_16_bits(tmp_path, bits, brightest):
    path = write_cine(tmp_path / "a.dcm", np.stack([RAMP * 900] * 2).astype(np.uint16), "MONOCHROME2", bits)
    assert float(FrameWindows(path, 1)[0]["label"].max()) == pytest.approx(brightest, abs=1e-4)


@pytest.mark.parametrize("stored", [*PLANS, "restoration", "segmentation_2d"])
def test_a_run_on_12_bits_scores_as_on_8(stored, tmp_path):
    bundle = stored.removesuffix("_2d")
    depth = {"class_depth": 2} if bundle == "embedding" else {}  # its five patients are too few to be the identities
    scores = []
    for name, white in (("8", None), ("12", 4095)):
        data = gray_copy(RELEASE / stored / "data", tmp_path / f"data{name}", white)
        bundles.run(bundle, "train", data, tmp_path / name, **ONE_STEP, **depth).ok()
        scores.append(bundles.scores(tmp_path / name))
    if bundle in PLANS:
        assert json.loads((tmp_path / "12" / "models" / "plan.json").read_text())["white_level"] == 4095
    for score in scores[0].keys() & {"psnr", "input_psnr", "ssim", "auc", "accuracy", "dice"}:
        assert scores[1][score] == pytest.approx(scores[0][score], rel=0.01), score


def model_of(bundle, folder, white_level):
    plan = PLANS[bundle].load(RELEASE / bundle / "finished" / "models")
    assert plan.white_level == 65535
    plan.white_level = white_level
    if bundle == "video_sr":
        plan.channels = 1
    return saved(plan, folder)


@pytest.mark.parametrize("bundle", PLANS)
def test_inference_predictor_and_export_see_12_bits_as_they_see_8(bundle, tmp_path):
    run = model_of(bundle, tmp_path / "run", 4095)
    dark = np.random.default_rng(0).integers(0, 60, (5, 32, 32), np.uint8)  # which 10 bits would hold
    for number, values in enumerate(dark):
        source = write(tmp_path / "clip" / f"{number}.png", values * (4095 / 255))
    bundles.run(bundle, "inference", source.parent, run).ok()
    predictor = Predictor(run, "cpu")
    if bundle == "video_sr":
        source = source.parent
        found = predictor(source).numpy()
        assert np.array_equal(found[4], pixels(run / "predictions" / "clip" / "4.png"))
        np.testing.assert_allclose(found / 4095, predictor(dark).numpy() / 255, atol=0.004)
    elif bundle == "detection":
        found, expected = (predictor(image, probabilities=True)[1] for image in (source, dark[4]))
        np.testing.assert_allclose(found, expected, atol=1e-3)
    else:
        np.testing.assert_allclose(predictor(source), predictor(dark[4]), atol=1e-6)
        np.testing.assert_allclose(np.load(run / "predictions" / "4.embedding.npy"), predictor(dark[4]), atol=1e-5)
    export(run, tmp_path / "export", check=source)


def test_a_model_of_full_16_bits_is_scored_by_the_range_of_the_data(tmp_path):
    models = str(RELEASE / "video_sr" / "finished" / "models")
    for name, white in (("12", 4095), ("16", 65535)):
        data = gray_copy(RELEASE / "video_sr" / "data" / "val", tmp_path / f"data{name}", white)
        (data / "clip_002").rename(data / "other")
        bundles.run("video_sr", "evaluate", data, tmp_path / name, model_dir=models).ok()
    narrow, full = (bundles.scores(tmp_path / name) for name in ("12", "16"))
    assert narrow["input_psnr"] == pytest.approx(full["input_psnr"], abs=0.1)


def test_degrade_and_score_keep_to_the_range_of_12_bits(tmp_path):
    clean = write(tmp_path / "clean" / "a.png", RAMP * 4095)
    assert cli.main(["degrade", str(clean), str(tmp_path / "noisy"), "--effect", "gaussian_noise"]) == 0
    noisy = pixels(tmp_path / "noisy" / "a.png")[0]
    error = np.mean((noisy.clip(max=4095) - np.rint(RAMP * 4095)) ** 2) ** 0.5 / 4095
    assert noisy.dtype == np.uint16 and 0 < error < 0.2
    words = ["score", str(tmp_path / "noisy"), str(clean.parent), "--no-report", "--output", str(tmp_path / "eval")]
    assert cli.main(words) == 0
    assert bundles.scores(tmp_path)["psnr"] == pytest.approx(-20 * np.log10(error), abs=0.01)
    Image.fromarray((RAMP * 255).astype(np.uint8)).save(tmp_path / "noisy" / "a.png")
    assert cli.main([*words[:-1], str(tmp_path / "refused")]) != 0
