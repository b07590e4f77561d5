"""Labels are matched on the names as written, and no patient's name is shown or stored."""

import json

import numpy as np
import pytest

from monai_ext import cli
from monai_ext.cases.table import Case
from monai_ext.evaluation.label_names import LabelNames
from monai_ext.io import read_structures, write_labels
from monai_ext.io.dicom.privacy import hide_patient
from monai_ext.io.structures import Structure, recognize
from monai_ext.io.volumes import read_grid
from tests.support import bundles, clinical

AFFINE = np.eye(4)
LABEL_MAP = np.pad(np.uint8([1, 1, 2, 2]) * np.ones((4, 4, 4), np.uint8), 2)
PATIENTS = ["Miller^Ann", "Zona^Wai", "Smith^Bo", "Jones^Cy"]
every_format = pytest.mark.parametrize("ending", ["rtstruct.dcm", "seg.dcm"])


def hidden(patient, names, identifier="ID900"):
    structures = [Structure(name) for name in names]
    hide_patient(structures, clinical.item(PatientName=patient, PatientID=identifier))
    return structures


def write_cases(folder, ending):
    """Each has a structure that is named after its patient, and Zona_L, which one patient is named like."""
    for number, patient in enumerate(PATIENTS):
        image = np.random.default_rng(number).integers(0, 99, LABEL_MAP.shape).astype(np.int16)
        clinical.write_series(folder / f"c{number}" / "CT", image, AFFINE, f"ID90{number}", PatientName=patient)
        names = {"Zona_L": 1, f"PTV{patient.partition('^')[0]}": 2}
        write_labels(folder / f"c{number}" / f"a.{ending}", LABEL_MAP, read_grid(folder / f"c{number}" / "CT"), names)
    return folder


def cases_by_label(summary):
    rows = (line.split() for line in summary.splitlines())
    return {row[0]: int(row[2]) for row in rows if len(row) > 3 and row[1] in ("1", "2", "3") and row[2].isdecimal()}


@pytest.mark.parametrize(
    ("patient", "written", "shown"),
    [
        ("Smith^Ann", "PTVSmith", "PTVpatient"),
        ("Smith^Ann", "boostsmith", "boostpatient"),
        ("Jones^Bo", "Jones2", "patient2"),
        ("Meyer-Braun^Ed", "GTV_Meyer", "GTV_patient"),
        ("Meyer-Braun^Ed", "GTV MeyerBraun", "GTV patient"),
        ("O'Brien^Ed", "CTV_Brien", "CTV_patient"),
        ("Lee^Ed", "PTVLEE", "PTVpatient"),
        ("Lee^Ed", "LeeBoost", "patientBoost"),
        ("Müller^Ed", "PTV_MUELLER muller", "PTV_patient"),
        ("MUELLER^ED", "PTV_Müller", "PTV_patient"),
        ("Yamada^Taro=山田^太郎", "GTV山田", "GTVpatient"),
        ("Doe^Jo", "GTVid900", "GTVpatient"),
        ("Lung^Wai", "Lung_L_Wai", "Lung_L_patient"),
        *(("Lung^Lee", name, name) for name in ("Lung_L", "Lungs", "Spleen", "Sleeve")),
        ("Bell^Mark", "Cerebellum marker", "Cerebellum marker"),
        ("Breast_MRI_001", "GTV_MRI", "GTV_MRI"),
    ],
)
def test_a_name_is_shown_without_its_patient(patient, written, shown):
    (structure,) = hidden(patient, [written])
    assert structure.name == shown and (written == shown or written not in repr(structure))
    recognize([structure], [written])
    assert structure.name == written


def test_structures_that_differ_stay_apart():
    structures = hidden("Smith^John", ["Smith", "Patient", "John", "Smith"])
    recognize(structures, ["Patient"])
    assert [item.name for item in structures] == ["patient_2", "Patient", "patient_3", "patient_2"]


def test_a_stored_runs_label_still_finds_its_structure():
    structures = hidden("Prostate 01", ["Prostate"])
    recognize(structures, ["patient"])
    assert structures[0].name == "patient"


@every_format
@pytest.mark.parametrize("labels", [[], ["--labels", "{'Zona_L': 1, 'PTVpatient': 2}"]])
def test_check_finds_each_structure_in_all_cases_and_names_nobody(ending, labels, tmp_path, capsys):
    assert cli.main(["check", str(write_cases(tmp_path, ending)), *labels]) == 0
    said = capsys.readouterr().out
    assert cases_by_label(said) == {"Zona_L": 4, "PTVpatient": 4}
    assert not [name for name in ("Miller", "PTVZona", "Smith", "Jones") if name in said]


@every_format
def test_a_structure_that_is_asked_for_keeps_its_voxels(ending, tmp_path):
    case = write_cases(tmp_path, ending) / "c1"
    structures, _ = read_structures(case / f"a.{ending}", read_grid(case / "CT"), only=["zona l"])
    assert [item.name for item in structures] == ["Zona_L", "PTVpatient"]
    assert np.array_equal(structures[0].mask(LABEL_MAP.shape), LABEL_MAP == 1)


@every_format
def test_score_matches_labels_with_the_names_as_written(ending, tmp_path):
    case = write_cases(tmp_path / "data", ending) / "c1"
    structures, _ = read_structures(case / f"a.{ending}", read_grid(case / "CT"))
    groups, unknown = LabelNames({"Zona_L": [1]}).assign(structures, False, Case("a", ()))
    assert list(groups) == ["Zona_L"] and unknown == ["PTVpatient"]


def test_contours_on_every_second_slice_are_not_trained_on(tmp_path, capsys):
    path = write_cases(tmp_path, "rtstruct.dcm") / "c0" / "a.rtstruct.dcm"
    striped = np.zeros_like(LABEL_MAP)
    striped[2:6, 2:6, ::2] = 1
    write_labels(path, striped, read_grid(path.parent / "CT"), {"Zona_L": 1})
    assert cli.main(["check", str(tmp_path)]) == 1 and "Interpolate the contours" in capsys.readouterr().out
    assert cli.main(["check", str(tmp_path), "--labels", "{'PTVpatient': 1}", "--missing_structures", "absent"]) == 0


def test_a_run_holds_no_patient(tmp_path):
    data = write_cases(tmp_path / "data", "rtstruct.dcm")
    short = {"max_epochs": 1, "epoch_length": 1}
    log = bundles.run("segmentation", "train", data, tmp_path / "run", **short).ok().log
    labels = json.loads((tmp_path / "run" / "models" / "plan.json").read_text())["labels"]
    assert labels == {"background": 0, "Zona_L": 1, "PTVpatient": 2}
    files = [path for path in (tmp_path / "run").rglob("*.*") if path.suffix in (".json", ".csv", ".html", ".log")]
    texts = [log, *(path.read_text() for path in files)]
    assert not [name for name in ("Miller", "PTVZona", "Smith", "Jones") for text in texts if name in text]
