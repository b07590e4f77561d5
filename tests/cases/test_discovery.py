"""Layouts that are found without a list."""

import json
from pathlib import Path

import numpy as np
import pytest

from monai_ext import cli
from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.layouts.scans import find_scans
from monai_ext.cases.leaks import Relations
from monai_ext.io.volumes import list_volumes
from tests.support import clinical
from tests.support.results import table

BRATS = ["flair", "t1", "t1ce", "t2"]
BLOCK = np.pad(np.ones((2, 2, 2), np.uint8), 1)


def found(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return read_labeled(root)


def listing(layout):
    return {c.name: [p.relative_to(layout.root).as_posix() for p in (*c.images, c.label)] for c in layout.labeled}


LAYOUTS = {
    "KiTS": ({n: [f"{n}/imaging.nii.gz", f"{n}/segmentation.nii.gz"] for n in ("case_00000", "case_00001")}, None),
    "BraTS": ({n: [f"HGG/{n}/{n}_{part}.nii.gz" for part in (*BRATS, "seg")] for n in ("B_001", "B_002")}, BRATS),
    "BraTS 2023": (
        {n: [f"{n}/{n}-{part}.nii" for part in ("t1c", "t2w", "seg")] for n in ("G-1-000", "G-1-001")},
        ["t1c", "t2w"],
    ),
    "side by side": ({n: [f"{n}_img.nii.gz", f"{n}_seg.nii.gz"] for n in ("x", "x_1", "x_10")}, None),
    "LiTS": ({n: [f"volume-{n}.nii", f"segmentation-{n}.nii"] for n in ("1", "10")}, None),
    "frames of a patient": ({n: [f"p/{n}.nii", f"p/{n}_gt.nii"] for n in ("p_frame01", "p_frame12")}, None),
    "Slicer": ({n: [f"{n}.nrrd", f"{n}.seg.nrrd"] for n in ("a", "b")}, None),
    "flat modalities": ({n: [f"{n}_CT.mha", f"{n}_PET.mha", f"{n}_mask.mha"] for n in ("é 1", "b")}, ["ct", "pet"]),
    "endings in two folders": ({f"{n}_img": [f"images/{n}_img.nii", f"masks/{n}_seg.nii"] for n in "ab"}, None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_found(tmp_path, name):
    expected, channels = LAYOUTS[name]
    layout = found(tmp_path, [".DS_Store", "readme.txt", *(file for files in expected.values() for file in files)])
    assert listing(layout) == expected and layout.channels == channels and not layout.problems and not layout.notes


def test_totalsegmentator_with_its_table(tmp_path):
    (tmp_path / "meta.csv").write_text("image_id;age;split\ns0;50;train\ns1;;val\ns2;1;test\ns9;2;train", "utf-8-sig")
    parts = ["ct.nii.gz", "segmentations/liver.nii.gz", "segmentations/rib_left_1.nii.gz"]
    layout = found(tmp_path, [f"s{n}/{part}" for n in range(4) for part in parts])
    assert listing(layout) == {f"s{n}": [f"s{n}/ct.nii.gz", f"s{n}/segmentations"] for n in range(4)}
    assert (layout.validation, layout.test, layout.channels, layout.problems) == (["s1"], ["s2"], ["CT"], [])
    assert [note.case for note in layout.notes] == [None, "s3"]


def test_incomplete_cases_are_named_and_further_files_noted(tmp_path):
    files = [f"{side}/{n}/{part}.nii" for side, n in (("train", "a"), ("val", "b")) for part in ("t1", "t2", "seg")]
    files += ["train/c/t1.nii", "train/c/seg.nii", "train/d/t1.nii", "train/a/instances/kidney_1.nii", "test/e/t1.nii"]
    layout = found(tmp_path, [*files, "train/f/t1.nii", "train/f/a_seg.nii", "train/f/b_seg.nii"])
    assert {problem.case for problem in layout.problems} == {"c", "d", "f"} and layout.validation == ["b"]
    assert len(layout.notes) == 1 and "kidney_1" in layout.notes[0].text


def test_declared_channels_put_the_files_in_their_order(tmp_path):
    (tmp_path / "dataset.json").write_text('{"channel_names": {"first": "T2", "second": "ADC"}}')
    layout = found(tmp_path, [f"a/{part}.nii" for part in ("adc", "t2", "label")])
    assert listing(layout) == {"a": ["a/t2.nii", "a/adc.nii", "a/label.nii"]} and layout.channels == ["T2", "ADC"]


def test_what_was_converted_in_place_counts_once(tmp_path):
    layout = found(tmp_path, ["images/a.nii.gz", "images/a.nrrd", "labels/a.nii.gz", "labels/old/a.nii.gz"])
    assert listing(layout) == {"a": ["images/a.nii.gz", "labels/a.nii.gz"]}
    assert not layout.problems and len(layout.notes) == 2


@pytest.mark.parametrize(
    ("series", "labels"),
    [
        ("{}/study/2-CT", "{}/study/300-SEG/1-1.dcm"),
        ("images/{}", "labels/{}_drawn.dcm"),
        ("{}", "{}/SEG0001"),
        ("{}/CT with mask", "{}/1.dcm"),
    ],
)
def test_dicom_is_paired_by_reference_and_gives_the_patient(tmp_path, series, labels):
    for name, patient in (("a", "P1"), ("b", "P1"), ("c", "P2")):
        clinical.write_series(tmp_path / series.format(name), BLOCK, np.eye(4), patient)
        clinical.write_seg(tmp_path / labels.format(name), tmp_path / series.format(name), BLOCK, np.eye(4), {"x": 1})
    layout = read_labeled(tmp_path)
    assert listing(layout) == {name: [series.format(name), labels.format(name)] for name in "abc"}
    assert layout.patients["a"] == layout.patients["b"] != layout.patients["c"] and not layout.problems


def test_labels_whose_series_is_missing_are_not_paired_without_a_doubt(tmp_path):
    frame = {"FrameOfReferenceUID": "1.2.3"}
    for folder in ("left_behind", "export/a/phase"):
        clinical.write_series(tmp_path / folder, BLOCK, np.eye(4), **frame)
    clinical.write_seg(tmp_path / "export/a/1.dcm", tmp_path / "left_behind", BLOCK, np.eye(4), {"x": 1})
    assert cli.main(["check", str(tmp_path / "export"), "--table", str(tmp_path / "cases.csv")]) == 1
    assert "another series of the same frame" in table(tmp_path / "cases.csv")[0]["problem"]


def test_a_series_with_two_sets_of_labels_keeps_its_row(tmp_path):
    for study, names in (("s1", ["1.dcm", "2.dcm"]), ("s2", ["1.dcm"])):
        folder = tmp_path / "a" / study
        clinical.write_series(folder / "CT", BLOCK, np.eye(4))
        for name in names:
            clinical.write_seg(folder / name, folder / "CT", BLOCK, np.eye(4), {"x": 1})
    layout = read_labeled(tmp_path)
    ((case, text),) = layout.problems
    assert list(listing(layout)) == ["s1", "s2"] and case == "s1" and "Several files label" in text


def test_a_flat_export_with_a_series_that_nobody_labeled(tmp_path):
    (export := tmp_path / "export").mkdir()
    for name in "abc":
        paths = clinical.write_series(tmp_path / name, BLOCK, np.eye(4), name)
        if name != "c":
            clinical.write_seg(export / f"SEG_{name}", tmp_path / name, BLOCK, np.eye(4), {"x": 1})
        for number, path in enumerate(paths):
            path.rename(export / f"IM{number}{name}")
    layout = read_labeled(export)
    assert list(listing(layout).values()) == [["IM0a", "SEG_a"], ["IM0b", "SEG_b"]]
    assert not layout.problems and "IM0c" in layout.notes[0].text


@pytest.mark.parametrize(
    ("files", "bad"),
    [
        (["val/images/a_0000.nii", "val/images/a_0002.nii", "val/labels/a.nii"], "a_val"),
        (["val/images/b_img.nii", "val/labels/b_seg.nii", "val/labels/b_seg.nii.gz"], "b_img"),
        (["val/images/B.nii", "val/labels/b.nii", "val/labels/b.nii.gz"], "B"),
        (["val/images/b_img.nii", "val/images/b_scan.nii", "val/labels/b_seg.nii"], "b_scan"),
    ],
)
def test_a_fault_in_a_file_is_one_of_its_case_whatever_that_is_called(tmp_path, files, bad):
    good = [name for case in "acd" for name in (f"train/images/{case}_0000.nii", f"train/labels/{case}.nii")]
    good += [name.replace("_0000", "_0001") for name in good if "_0002" in files[1]]
    layout = found(tmp_path, good + files)
    assert bad in listing(layout) and bad in {problem.case for problem in layout.problems}


@pytest.mark.parametrize("test", [["b"], ["./images/b.nii"], [{"image": "images/b.nii", "label": "labels/b.nii"}]])
def test_a_test_list_beside_two_folders_keeps_its_cases_from_training(tmp_path, test):
    (tmp_path / "dataset.json").write_text(json.dumps({"test": [*test, "imagesTs/a.nii"]}))
    layout = found(tmp_path, [f"{folder}/{name}.nii" for folder in ("images", "labels") for name in "abc"])
    assert list(listing(layout)) == ["a", "b", "c"] and layout.test == ["b"] and not layout.problems


def test_lists_of_bare_names_leave_the_cases_to_the_folders(tmp_path):
    (tmp_path / "dataset.json").write_text('{"train": ["a"], "val": ["b"]}')
    layout = found(tmp_path, [f"{folder}/{name}.nii" for folder in ("images", "labels") for name in "ab"])
    assert list(listing(layout)) == ["a", "b"] and not layout.problems and "dataset.json" in layout.notes[0].text


@pytest.mark.parametrize(
    ("name", "text", "folder"),
    [
        ("task/dataset.json", "{}", "task/"),
        ("task/meta.csv", "image_id;split\na;test", "task/"),
        ("cases.csv", "image,label,fold\nimages/a.nii,labels/a.nii,1", ""),
        ("folds.json", '{"training": [{"image": "images/a.nii", "label": "labels/a.nii", "fold": 0}]}', ""),
    ],
)
def test_a_list_that_is_not_read_gets_a_note(tmp_path, name, text, folder):
    found(
        tmp_path,
        [
            f"{folder}images/a.nii",
            f"{folder}labels/a.nii",
            f"{folder}images/b.nii",
            f"{folder}labels/b.nii",
            "empty.json",
            "ages.csv",
        ],
    )
    (tmp_path / name).write_text(text)
    table = read_labeled(tmp_path)
    (note,) = table.doubts if name.endswith("meta.csv") else table.notes
    assert name in note.text


def test_two_folders_are_matched_in_linear_time(tmp_path, monkeypatch):
    found(tmp_path, [f"{folder}/{number}.nii" for folder in ("images", "labels") for number in range(400)])
    calls, is_equal = [], Path.__eq__
    monkeypatch.setattr(Path, "__eq__", lambda one, other: calls.append(1) or is_equal(one, other))
    assert len(read_labeled(tmp_path).cases) == 400 and len(calls) < 400 * 20


def test_a_scan_has_one_name_with_and_without_its_labels(tmp_path):
    found(tmp_path, ["a/imaging.nii", "a/segmentation.nii", "b/imaging.nii", "x_img.nii", "x_seg.nii"])
    entries = find_scans(tmp_path, list_volumes, ()).cases
    assert sorted(entry.name for entry in entries) == ["imaging", "imaging", "x_img"]


def test_labels_that_belong_to_no_case_are_no_scans(tmp_path):
    kits = ["a/imaging.nii", "a/segmentation.nii", *(f"a/instances/kidney_annotation-{n}.nii" for n in (1, 2))]
    layout = found(tmp_path, [*kits, "b/ct.nii", "b/segmentations/liver.nii", "c/segmentations/liver.nii"])
    assert [problem.case for problem in layout.problems] == ["c"] and [note.case for note in layout.notes] == ["a"]
    assert sorted(entry.name for entry in find_scans(tmp_path, list_volumes, ()).cases) == ["ct", "imaging"]


def test_a_case_folder_is_a_patient_and_a_site_is_not(tmp_path):
    files = [f"{p}/{p}_frame{n}{end}.nii" for p in "ab" for n in range(3) for end in ("", "_gt")]
    assert not found(tmp_path / "sites", files).patients
    patients = found(tmp_path / "acdc", [file for file in files if "frame2" not in file]).patients
    assert patients["a_frame0"] == patients["a_frame1"] != patients["b_frame0"]
    files = [f"{name}/{part}.nii" for name in ("G-1-000", "G-1-001", "G-2-000") for part in ("t1", "seg")]
    groups = Relations(found(tmp_path / "time points", files), {}).groups()
    assert groups["G-1-000"] == groups["G-1-001"] != groups["G-2-000"]


@pytest.mark.parametrize(
    ("folder", "test", "validation"),
    [
        *((name, ["a"], []) for name in ("TestData", "Test set", "test_set", "testset")),
        *((name, [], ["a"]) for name in ("ValidationData", "BraTS2020_ValidationData")),
        *((name, [], []) for name in ("latest_data", "test_001", "p1_test", "train_val_set")),
    ],
)
def test_a_folders_words_give_the_side(tmp_path, folder, test, validation):
    layout = found(tmp_path, [f"{folder}/a/ct.nii", f"{folder}/a/seg.nii"])
    assert (layout.test, layout.validation) == (test, validation)


def test_dicom_files_that_are_left_out_get_their_reason(tmp_path, caplog):
    clinical.write_series(tmp_path / "a", BLOCK, np.eye(4))
    clinical.write_seg(tmp_path / "a" / "SEG", tmp_path / "a", BLOCK, np.eye(4), {"x": 1})
    clinical.write_series(tmp_path / "scout", BLOCK[..., :1], np.eye(4), ImageType=["ORIGINAL", "LOCALIZER"])
    assert "0000.dcm is a localizer" in read_labeled(tmp_path).notes[0].text
    find_scans(tmp_path, list_volumes, ())
    assert "is a localizer" in caplog.text and "holds labels (SEG)" in caplog.text and "no kind" not in caplog.text
