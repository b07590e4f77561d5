import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.metrics import PSNRMetric, SSIMMetric, compute_dice, compute_hausdorff_distance, compute_surface_dice
from monai.transforms import SaveImage
from PIL import Image

from monai_ext.evaluation.pairing import Item, pair_names
from monai_ext.io import write_labels, write_volume
from monai_ext.io.geometry import Grid
from monai_ext.io.volumes import read_grid
from tests.support import clinical
from tests.support.processes import ROOT
from tests.support.results import command, record, table

AFFINE = np.array([[-1.0, 0, 0, 30], [0, -1.5, 0, 20], [0, 0, 2.5, -9], [0, 0, 0, 1]])
NAMES = {"liver": 1, "tumor": 2}
TRUTH, PRED = np.zeros((2, 16, 14, 8), np.uint8)
TRUTH[2:11, 2:10, 1:6], TRUTH[4:7, 4:7, 2:4], TRUTH[13:15, 11:13, 5:7] = 1, 2, 2
PRED[3:13, 2:9, 1:6], PRED[4:8, 4:7, 2:4], PRED[0, 13, 7] = 1, 2, 2


def by_monai(pred, truth, spacing, tolerance=1.0):
    """Of two masks."""
    pair, spacing = [torch.tensor(np.array(x))[None, None] for x in (pred, truth)], list(map(float, spacing))
    return {
        "dice": compute_dice(*pair).item(),
        "hd95": compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing).item(),
        "surface_dice": compute_surface_dice(*pair, [tolerance], True, spacing=spacing).item(),
    }


EXPECTED = {name: by_monai(value == PRED, value == TRUTH, (1, 1.5, 2.5)) for name, value in NAMES.items()}


def assert_scores(scores, expected=EXPECTED):
    for name, own in expected.items():
        assert {kind: scores[f"{kind}_{name}"] for kind in own} == pytest.approx(own, rel=1e-5), name


def save(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        return Image.fromarray(array).save(path)
    nib.save(nib.Nifti1Image(array, affine), path)


@pytest.fixture
def score(tmp_path):
    def run(*flags, code=0, pred="pred", truth="truth", report=False):
        words = [tmp_path / pred, tmp_path / truth, "--output", tmp_path / "out", *["--no-report"] * (not report)]
        assert command("score", *words, *flags) == code
        return record(path) if (path := tmp_path / "out" / "metrics.json").exists() else None

    return run


def write_as(kind, stem, label_map, series):
    if kind == "masks":
        for name, value in NAMES.items():
            save(stem / f"{name.title()}.nii.gz", (label_map == value).astype(np.uint8))
    elif kind == "turned":
        save(stem.with_suffix(".nii"), *clinical.reordered(label_map, AFFINE, (2, 0, 1), (-1, 1, -1)))
    elif kind == ".mha":
        clinical.write_mha(stem.with_suffix(kind), label_map, AFFINE)
    else:
        write_labels(stem.with_suffix(kind), label_map, read_grid(series), NAMES)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (".nii.gz", "turned"),
        (".mha", ".seg.nrrd"),
        (".tif", "masks"),
        (".seg.dcm", ".nii.gz"),
        (".rtstruct.dcm", ".seg.dcm"),
        ("masks", ".rtstruct.dcm"),
        (".seg.nrrd", ".tif"),
    ],
)
def test_any_two_formats_score_as_monai_does(tmp_path, score, ours, theirs):
    clinical.write_series(series := tmp_path / "scans" / "a", TRUTH.astype(np.int16), AFFINE)
    write_as(ours, tmp_path / "pred" / "a", PRED, series)
    write_as(theirs, tmp_path / "truth" / "a", TRUTH, series)
    if needs_images := ours.endswith(".dcm") and theirs.endswith(".dcm"):
        assert "--images" in score(code=1)["failures"]["a"]
    scores = score("--labels", NAMES, *["--images", series.parent] * needs_images)
    assert_scores(scores)
    assert [scores[f"lesion_{count}_tumor"] for count in ("tp", "fp", "fn")] == [1, 1, 1]
    assert scores["true_volume_tumor"] == pytest.approx(26 * 3.75 / 1000)


def test_overlapping_structures_and_regions_keep_all_their_voxels(tmp_path, score):
    for side, label_map in (("pred", PRED), ("truth", TRUTH)):
        save(tmp_path / side / "a" / "organ.nii.gz", (label_map > 0).astype(np.uint8))
        save(tmp_path / side / "a" / "core.nii.gz", (label_map == 2).astype(np.uint8))
        save(tmp_path / f"{side}_map" / "a.nii", label_map)
    expected = {"organ": by_monai(PRED > 0, TRUTH > 0, (1, 1.5, 2.5)), "core": EXPECTED["tumor"]}
    assert_scores(score(report=True), expected)
    assert_scores(score("--labels", {"organ": [1, 2], "core": 2}, pred="pred_map", truth="truth_map"), expected)
    assert_scores(score("--labels", {"organ": [1, 2], "core": 2}, pred="pred_map"), expected)
    score(pred="pred_map", code=1)  # nothing says which value is which name


def test_a_folder_for_each_case_as_totalsegmentator_has_them(tmp_path, score):
    for case in ("s0001", "s0002"):
        save(tmp_path / "truth" / case / "ct.nii.gz", TRUTH * 50)
        write_as("masks", tmp_path / "truth" / case / "segmentations", TRUTH, None)
        write_as("masks", tmp_path / "pred" / case, PRED, None)
    assert_scores(score(), {name.title(): scores for name, scores in EXPECTED.items()})


def test_a_damaged_truth_is_a_failure_too(tmp_path, score):
    for side in ("pred", "truth"):
        for name in ("a.tif", "b.tif"):
            write_volume(tmp_path / side / name, TRUTH, Grid(TRUTH.shape, 1, AFFINE))
    (tmp_path / "truth" / "a.tif").write_bytes(b"")
    assert list(score(code=1)["failures"]) == ["a"]


def test_slicer_files_that_are_cropped_differently(tmp_path, score):
    for side, label_map, start in (("pred", PRED[:13], (0, 0, 0)), ("truth", TRUTH[2:, 2:, 1:], (2, 2, 1))):
        grid = Grid(label_map.shape, 1, AFFINE @ nib.affines.from_matvec(np.eye(3), start))
        write_labels(tmp_path / side / "a.seg.nrrd", label_map, grid, NAMES)
    assert_scores(score())


def test_nnunet_and_monai_folders_against_a_data_set(tmp_path, score, capsys):
    data, ignored = tmp_path / "data", TRUTH.copy()
    ignored[0] = 3
    for name, truth in (("c_1", TRUTH), ("c_10", ignored)):
        save(data / "imagesTr" / f"{name}_0000.nii.gz", TRUTH * 50)
        save(data / "labelsTr" / f"{name}.nii.gz", truth)
        save(tmp_path / "pred" / f"{name}.nii.gz", PRED)
        meta = {"filename_or_obj": f"{name}_0000.nii.gz"}
        SaveImage(tmp_path / "monai", "seg", resample=False)(MetaTensor(PRED[None], torch.tensor(AFFINE), meta))
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **NAMES, "ignore": 3}}))
    for name in ("plans.json", "predict_from_raw_data_args.json", "c_1.pkl", "c_1.npz"):
        (tmp_path / "pred" / name).write_text("{}")
    shutil.copy(data / "dataset.json", tmp_path / "pred")
    for pred, truth in (("pred", "data"), ("pred", "data/labelsTr"), ("monai", "data")):
        score(pred=pred, truth=truth)
        first, second = table(tmp_path / "out" / "cases.csv")
        assert float(first["dice_tumor"]) == pytest.approx(EXPECTED["tumor"]["dice"]) and "patient" not in first
        assert (first["lesion_fp_tumor"], second["lesion_fp_tumor"]) == ("1", "0")
    assert "Note" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "files", "expected"),
    [
        (["label0001", "label0002"], ["img0002_pred", "img0001"], ["img0001", "img0002_pred"]),
        (["A-1-seg", "A-2-seg"], ["a_1", "A-2-t1c_seg"], ["a_1", "A-2-t1c_seg"]),
        (["c_0000", "c"], ["c_0000_seg"], ["c_0000_seg", ""]),
        (["c_1", "c_2"], ["c_10", "c_2_3"], ["", ""]),
        (["bird", "bird_big"], ["bird_big_x4"], ["", "bird_big_x4"]),
        (["01", "02", "baby"], ["01x4_SwinIR", "02x256", "babyX2"], ["01x4_SwinIR", "", "babyX2"]),
        (["01", "01x4"], ["01x4_SwinIR"], ["", "01x4_SwinIR"]),
        (["a"], ["a", "a_seg"], ["a a_seg"]),
    ],
)
def test_names_are_paired_as_people_write_them(names, files, expected):
    found, _ = pair_names(names, [Item(name, ROOT) for name in files])
    assert [" ".join(item.name for item in found.get(name, ())) for name in names] == expected


def test_failures_are_named_and_leave_no_mean(tmp_path, score, capsys):
    for name in ("fine", "absent", "cut", "moved", "twice"):
        save(tmp_path / "truth" / f"{name}.nii", TRUTH)
    for name in ("fine", "cut", "twice", "twice_seg", "stray"):
        save(tmp_path / "pred" / f"{name}.nii", PRED)
    save(tmp_path / "pred" / "moved.nii", PRED, AFFINE + np.eye(4, k=3) * 4)
    (tmp_path / "pred" / "cut.nii").write_bytes((tmp_path / "pred" / "cut.nii").read_bytes()[:900])
    scores, said = score(code=1, report=True), capsys.readouterr().err
    assert scores["dice"] is scores["dice_label_1"] is None and scores["missing"] == ["absent"]
    for text in (
        "4 of 5",
        "no prediction",
        "cut.nii is truncated",
        "moved.nii is not on the grid",
        "both fit",
        "stray",
    ):
        assert text in said
    assert [row["case"] for row in table(tmp_path / "out" / "cases.csv") if row["dice"]] == ["fine"]
    assert "cut.nii is truncated" in (tmp_path / "out" / "report.html").read_text()
    assert command("summarize", tmp_path / "out", "--output", tmp_path / "summary") == 1
    assert len(score("--missing", "skip", code=1)["failures"]) == 3
    for name in ("cut", "moved", "twice"):
        (tmp_path / "truth" / f"{name}.nii").unlink()
    assert score("--missing", "skip")["dice_label_1"] == pytest.approx(EXPECTED["liver"]["dice"])
    assert score("--missing", "empty")["dice_label_1"] == pytest.approx(EXPECTED["liver"]["dice"] / 2)
    assert record(tmp_path / "out" / "earlier" / "1" / "metrics.json") == scores


@pytest.mark.parametrize("shape", [(16, 14), (16, 14, 1), (1, 16, 14), (16, 1, 14), None])
def test_2d_masks_are_scored_as_2d_however_they_are_stored(tmp_path, score, shape):
    pred, truth = ((x[..., 2] == 1).astype(np.uint8) for x in (PRED, TRUTH))
    save(tmp_path / "truth" / "a.png", truth.T * 255)
    save(tmp_path / "pred" / ("a.nii" if shape else "a.png"), pred.reshape(shape) if shape else pred.T, np.eye(4))
    assert_scores(score(report=shape is None), {"label_1": by_monai(pred, truth, (1, 1))})
    assert_scores(score("--labels", {"cell": 1}), {"cell": by_monai(pred, truth, (1, 1))})
    assert shape or record(tmp_path / "out" / "metrics.json")["length_unit"] == "px"


def test_stray_values_are_named_and_a_threshold_scores_them(tmp_path, score, capsys):
    mask, ramp = (TRUTH[..., 2] > 0).astype(np.uint8), np.arange(16 * 14, dtype=np.uint8).reshape(16, 14) // 2
    for name in "ab":
        save(tmp_path / "truth" / f"{name}.png", mask * 255)
        save(tmp_path / "mixed" / f"{name}.png", mask * (255 if name == "a" else 2))
        save(tmp_path / "instances" / f"{name}.png", mask * ramp)
        save(tmp_path / "soft" / f"{name}.png", mask * 128 + ramp)
        save(tmp_path / "floats" / f"{name}.nii", (mask * 128 + ramp).T / 255, np.eye(4))
    for pred, code, text, threshold in (
        ("mixed", 0, "for b have values that no truth has (2)", 0),
        ("instances", 1, "--threshold 0", 0),
        ("soft", 1, "--threshold 127", 127),
        ("floats", 1, "fractional", 0.5),
    ):
        score(pred=pred, code=code)
        assert text in capsys.readouterr().err
        assert score("--threshold", threshold, pred=pred)["dice_foreground"] == 1
    score("--threshold", 127, pred="mixed", report=True)
    assert "b.png has no value above the threshold" in capsys.readouterr().err
    score("--threshold", 0, "--labels", NAMES, pred="mixed", code=1)


def test_scans_against_label_maps_get_a_note(tmp_path, score, capsys):
    save(tmp_path / "maps" / "a.png", TRUTH[..., 2])
    save(tmp_path / "scans" / "a.png", np.random.default_rng(0).integers(0, 256, (16, 14), np.uint8))
    for pred, truth, flags in (
        ("maps", "scans", []),
        ("maps", "scans", ["--labels", NAMES]),
        ("scans", "maps", ["--kind", "images"]),
        ("scans", "scans", []),
    ):
        score(*flags, pred=pred, truth=truth)
        assert ("maps seems to hold label maps" in capsys.readouterr().err) == (pred != truth)


def test_patients_get_pseudonyms_and_text_stays_text(tmp_path, score):
    names, lines = ["=1+1", "<b>|x", "c"], ["image,label,patient"]
    for name, patient in zip(names, ["Doe", "Roe", "Doe"], strict=True):
        for folder, array in (("scans", TRUTH), ("truth", TRUTH), ("pred", PRED)):
            save(tmp_path / folder / f"{name}.nii", array)
        lines.append(f"scans/{name}.nii,truth/{name}.nii,{patient}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    score("--labels", {"<img src=x>": 1, "a|b": 2}, truth="list.csv", report=True)
    rows = table(tmp_path / "out" / "cases.csv")
    assert {row["case"]: row["patient"] for row in rows} == {"'=1+1": "'=1+1", "<b>|x": "<b>|x", "c": "'=1+1"}
    assert command("summarize", tmp_path / "out", "--output", tmp_path / "out") == 0
    assert record(tmp_path / "out" / "summary.json")["patients"] == 2
    page, text = ((tmp_path / "out" / name).read_text() for name in ("report.html", "summary.md"))
    assert "<img src=x>" not in page and "<b>|x" not in page and "Roe" not in page
    assert r"| \<img src=x\> | 3 |" in text and r"| a\|b | 3 |" in text


def test_a_runs_predictions_score_as_its_evaluation_did(tmp_path, score):
    stored = ROOT / "tests" / "fixtures" / "release_1" / "segmentation"
    shutil.copytree(stored / "data" / "labels", tmp_path / "truth")
    score(pred=stored / "trained" / "predictions")
    (name,) = record(stored / "trained" / "models" / "plan.json")["validation_cases"]
    row = next(row for row in table(tmp_path / "out" / "cases.csv") if row["case"] == name)
    for key, value in record(stored / "trained" / "eval" / "metrics.json").items():
        assert not isinstance(value, float) or float(row[key]) == pytest.approx(value), key


def test_images_and_volumes_get_monais_psnr_and_ssim(tmp_path, score):
    rng, expected = np.random.default_rng(0), {}
    for name, shape, top in (("clip/0", (24, 20, 3), 255), ("clip/1", (24, 20, 3), 255), ("head", (14, 13, 12), 900)):
        truth = rng.integers(0, top, shape, endpoint=True).astype(np.uint8 if top == 255 else np.int16)
        truth.flat[0] = top
        pred = (truth + rng.normal(0, 20, shape)).clip(0, top).astype(truth.dtype)
        ending = ".png" if top == 255 else ".nii"
        save(tmp_path / "truth" / f"{name}{ending}", truth)
        save(tmp_path / "pred" / f"{name}_restored{ending}", pred)
        pair = [torch.tensor(np.moveaxis(x, 2, 0) if top == 255 else x[None])[None] / top for x in (pred, truth)]
        expected[name] = [PSNRMetric(1)(*pair).item(), SSIMMetric(pair[0].ndim - 2)(*pair).item()]
    scores = score(report=True)
    for row in table(tmp_path / "out" / "cases.csv"):
        assert [float(row["psnr"]), float(row["ssim"])] == pytest.approx(expected[row["case"]], rel=1e-4)
    assert scores["psnr"] == pytest.approx(np.average([x[0] for x in expected.values()], weights=[1, 1, 2]))
    score("--y-channel", "--labels", NAMES, code=1)


def test_a_slice_in_a_volume_file_is_an_image(tmp_path, score):
    images = np.random.default_rng(0).integers(0, 256, (2, 20, 24), np.uint8)
    for side, image in zip(("pred", "truth"), images, strict=True):
        save(tmp_path / side / "a.png", image)
        write_volume(tmp_path / f"{side}.nrrd", image.T[..., None], Grid((24, 20, 1), 1, AFFINE))
    flat, stored = score("--crop-border", 2), score("--crop-border", 2, pred="pred.nrrd", truth="truth.nrrd")
    assert (stored["psnr"], stored["ssim"]) == pytest.approx((flat["psnr"], flat["ssim"]))


def test_agrees_with_monai_on_a_real_abdomen(real_data, tmp_path, score):
    image = nib.load(source := real_data / "totalseg_abdomen" / "ct_small_labels.nii.gz")
    truth, names = np.asarray(image.dataobj), record(source.with_name("label_names.json"))["ct"]
    save(tmp_path / "pred.nii", pred := np.roll(truth, (1, -2), (0, 1)), image.affine)
    expected = {names[str(v)]: by_monai(pred == v, truth == v, (3, 3, 3), 3) for v in np.unique(truth)[1::2]}
    assert_scores(score("--surface-tolerance", 3, pred="pred.nii", truth=source), expected)


def test_volumes_of_a_tilted_scan_go_by_the_distance_between_its_slices(tmp_path, score):
    tilted = AFFINE.copy()
    tilted[1, 2] = 1.25
    save(tmp_path / "pred" / "a.nii", PRED, tilted)
    save(tmp_path / "truth" / "a.nii", TRUTH, tilted)
    assert score("--labels", NAMES)["true_volume_tumor"] == pytest.approx(26 * 3.75 / 1000)


def test_distances_in_a_tilted_scan_allow_for_its_shear(tmp_path, score):
    tilted = np.array([[2.0, 0, 0, 0], [0, 3, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1]])
    truth = np.zeros((5, 6, 7), np.uint8)
    truth[1, 1, 1] = 1
    save(tmp_path / "pred" / "a.nii", np.roll(truth, (-1, 1), (1, 2)), tilted)
    save(tmp_path / "truth" / "a.nii", truth, tilted)
    assert score("--labels", "{'organ': 1}")["hd95_organ"] == pytest.approx(4)


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm", ".nii.gz"])
def test_a_prediction_goes_to_the_series_that_it_was_made_on_whatever_its_name(tmp_path, score, ending):
    patient, folder = tmp_path / "truth" / "pt_1", tmp_path / "pred" / "predictions"
    rows = ["input,output,weights,stem,key"]
    for series, name, labels in ((patient / "plan", "plan", PRED), (patient / "contrast", "pt_1", TRUTH)):
        clinical.write_series(series, TRUTH.astype(np.int16), AFFINE, FrameOfReferenceUID="1.2.3")
        write_labels(folder / f"{name}{ending}", labels, read_grid(series), NAMES)
        rows.append(f"{series},{name}{ending},model.pt,{name},0")
    if ending == ".nii.gz":
        (folder.parent / "predictions.csv").write_text("\n".join(rows))
    write_labels(patient / "RS.rtstruct.dcm", TRUTH, read_grid(patient / "plan"), NAMES)
    assert_scores(score("--labels", NAMES, pred="pred/predictions"))


def test_a_copy_of_the_truth_does_not_take_the_place_of_a_named_prediction(tmp_path, score):
    series = clinical.write_series(tmp_path / "truth" / "pt_1", TRUTH.astype(np.int16), AFFINE)[0].parent
    for path in (series / "RS.rtstruct.dcm", tmp_path / "pred" / "clinical.rtstruct.dcm"):
        write_labels(path, TRUTH, read_grid(series), NAMES)
    save(tmp_path / "pred" / "pt_1.nii.gz", PRED)
    assert score("--labels", NAMES, code=1)["dice"] is None
