"""Inputs whose meaning is in doubt are refused by name, and ordinary ones are not."""

import contextlib
import json

import numpy as np
import pytest
import torch

from monai_ext.cases.pairing import pair_by_name
from monai_ext.cases.scans.statistics import is_label_like
from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import make_phantom, write_phantoms
from monai_ext.errors import DataError
from monai_ext.inference import Predictor
from monai_ext.io.depth import sampled_white
from monai_ext.io.volumes import read_volume
from monai_ext.tasks import restoration, segmentation
from monai_ext.workflow import Run, make_items
from tests.support import bundles
from tests.support.data_sets import CUBE, opened, read_plan, save, texture, write_case, write_cases
from tests.support.formats import FIXTURES
from tests.support.models import segmenter
from tests.support.scans import rewrite

CT_RUN = FIXTURES / "release_2" / "segmentation" / "finished"
CT = make_phantom(50, (16, 16, 12))[0].astype(np.float32)
VOXELS = np.diag([8.0, 8, 8, 1])
OTHER_UNITS = {
    "offset": CT + 1024,
    "offset twice": CT - 1024,
    "unit range": (CT + 1000) / 2000,
    "z-scores": (CT - CT.mean()) / CT.std(),
    "8 bits": np.interp(CT, (-160, 240), (0, 255)),
    "tenfold": CT * 10,
    "doubled": CT * 2,
    "halved": CT / 2,
}
ORDINARY = {"whole": CT, "inside the body": CT[4:12, 4:12], "padded": np.pad(CT, 1, constant_values=-3024)}


def inputs(task, plan, folder, **settings):
    """By name, the files of the inputs that inference would take, and the reasons for those that it refuses."""
    given = {"output_dir": folder.parent / "out", "dataset_dir": folder, "device": "cpu", **settings}
    plan.save(folder.parent / "out" / "models")
    with contextlib.closing(Run(task, "inference", given)) as run:
        found = make_items(run, plan, "inputs")
    return {case.name: [path.name for path in case.images] for case in found.cases}, dict(found.problems)


def scans_for(channels, folder, names):
    plan = segmentation.Plan.example()
    plan.channels, plan.normalization = channels, [{"kind": "volume"}] * len(channels)
    for name in names:
        save(folder / name, CUBE if "seg" in name else texture(name, CUBE.shape))
    return inputs(segmentation.TASK, plan, folder)


@pytest.mark.parametrize(
    "parts", [("t1c", "t2f", "seg"), ("t1c", "t2f"), ("flair", "t2", "seg"), ("flair", "ce_flair")]
)
def test_files_that_are_not_named_after_the_channels_are_refused(parts, tmp_path):
    names = ["good/good_t1ce.nii", "good/good_FLAIR.nii", *(f"bad/bad_{part}.nii" for part in parts)]
    taken, refused = scans_for(["flair", "t1ce"], tmp_path / "in", names)
    assert taken == {"good": ["good_FLAIR.nii", "good_t1ce.nii"]}
    assert all("takes 2 (flair, t1ce)" in text for text in refused.values()) and refused


def test_a_second_channel_is_no_scan_of_its_own_but_counted_scans_are(tmp_path):
    names = ["x_0000.nii", "x_0001.nii", "y_0000.nii", "case_0000.nii", "case_0001.nii"]
    taken, refused = scans_for(["CT"], tmp_path / "in", names)
    assert (
        sorted(taken) == ["case_0000", "case_0001", "y_0000"] and "x_0001.nii are numbered as channels" in refused["x"]
    )


def test_a_data_set_that_declares_other_channels_than_its_files_have_is_refused(tmp_path):
    for name in "abc":
        for part in ("t1c", "t2f", "seg"):
            save(tmp_path / name / f"{part}.nii", CUBE if part == "seg" else texture((name, part), CUBE.shape))
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": ["flair", "t1ce"]}))
    with pytest.raises(DataError, match=r"named t1c, t2f, and .* declares the channels flair, t1ce"):
        opened("segmentation", tmp_path, tmp_path / "out")


@pytest.mark.parametrize("bundle", ["segmentation", "restoration"])
def test_a_label_map_with_many_values_is_no_input(bundle, tmp_path):
    organs = np.kron(np.arange(64).reshape(4, 4, 4), np.ones((3, 3, 3))).astype(np.uint8)
    for name in "abc":
        save(tmp_path / "data" / name / "ct.nii", texture(name, CUBE.shape))
        save(tmp_path / "data" / name / "total.nii", organs + ord(name))
        save(tmp_path / "data" / name / "seg.nii", CUBE)
    with pytest.raises(DataError, match=r"total\.nii .*label map"):
        opened(bundle, tmp_path / "data", tmp_path / "out")


def test_real_label_maps_are_told_from_real_scans(real_data):
    folder = real_data / "totalseg_abdomen"
    assert all(is_label_like(read_volume(path).array) for path in folder.glob("*_labels.nii.gz"))
    scans = [folder / "mr_small.nii.gz", *(real_data / "mni152").glob("*.nii.gz")]
    assert not any(is_label_like(read_volume(path).array) for path in scans)


def test_masks_beside_2d_images_are_no_clean_images(tmp_path):
    write_cases("restoration", tmp_path / "data", "abc")
    save(tmp_path / "data" / "a_mask.png", CUBE[5] * 255)
    with pytest.raises(DataError, match=r"a_mask\.png seems to be a label map"):
        opened("restoration", tmp_path / "data", tmp_path / "out")


def write_cts(folder):
    for name, values in (OTHER_UNITS | ORDINARY).items():
        save(folder / f"{name}.nii", values.astype(np.float32), VOXELS)
    return folder


def test_a_ct_in_other_units_is_refused_by_segmentation(tmp_path):
    found = (segmentation.TASK, segmentation.Plan.load(CT_RUN / "models"), write_cts(tmp_path / "in"))
    taken, refused = inputs(*found)
    assert set(taken) == set(ORDINARY) and all("other units" in refused[name] for name in OTHER_UNITS)
    assert not inputs(*found, check_units=False)[1]
    with pytest.raises(DataError, match=r"offset\.nii seems to be in other units"):
        Predictor(CT_RUN)(tmp_path / "in" / "offset.nii")
    assert Predictor(CT_RUN, overrides={"check_units": False})(tmp_path / "in" / "offset.nii").shape == (1, *CT.shape)


def test_a_ct_in_other_units_is_refused_by_restoration(tmp_path):
    plan = restoration.Plan(1, [1] * 3, "ct", 0, {}, True, [8] * 3, "ResidualUpscaler", {})
    taken, refused = inputs(restoration.TASK, plan, write_cts(tmp_path / "in"))
    assert set(taken) == set(ORDINARY) and all("Hounsfield units" in refused[name] for name in OTHER_UNITS)


@pytest.mark.parametrize("bundle", ["segmentation", "restoration"])
def test_one_offset_ct_among_others_stops_training(bundle, phantoms, tmp_path):
    rewrite(phantoms / "images" / "phantom_002.nii", lambda values: values + 1024)
    with pytest.raises(DataError, match=r"1 problem.*\n.*phantom_002\.nii has intensities from"):
        opened(bundle, phantoms, tmp_path / "out")
    assert opened(bundle, phantoms, tmp_path / "out", check_units=False).split.train


def test_an_offset_data_set_is_not_scored(tmp_path):
    for path in (write_phantoms(tmp_path / "data", 2, (16, 16, 12)) / "images").iterdir():
        rewrite(path, lambda values: values + 1024)
    with pytest.raises(DataError, match=r"2 problem.*\n.*other units than the training data"):
        opened("segmentation", tmp_path / "data", tmp_path / "out", "evaluate", model_dir=CT_RUN / "models")


@pytest.mark.parametrize("bundle", ["restoration", "video_sr"])
@pytest.mark.parametrize(("shift", "is_refused"), [(0.0, False), (0.5, False), (4.0, True)])
def test_pairs_must_lie_in_one_place(bundle, shift, is_refused, tmp_path):
    """A first voxel of twice the size keeps its center if every other one is taken, and moves by 0.5 in an average."""
    coarse = np.diag([2.0, 2, 1, 1])
    coarse[:2, 3] = shift
    for name in "abc":
        values = texture(name, CUBE.shape)
        save(tmp_path / "data" / "gt" / f"{name}.nii", values)
        save(tmp_path / "data" / "lq" / f"{name}.nii", values[::2, ::2], coarse)
    with pytest.raises(DataError, match="same space") if is_refused else contextlib.nullcontext():
        assert len(opened(bundle, tmp_path / "data", tmp_path / "out").split.train) == 2


def test_a_namesake_in_another_folder_is_no_partner():
    names = {"a": "a/1", "b": "b/1", "c": "c/Côte_HR", "d": "2", "e": "2_mask"}
    candidates = {"B": "b/1x4", "C": "côte_lr", "E": "2_mask"}
    assert pair_by_name(names, candidates) == {"a": [], "b": ["B"], "c": ["C"], "d": [], "e": ["E"]}


def test_a_mask_that_fits_two_images_alike_goes_to_neither():
    assert pair_by_name({"a": "images/x-1", "b": "images/x_1"}, {"M": "x_1_mask"}) == {"a": [], "b": []}


def test_ct_among_other_modalities_is_normalized_scan_by_scan(phantoms, tmp_path):
    (phantoms / "dataset.json").unlink()
    rewrite(phantoms / "images" / "phantom_002.nii", lambda values: np.interp(values, (-1000, 600), (0, 1)))
    rewrite(phantoms / "images" / "phantom_003.nii", lambda values: np.interp(values, (-1000, 600), (0, 255)))
    for bundle in ("segmentation", "restoration"):
        bundles.run(bundle, "train", phantoms, tmp_path / bundle, max_epochs=1, epoch_length=1).ok()
    assert read_plan(tmp_path / "segmentation")["normalization"] == [{"kind": "volume"}]
    assert not read_plan(tmp_path / "restoration")["hounsfield"]


def test_a_doubt_is_not_settled_by_the_table_as_it_is_written(tmp_path, capsys):
    for name in "abc":
        for part in ("ct", "liver", "seg"):
            save(tmp_path / "data" / name / f"{part}.nii", texture(name, CUBE.shape) if part == "ct" else CUBE)
    assert main(["check", str(tmp_path / "data"), "--table", str(tmp_path / "a.csv")]) == 1
    assert main(["check", str(tmp_path / "a.csv")]) == 1 and "has a text under problem" in capsys.readouterr().out


def test_masks_are_no_clips(tmp_path):
    for folder in ("JPEGImages", "Annotations"):
        for name in "abc":
            write_case("video_sr", tmp_path / "data" / folder, name, seed=(folder, name))
    with pytest.raises(DataError, match="Annotations/a seems to hold label maps"):
        opened("video_sr", tmp_path / "data", tmp_path / "out")


def test_noisy_versions_in_an_unmarked_folder_are_no_targets_and_must_be_their_own(tmp_path):
    noise = np.random.default_rng(0).integers(-4, 5, (32, 32))
    for name, other in zip("abcdef", "bacdef", strict=True):
        save(tmp_path / "data" / "full" / f"{name}.png", texture(name))
        save(tmp_path / "data" / "quarter" / f"{name}.png", (texture(other) + noise).clip(0, 255).astype(np.uint8))
    with pytest.raises(DataError, match=r"c\.png is another version of .*low_quality_dir"):
        opened("restoration", tmp_path / "data", tmp_path / "out")
    with pytest.raises(DataError, match=r"2 problem.*\n.*a: Its input shows the image of b"):
        opened(
            "restoration", tmp_path / "data" / "full", tmp_path / "out", low_quality_dir=tmp_path / "data" / "quarter"
        )


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda val: (val / "masks").rename(val / "labels"), {}, "has no masks/"),
        (lambda val: (val / "masks" / "d.png").rename(val / "masks" / "d.gif"), {}, "not read: d.gif"),
        (lambda val: save(val / "masks" / "d.png", CUBE[5]), {}, "Resize or turn the mask"),
        (lambda val: None, {"label_column": "kind"}, "label_column is for Parquet"),
    ],
)
def test_detection_makes_no_negative_of_a_mask_that_it_cannot_use(change, settings, message, tmp_path):
    write_cases("detection", tmp_path / "train", "abc")
    change(write_cases("detection", tmp_path / "val", "de"))
    with pytest.raises(DataError, match=message):
        opened("detection", tmp_path, tmp_path / "out", **settings)


def test_fine_tuning_takes_the_channels_in_its_sources_order(tmp_path):
    for name in "abc":
        for part in ("flair", "t1", "seg"):
            save(tmp_path / "data" / name / f"{part}.nii", CUBE if part == "seg" else texture((name, part), CUBE.shape))
    source = segmenter(tmp_path / "source", channels=["T1", "FLAIR"], normalization=[{"kind": "volume"}] * 2)
    table = opened("segmentation", tmp_path / "data", tmp_path / "out", init_weights=source).table
    assert [path.name for path in table.cases[0].images] == ["t1.nii", "flair.nii"]


def test_a_hot_pixel_does_not_set_the_white_of_a_data_set():
    images = [texture(number).astype(np.uint16) * 16 for number in range(3)]
    images[1][5, 5] = 65535
    assert sampled_white(torch.from_numpy, images) == 4095
