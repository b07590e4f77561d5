import json
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

from monai_ext.datasets import frame_window
from monai_ext.inference import Predictor
from monai_ext.tasks.video_sr.staging import PART_FRAMES
from tests.support import bundles, faults
from tests.support.formats import FIXTURES
from tests.support.videos import PATIENT, counted, decoded, number_of, sound_of, write_cine, write_movie

RELEASE = FIXTURES / "release_1"
STILL = {"max_epochs": 1, "epoch_length": 2, "network_args": {"features": 8, "blocks": 1}, "learning_rate": 1e-12}
run = partial(bundles.run, "video_sr")


def numbers(path):
    return [number_of(frame.to_ndarray(format="gray")) for frame in decoded(path)]


def mixed(count):
    """An untrained network gives the mean of each window."""
    return [round(np.mean(frame_window(number, 5, count, "new_info"))) for number in range(count)]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its data, output and log."""
    data, output = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("run")
    write_movie(data / "a.mp4", counted(6), times=[0, 1, 2, 5, 6, 7], sounds=["aac"])
    write_movie(data / "b.avi", counted(8))
    write_cine(data / "c.dcm", counted(5), FrameTime=100)
    (data / "cut.mkv").write_bytes(write_movie(data / "cut.mkv", counted(5)).read_bytes()[:-40])
    return data, output, run("train", data, output, scale=2, held_out="c", skip_bad_cases=True, **STILL).ok().log


def test_videos_and_cines_train_and_come_back_enlarged_without_the_patient(trained):
    data, output, log = trained
    assert "2 training and 1 validation" in log and "cut.mkv is cut off" in log
    log += run("evaluate", data, output, skip_bad_cases=True).ok().log
    assert len(names(output / "predictions" / "c")) == 5 and bundles.scores(output)["psnr"] > 20
    outcome, results = run("inference", data, output, crf=5), output / "predictions"
    assert outcome.codes == [1] and "1 input(s) got no prediction; the other 3 did" in outcome.log
    assert names(results) == ["a.mp4", "b.avi", "c.mp4"] and "a.mp4" in (output / "predictions.csv").read_text()
    assert [numbers(results / name) for name in names(results)] == [mixed(6), mixed(8), mixed(5)]
    assert [(frame.time, frame.height) for frame in decoded(results / "c.mp4")] == [(n / 10, 32) for n in range(5)]
    assert [frame.time for frame in decoded(results / "a.mp4")] == [frame.time for frame in decoded(data / "a.mp4")]
    assert sound_of(results / "a.mp4") == sound_of(data / "a.mp4") != []
    written = (log + outcome.log).encode() + b"".join(bundles.snapshot(output).values())
    assert not [word for text in PATIENT.values() for word in text.split("^") if word.encode() in written]


def test_a_predictor_gives_the_frames_that_the_bundle_writes(trained, tmp_path):
    data, output, _ = trained
    run("inference", data / "a.mp4", tmp_path, model_dir=str(output / "models"), output_format="png").ok()
    result = Predictor(output, "cpu")(data / "a.mp4")
    saved = np.stack([Image.open(path) for path in sorted((tmp_path / "predictions" / "a").iterdir())])
    assert np.array_equal(result.numpy(), saved.transpose(0, 3, 1, 2))
    assert result.meta["frame_times"] == pytest.approx([0, 0.04, 0.08, 0.2, 0.24, 0.28])


def test_a_killed_inference_ends_in_the_same_file_on_two_ranks(trained, tmp_path):
    source = write_movie(tmp_path / "long.mp4", counted(PART_FRAMES + 8), sounds=["aac"])
    infer = partial(run, "inference", source, model_dir=str(trained[1] / "models"), crf=5)
    infer(tmp_path / "whole").ok()
    assert all(infer(tmp_path / "killed", setup=partial(faults.kill_before_case, PART_FRAMES + 4)).codes)
    staged = tmp_path / "killed" / "predictions" / "long"
    assert names(staged.parent) == ["long"]
    assert names(staged) == ["000000.h264", *(f"{PART_FRAMES + number:06d}.npy" for number in range(3))]
    (staged / names(staged)[-2]).unlink()
    assert "Going on after" in infer(tmp_path / "killed", size=2).ok().log
    whole, resumed = (tmp_path / name / "predictions" / "long.mp4" for name in ("whole", "killed"))
    assert whole.read_bytes() == resumed.read_bytes() and names(staged.parent) == ["long.mp4"]
    assert numbers(whole) == mixed(PART_FRAMES + 8)


def test_a_released_run_resumes_without_the_videos_beside_its_data_and_with_its_flips(tmp_path):
    data = shutil.copytree(RELEASE / "video_sr" / "data", tmp_path / "data")
    output = shutil.copytree(RELEASE / "video_sr" / "killed", tmp_path / "run")
    write_movie(data / "clip_000.mp4", counted(5))
    settings = json.loads((RELEASE / "video_sr" / "settings.json").read_text())
    assert "rotate: was True, now False" in run("train", data, output, rotate=False, **settings).log
    assert "Resuming from step 4" in run("train", data, output, **settings).ok().log
    run("inference", data / "clip_000.mp4", output).ok()
    assert len(decoded(output / "predictions" / "clip_000.mp4")) == 5
