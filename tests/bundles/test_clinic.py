"""Contours as a clinic draws them, through training, evaluation and inference."""

import csv
import json
import re
import shlex

import numpy as np
import pydicom
import pytest

from monai_ext.cli import main
from monai_ext.errors import DataError
from tests.cases.test_drawn import LEFT, RIGHT, SHAPE, box, write_maps, write_masks
from tests.support import bundles, clinic, clinical
from tests.support.data_sets import opened, save

QUICK = {"max_epochs": 1, "epoch_length": 1, **bundles.TINY["segmentation"].settings}


def run(mode, data, output, **settings):
    return bundles.run("segmentation", mode, data, output, **settings)


def rows_of(folder):
    with open(folder / "cases.csv", newline="", encoding="utf-8-sig") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_two_data_sets_give_a_model_of_both_organs(tmp_path):
    for name, mask in (("liver", LEFT), ("kidney", RIGHT)):
        data = write_maps(tmp_path / "data" / name, [mask] * 4, {name: 1})
        for path in (data / "imagesTr").iterdir():
            noise = np.random.default_rng(list(f"{name}{path.name}".encode())).normal(0, 10, SHAPE)
            save(path, np.float32(noise + 100.0 * LEFT + 200.0 * RIGHT))
    refused = run(
        "train", tmp_path / "data", tmp_path / "own", loss={"_target_": "DiceCELoss", "softmax": True}, **QUICK
    )
    assert "DiceCELoss cannot leave out what is not drawn" in refused.log
    run("train", tmp_path / "data", tmp_path / "out", max_epochs=1, epoch_length=80, ema_decay=0.9).ok()
    run("evaluate", tmp_path / "data" / "liver", tmp_path / "out", split_file="all").ok()
    row = rows_of(tmp_path / "out" / "eval")["c0"]
    assert row["dice"] == row["dice_liver"] and row["dice_kidney"] == row["true_volume_kidney"] == ""
    assert float(row["invented"]) == 0
    found, _ = clinical.load(tmp_path / "out" / "predictions" / "c0.nii.gz")
    assert np.count_nonzero(found != RIGHT + 2 * LEFT) < 0.1 * LEFT.sum()

    other = write_maps(tmp_path / "other", [RIGHT + 2 * LEFT] * 2, {"spleen": 1, "Liver": 2})
    with pytest.raises(DataError, match="1 is spleen there and kidney in the model"):
        opened("segmentation", other, tmp_path / "out", "evaluate")
    for labels, unknown in (({"spleen": 1, "liver": 2}, ("kidney",)), ({"kidneys": 1, "liver": 2}, ())):
        table = opened("segmentation", other, tmp_path / "out", "evaluate", labels=labels).table
        assert table.cases[0].unknown == unknown


def test_evaluation_reads_the_training_data_by_the_labels_that_training_was_given(tmp_path):
    data = write_maps(tmp_path / "data", [LEFT + 2 * RIGHT] * 5, {"a": 1, "unlabeled": 2})
    run("train", data, tmp_path / "out", labels={"a": 1, "ignore": 2}, **QUICK).ok()
    table = opened("segmentation", data, tmp_path / "out", "evaluate").table
    assert table.ignore_label == 2 and not table.cases[0].recoding


def test_a_softmax_is_scored_on_the_truth_as_drawn(tmp_path):
    data = write_masks(tmp_path / "data", [{"organ": box(2, 14), "lesion": box(4, 6, 4)}] * 5)
    run("train", data, tmp_path / "out", keep_overlaps=False, **QUICK).ok()
    run("evaluate", data, tmp_path / "out").ok()
    assert main(["score", str(tmp_path / "out"), str(data), "--output", str(tmp_path / "s"), "--missing", "skip"]) == 0
    ((name, row),) = rows_of(tmp_path / "out" / "eval").items()
    assert float(row["true_volume_organ"]) == pytest.approx(0.432)
    theirs = rows_of(tmp_path / "s")[name]
    assert all(float(row[key]) == pytest.approx(float(theirs[key])) for key in row.keys() - {"case", "patient"})


def test_a_radiotherapy_export_gives_one_structure_set_for_each_patient(real_data, tmp_path, capsys):
    data, out = tmp_path / "export", tmp_path / "out"
    clinic.write_export(real_data / "openkbp_head_neck", data, 6, slices=12, side=48)
    before = bundles.snapshot(data)
    assert main(["check", str(data)]) == 1
    labels = shlex.split(re.search("--labels .*", capsys.readouterr().out.partition("To join")[2])[0])[1]
    train = ["train", "segmentation", data, out, "--labels", labels, "--missing_structures", "unknown"]
    clinic.command(*train, "--max_epochs", 1, "--epoch_length", 2, "--network_args", "{'features': [4, 8]}")
    clinic.command("evaluate", out, "--split_file", "all", "--output_format", "rtstruct")
    clinic.command("predict", out, data, tmp_path / "new", "--output_format", "rtstruct")
    assert bundles.snapshot(data) == before

    plan = json.loads((out / "models" / "plan.json").read_text())
    values = plan["labels"] | plan["spellings"]
    names = {value: name for name, value in plan["labels"].items() if value}
    assert len(names) == 9
    for patient, row in rows_of(out / "eval").items():
        expected = {names[values[name]]: ml for name, ml in clinic.volumes(data / patient, data / patient).items()}
        found = {name: float(row[f"true_volume_{name}"]) for name in names.values() if row[f"true_volume_{name}"]}
        assert found == pytest.approx(expected)
    results = [pydicom.dcmread(path) for path in (tmp_path / "new" / "predictions").rglob("*") if path.is_file()]
    assert sorted(result.PatientID for result in results) == sorted(path.name for path in data.iterdir())
    for result in results:
        assert {roi.ROINumber: roi.ROIName for roi in result.StructureSetROISequence} == names
