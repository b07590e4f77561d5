"""Clinical formats and lists through the bundles, from other libraries' files and back into them."""

import csv
import json
import shutil

import highdicom
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import tifffile

from monai_ext.cases.layouts.scans import single_images
from monai_ext.cases.patients import find_patients
from monai_ext.cases.table import Case, Table
from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support import bundles, clinical

QUICK = {"max_epochs": 1, "epoch_length": 2}
TINY = {**QUICK, **bundles.TINY["segmentation"].settings}
NAMES = {"Anterior": 1, "Posterior": 2}
PATIENT = "Zebedee"


def run(mode, data, output, bundle="segmentation", **settings):
    return bundles.run(bundle, mode, data, output, **settings)


def save(path, array, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.ascontiguousarray(array), affine, dtype=array.dtype), path)


def plan_of(output):
    return json.loads((output / "models" / "plan.json").read_text())


def dice_by_case(output):
    with open(output / "eval" / "cases.csv", newline="") as file:
        return {row["case"]: [float(row[f"dice_{name}"]) for name in NAMES] for row in csv.DictReader(file)}


def as_dicom(root, name, image, label):
    clinical.write_series(root / name / "MR", *image, PATIENT + name[-3:], Modality="MR")
    clinical.write_seg(
        root / name / "drawn.dcm", root / name / "MR", *clinical.reordered(*label, (0, 1, 2), (1, 1, 1)), NAMES
    )


def as_nrrd(root, name, image, label):
    clinical.write_nrrd(root / f"{name}.nrrd", *image)
    fields = {
        "Segment0_Name": "posterior",
        "Segment0_LabelValue": 5,
        "Segment1_Name": "anterior",
        "Segment1_LabelValue": 9,
    }
    clinical.write_nrrd(root / f"{name}.seg.nrrd", np.uint8([0, 9, 5])[label[0]], label[1], **fields)


def as_organ_folders(root, name, image, label):
    save(root / name / "mri.nii.gz", *image)
    for organ, value in NAMES.items():
        save(root / name / "segmentations" / f"{organ}.nii.gz", (label[0] == value).astype(np.uint8), label[1])


def as_manifest(root, name, image, label):
    clinical.write_mha(root / "scans" / f"{name}.mha", *image)
    clinical.write_mha(root / "truth" / f"{name}.mhd", *label)
    header = "" if (root / "cases.csv").exists() else "\ufeffImage;Label;Patient\r\n"
    with open(root / "cases.csv", "a", newline="") as file:
        file.write(f"{header}scans\\{name}.mha;truth\\{name}.mhd;{PATIENT} {name[-3:]}\r\n")


def as_nifti(root, name, image, label):
    save(root / "images" / f"{name}.nii.gz", *image)
    save(root / "labels" / f"{name}.nii.gz", *label)


@pytest.fixture(scope="module")
def hippocampus(real_data, tmp_path_factory):
    """A dozen cases in 16 bits, a model that has learned something from others, and its Dice on them as NIfTI."""
    root, data = tmp_path_factory.mktemp("hippocampus"), real_data / "msd_hippocampus"
    split, cases = json.loads((data / "split.json").read_text()), {}
    (root / "split.json").write_text(json.dumps({"train": split["train"][:16], "val": split["train"][16:17]}))
    run(
        "train", data, root / "model", split_file=str(root / "split.json"), max_epochs=1, epoch_length=70, ema_decay=0.5
    ).ok()
    for name in (name.rsplit("/", 1)[-1].partition(".")[0] for name in split["validation"][:12]):
        (image, affine), (label, _) = (
            clinical.load(next((data / f).glob(f"{name}.*"))) for f in ("imagesTr", "labelsTr")
        )
        cases[name] = (np.rint(image * (4000 / image.max())).astype(np.int16), affine), (label.astype(np.uint8), affine)
        as_nifti(root / "nifti", name, *cases[name])
    model = {"model_dir": str(root / "model" / "models")}
    run("evaluate", root / "nifti", root / "scored", split_file="all", **model).ok()
    return cases, model, root / "scored"


def read_seg(path, series):
    """By highdicom's reader, in the order of the source's files."""
    sources = [pydicom.dcmread(file).SOPInstanceUID for file in sorted(series.iterdir())]
    seg = highdicom.seg.segread(path)
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == list(NAMES)
    return seg.get_pixels_by_source_instance(sources, combine_segments=True, assert_missing_frames_are_empty=True).T


@pytest.mark.parametrize(
    ("write", "ending"),
    [(as_dicom, ".seg.dcm"), (as_nrrd, ".nrrd"), (as_organ_folders, ".nii.gz"), (as_manifest, ".mha")],
)
def test_every_form_gives_niftis_dice_and_gets_its_own_form_back(hippocampus, tmp_path, write, ending):
    (cases, model, scored), data, affines = hippocampus, tmp_path / "données 1", {}
    for number, (name, (image, label)) in enumerate(cases.items()):
        image = clinical.reordered(*image, *clinical.AXIS_ORDERS[4 * number + number % 4])
        order = 4 * number + number % 4 if write is as_dicom else 47 - 3 * number
        write(data, name, image, clinical.reordered(*label, *clinical.AXIS_ORDERS[order]))
        affines[name] = image[1]
    source = data / "cases.csv" if write is as_manifest else data
    outcome = run("evaluate", source, tmp_path / "out", split_file="all", **model).ok()
    expected = dice_by_case(scored)
    assert dice_by_case(tmp_path / "out") == expected and len(expected) == 12 and np.mean([*expected.values()]) > 0.25
    for name in cases:
        path = tmp_path / "out" / "predictions" / f"{name}{ending}"
        found = (read_seg(path, data / name / "MR"), affines[name]) if write is as_dicom else clinical.load(path)
        assert np.allclose(found[1], affines[name], atol=1e-4)
        clinical.assert_same(found, clinical.load(scored / "predictions" / f"{name}.nii.gz"))
    assert PATIENT.lower() not in outcome.log.lower()


def test_from_a_dicom_folder_to_a_seg_in_one_command(hippocampus, tmp_path):
    cases, model, scored = hippocampus
    name, (image, _) = next(iter(cases.items()))
    clinical.write_series(tmp_path / "visit", *image, PATIENT)
    outcome = run("inference", tmp_path / "visit", tmp_path / "out", **model).ok()
    found = read_seg(tmp_path / "out" / "predictions" / "visit.seg.dcm", tmp_path / "visit")
    assert np.array_equal(found, clinical.load(scored / "predictions" / f"{name}.nii.gz")[0])
    assert "WARNING" not in outcome.log


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """Ten phantoms: the arrays of each one's image and label, with their affines."""
    root = write_phantoms(tmp_path_factory.mktemp("scans"), 10, (16, 16, 12))
    pairs = zip(*(sorted((root / kind).iterdir()) for kind in ("images", "labels")), strict=True)
    loaded = [(clinical.load(image), clinical.load(label)) for image, label in pairs]
    return [
        ((np.rint(image).astype(np.int16), affine), (np.minimum(label, 2), affine))
        for (image, affine), (label, _) in loaded
    ]


@pytest.fixture(scope="module")
def from_dicom(scans, tmp_path_factory):
    """A CT model, trained on two ranks from five patients' two series each."""
    root = tmp_path_factory.mktemp("dicom")
    for number, (image, label) in enumerate(scans):
        as_dicom(root / "data", f"v{number % 2}_{number // 2:03d}", image, label)
    return root, run("train", root / "data", root / "out", size=2, **TINY).ok()


def test_dicom_trains_with_a_patient_on_one_side_and_unnamed(from_dicom):
    root, outcome = from_dicom
    plan = plan_of(root / "out")
    assert plan["labels"] == {"background": 0, **NAMES} and plan["normalization"][0]["kind"] == "ct"
    assert len(plan["validation_cases"]) == 2 and len({name[-3:] for name in plan["validation_cases"]}) == 1
    written = [path.read_bytes() for path in (root / "out").rglob("*") if path.is_file()]
    assert not any(PATIENT.lower().encode() in text.lower() for text in (*written, outcome.log.encode()))


def test_inference_chooses_formats_and_goes_past_what_it_cannot_stack(from_dicom, scans, tmp_path):
    model, (image, _) = {"model_dir": str(from_dicom[0] / "out" / "models")}, scans[0]
    clinical.write_series(tmp_path / "in" / "whole", *image)
    clinical.write_series(tmp_path / "in" / "gap", *image)[5].unlink()
    clinical.write_nrrd(tmp_path / "in" / "plain.nrrd", *image)
    outcome = run("inference", tmp_path / "in", tmp_path / "a", output_format="RTSTRUCT", **model)
    assert outcome.codes == [1] and "1 slice(s) seem to be missing" in outcome.log and "no DICOM series" in outcome.log
    assert pydicom.dcmread(tmp_path / "a" / "predictions" / "whole.rtstruct.dcm").Modality == "RTSTRUCT"
    run("inference", tmp_path / "in", tmp_path / "a", output_format=".seg.nrrd", skip_bad_cases=True, **model).ok()
    assert sorted(path.name for path in (tmp_path / "a" / "predictions").iterdir()) == [
        "plain.seg.nrrd",
        "whole.seg.nrrd",
    ]
    assert nrrd.read_header(str(tmp_path / "a" / "predictions" / "whole.seg.nrrd"))["Segment1_Name"] == "Posterior"
    assert list((tmp_path / "a" / "earlier").rglob("whole.rtstruct.dcm"))


@pytest.mark.parametrize("is_released", [False, True])
def test_inputs_unlike_the_training_data_are_named(from_dicom, scans, tmp_path, is_released):
    model, ((image, affine), _) = shutil.copytree(from_dicom[0] / "out" / "models", tmp_path / "models"), scans[0]
    if is_released:
        plan = {key: value for key, value in plan_of(tmp_path).items() if key != "training_ranges"}
        (model / "plan.json").write_text(json.dumps(plan))
    unlike = {"unit": (image - image.min()) / np.ptp(image), "offset": image.clip(-1024) + 1024.0}
    unlike |= {} if is_released else {"lowered": image - 1024.0}
    for name, array in {**unlike, "same": image, "padded": np.where(image < -990, -3024, image)}.items():
        save(tmp_path / "in" / f"{name}.nii", array, affine)
    save(tmp_path / "in" / "meters.nii", image, np.diag([0.008] * 3 + [1]))
    outcome = run("inference", tmp_path / "in", tmp_path)
    assert outcome.codes == [1] and all(
        f"{name}.nii seems to be in other units" in outcome.log for name in ["meters", *unlike]
    )
    assert sorted(path.name for path in (tmp_path / "predictions").iterdir()) == ["padded.nii.gz", "same.nii.gz"]


def test_a_datalist_from_all_folds_to_its_test_list(scans, tmp_path):
    entries = []
    for number, ((image, affine), label) in enumerate(scans):
        paths = {key: f"c{number}/{name}.nii" for key, name in (("image", "a"), ("image2", "b"), ("label", "truth"))}
        for path, array in zip(paths.values(), (image, (image // 8).clip(0, 255), label[0]), strict=True):
            save(tmp_path / path, array, affine)
        entries.append({**paths, "fold": number % 2})
    channels = {"0": "rescale_to_0_1", "1": "rgb_to_0_1"}
    (source := tmp_path / "list.json").write_text(
        json.dumps({"training": entries[:8], "testing": entries[8:], "modality": channels})
    )
    assert "say nothing of new data" in run("train", source, tmp_path / "out", fold="all", **TINY).ok().log
    plan = plan_of(tmp_path / "out")
    assert plan["train_cases"] == [f"c{n}" for n in range(8)]
    assert [rule["kind"] for rule in plan["normalization"]] == list(channels.values())
    cached = np.load(next((tmp_path / "out" / "cache").glob("*.image.npy")))
    assert (cached[0].min(), cached[0].max()) == (0, 1) and np.allclose(
        cached[1] * 255, np.rint(cached[1] * 255), atol=1e-4
    )
    for mode, settings in (("evaluate", {"split_file": "test"}), ("inference", {})):
        run(mode, source, tmp_path / mode, model_dir=str(tmp_path / "out" / "models"), **settings).ok()
        assert sorted(path.name for path in (tmp_path / mode / "predictions").iterdir()) == ["c8.nii.gz", "c9.nii.gz"]


def test_a_run_that_began_without_the_folds_goes_on_with_its_split(scans, tmp_path):
    for number, pair in enumerate(scans):
        as_nifti(tmp_path / "data", f"c{number}", *pair)
    run("train", tmp_path / "data", tmp_path / "out", **TINY).ok()
    began = plan_of(tmp_path / "out")["validation_cases"]
    entries = [{"image": f"images/c{n}.nii.gz", "label": f"labels/c{n}.nii.gz", "fold": n % 2} for n in range(10)]
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"training": entries}))
    outcome = run("train", tmp_path / "data", tmp_path / "out", **{**TINY, "max_epochs": 2}).ok()
    assert "the run began with" in outcome.log and plan_of(tmp_path / "out")["validation_cases"] == began


def test_case_folders_with_modalities_train_and_are_segmented_without_labels(scans, tmp_path):
    for number, ((image, affine), label) in enumerate(scans[:6]):
        folder = tmp_path / ("new" if number > 3 else "data") / f"B_{number}"
        for part, array in {"t1": image, "t1ce": -image, **({} if number == 5 else {"seg": label[0]})}.items():
            save(folder / f"B_{number}_{part}.nii.gz", array, affine)
    run("train", tmp_path / "data", tmp_path / "out", **TINY).ok()
    run("inference", tmp_path / "new", tmp_path / "out").ok()
    assert plan_of(tmp_path / "out")["channels"] == ["t1", "t1ce"]
    assert sorted(path.name for path in (tmp_path / "out" / "predictions").iterdir()) == ["B_4.nii.gz", "B_5.nii.gz"]


def test_restoration_takes_a_manifest_and_gives_each_format_back(scans, tmp_path):
    data, ((image, affine), _) = tmp_path / "data", scans[0]
    clinical.write_series(data / "series", image, affine)
    clinical.write_nrrd(data / "a.nrrd", image, affine)
    clinical.write_mha(data / "b.mha", image, affine)
    save(data / "c.nii.gz", image, affine)
    tifffile.imwrite(data / "d.tif", image.T, photometric="minisblack")
    save(tmp_path / "other.nii", *scans[1][0])
    (tmp_path / "list.csv").write_text("image,fold\ndata/series,0\ndata/a.nrrd,0\nother.nii,1\ndata/d.tif,0")
    settings = {**QUICK, "network_args": bundles.NARROW, "scale": [1, 1, 2], "patch_size": 8}
    run("train", tmp_path / "list.csv", tmp_path / "out", "restoration", fold=1, **settings).ok()
    assert plan_of(tmp_path / "out")["validation_cases"] == ["other"]
    run("inference", data, tmp_path / "out", "restoration").ok()
    folder = tmp_path / "out" / "predictions"
    expected = clinical.load(folder / "c.nii.gz")
    for name in ("series.dicom", "a.nrrd", "b.mha"):
        clinical.assert_same(clinical.load(folder / name), expected)
    assert expected[0].shape == tifffile.imread(folder / "d.tif").T.shape == (16, 16, 24)


def test_video_takes_a_cine_in_any_format(tmp_path):
    cine = np.random.RandomState(0).randint(0, 999, (16, 16, 6)).astype(np.int16)
    clinical.write_nrrd(tmp_path / "data" / "a.nrrd", cine, np.eye(4))
    clinical.write_series(tmp_path / "data" / "b", cine, np.eye(4), ImagePositionPatient=["0", "0", "0"])
    clinical.write_nrrd(tmp_path / "data" / "c.nrrd", 999 - cine, np.eye(4))
    run("train", tmp_path / "data", tmp_path / "out", "video_sr", **QUICK, **bundles.TINY["video_sr"].settings).ok()
    run("inference", tmp_path / "data", tmp_path / "out", "video_sr").ok()
    frames = [pydicom.dcmread(path).pixel_array.T for path in sorted((tmp_path / "out/predictions/b.dicom").iterdir())]
    assert np.array_equal(np.stack(frames, -1), clinical.load(tmp_path / "out/predictions/a.nrrd")[0])


@pytest.mark.parametrize("bundle", ["restoration", "video_sr", "detection", "embedding"])
def test_fold_all_trains_on_every_case(tmp_path, bundle):
    tiny = bundles.TINY[bundle]
    log = (
        run("train", tiny.write(tmp_path / "data"), tmp_path / "out", bundle, fold="all", **QUICK, **tiny.settings)
        .ok()
        .log
    )
    count = {"restoration": 8, "video_sr": 3, "detection": 20, "embedding": 50}[bundle]
    assert f": {count} training and" in log and "fold all" in log


RESTORATION = {**QUICK, "network_args": bundles.NARROW, "scale": [1, 1, 2], "patch_size": 8}


def predicted(output):
    return sorted(path.name.partition(".")[0] for path in (output / "predictions").iterdir())


def test_a_model_that_began_without_the_folds_is_scored_on_its_own_fold(scans, tmp_path):
    for number, pair in enumerate(scans):
        as_nifti(tmp_path / "data", f"c{number}", *pair)
    run("train", tmp_path / "data", tmp_path / "out", fold=1, **TINY).ok()
    entries = [{"image": f"images/c{n}.nii.gz", "label": f"labels/c{n}.nii.gz", "fold": n % 2} for n in range(10)]
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"training": entries}))
    run("evaluate", tmp_path / "data", tmp_path / "out", fold=1).ok()
    assert predicted(tmp_path / "out") == plan_of(tmp_path / "out")["validation_cases"]


def test_inference_holds_a_lists_channels_to_the_models_order(scans, tmp_path):
    for number, ((image, affine), label) in enumerate(scans[:3]):
        for part, array in {"t1": image, "t2": -image, "seg": label[0]}.items():
            save(tmp_path / "data" / f"c{number}" / f"{part}.nii", array, affine)
    run("train", tmp_path / "data", tmp_path / "out", **TINY).ok()
    content = {"test": [{"image": ["data/c0/t2.nii", "data/c0/t1.nii"]}]}
    (tmp_path / "a.json").write_text(json.dumps(content))
    outcome = run("inference", tmp_path / "a.json", tmp_path / "out")
    assert outcome.codes == [1] and "another order" in outcome.log
    (tmp_path / "a.json").write_text(json.dumps({**content, "modality": ["T2", "T1"]}))
    outcome = run("inference", tmp_path / "a.json", tmp_path / "out")
    assert outcome.codes == [1] and "the model's order" in outcome.log
    for name in "ab":
        save(tmp_path / "4d" / f"{name}.nii", np.stack([image, -image], -1), affine)
    save(tmp_path / "4d" / "mask.nii", *label)
    run("inference", tmp_path / "4d", tmp_path / "new", model_dir=str(tmp_path / "out" / "models")).ok()
    assert predicted(tmp_path / "new") == ["a", "b"]


def test_restoration_goes_past_a_lists_missing_files(scans, tmp_path):
    for number in range(2):
        save(tmp_path / "data" / f"c{number}.nii", *scans[number][0])
    rows = "image,split\ndata/c0.nii,\ndata/c1.nii,val\ndata/t.nii,test\n"
    (tmp_path / "a.csv").write_text(rows)
    run("train", tmp_path / "a.csv", tmp_path / "a", "restoration", **RESTORATION).ok()
    (tmp_path / "a.csv").write_text(f"{rows}data/gone.nii,\n")
    (tmp_path / "s.json").write_text('{"train": ["c0", "gone"], "val": ["c1"]}')
    settings = {"split_file": "s.json", "skip_bad_cases": True}
    assert (
        "gone.nii"
        in run("train", tmp_path / "a.csv", tmp_path / "b", "restoration", **settings, **RESTORATION).ok().log
    )
    outcome = run("evaluate", tmp_path / "data", tmp_path / "a", "restoration", split_file="test")
    assert outcome.codes == [1] and "this one has none" in outcome.log


def test_a_released_restoration_model_is_scored_on_the_cases_that_it_held_out(scans, tmp_path):
    for number, (image, label) in enumerate(scans[:3]):
        as_nifti(tmp_path / "data" / "site", f"c{number}", image, label)
    run("train", tmp_path / "data", tmp_path, "restoration", **RESTORATION).ok()
    trained = ["c0_images", "c0_labels", "c1_labels", "c2_images", "c2_labels"]
    began = {"layout": "every_file", "train_cases": trained, "validation_cases": ["c1_images"], "sample_digests": {}}
    (tmp_path / "models" / "plan.json").write_text(json.dumps({**plan_of(tmp_path), **began}))
    assert ": 1 validation cases (those that" in run("evaluate", tmp_path / "data", tmp_path, "restoration").ok().log


def test_the_channels_of_a_dicom_case_keep_its_patient(scans, tmp_path):
    for name in "abcd":
        clinical.write_series(tmp_path / name, *scans[0][0], PATIENT)
    entries = [Case(pair, tuple(tmp_path / name for name in pair)) for pair in ("ab", "cd")]
    clinical.write_series(tmp_path / "e", *scans[0][0], "another")
    table = Table(tmp_path, single_images([*entries, Case("e", (tmp_path / "e",))]))
    find_patients(table)
    assert table.patients == {**dict.fromkeys("abcd", "a"), "e": "e"}


def test_only_the_masks_that_are_picked_are_read(scans, tmp_path):
    for number, pair in enumerate(scans[:2]):
        as_organ_folders(tmp_path / "data", f"s{number}", *pair)
        (tmp_path / "data" / f"s{number}" / "segmentations" / "Posterior.nii.gz").write_bytes(b"unread")
    log = run("train", tmp_path / "data", tmp_path / "out", labels={"Anterior": 1}, **TINY).ok().log
    assert "not among the labels: Posterior" in log


def test_a_run_that_began_without_the_test_list_goes_on_with_its_split(scans, tmp_path):
    for number, pair in enumerate(scans[:5]):
        as_nifti(tmp_path / "data", f"c{number}", *pair)
    run("train", tmp_path / "data", tmp_path / "out", **TINY).ok()
    began = plan_of(tmp_path / "out")
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"test": began["train_cases"][:2]}))
    assert "keeps them" in run("train", tmp_path / "data", tmp_path / "out", **TINY).ok().log
    assert plan_of(tmp_path / "out")["train_cases"] == began["train_cases"]
