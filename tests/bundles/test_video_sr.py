import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from monai_ext.datasets.synthetic.drawings import write_clips
from monai_ext.workflow import Run, make_items, make_plan
from tests.support import bundles
from tests.support.processes import launch

STILL = {"max_epochs": 1, "epoch_length": 2, "network_args": {"features": 8, "blocks": 1}, "learning_rate": 1e-12}


def run(mode, data, output, **settings):
    return bundles.run("video_sr", mode, data, output, **settings)


def cases(output):
    with open(output / "eval" / "cases.csv", newline="") as file:
        return [row["case"] for row in csv.DictReader(file)]


def held_out_windows(folder):
    settings = {"held_out_frames": 5, "scale": 2, "noise": 20, "padding": "replicate", "frame_steps": [1, 2]}
    run = Run("video_sr", "train", {"dataset_dir": folder / "clip_000", "output_dir": folder / "out", **settings})
    plan = make_plan(run)
    trained = {n for _ in range(20) for item in make_items(run, plan, "train") for n in item["numbers"].tolist()}
    return trained, list(make_items(run, plan, "validation"))


def test_held_out_frames_are_never_trained_on_and_keep_their_noise(tmp_path):
    trained, windows = launch(1, held_out_windows, write_clips(tmp_path, 1, 14, 16)).ok().results[0]
    assert trained == set(range(9)) and windows[0]["numbers"].tolist() == [9, 9, 9, 10, 11]
    first, second = windows[0]["image"], windows[1]["image"]
    assert torch.equal(first[0], first[2]) and torch.equal(first[3], second[2]) and first.shape == (5, 3, 8, 8)


def test_paired_clips_held_out_by_name_in_border_mode(tmp_path):
    for path in write_clips(tmp_path / "data" / "GT", 3, 5, 24).glob("*/*.png"):
        (folder := tmp_path / "low" / "X3" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).reduce(3).save(folder / path.name)
    settings = {"low_quality_dir": str(tmp_path / "low"), "frames": 3, "border_mode": True, **STILL}
    run("train", tmp_path / "data", tmp_path, held_out="CLIP_001", **settings).ok()
    assert cases(tmp_path) == [f"clip_001/{number:03d}" for number in range(5)]
    assert json.loads((tmp_path / "models" / "plan.json").read_text())["scale"] == 3
    run("inference", tmp_path / "low", tmp_path).ok()
    assert Image.open(tmp_path / "predictions" / "clip_002" / "004.png").size == (24, 24)
    assert "pairs differ in size by 3" in run("train", tmp_path / "data", tmp_path / "other", scale=2, **settings).log


def test_a_stack_and_a_cine_come_back_as_one_file_each(tmp_path):
    (data := tmp_path / "data").mkdir()
    values = np.broadcast_to(np.linspace(100, 900, 12)[:, None, None, None], (12, 10, 1, 6)).astype(np.int16)
    nib.save(nib.Nifti1Image(values, np.diag([2.0, 2, 5, 1])), data / "cine.nii.gz")
    first, *pages = [Image.fromarray(np.full((12, 10), 4000, np.uint16))] * 6
    first.save(data / "stack.tif", save_all=True, append_images=pages)
    run("train", data, tmp_path, scale=2, held_out="stack", **STILL).ok()
    run("inference", data, tmp_path, size=2).ok()
    assert sorted(path.name for path in (tmp_path / "predictions").iterdir()) == ["cine.nii.gz", "stack.tif"]
    cine, stack = nib.load(tmp_path / "predictions" / "cine.nii.gz"), Image.open(tmp_path / "predictions" / "stack.tif")
    assert (
        cine.shape == (24, 20, 1, 6) and cine.get_data_dtype() == np.int16 and cine.header.get_zooms()[:3] == (1, 1, 5)
    )
    assert cine.get_fdata().mean() == pytest.approx(500, abs=2)
    assert [np.unique(page).tolist() for page in ImageSequence.Iterator(stack)] == [[4000]] * 6


def test_vimeos_lists_and_a_model_that_moves_on_to_whole_clips(tmp_path):
    write_clips(tmp_path / "vimeo" / "sequences" / "00001", 4, 7, 16)
    (tmp_path / "vimeo" / "sep_trainlist.txt").write_text("00001/clip_000\r\n00001/clip_001\r\n")
    (tmp_path / "vimeo" / "sep_testlist.txt").write_text("00001/clip_003")
    assert "2 training and 1 validation" in run("train", tmp_path / "vimeo", tmp_path, scale=2, **STILL).ok().log
    assert cases(tmp_path) == ["00001/clip_003/003"]
    shutil.copy(next((tmp_path / "vimeo").rglob("*.png")), write_clips(tmp_path / "vid4", 3, 5, 16) / "preview1.png")
    run("evaluate", tmp_path / "vid4", tmp_path, held_out="[clip_000,clip_002]").ok()
    assert len(cases(tmp_path)) == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames": 4}, "frames must be odd"),
        ({"frames": 7}, "need 7 frames"),
        ({"held_out": "REDS4"}, "has no clip 000"),
        ({"held_out": "clip_000", "held_out_frames": 2}, "only one of"),
        ({"held_out_frames": "20%"}, "must be a number"),
        ({"patch_size": 64}, "Lower it"),
    ],
)
def test_mistakes_end_in_a_short_message(tmp_path, settings, message):
    outcome = run("train", write_clips(tmp_path / "data", 2, 5, 16), tmp_path, **settings)
    assert outcome.codes == [1] and message in outcome.log and "Traceback" not in outcome.log
