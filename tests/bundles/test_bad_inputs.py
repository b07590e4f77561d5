"""An input that is too large or damaged is named, leaves nothing behind, and costs no other its prediction."""

import csv
import shutil
from functools import partial

import numpy as np
import pydicom
import pytest
from PIL import Image

from tests.support import allocations, bundles
from tests.support.formats import FIXTURES
from tests.support.results import table
from tests.support.stored import assert_same_prediction
from tests.support.videos import counted, decoded, write_cine, write_movie

RELEASE = FIXTURES / "release_2"
STAGES = ("checking", "loading", "network", "postprocessing", "saving")
# For each bundle an input, its stored prediction, and the ending of that.
EXAMPLES = {
    "segmentation": ("images/sub-00_ses-1.nii", "sub-00_ses-1", ".nii.gz"),
    "restoration": ("train/slide_000.png", "slide_000", ".png"),
    "video_sr": ("train/clip_000", "train/clip_000", "/004.png"),
    "detection": ("images/slide_001.png", "slide_001", ".png"),
    "embedding": ("patient_0/study_0/00.png", "00_patient_0_study_0", ".embedding.npy"),
}


def copies(bundle, folder, names):
    source = RELEASE / bundle / "data" / EXAMPLES[bundle][0]
    folder.mkdir()
    copy = shutil.copytree if source.is_dir() else shutil.copy
    for name in names:
        copy(source, folder / f"{name}{source.suffix}")
    return folder


def infer(bundle, data, output, **settings):
    return bundles.run(
        bundle, "inference", data, output, model_dir=str(RELEASE / bundle / "finished" / "models"), **settings
    )


def assert_predicted(bundle, output, names):
    _, stored, ending = EXAMPLES[bundle]
    for name in names:
        expected = RELEASE / bundle / "finished" / "predictions" / f"{stored}{ending}"
        assert_same_prediction(output / "predictions" / f"{name}{ending}", expected)


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


@pytest.mark.parametrize(
    ("bundle", "settings"),
    [
        ("segmentation", {}),
        ("restoration", {"num_workers": 1}),
        ("video_sr", {"size": 2}),
        ("detection", {"size": 2, "skip_bad_cases": True}),
        ("embedding", {}),
    ],
)
def test_an_input_that_lacks_memory_costs_only_itself(bundle, settings, tmp_path):
    stages = STAGES[1:] if bundle == "video_sr" else STAGES  # no frame is read to check a clip
    data = copies(bundle, tmp_path / "data", ["a", *stages, "z"])
    outcome = infer(bundle, data, tmp_path, setup=allocations.plant, **settings)
    assert set(outcome.codes) == {0 if "skip_bad_cases" in settings else 1}, outcome.log
    summary = outcome.logs[0].partition(f"{len(stages)} input(s) got no prediction; the other 2 did")[2]
    assert "not enough memory" in summary and all(stage in summary for stage in stages), outcome.log
    assert_predicted(bundle, tmp_path, "az")
    for path in (tmp_path / "predictions").glob("*.csv"):
        assert [name[0] for name in column(path, "name")] == ["a", "z"]
    rows = [row for row in table(tmp_path / "predictions.csv") if not row["stem"].endswith((".csv", ".npy", ".json"))]
    assert [row["stem"] for row in rows if row["output"]] == ["a", "z"]
    failed = {row["stem"]: row for row in rows if not row["output"]}
    assert failed.keys() == set(stages)
    assert all(row["review"] == "1" and "not enough memory" in row["reason"] for row in failed.values())
    assert not [path for path in (tmp_path / "predictions").iterdir() if path.name.startswith(STAGES)]


def test_a_run_without_any_prediction_fails_even_if_bad_cases_are_skipped(tmp_path):
    data = copies("embedding", tmp_path / "data", ["network"])
    outcome = infer("embedding", data, tmp_path, setup=allocations.plant, skip_bad_cases=True)
    assert outcome.codes == [1] and "Error: No input can be processed" in outcome.log


def test_a_bug_still_stops_the_run(tmp_path):
    data = copies("detection", tmp_path / "data", ["loading", "z"])
    outcome = infer("detection", data, tmp_path, setup=partial(allocations.plant, allocations.by_a_bug))
    assert outcome.codes == [1] and "KeyError" in outcome.log and not (tmp_path / "predictions" / "z.png").exists()


def test_a_whole_result_of_an_equal_call_is_kept(tmp_path):
    data = copies("detection", tmp_path / "data", ["a", "network"])
    infer("detection", data, tmp_path).ok()
    assert infer("detection", data, tmp_path, setup=allocations.plant).codes == [1]
    assert_predicted("detection", tmp_path, ["a", "network"])


def damage(path, start, count):
    raw = bytearray(path.read_bytes())
    raw[start : start + count] = b"\xff" * count
    path.write_bytes(raw)


def test_a_damaged_clip_of_any_kind_costs_only_itself(tmp_path):
    data = copies("video_sr", tmp_path / "data", ["a", "cut", "resized", "short", "z"])
    (data / "cut" / "004.png").write_bytes((data / "cut" / "004.png").read_bytes()[:60])
    Image.open(data / "resized" / "004.png").resize((9, 9)).save(data / "resized" / "004.png")
    (data / "short" / "004.png").unlink()
    first, *others = map(Image.fromarray, counted(9))
    first.save(data / "stack.tif", save_all=True, append_images=others, compression="tiff_adobe_deflate")
    with Image.open(data / "stack.tif") as stack:
        stack.seek(8)
        damage(data / "stack.tif", stack.tag_v2[273][0], 8)
    noise = np.random.default_rng(0).integers(0, 255, (24, 16, 24, 3), np.uint8)
    write_movie(data / "whole.mp4", counted(5))
    movie = write_movie(data / "movie.mp4", noise)
    damage(movie, movie.stat().st_size - 1500, 1400)
    cine = write_cine(data / "cine.dcm", noise, syntax=pydicom.uid.RLELossless)
    damage(cine, cine.read_bytes().rindex(b"\xfe\xff\x00\xe0") + 8, 4)

    outcome = infer("video_sr", data, tmp_path, num_workers=1)

    summary = outcome.log.partition("6 input(s) got no prediction; the other 3 did")[2]
    assert outcome.codes == [1], outcome.log
    for name in ("cut/004.png", "at frame 004.png", "short has 4 frame(s)", "stack.tif", "movie.mp4", "cine.dcm"):
        assert name in summary, outcome.log
    assert "movie is left out" in outcome.log  # once its first frames were made
    assert sorted(path.name for path in (tmp_path / "predictions").iterdir()) == ["a", "whole.mp4", "z"]
    assert len(decoded(tmp_path / "predictions" / "whole.mp4")) == 5
    assert_predicted("video_sr", tmp_path, "az")
