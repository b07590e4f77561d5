"""In no bundle does a patient, a copy or a test case cross the split."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from monai_ext.cases.copies import ALIKE, REDUCED, find_copies, fingerprint_of
from monai_ext.cases.patients import patient_in_name
from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import make_phantom
from monai_ext.errors import DataError
from monai_ext.io.volumes import read_volume
from tests.support import bundles, clinical, videos
from tests.support.data_sets import (
    CUBE,
    every_bundle,
    opened,
    save,
    sides,
    texture,
    write_case,
    write_cases,
    write_manifest,
)

LETTERS = "abcdefghijklmnopqrst"
# The folder and the name of a patient's scan.
STYLES = {
    "BIDS": lambda patient, scan: ("", f"sub-{patient:02}_ses-{scan}"),
    "BraTS": lambda patient, scan: ("", f"BraTS-GLI-{patient:05}-{scan:03}"),
    "ACDC": lambda patient, scan: ("", f"patient{patient:03}_frame{scan}"),
    "numbers": lambda patient, scan: ("", f"{patient}_visit{scan}"),
    "OASIS": lambda patient, scan: ("", f"OAS1_{patient:04}_MR{scan}"),
    "folders": lambda patient, scan: (f"mr{LETTERS[patient]}", f"{LETTERS[scan]}{LETTERS[patient]}"),
    "nested folders": lambda patient, scan: (
        f"mr{LETTERS[patient]}/{2010 + scan}",
        f"{LETTERS[scan]}{LETTERS[patient]}",
    ),
}


@every_bundle
@settings(max_examples=10)
@given(
    style=st.sampled_from(list(STYLES)),
    scans=st.lists(st.integers(1, 2), min_size=10, max_size=10),
    copied=st.sets(st.integers(0, 5), max_size=2),
    has_tests=st.booleans(),
    fold=st.integers(0, 4),
    seed=st.integers(0, 9),
)
def test_no_generated_tree_leaks(bundle, style, scans, copied, has_tests, fold, seed):
    assume(bundle != "detection" or "folders" not in style)  # its images lie in one folder
    with tempfile.TemporaryDirectory() as folder:
        data, owners = Path(folder, "data"), {}
        home = data / "train" if has_tests else data
        for patient, count in enumerate(scans):
            for scan in range(count):
                inner, name = STYLES[style](patient, scan)
                write_case(bundle, home / inner, name)
                owners[name] = patient
        for patient in copied:
            inner, name = STYLES[style](patient + 10, 0)
            write_case(bundle, home / inner, name, seed=STYLES[style](patient, 0)[1])
            owners[name] = patient
        if has_tests:
            write_cases(bundle, data / "test", ["held", "back"])
        train, validation = sides(opened(bundle, data, Path(folder, "out"), fold=fold, seed=seed))
    assert train | validation == set(owners)
    assert {owners[name] for name in train}.isdisjoint(owners[name] for name in validation)


@every_bundle
@pytest.mark.parametrize("folder", ["test", "Test set"])
def test_a_test_folder_neither_trains_nor_validates(bundle, folder, tmp_path):
    for side, names in (("train", "abchij"), ("val", "de"), (folder, "fg")):
        write_cases(bundle, tmp_path / "data" / side, names)
    assert sides(opened(bundle, tmp_path / "data", tmp_path / "out")) == [set("abchij"), set("de")]
    assert sides(opened(bundle, tmp_path / "data", tmp_path / "all", fold="all"))[0].isdisjoint("fg")


@every_bundle
@pytest.mark.parametrize("other", ["val", "test"])
def test_a_patient_in_two_split_folders_stops_the_run(bundle, other, tmp_path):
    for side, names in (("train", ["a", "b", "sub-07_ses-1"]), ("val", "de"), (other, ["sub-07_ses-2"])):
        write_cases(bundle, tmp_path / "data" / side, names)
    with pytest.raises(DataError, match=r"one patient on two sides: .*sub-07_ses-\d.* with .*sub-07_ses-\d"):
        opened(bundle, tmp_path / "data", tmp_path / "out")


@every_bundle
@pytest.mark.parametrize(("one", "other"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_a_manifest_with_a_patient_on_two_sides_stops_the_run_and_names_no_patient(bundle, one, other, tmp_path):
    rows = [("a", "A", "train"), ("b", "B", "train"), ("c", "C", "val"), ("d", "D", "val")]
    manifest = write_manifest(bundle, tmp_path, [*rows, ("e", "Doe", one), ("f", "Doe", other)])
    with pytest.raises(DataError, match="one patient on two sides") as error:
        opened(bundle, manifest, tmp_path / "out")
    assert "doe" not in str(error.value).lower()
    assert sides(opened(bundle, write_manifest(bundle, tmp_path, rows), tmp_path / "out")) == [set("ab"), set("cd")]


@every_bundle
@pytest.mark.parametrize(("other", "is_reduced"), [("val", False), ("test", False), ("val", True)])
def test_a_copy_on_another_side_stops_the_run(bundle, other, is_reduced, tmp_path):
    write_cases(bundle, tmp_path / "data" / "train", "abc")
    write_cases(bundle, tmp_path / "data" / "val", "de")
    write_case(bundle, tmp_path / "data" / other, "twin", seed="b", is_reduced=is_reduced)
    with pytest.raises(DataError, match=r"b(\.png)?: It \(train\) and .*twin.* hold the same scan or image"):
        opened(bundle, tmp_path / "data", tmp_path / "out")


@every_bundle
def test_a_leak_stops_every_rank(bundle, tmp_path):
    write_cases(bundle, tmp_path / "data" / "train", "abc")
    write_cases(bundle, tmp_path / "data" / "val", "de")
    write_case(bundle, tmp_path / "data" / "val", "twin", seed="b")
    outcome = bundles.run(bundle, "train", tmp_path / "data", tmp_path / "out", size=2)
    assert outcome.codes == [1, 1] and "hold the same scan or image" in outcome.log
    assert not list((tmp_path / "out").rglob("*.pt"))


@pytest.mark.parametrize("bundle", ["segmentation", "detection", "embedding"])
def test_reduced_copies_stay_with_their_originals(bundle, tmp_path):
    for name in "abcdefg":
        write_case(bundle, tmp_path / "data", name)
        write_case(bundle, tmp_path / "data", f"thumb{name}", seed=name, is_reduced=True)
    for fold in range(5):
        _, validation = sides(opened(bundle, tmp_path / "data", tmp_path / "out", fold=fold))
        assert {name[-1] for name in validation} == {name for name in validation if len(name) == 1}
        assert len(validation) == 2 * len({name[-1] for name in validation})


@pytest.mark.parametrize("bundle", ["restoration", "video_sr"])
@pytest.mark.parametrize("suffix", ["", "_thumb"])
def test_reduced_copies_are_no_targets(bundle, suffix, tmp_path):
    for name in "abcdef":
        write_case(bundle, tmp_path / "data" / "full", name)
        write_case(bundle, tmp_path / "data" / "small", name + suffix, seed=name, is_reduced=True)
    with pytest.raises(DataError, match=r"small/a\S* is a reduced copy of \S*full/a.*low_quality_dir"):
        opened(bundle, tmp_path / "data", tmp_path / "out")


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.BILINEAR])
def test_a_reduced_namesake_is_found_in_pure_texture(resample):
    large, other = np.random.default_rng(0).integers(0, 255, (2, 128, 128), np.uint8)
    for source, expected in ((large, [("small", "large", REDUCED)]), (other, [])):
        small = np.asarray(Image.fromarray(source).resize((32, 32), resample))
        prints = {"large": fingerprint_of([large]), "small": fingerprint_of([small])}
        assert find_copies(prints, dict.fromkeys(prints, "a")) == expected


def test_scans_that_only_resemble_each_other_are_no_copies():
    scans = {f"{n}": make_phantom(n, (16 + n % 3 * 8,) * 3)[0] for n in range(24)}
    noise = np.random.default_rng(0).normal(0, 5, (12, *CUBE.shape))
    scans |= {f"cube {n}": 100 * CUBE + own for n, own in enumerate(noise)}
    scans |= {"blank": np.zeros((8, 8, 8)), "blank too": np.zeros((8, 8, 8))}
    assert find_copies({name: fingerprint_of(scan[None]) for name, scan in scans.items()}, {}) == []


def test_a_copy_is_found_among_large_stacks_of_two_slices():
    rng = np.random.default_rng(0)
    stacks = {name: rng.integers(0, 200, (16, 16, 2), np.uint8).repeat(96, 0).repeat(96, 1) for name in "abcde"}
    stacks["brighter"] = stacks["a"] + 5
    prints = {name: fingerprint_of([stack]) for name, stack in stacks.items()}
    assert find_copies(prints, {}) == [("a", "brighter", ALIKE)]


def test_a_copy_is_found_in_another_format_and_axis_order(tmp_path):
    write_cases("segmentation", tmp_path / "train", "abc")
    flipped = np.diag([-1.0, 1, 1, 1]) + np.eye(4, k=3) * 50
    save(tmp_path / "val" / "x.nii.gz", texture("a", CUBE.shape)[::-1].astype(np.float32), flipped)
    save(tmp_path / "val" / "x_seg.nii.gz", CUBE, flipped)
    with pytest.raises(DataError, match=r"a: It \(train\) and x \(validation\)"):
        opened("segmentation", tmp_path, tmp_path / "out")


def test_an_image_that_was_saved_again_as_jpeg_stays_with_its_original(tmp_path):
    for name in "abcdefgh":
        Image.open(write_case("restoration", tmp_path / "data", name)).save(tmp_path / "data" / f"web{name}.jpg")
    _, validation = sides(opened("restoration", tmp_path / "data", tmp_path / "out"))
    assert len(validation) == 2 * len({name[-1] for name in validation}) == 4


def test_a_video_stays_with_its_frames(tmp_path):
    for name in "abcde":
        frames = [np.dstack([texture((name, number))] * 3) for number in range(5)]
        videos.write_movie(tmp_path / "data" / "videos" / f"{name}.mp4", np.stack(frames))
        for number, frame in enumerate(frames):
            save(tmp_path / "data" / "frames" / name / f"{number}.jpg", frame)
    (name,) = sides(run := opened("video_sr", tmp_path / "data", tmp_path / "out"))[1]
    assert run.split.validation == [f"frames/{name}", f"videos/{name}"]


@pytest.mark.parametrize("bundle", ["segmentation", "restoration"])
def test_a_dicom_id_on_two_sides_stops_the_run(bundle, tmp_path):
    for name, side, patient in zip("abcd", ("train", "train", "val", "val"), ("X1", "X2", "X1", "X3"), strict=True):
        clinical.write_series(
            tmp_path / side / "images" / name, texture(name, CUBE.shape).astype(np.int16), np.eye(4), patient
        )
        save(tmp_path / side / "labels" / f"{name}.nii", CUBE)
    with pytest.raises(DataError, match=r"a \(train\) with c \(validation\)"):
        opened(bundle, tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("patient", "study"), [("patient{}", "{}"), ("mr{}x", "study{}")])
def test_a_patients_studies_are_one_identity(patient, study, tmp_path):
    for number in range(10):
        for visit in range(2):
            write_case(
                "embedding", tmp_path / "data" / patient.format(number), study.format(visit), seed=(number, visit)
            )
    assert [len(side) for side in sides(opened("embedding", tmp_path / "data", tmp_path / "out"))] == [8, 2]


def test_an_identity_under_train_and_val_stops_the_run(tmp_path):
    write_cases("embedding", tmp_path / "train", ["ann", "bo", "cy"])
    write_cases("embedding", tmp_path / "val", ["di", "ed"])
    write_case("embedding", tmp_path / "val", "Ann", seed="other photographs")
    with pytest.raises(DataError, match=r"ann \(train\) with validation/Ann"):
        opened("embedding", tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [
        ("sub-01_ses-1_T1w", "SUB-01_ses-2", "sub-011"),
        ("BraTS-GLI-00005-000", "BraTS-GLI-00005-101-t1c", "BraTS-MEN-00005-000"),
        ("patient007_ED", "cine_Patient_7", "patient70"),
    ],
)
def test_names_that_give_a_patient(name, same, other):
    assert patient_in_name(name) == patient_in_name(same) != patient_in_name(other)
    assert not any(map(patient_in_name, ("outpatient3", "hippocampus_001", "BraTS20_Training_001", "subdural-2")))


@every_bundle
def test_a_list_beside_the_data_gives_its_split(bundle, tmp_path):
    rows = zip("abcdefg", ["train"] * 4 + ["val"] * 2 + ["test"], strict=True)
    write_manifest(bundle, tmp_path, [(name, name, side) for name, side in rows])
    assert sides(opened(bundle, tmp_path, tmp_path / "out")) == [set("abcd"), set("ef")]


@every_bundle
def test_the_written_table_gives_the_same_split(bundle, tmp_path, capsys):
    write_cases(bundle, tmp_path / "data" / "train", [f"sub-{n}_ses-{visit}" for n in range(10) for visit in (1, 2)])
    write_cases(bundle, tmp_path / "data" / "test", ["-x", "y"])
    table = tmp_path / "elsewhere" / "cases.csv"
    command = ["check", str(tmp_path / "data"), "--task", bundle, "--table", str(table)]
    assert main(command) == main(command) == 0
    rows = list(csv.DictReader(table.open()))
    assert len(rows) == 22 and len({row["patient"] for row in rows}) == 12
    assert [row["split"] for row in rows].count("test") == 2
    for fold in (None, 3):
        direct, listed = (
            sides(opened(bundle, data, tmp_path / "out", fold=fold)) for data in (tmp_path / "data", table)
        )
        assert [{name.removeprefix("train_") for name in side} for side in listed] == direct
    table.write_text(table.read_text().replace("P1,", "P2,"))
    assert main(command) == 1 and "may hold your corrections" in capsys.readouterr().err


def test_the_written_table_keeps_the_labels_of_dataset_json(phantoms, tmp_path, capsys):
    assert main(["check", str(phantoms), "--table", str(tmp_path / "cases.csv")]) == 0
    direct = capsys.readouterr().out.partition("split (")[0]
    assert main(["check", str(tmp_path / "cases.csv")]) == 0
    assert capsys.readouterr().out.partition("split (")[0] == direct and "liver" in direct


@every_bundle
def test_what_a_model_has_learned_is_never_held_out_from_it(bundle, tmp_path):
    data, first = write_cases(bundle, tmp_path / "data", "abcdefghijklmno"), tmp_path / "first"
    quick = {"max_epochs": 1, "epoch_length": 1, "batch_size": 2}
    bundles.run(bundle, "train", data, first, **quick).ok()
    trained, validated = sides(opened(bundle, data, tmp_path / "plain"))
    start = {"init_weights": first / "models" / "model.pt"}
    assert sides(opened(bundle, data, tmp_path / "same", **start)) == [trained, validated]

    write_cases(bundle, data, ["aa", "bb", "cc"])
    assert sides(opened(bundle, data, first)) == [trained, validated]
    for seed in range(4):
        assert trained.isdisjoint(sides(opened(bundle, data, tmp_path / "more", seed=seed, **start))[1])
    with pytest.raises(DataError, match="init_weights were trained on it"):
        opened(bundle, data, tmp_path / "fold", fold=1, **start)
    with pytest.raises(DataError, match="The model was trained on it"):
        opened(bundle, data, first, "evaluate", fold=1)

    renamed = write_cases(bundle, tmp_path / "renamed", ["new", "newer"])
    for name in trained:
        write_case(bundle, renamed, f"export{name}", seed=name)
    assert sides(opened(bundle, renamed, tmp_path / "renamed run", **start))[1] == {"new", "newer"}
    assert sides(opened(bundle, renamed, first, "evaluate"))[1] == {"new", "newer"}


def test_a_lone_video_beside_its_frames_holds_out_the_end_of_both(tmp_path):
    videos.write_movie(tmp_path / "data" / "a.mp4", np.stack([np.dstack([texture(n)] * 3) for n in range(12)]))
    for number in range(12):
        save(tmp_path / "data" / "a" / f"{number}.png", np.dstack([texture(number)] * 3))
    assert opened("video_sr", tmp_path / "data", tmp_path / "out").split.source == "held_out_frames 5 of each"


@pytest.mark.parametrize("bundle", ["segmentation", "restoration", "video_sr"])
def test_a_patients_folder_on_two_sides_stops_the_run(bundle, tmp_path):
    for folder in ("train/anna", "train/bert", "train/carl", "val/dora", "test/Anna"):
        write_case(bundle, tmp_path / "data" / folder, folder.replace("/", ""))
    with pytest.raises(DataError, match=r"one patient on two sides: .*testAnna"):
        opened(bundle, tmp_path / "data", tmp_path / "out")


def test_two_folders_of_classes_both_train(tmp_path):
    for kind in ("healthy", "tumor"):
        write_cases("restoration", tmp_path / "data" / kind, [kind + letter for letter in "abcdefgh"])
    assert {name[:-1] for name in sides(opened("restoration", tmp_path / "data", tmp_path / "out"))[0]} == {
        "healthy",
        "tumor",
    }


def test_the_written_table_keeps_a_leak_that_was_found(tmp_path):
    write_cases("restoration", tmp_path / "data" / "train", [*"abcdef", "sub-1_ses-2"])
    write_cases("restoration", tmp_path / "data" / "test", ["sub-1_ses-1"])
    assert main(["check", str(tmp_path / "data"), "--task", "restoration", "--table", str(tmp_path / "a.csv")]) == 1
    assert main(["check", str(tmp_path / "a.csv"), "--task", "restoration"]) == 1


def test_an_identity_on_two_sides_is_found_in_the_second_of_two_data_sets(tmp_path):
    write_cases("embedding", tmp_path / "a", ["ann", "bo"])
    write_cases("embedding", tmp_path / "b" / "train", ["cy", "di"])
    for name in ("ann", "di"):
        write_case("embedding", tmp_path / "b" / "val", name, seed=f"another {name}")
    with pytest.raises(DataError, match=r"two sides: 1/di \(train\) with validation/di \(validation\)\. "):
        opened("embedding", [tmp_path / "a", tmp_path / "b"], tmp_path / "out")


def test_real_patients_are_no_copies_of_each_other(real_data):
    paths = sorted((real_data / "openkbp_head_neck" / "imagesTr").iterdir())
    prints = [fingerprint_of(read_volume(path).array) for path in paths]
    rng = np.random.default_rng(0)
    for _ in range(200):
        subset = {str(number): prints[number] for number in rng.choice(len(prints), 12, replace=False)}
        assert all(copy.kind == ALIKE for copy in find_copies(subset, {}))


def test_an_evaluation_follows_a_split_file_that_was_edited_and_refuses_a_model_of_all_cases(tmp_path):
    data, quick = write_cases("restoration", tmp_path / "data", "abcdefgh"), {"max_epochs": 1, "epoch_length": 1}
    (split_file := tmp_path / "split.json").write_text('{"train": ["a", "b"], "val": ["c"]}')
    bundles.run("restoration", "train", data, tmp_path / "some", split_file=str(split_file), **quick).ok()
    split_file.write_text('{"val": ["d", "e"]}')
    assert sides(opened("restoration", data, tmp_path / "some", "evaluate", split_file=split_file))[1] == set("de")
    bundles.run("restoration", "train", data, tmp_path / "all", fold="all", **quick).ok()
    with pytest.raises(DataError, match="trained on all cases"):
        opened("restoration", data, tmp_path / "all", "evaluate")


def test_detection_stages_keep_their_rows_beside_a_test_folder_with_the_same_names(tmp_path):
    data, quick = tmp_path / "data", {"max_epochs": 1, "epoch_length": 1, "batch_size": 2}
    for side, count in (("train", 20), ("test", 4)):
        for number in range(count):
            write_case("detection", data / side, f"{number:03}", seed=(side, number))
    for stage in ("joint", "cls"):
        bundles.run("detection", "train", data, tmp_path / stage, stage=stage, **quick).ok()
    bundles.run("detection", "evaluate", data, tmp_path / "cls", stage="cls").ok()
    write_case("detection", data / "train", "gained")
    resumed = bundles.run("detection", "train", data, tmp_path / "cls", stage="cls", **quick | {"max_epochs": 2})
    assert "16 training and 1 validation" in resumed.ok().log and "Resuming" in resumed.log


@pytest.mark.parametrize("bundle", ["segmentation", "restoration", "video_sr"])
def test_any_folder_with_the_word_test_beside_train_is_set_aside(bundle, tmp_path):
    for folder, names in (("train", "abcde"), ("TestA", "f"), ("external_test", "g"), ("holdout", "h")):
        write_cases(bundle, tmp_path / "data" / folder, names)
    assert set.union(*sides(opened(bundle, tmp_path / "data", tmp_path / "out"))) == set("abcde")


@pytest.mark.parametrize("bundle", ["segmentation", "restoration", "video_sr", "detection"])
def test_files_that_are_named_test_beside_those_named_train_are_set_aside(bundle, tmp_path):
    names = [f"train_{number}" for number in range(5)]
    write_cases(bundle, tmp_path / "data", [*names, "test_0", "testB_1"])
    assert set.union(*sides(opened(bundle, tmp_path / "data", tmp_path / "out"))) == set(names)


def test_a_column_of_sides_counts_whatever_it_is_called(tmp_path):
    manifest = write_manifest("restoration", tmp_path, [("a", "A", "train"), ("b", "B", "val"), ("c", "C", "Test")])
    manifest.write_text(manifest.read_text().replace(",split", ",subset"))
    assert sides(opened("restoration", manifest, tmp_path / "out")) == [{"a"}, {"b"}]
