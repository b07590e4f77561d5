import csv
import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.cli import main
from monai_ext.datasets import ClassFolders
from monai_ext.datasets.synthetic.drawings import write_signs
from monai_ext.inference import Predictor
from monai_ext.metrics import verification_accuracy
from monai_ext.tasks.embedding import Plan
from monai_ext.tasks.embedding.datasets import TrainingImages
from tests.support import bundles, faults
from tests.support.formats import FIXTURES, write_pack

QUICK = {"max_epochs": 1, "epoch_length": 3, "batch_size": 8, "image_size": 16}


def run(mode, data, output, **settings):
    return bundles.run("embedding", mode, data, output, **settings)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("head", ["arcface", "cosface"])
def test_it_learns_and_the_score_is_that_of_the_saved_embeddings(tmp_path, head):
    data = write_signs(tmp_path / "data", 40, 6, 16)
    run(
        "train", data, tmp_path, head=head, mirror=head == "cosface", **{**QUICK, "epoch_length": 80, "batch_size": 32}
    ).ok()
    run("inference", data, tmp_path).ok()
    rows, pairs = np.load(tmp_path / "predictions" / "embeddings.npy"), table(tmp_path / "eval" / "cases.csv")
    by_name = {row["name"]: rows[int(row["row"])] for row in table(tmp_path / "predictions" / "embeddings.csv")}
    embeddings = np.stack([by_name[pair[side]] for pair in pairs for side in ("first", "second")])
    accuracy = verification_accuracy(embeddings, [pair["same"] == "1" for pair in pairs])[0]
    assert bundles.scores(tmp_path)["accuracy"] == pytest.approx(accuracy) and accuracy > 0.8
    assert np.array_equal(np.load(tmp_path / "predictions" / "01_sign_002.embedding.npy"), by_name["sign_002/01.png"])
    assert json.loads((tmp_path / "models" / "plan.json").read_text())["num_classes"] == 32


def test_turned_copies_are_pillows_eight_orientations_each_with_its_own_class(tmp_path):
    folders = ClassFolders(write_signs(tmp_path / "signs", 3, 2, 16), normalize=False)
    identities = SimpleNamespace(images=folders, train=[2, 3, 5], classes=np.array([-1, 0, 1]))
    images = TrainingImages(
        SimpleNamespace(cases=identities), Plan([16, 16], 8, 2, False, "Regressor", {}, turned_copies=True)
    )
    assert [item["label"] for item in images] == [*range(8), *range(8), *range(8, 16)]
    assert images.record(15) == folders.record(3)
    upright = Image.open(folders.entry(3)[0]).convert("RGB")
    expected = {image.tobytes() for image in (upright, *map(upright.transpose, Image.Transpose))}
    found = {images[index]["image"].permute(1, 2, 0).numpy().tobytes() for index in range(8, 16)}
    assert found == expected and len(found) == 8


def test_turned_copies_resume_and_export(tmp_path):
    data, whole, killed = write_signs(tmp_path / "data", 10, 4, 16), tmp_path / "whole", tmp_path / "killed"
    settings = {**QUICK, "image_size": [16, 12], "checkpoint_interval": 1}
    assert "Leave one of them out" in run("train", data, whole, turned_copies=True, flip=True, **settings).log
    run("train", data, whole, turned_copies=True, **settings).ok()
    assert len(torch.load(whole / "models" / "model.pt", weights_only=True)["directions"]) == 8 * 8
    assert any(run("train", data, killed, turned_copies=True, setup=partial(faults.kill_at_step, 2), **settings).codes)
    assert "turned_copies: was True" in run("train", data, killed, turned_copies=False, **settings).log
    run("train", data, killed, **settings).ok()
    assert bundles.results(killed) == bundles.results(whole)
    assert "Leave one of them out" in run("evaluate", data, whole, mirror=True).log
    assert main(["export", str(whole), str(tmp_path / "export")]) == 0
    image = data / "sign_000" / "00.png"
    np.testing.assert_allclose(Predictor(tmp_path / "export")(image), Predictor(whole)(image), atol=1e-5)


def test_a_pack_and_its_folders_train_to_the_same_weights(tmp_path):
    folders = ClassFolders(write_signs(tmp_path / "signs", 12, 4, 16))
    pack = write_pack(tmp_path / "a.rec", [(label, path.read_bytes()) for path, label in map(folders.entry, range(48))])
    for name, data in (("folders", tmp_path / "signs"), ("pack", pack)):
        run("train", data, tmp_path / name, flip=True, **QUICK).ok()
    ours, theirs = bundles.results(tmp_path / "pack"), bundles.results(tmp_path / "folders")
    assert all(ours[name] == theirs[name] for name in ("model.pt", "model_final.pt", "logs/validation.csv"))


def test_named_sets_are_found_beside_a_pack(tmp_path):
    data = shutil.copytree(FIXTURES / "recordio" / "insightface", tmp_path / "faces")
    shutil.copy(FIXTURES / "pairs_bin" / "py2_p2_str.bin", data / "LFW.bin")
    shutil.copytree(FIXTURES / "bcolz" / "small_lz4", data / "agedb_30")
    shutil.copy(FIXTURES / "bcolz" / "small_lz4_list.npy", data / "agedb_30_list.npy")
    signs = write_signs(tmp_path / "signs", 4, 4, 16)
    run("train", None, tmp_path, dataset_dir=[str(data), str(signs)], **QUICK).ok()
    scores = bundles.scores(tmp_path)
    assert scores["accuracy"] == pytest.approx((scores["accuracy_lfw"] + scores["accuracy_agedb_30"]) / 2)
    assert json.loads((tmp_path / "models" / "plan.json").read_text())["num_classes"] == 11 + 4
    main(["convert", str(signs), str(tmp_path / "mine.txt")])
    run("evaluate", None, tmp_path, pairs=str(tmp_path / "mine.txt")).ok()
    assert bundles.scores(tmp_path)["far_mine"] == 1 / 24
    run("inference", data, tmp_path).ok()
    assert [row["name"] for row in table(tmp_path / "predictions" / "embeddings.csv")] == [*map(str, range(1, 22))]


def test_identities_of_a_pair_list_are_not_trained_on(tmp_path):
    data = write_signs(tmp_path / "data", 6, 4, 16)
    (data / "lfw.txt").write_text("sign_000/00.png sign_000/01.png 1\nsign_000/00.png sign_001/00.png 0\n" * 5)
    (data / "sign_000" / "later").mkdir()
    (data / "sign_000" / "03.png").rename(data / "sign_000" / "later" / "03.png")
    (tmp_path / "link").symlink_to(data)
    (data / "lfw.txt").rename(data / "mine.txt")
    assert (
        "16 training"
        in run("train", tmp_path / "link", tmp_path, pairs=str(data / "mine.txt"), class_depth=1, **QUICK).ok().log
    )
    assert "(mine)" in run("evaluate", data, tmp_path).ok().log


def test_a_data_sets_own_split(tmp_path):
    (tmp_path / "data" / "val").mkdir(parents=True)
    for folder in sorted(write_signs(tmp_path / "data" / "train", 7, 4, 16).iterdir())[:2]:
        folder.rename(tmp_path / "data" / "val" / folder.name)
    assert "20 training and 8 validation" in run("train", tmp_path / "data", tmp_path, **QUICK).ok().log
    assert "8 validation" in run("evaluate", tmp_path / "data", tmp_path).ok().log
    outcome = run("evaluate", tmp_path / "data" / "train", tmp_path)
    assert outcome.codes == [1] and "was trained on all cases" in outcome.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pairs": "lfw"}, "pairs names lfw, which does not exist"),
        ({"head": "softmax"}, "one of arcface, cosface"),
        ({"batch_size": 1}, "two images"),
        ({"network_name": "UNet"}, "cannot be built"),
    ],
)
def test_mistakes_end_in_a_short_message(tmp_path, settings, message):
    outcome = run("train", write_signs(tmp_path / "data", 10, 4, 16), tmp_path, **settings)
    assert outcome.codes == [1] and message in outcome.log and "Traceback" not in outcome.log
