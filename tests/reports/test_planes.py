import re

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_ext.io.planes import read_any
from monai_ext.metrics import LabelScores
from monai_ext.regions import Regions
from monai_ext.reports.colors import ERRORS, label_color
from monai_ext.reports.planes import ErrorPlanes
from monai_ext.reports.worst_error import densest_voxel
from monai_ext.tasks.detection.examples import MaskExamples
from monai_ext.tasks.restoration.examples import RestorationExamples
from monai_ext.tasks.segmentation import Plan
from monai_ext.tasks.segmentation.examples import LabelExamples
from monai_ext.tasks.segmentation.review.drawing import draw_doubt
from tests.support.bundles import decoded
from tests.support.judged import save

LABELS = {"background": 0, "liver": 3, "tumor": 7}


def error_planes(image, *maps, **options):
    return ErrorPlanes(*maps, **options).draw(image)


def where(text, color, opacity=0.8):
    """The (column, row) of each pixel that is filled with a color over black, as shares of the image's sides."""
    pixels = np.asarray(decoded(text), float)
    return np.argwhere(np.abs(pixels - opacity * np.array(color)).max(axis=2) < 14)[:, ::-1] / pixels.shape[1::-1]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_lump_is_worse_than_a_larger_rim(order):
    radius = np.linalg.norm(np.indices((120, 100, 90)).T - 45, axis=-1).T
    truth, pred = np.array(radius < 35, order=order), np.array(radius < 34, order=order)
    truth[100:112, 10:22, 70:82] = True
    assert (truth != pred)[:90].sum() > 5 * 12**3
    assert np.abs(np.subtract(densest_voxel(np.not_equal, truth, pred, (1, 1, 1)), (106, 16, 76))).max() <= 3
    pred[:] = truth
    assert densest_voxel(np.not_equal, truth, pred, (1, 1, 1)) is None
    pred[119, 0, 89] = True
    assert densest_voxel(np.not_equal, truth[::-1], pred[::-1], (1, 1, 9)) == (0, 0, 89)


def test_a_ball_is_round_and_of_one_size_in_every_plane():
    spacing = np.array([1, 0.5, 3])
    truth = 3 * (np.linalg.norm(np.indices((80, 120, 30)).T * spacing - (40, 30, 45), axis=-1).T < 21)
    drawn = error_planes(None, truth, 0 * truth, spacing, LABELS)
    for plane in ("axial", "coronal", "sagittal"):
        text = drawn["images"][f"errors, {plane}"]
        pixels_per_mm = max(decoded(text).size) / 90
        assert np.ptp(where(text, ERRORS["missed"]), axis=0) * decoded(text).size / pixels_per_mm == pytest.approx(
            [41, 41], abs=3
        )
    assert drawn["legend"] == {"liver": label_color(1), "error: missed": ERRORS["missed"]}


@pytest.mark.parametrize("axes", ["RAS", "LPI", "SLA"])
def test_sides_and_position_are_the_patients_whatever_the_files_order(axes, tmp_path):
    """The scan is bright, and the prediction wrong, only in the right, anterior and inferior corner."""
    marks = np.zeros((40, 40, 20), np.uint8)
    marks[28:37, 28:37, 2:7] = 7
    change = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", axes)))
    file = nib.Nifti1Image(marks, nib.affines.from_matvec(np.diag([1.0, 1, 2]), (100, -200, 0))).as_reoriented(change)
    nib.save(file, tmp_path / "scan.nii")
    pred = torch.tensor(np.asarray(file.dataobj).copy())[None]
    item = {"path": tmp_path / "scan.nii", "label": 0 * pred, "pred": pred}
    drawn = LabelExamples(tmp_path, LabelScores(LABELS)).draw(item)
    assert "at R 132, A -168, S 8 mm: background in the truth, tumor in the prediction" in drawn["remark"]
    for plane, middle in {"axial": (0.19, 0.19), "coronal": (0.19, 0.775), "sagittal": (0.19, 0.775)}.items():
        for row, color in (("truth", (255, 255, 255)), ("errors", 0.8 * np.array(ERRORS["false"]) + 51)):
            found = where(drawn["images"][f"{row}, {plane}"], color, 1)
            assert np.median(found, axis=0) == pytest.approx(middle, abs=0.04), (row, plane)


def test_2d_data_gets_one_plane_and_a_large_image_is_cropped_to_its_error():
    truth = np.zeros((2000, 900), np.uint8)
    pred = truth.copy()
    truth[1900:1904, 50:54], pred[1900:1904, 50:54] = 3, 7
    drawn = error_planes(np.zeros((3, 2000, 900)), truth, pred, (1, 1), LABELS, is_placed=False)
    assert list(drawn["images"]) == ["truth", "prediction", "errors"] and "Only the part" in drawn["remark"]
    assert len(where(drawn["images"]["errors"], ERRORS["other label"], 1)) >= 4
    assert len(error_planes(None, truth[:, None], pred[:, None], (1, 5, 1), LABELS)["images"]) == 3


def test_only_what_is_scored_counts_as_wrong():
    truth = np.zeros((12, 12, 12), np.uint8)
    pred = truth.copy()
    truth[:6], pred[:6] = 9, 3
    assert error_planes(None, truth, pred, (1, 1, 1), LABELS, ignore_label=9)["remark"] == "No voxel is wrong."
    regions = Regions({"organ": [3, 7, 9], "tumor": [7]}, [3, 7])
    assert error_planes(None, truth, pred, (1, 1, 1), LABELS, regions=regions)["remark"] == "No voxel is wrong."
    truth[2, 2, 2] = 7
    drawn = error_planes(None, truth, pred, (1, 1, 1), LABELS, regions=regions)
    assert (
        list(drawn["legend"]) == ["organ", "tumor", "error: missed"] and "tumor in the truth, organ" in drawn["remark"]
    )


def test_a_long_legend_says_what_it_leaves_out():
    truth = np.arange(118).repeat(2)[:, None].repeat(20, 1)
    pred = np.where(truth == 117, 0, truth)
    drawn = error_planes(None, truth, pred, (1, 1), [f"organ {n}" for n in range(118)])
    assert len(drawn["legend"]) == 17 and "organ 117" in drawn["legend"] and "101 smaller labels" in drawn["remark"]


@pytest.mark.parametrize("organ", [100, -850])
def test_a_ct_shows_air_fat_muscle_and_the_organ_apart(organ):
    image = np.array([-1000, -100, 50, organ, 1500]).repeat(20)[::-1, None].repeat(40, 1)
    text = error_planes(image, 3 * (image == organ), 3 * (image == organ), (1, 1), LABELS)["images"]["errors"]
    air, fat, muscle, own, _ = np.asarray(decoded(text))[30, 28::58, 0].tolist()
    assert muscle - fat > (60 if organ > 0 else 20) and own - air > 20


def test_a_restored_volume_is_cut_through_its_worst_error_without_loss(tmp_path):
    affine, target = np.diag([1.0, 1, 4, 1]), torch.zeros(1, 48, 48, 12)
    nib.save(nib.Nifti1Image(target[0].numpy(), affine), tmp_path / "scan.nii")
    target[0, 24:], pred = 1, MetaTensor(0.01 * torch.rand(target.shape), torch.tensor(affine))
    pred[0, 24:], pred[0, 4:17, 30:43, 8:11] = 1, 0.4
    item = {"baseline": target, "label": target, "pred": pred, "path": tmp_path / "scan.nii"}
    drawn = RestorationExamples(tmp_path, None).draw(item)
    assert "at R 10, A 36, S 36 mm" in drawn["remark"] and len(drawn["images"]) == 9
    rows, columns = np.nonzero(np.asarray(decoded(drawn["images"]["after, coronal"])) == 102)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1) == pytest.approx((12 * 6, 13 * 6), abs=1) and columns.min() > 144


def test_a_masks_errors_are_drawn_in_the_images_own_proportions(tmp_path):
    label, pred = torch.zeros(1, 20, 20), torch.zeros(2, 20, 20)
    label[0, 4:8, :8], pred[0, 4:8, 4:12] = 1, 0.9
    item = {"image": -torch.ones(3, 20, 20), "label": label, "pred": pred, "size": torch.tensor([50, 100])}
    text = MaskExamples(tmp_path, None).draw(item)["images"]["errors"]
    assert decoded(text).width == 2 * decoded(text).height
    for kind, middle in {"missed": (0.1, 0.3), "false": (0.5, 0.3)}.items():
        assert where(text, ERRORS[kind]).mean(axis=0) == pytest.approx(middle, abs=0.02)


def test_a_doubtful_structure_is_outlined_at_its_place_without_the_scans_padding(tmp_path):
    image, label = np.zeros((2, 60, 60, 40), np.float32)
    image[30:50, 10:30, 5:25] = 1
    label[42:48, 22:28, 7:13], label[32:36, 12:16, 18:22] = 2, 1
    path = save(tmp_path / "scan.nii", image, nib.affines.from_matvec(np.eye(3), (100, 0, 0)))
    rows = [
        {"label": "label_1", "voxels": 64, "reason": "", "confidence": 0.1},
        {"label": "label_2", "voxels": 216, "reason": "It is large.", "confidence": 0.9},
    ]
    drawn = draw_doubt(Plan.example(), {"path": path, "pred": torch.tensor(label)[None]}, read_any(path), rows)
    assert re.fullmatch(r"The cross marks label_2 at R 14[45], A 2[45], S (9|10) mm\.", drawn["remark"])
    assert drawn["legend"] == {"label_2": label_color(2)} and list(drawn["images"]) == ["axial", "coronal", "sagittal"]
    pixels = np.asarray(decoded(drawn["images"]["axial"]), float)
    outline = np.argwhere(pixels[..., 2] - pixels[..., 0] > 100) / pixels.shape[:2]
    assert [outline.min(), outline.max()] == pytest.approx([4 / 24, 10 / 24], abs=0.02)
