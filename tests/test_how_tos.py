"""The commands of the manual's how-to pages, on tiny data. Those of nnunet.md are in tests/models."""

import json
import os
import re
import shlex
import shutil
import sys

from monai_ext.cli import main
from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support import clinic
from tests.support.judged import box_model, boxes, save, write_boxes
from tests.support.processes import ROOT, launch

QUICK = ["--max_epochs", "1", "--epoch_length", "1"]


def command(folder, words):
    os.chdir(folder)
    sys.argv = ["monai-ext", *words]
    sys.exit(main(words) or None)


def run_page(page, folder, more=()):
    """Run each of its commands, with the training cut short and `more` flags. Return their exit codes."""
    text = "\n".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S))
    labels = re.search(r'LABELS="(.*?)"', text, re.S)
    codes = []
    for launcher, line in re.findall(r"(?m)^(monai-ext|torchrun --standalone .*? -m monai_ext) (.*)", text):
        words = shlex.split(re.sub(r" --train_time \d+", "", line))
        words = [" ".join(labels[1].split()) if word == "$LABELS" else word for word in words]
        if words[0] in ("train", "cross-validate"):
            words += [*QUICK, *more]
        outcome = launch(1 if launcher == "monai-ext" else 2, command, folder, words)
        print(line, outcome.log)
        codes.append(max(outcome.codes))
    return codes


def test_train_on_your_scans(tmp_path):
    scans = write_boxes(tmp_path / "scans")
    shutil.copytree(scans / "imagesTr", tmp_path / "new_scans")
    assert run_page("tutorial.md", tmp_path) == [0] * 5
    assert (tmp_path / "results" / "review.html").is_file() and (
        tmp_path / "my_model" / "models" / "model.ts"
    ).is_file()


def test_use_a_clinics_contours(tmp_path, real_data):
    clinic.write_export(real_data / "openkbp_head_neck", tmp_path / "EXPORT", 6, slices=12, side=48)
    shutil.copytree(tmp_path / "EXPORT" / "pt_001", tmp_path / "NEW_PATIENTS" / "pt_001")
    assert run_page("radiotherapy.md", tmp_path, ["--network_args", "{'features': [4, 8]}"]) == [1, 1, 0, 0, 0]
    assert len(list((tmp_path / "RESULTS" / "predictions").glob("*.rtstruct.dcm"))) == 1


def test_fine_tune(tmp_path):
    box_model(tmp_path / "OUT")
    write_boxes(tmp_path / "NEW_DATA")
    write_boxes(tmp_path / "TEST_DATA", 3, first_seed=30)
    assert run_page("fine_tuning.md", tmp_path) == [0] * 4
    dice = json.loads((tmp_path / "COMPARISON" / "comparison.json").read_text())["scores"]["dice"]
    assert dice["count"] == 3 and min(dice["mean_a"], dice["mean_b"]) > 0.99


def test_predict_and_review(tmp_path):
    box_model(tmp_path / "OUT")
    write_boxes(tmp_path / "LABELED_DATA", 3)
    save(tmp_path / "NEW_SCANS" / "new.nii", boxes()[0])
    assert run_page("review.md", tmp_path) == [0, 0] and (tmp_path / "OUT" / "models" / "limits.json").is_file()


def test_report_for_a_paper(tmp_path):
    data = write_boxes(tmp_path / "DATA", 4)
    shutil.copytree(data / "labelsTr", tmp_path / "THEIR_PREDICTIONS")
    names = [f"case_{number}" for number in range(4)]
    folds = [{"train": names[:2], "val": names[2:]}, {"train": names[2:], "val": names[:2]}]
    (data / "splits_final.json").write_text(json.dumps(folds))
    assert run_page("statistics.md", tmp_path) == [0] * 3
    assert (tmp_path / "COMPARISON" / "figures" / "comparison_hd95.pdf").is_file()


def test_run_on_a_cluster(tmp_path):
    write_boxes(tmp_path / "DATA")
    assert run_page("gpus.md", tmp_path) == [0, 0]
    assert json.loads((tmp_path / "OUT" / "run.json").read_text())["processes"] == 2


def test_degrade_and_restore(tmp_path):
    scans = write_phantoms(tmp_path / "scans", 5, modality="MRI", shape=(24, 24, 24)) / "images"
    shutil.copytree(scans, tmp_path / "CLEAN")
    (tmp_path / "POOR_SCANS").symlink_to(scans)
    (tmp_path / "SCAN").mkdir()
    shutil.copy(next(scans.iterdir()), tmp_path / "SCAN")
    assert run_page("restore.md", tmp_path) == [0] * 4
    assert (
        len(list((tmp_path / "RESULTS" / "predictions").iterdir())) == len(list(tmp_path.glob("DEGRADED/*.json"))) == 5
    )
