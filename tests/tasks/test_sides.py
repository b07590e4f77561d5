"""Left and right are never exchanged by a guessed orientation, or by a flip."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.errors import DataError
from monai_ext.io.label_maps import on_grid
from monai_ext.io.volumes import read_volume
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.planning.laterality import Positions
from monai_ext.tasks.segmentation.planning.mirroring import with_mirroring
from monai_ext.tasks.segmentation.prediction.inputs import check_scan
from tests.support.results import command

SIDED = {"Lt Parotid": 1, "Rt Parotid": 2}
UNSIDED = {"liver": 1, "tumor": 2}
LABEL_MAP = np.zeros((16, 12, 12), np.uint8)
LABEL_MAP[1:4, 2:5, 2:5] = 1
LABEL_MAP[6:15, 6:11, 2:11] = 2


def save(path, array, is_oriented):
    path.parent.mkdir(exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.eye(4) if is_oriented else None), path)
    return path


@pytest.mark.parametrize(("labels", "oriented", "code"), [(SIDED, 2, 1), (SIDED, 0, 0), (UNSIDED, 2, 0)])
def test_sided_labels_stop_a_mix_of_scans_with_and_without_orientation(tmp_path, capsys, labels, oriented, code):
    for number in range(3):
        scan = np.random.default_rng(number).normal(100, 9, LABEL_MAP.shape).astype(np.float32)
        save(tmp_path / "images" / f"c{number}.nii", scan, number < oriented)
        save(tmp_path / "labels" / f"c{number}.nii", LABEL_MAP, number < oriented)
    assert command("check", tmp_path, "--labels", labels) == code
    assert ("c2.nii has no orientation" if code else "orientation is a guess") in capsys.readouterr().out


@pytest.mark.parametrize("is_oriented", [False, True])
def test_a_sided_model_takes_only_scans_that_are_oriented_as_its_own(tmp_path, is_oriented):
    path = save(tmp_path / "a.nii", LABEL_MAP, is_oriented)
    scan = [read_volume(path)], [path], False
    other = replace(Plan.example(), has_orientation=not is_oriented)
    check_scan(other, *scan)
    check_scan(replace(other, labels=SIDED, has_orientation=is_oriented), *scan)
    for plan in (replace(other, labels=SIDED), replace(other, swapped_labels=[["label_1", "label_2"]])):
        with pytest.raises(DataError, match="left and right may change places"):
            check_scan(plan, *scan)


def test_a_label_map_is_not_turned_by_a_guess(tmp_path):
    label = read_volume(save(tmp_path / "a.nii", LABEL_MAP, False))
    nib.save(nib.as_closest_canonical(nib.load(tmp_path / "a.nii")), tmp_path / "b.nii")
    with pytest.raises(DataError, match="copy the image's header"):
        on_grid(label, tmp_path / "a.nii", read_volume(tmp_path / "b.nii").grid, "b.nii")


def mirrored(labels, *cases):
    """The plan for cases that give, by value, where a label starts along the first axis."""
    all_stats = [
        CaseStatistics(
            shape=[100] * 3,
            spacing=[1.0] * 3,
            values=list(starts),
            counts=[64] * len(starts),
            boxes=[[[start, start + 4], [48, 52], [48, 52]] for start in starts.values()],
        )
        for starts in cases
    ]
    return with_mirroring(replace(Plan.example(), labels=labels), Positions(all_stats, [1, 2]), None, False, range(3))


def test_a_named_pair_is_exchanged_in_a_flip_or_not_flipped():
    assert mirrored(SIDED, {1: 44, 2: 52}).swapped_labels == [list(SIDED)]
    assert mirrored(SIDED, {1: 47}, {2: 49}).flip_axes == []
    assert mirrored(UNSIDED, {1: 47}, {2: 49}).flip_axes == [0]
