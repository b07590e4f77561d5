"""The standard restoration sets, as their makers lay them out."""

import itertools
import json
import logging
from pathlib import Path

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_ext.cases.layouts.marked import MarkedImages
from monai_ext.errors import DataError, SettingError
from monai_ext.tasks.restoration import TASK, Plan
from monai_ext.workflow import Run, make_items, make_plan
from tests.support import bundles
from tests.support.models import saved

SIDE = 24
QUICK = {"max_epochs": 1, "epoch_length": 1, "network_args": {"features": 4, "blocks": 0}}


def write(root, layout):
    """Each pattern has its reduction and its numbers. An image's value is ten times its number, plus its reduction."""
    for pattern, (scale, numbers) in layout.items():
        for number in numbers:
            (path := root / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (SIDE // scale,) * 2, 10 * number + scale).save(path)
    return root


def div2k(side, numbers):
    kinds = {f"LR_{kind}/X{n}/000{{}}x{n}.png": n for kind in ("bicubic", "unknown") for n in (2, 4)}
    kinds |= {"HR/000{}.png": 1, "LR_mild/000{}x4m.png": 4, "LR_x8/000{}x8.png": 8}
    kinds |= {"HR_sub/000{}_s001.png": 1, "LR_bicubic/X4_sub/000{}_s001.png": 4}
    return {f"DIV2K_{side}_{pattern}": (scale, numbers) for pattern, scale in kinds.items()}


THREE = (1, 2, 3)
DIV2K = div2k("train", THREE) | div2k("valid", (4, 5)) | {"DIV2K_test_LR_bicubic/X4/000{}x4.png": (4, [6])}
SET5 = {"GTmod12/b{}.png": (1, THREE), "original/b{}.png": (1, THREE)}
SET5 |= {f"LRbicx{n}/b{{}}.png": (n, THREE) for n in (2, 3, 4)}
SIDES = {
    f"{side}/{role}/{{}}.png": (scale, numbers)
    for side, numbers in (("Train", THREE), ("val", (1, 2)), ("test", [7]))
    for role, scale in (("HR", 1), ("lr", 2))
}
SELF_EX_SR = {
    f"image_SRF_{n}/img_00{{}}_SRF_{n}_{role}.png": (n if role == "LR" else 1, THREE)
    for n in (2, 4)
    for role in ("HR", "LR", "bicubic")
}
BOXES = {"hr/box{}.png": (1, THREE), "lr/box{}x2.png": (2, THREE), "lr/box{}x4.png": (4, THREE)}
REAL_SR = {f"Canon/Train/{n}/Canon_{{}}_{r}.png": (s, THREE) for n in (2, 4) for r, s in (("HR", 1), (f"LR{n}", n))}


@pytest.fixture
def found(tmp_path, caplog):
    def find(root, **settings):
        run = Run(TASK, "train", {"dataset_dir": root, "output_dir": tmp_path / "out", "device": "cpu", **settings})
        try:
            return run.cases, make_plan(run)
        finally:
            run.close()

    caplog.set_level(logging.INFO)
    return find


def folders(pairs, role):
    return {getattr(pair, role).path.parent.name for pair in pairs}


@pytest.mark.parametrize(
    ("layout", "settings", "scale", "counts", "unused"),
    [
        (DIV2K, {}, 4, (3, 2), "DIV2K_train_HR_sub (3)"),
        (DIV2K, {"scale": 2}, 2, (3, 2), "DIV2K_train_LR_bicubic/X4 (3)"),
        (SET5, {}, 4, (2, 1), "LRbicx2 (3), LRbicx3 (3), original (3)"),
        (SET5, {"scale": 3}, 3, (2, 1), "LRbicx4 (3)"),
        ({f"{name}/{key}": value for name in ("Set5", "Set14") for key, value in SET5.items()}, {}, 4, (4, 2), "Set5/"),
        (SIDES, {}, 2, (3, 2), None),
        (SELF_EX_SR, {}, 4, (2, 1), "image_SRF_2 (9), image_SRF_4 (3)"),
        (REAL_SR, {"scale": 2}, 2, (2, 1), "Canon/Train/4 (6)"),
        ({"Côte {}_HR.PNG": (1, THREE), "côte {}_lr.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"a{}.png": (1, THREE), "a{}_LR.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"0{}.png": (1, THREE), "0{}x3.png": (3, THREE)}, {}, 3, (2, 1), None),
        ({"HR/a{}.png": (1, THREE), "LR_bicubic/X2/a{}x2.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"hr/{}_blur.png": (1, THREE), "lr/{}_blur.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"s{}/GT_SRGB_010.png": (1, THREE), "s{}/NOISY_SRGB_010.png": (1, THREE)}, {}, 1, (2, 1), None),
        (
            {"hr/a{}.png": (1, THREE), "hr/val/b{}.png": (1, [1]), "lr/a{}.png": (2, THREE), "lr/b{}.png": (2, [1])},
            {},
            2,
            (3, 1),
            None,
        ),
        ({"hr/box{}.png": (1, THREE), "lr/box{}.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"hr/tile_x{}_y0.png": (1, THREE), "lr/tile_x{}_y0.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"hr/x{}/a.png": (1, THREE), "lr/x{}/a.png": (2, THREE)}, {}, 2, (2, 1), None),
        ({"hr/a{}.png": (1, THREE), "lr/a{}.png": (2, [1, 2]), "lr/val/a{}.png": (2, [3])}, {}, 2, (2, 1), None),
        (BOXES, {}, 4, (2, 1), "lr (3)"),
        ({"input/High Res/{}.png": (1, THREE), "input/low_res/{}.png": (2, THREE)}, {}, 2, (2, 1), None),
    ],
)
def test_each_clean_image_gets_its_own_partner(found, tmp_path, caplog, layout, settings, scale, counts, unused):
    images, plan = found(write(tmp_path / "data", layout), **settings)
    assert (len(images.train), len(images.validation)) == counts
    assert (plan.scale, plan.degradation) == ([scale] * 2, None)
    for _, clean, low in images.train + images.validation:
        assert clean.facts.shape == [1, SIDE, SIDE] and low.values().max() - clean.values().max() == scale - 1
        assert "unknown" not in str(low.path) and "mild" not in str(low.path)
    mentioned = [text for text in caplog.messages if "are not used" in text]
    assert "reduced copies" not in caplog.text
    assert "the clean images are in" in caplog.text and (unused in mentioned[0] if unused else not mentioned)


def test_div2k_with_a_degradation_or_another_kind_of_input(found, tmp_path):
    root = write(tmp_path / "data", DIV2K)
    images, plan = found(root, degradation="bicubic")
    assert plan.degradation == "bicubic" and not any(pair.low for pair in images.train + images.validation)
    assert (plan.train_cases, plan.validation_cases) == (["0001", "0002", "0003"], ["0004", "0005"])
    images, plan = found(root, low_quality_dir=root / "DIV2K_train_LR_unknown" / "X2")
    assert plan.scale == [2, 2] and all("valid_LR_unknown" in str(pair.low.path) for pair in images.validation)
    with pytest.raises(SettingError, match=r"scales \[2, 4, 8\], and none at the scale 3"):
        found(root, scale=3)
    (root / "DIV2K_train_LR_bicubic" / "X4" / "0002x4.png").unlink()
    with pytest.raises(DataError, match=r"no file named like .*0002\.png"):
        found(root)


@pytest.mark.parametrize(
    ("layout", "clean", "message"),
    [
        ({key: value for key, value in DIV2K.items() if "_HR" in key}, {"DIV2K_train_HR"}, "2 validation cases"),
        ({"photos/a{}.png": (1, THREE), "LR_bicubic/b{}.png": (2, THREE)}, {"photos"}, "not used, in LR_bicubic (3)"),
        ({"hr/a{}.png": (1, THREE), "small/a{}.png": (2, THREE)}, {"hr"}, "not used, in small (3)"),
        ({"a{}.png": (1, range(22)), "a{}_blur.png": (1, [1])}, {"data"}, "named like low-quality images"),
        ({"a{}.png": (1, THREE), "a{}_blur.png": (1, [1])}, {"data"}, "named like low-quality images"),
        ({"scan{}_LR.png": (1, THREE)}, {"data"}, "named like low-quality images"),
    ],
)
def test_without_pairs_nothing_is_pooled_or_left_out_in_silence(found, tmp_path, caplog, layout, clean, message):
    images, plan = found(write(tmp_path / "data", layout))
    assert folders(images.train, "clean") == clean and plan.degradation and message in caplog.text


def test_clean_images_that_repeat_for_each_scale_are_the_same_before_and_after_planning(found, tmp_path):
    root = write(tmp_path / "data", SELF_EX_SR)
    plans = [found(root, degradation="bicubic", scale=scale)[1] for scale in (None, 2)]
    assert plans[0].train_cases == plans[1].train_cases and len(plans[0].train_cases) == 2


def test_label_maps_in_a_folder_that_is_marked_clean_are_left_out(found, tmp_path):
    for folder, number in itertools.product(("imagesTr", "labelsTr"), THREE):
        (path := tmp_path / "data" / "scans_HR" / folder / f"case{number}.nii.gz").parent.mkdir(
            parents=True, exist_ok=True
        )
        nibabel.save(nibabel.Nifti1Image(np.full((8, 8, 8), number, np.uint8), np.eye(4)), path)
    images, _ = found(tmp_path / "data")
    assert folders(images.train + images.validation, "clean") == {"imagesTr"}


def test_the_validation_inputs_never_train(found, tmp_path):
    root = write(tmp_path / "data", {"a{}.png": (1, THREE), "big/b{}.png": (1, [4]), "small/b{}.png": (2, [4])})
    _, plan = found(root, validation_dir=root / "big", validation_low_quality_dir=root / "small")
    assert (plan.train_cases, plan.validation_cases, plan.scale) == (["a1", "a2", "a3"], ["b4"], [2, 2])


def test_a_validation_folder(found, tmp_path, caplog):
    root, set5 = write(tmp_path / "data", DIV2K), write(tmp_path / "data" / "Set5", SET5)
    images, plan = found(root, validation_dir=set5, degradation="real-esrgan", scale=2)
    assert plan.validation_cases == ["b1", "b2", "b3"] and folders(images.validation, "low") == {"LRbicx2"}
    assert len(images.train) == 3 and "the 2 validation image(s)" in caplog.text
    train = {"root": root / "DIV2K_train_HR", "low_quality_dir": root / "DIV2K_train_LR_bicubic" / "X2"}
    with pytest.raises(DataError, match="as validation_low_quality_dir"):
        found(**train, validation_dir=set5 / "GTmod12")
    images, _ = found(**train, validation_dir=set5 / "GTmod12", validation_low_quality_dir=set5 / "LRbicx2")
    assert (len(images.train), folders(images.validation, "low")) == (3, {"LRbicx2"})
    for settings, message in (({"validation_dir": set5, "fold": 1}, "fold unset"), ({"validation_dir": root}, "own")):
        with pytest.raises(SettingError, match=message):
            found(root, **settings)


def test_inference_takes_the_inputs_at_the_models_scale(tmp_path):
    root = write(tmp_path / "data", SET5 | {"own{}.png": (1, [1])})
    saved(Plan.example(), tmp_path)
    run = Run(TASK, "inference", {"dataset_dir": root, "output_dir": tmp_path, "device": "cpu"})
    inputs = make_items(run, make_plan(run), "inputs")
    run.close()
    assert sorted(case.images[0].parent.name for case in inputs.cases) == [*["LRbicx4"] * 3, "data"]


def test_evaluation_and_resume_read_the_data_as_training_did(tmp_path):
    root, set5, out = write(tmp_path / "data", DIV2K), write(tmp_path / "Set5", SET5), tmp_path / "out"
    bundles.run("restoration", "train", root, out, degradation="bicubic", scale=2, **QUICK).ok()
    assert "Resuming" in bundles.run("restoration", "train", root, out, max_epochs=2).ok().log
    assert "degradation: bicubic" in bundles.run("restoration", "evaluate", root, out).ok().log
    assert "partners are in LRbicx2 (3)" in bundles.run("restoration", "evaluate", set5, out).ok().log


def test_the_pairs_of_a_validation_folder_serve_training_resume_and_evaluation(tmp_path):
    root, set5, out = write(tmp_path / "data", DIV2K), write(tmp_path / "Set5", SET5), tmp_path / "held"
    settings = {**QUICK, "validation_dir": str(set5), "degradation": "bicubic"}
    for mode, options in (("train", settings), ("train", {**settings, "max_epochs": 2}), ("evaluate", {})):
        assert "partners are in LRbicx4 (3)" in bundles.run("restoration", mode, root, out, **options).ok().log
    assert sorted(path.stem for path in (out / "predictions").iterdir()) == ["b1", "b2", "b3"]


def pool_everything():
    MarkedImages.__init__.__globals__["_described"] = lambda paths, root: []


def test_a_run_that_pooled_the_images_resumes_with_them(tmp_path):
    root, path = write(tmp_path / "data", SET5), tmp_path / "models" / "plan.json"
    bundles.run("restoration", "train", root, tmp_path, setup=pool_everything, **QUICK).ok()
    plan = json.loads(path.read_text())
    path.write_text(json.dumps(plan | {"layout": "plain"}))
    log = bundles.run("restoration", "train", root, tmp_path, max_epochs=2).ok().log
    assert "12 training and 3 validation" in log and "Resuming" in log


@given(st.lists(st.text("abx_12 ", min_size=1, max_size=4).map("n{}".format), min_size=1, max_size=5, unique=True))
def test_in_marked_folders_any_name_finds_its_namesake(names):
    root = Path("data")
    pairs = [tuple(root / folder / f"{name}.png" for folder in ("GTmod12", "LRbicx4")) for name in names]
    assert MarkedImages(root, np.ravel(pairs).tolist()).pairs() == {clean: [low] for clean, low in pairs}
