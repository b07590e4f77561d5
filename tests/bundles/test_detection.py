import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.datasets import MVTecImages, ParquetImages
from monai_ext.datasets.synthetic.drawings import write_marked_slides
from monai_ext.errors import DataError
from tests.support import bundles
from tests.support.formats import FIXTURES, expected, write_table

TABLES = FIXTURES / "parquet" / "embedded"
QUICK = {"max_epochs": 1, "epoch_length": 2, "batch_size": 4, "network_args": {"channels": [8, 8], "strides": [2]}}


def run(mode, data, output, **settings):
    return bundles.run("detection", mode, data, output, **settings)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def changed_parts(before, after):
    first, second = (torch.load(folder / "models" / "model.pt", weights_only=True) for folder in (before, after))
    return {key.split(".")[0] for key in first if not torch.equal(first[key], second[key])}


def test_it_learns_and_the_scores_are_those_of_the_files(tmp_path):
    data = write_marked_slides(tmp_path / "data", 40, 40)
    run("train", data, tmp_path, **{**QUICK, "epoch_length": 150, "batch_size": 8, "learning_rate": 0.02}).ok()
    run("inference", data, tmp_path).ok()
    scores, rows = bundles.scores(tmp_path), table(tmp_path / "eval" / "cases.csv")
    positives = [row["case"] for row in rows if float(row["label"])]
    ours, theirs = (
        np.stack([np.array(Image.open(f / n)) > 0 for n in positives])
        for f in (tmp_path / "predictions", data / "masks")
    )
    assert scores["f1"] == pytest.approx(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))
    assert scores["f1"] > 0.7 and scores["auc"] > 0.9
    saved = {row["name"]: float(row["score"]) for row in table(tmp_path / "predictions" / "scores.csv")}
    assert all(saved[f"images/{row['case']}"] == pytest.approx(float(row["score"])) for row in rows)


def test_the_stages_follow_each_other(tmp_path):
    picked = next(
        c for c in expected("parquet/embedded")["train_test_split"] if c["split"] == "validation" and c["seed"] == 42
    )
    names, logs = ParquetImages(TABLES, "validation"), {}
    for stage in ("joint", "cls", "seg", "cls_seg", "test"):
        given = {"empty_masks": "positive"} if stage == "joint" else {"held_out": picked["test_size"]}
        logs[stage] = (
            run(
                "train",
                TABLES,
                tmp_path / stage,
                stage=stage,
                tta=stage == "test",
                size=1 + (stage == "seg"),
                **given,
                **QUICK,
            )
            .ok()
            .log
        )
    assert all("empty_masks: positive" in log for log in logs.values())
    assert changed_parts(tmp_path / "joint", tmp_path / "cls") == {"classifier"}
    assert changed_parts(tmp_path / "cls", tmp_path / "seg") == {"mask_head"}
    assert changed_parts(tmp_path / "seg", tmp_path / "cls_seg") == {"backbone", "classifier", "mask_head"}
    assert changed_parts(tmp_path / "cls_seg", tmp_path / "test") == {"mask_head"}
    assert [row["case"] for row in table(tmp_path / "cls_seg" / "eval" / "cases.csv")] == [
        *map(names.name, sorted(picked["test"]))
    ]
    assert f"{len(picked['train'])} training" in logs["cls_seg"] and "24 training" in logs["cls"]
    assert table(tmp_path / "test" / "eval" / "cases.csv")[0]["case"] == names.name(min(picked["test"]))
    for log in (logs["test"], run("evaluate", TABLES, tmp_path / "cls_seg", stage="test").ok().log):
        assert f"{len(picked['train'])} validation rows are not scored" in log
    assert "leaves stage cls_seg no rows" in run("train", TABLES, tmp_path / "x", stage="cls_seg", held_out=1.0).log
    outcome = run("train", TABLES, tmp_path / "x", stage="cls_seg", held_out=1.0, train_on_trainset=True, **QUICK).ok()
    assert "24 training and 17 validation" in outcome.log


def test_adaptation_sees_no_true_mask(tmp_path):
    write_marked_slides(tmp_path / "data" / "val", 20, 32)
    for path in (write_marked_slides(tmp_path / "data" / "train", 10, 32)).rglob("*.png"):
        (tmp_path / "data" / "val" / path.parent.name / path.name).unlink()
    run("train", tmp_path / "data", tmp_path / "joint", **QUICK).ok()
    run("train", tmp_path / "data", tmp_path / "a", stage="test", tta=True, **QUICK).ok()
    shutil.rmtree(tmp_path / "data" / "val" / "masks")
    run("train", tmp_path / "data", tmp_path / "b", stage="test", tta=True, **QUICK).ok()
    assert not changed_parts(tmp_path / "a", tmp_path / "b") and changed_parts(tmp_path / "joint", tmp_path / "a")


def test_masks_have_their_inputs_sizes_and_names(tmp_path):
    run("train", TABLES, tmp_path, label_column="label", **QUICK).ok()
    run("inference", TABLES, tmp_path).ok()
    for row in expected("parquet/embedded")["rows"]["test"]:
        assert list(Image.open(tmp_path / "predictions" / f"{row['path'][5:]}.png").size[::-1]) == row["image"]["hw"]
    assert "has no label for" in run("evaluate", TABLES, tmp_path, split="test", label_column="label").log
    raw = shutil.copytree(FIXTURES / "parquet" / "path_only" / "raw", tmp_path / "raw")
    (raw / "train" / "real" / "03.png").rename(raw / "train" / "real" / "00.png")
    (raw / "train" / "real" / "04.png").write_text("no image")
    outcome = run("inference", raw, tmp_path / "o", model_dir=str(tmp_path / "models"), split="train")
    assert outcome.codes == [1] and "04.png cannot be read" in outcome.log
    masks = [row["mask"] for row in table(tmp_path / "o" / "predictions" / "scores.csv")]
    assert masks == ["00_fake.png", "01.png", "02.png", "00_real.png", "05.png"]


def test_rows_that_were_trained_on_are_not_scored(tmp_path):
    write_table(tmp_path / "a.parquet", 20)
    run("train", tmp_path / "a.parquet", tmp_path, **QUICK).ok()
    assert "20 validation rows" in run("evaluate", write_table(tmp_path / "b.parquet"), tmp_path).ok().log
    (tmp_path / "both").mkdir()
    for split in ("train", "valid"):
        shutil.copy(min(TABLES.rglob("*.parquet")), tmp_path / "both" / f"{split}.parquet")
    assert "as identical copies" in run("train", tmp_path / "both", tmp_path / "leak", **QUICK).log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stage": "test"}, "tta goes with --stage test"),
        ({"stage": "test", "tta": True}, "needs a trained model"),
        ({"mask_column": "null"}, "No training row"),
        ({"image_size": 50}, "multiples of patch_size"),
        ({"false_positive_rate": 5}, "from 0 to 1"),
        ({"held_out": 99}, "a count from 1 to 17"),
    ],
)
def test_mistakes_end_in_a_short_message(tmp_path, settings, message):
    outcome = run("train", TABLES, tmp_path / "out", **settings)
    assert outcome.codes == [1] and message in outcome.log and "Traceback" not in outcome.log


def test_an_empty_mask_is_a_negative_unless_the_run_has_loupes_rule(tmp_path):
    data = write_marked_slides(tmp_path / "data", 10, 32)
    for image in sorted((data / "images").iterdir())[::2]:
        Image.new("L", (32, 32)).save(data / "masks" / image.name)

    def positives(output, models, **settings):
        log = run("evaluate", data, tmp_path / output, model_dir=str(models), split_file="all", **settings).ok().log
        assert ("Their images stay positives" in log) == (output == "released")
        return sum(float(row["label"]) for row in table(tmp_path / output / "eval" / "cases.csv"))

    assert "5 of the 10 masks mark nothing" in run("train", data, tmp_path, **QUICK).ok().log
    assert positives("new", tmp_path / "models") == 5
    assert positives("asked", tmp_path / "models", empty_masks="positive") == 10
    assert positives("released", FIXTURES / "release_1" / "detection" / "trained" / "models") == 10
    assert "empty_masks: was negative" in run("train", data, tmp_path, empty_masks="positive", **QUICK).log


def write_mvtec(root):
    slides = write_marked_slides(root.parent / ".slides", 20, 32)
    for number, image in enumerate(sorted((slides / "images").iterdir())):
        folder, stem = ("train/good", "test/crack", "test/good", "test/Stain")[number % 4], f"{number // 4:03d}"
        files = {f"{folder}/{stem}.png": image}
        if number % 2:
            files[f"ground_truth/{folder[5:].lower()}/{stem}_mask.png"] = slides / "masks" / image.name
        for name, source in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            source.rename(root / name)
    return root


def test_mvtecs_layout(tmp_path):
    data = write_mvtec(tmp_path / "mvtec" / "écrou 1")
    for item in MVTecImages(data):
        _, kind, file = item["name"].lower().split("/")
        mask = 0 if kind == "good" else np.array(Image.open(data / "ground_truth" / kind / f"{file[:3]}_mask.png"))
        assert item["label"] == (kind != "good") and (item["mask"].numpy() * 255 == mask).all()
    log = run("train", data, tmp_path, **QUICK).ok().log
    assert "16 training and 4 validation" in log and "pooled with test/" in log
    assert "4 validation rows (those that" in run("evaluate", data, tmp_path).ok().log
    assert "The model was trained on it" in run("evaluate", data, tmp_path, split="test").log
    assert "for 15 input(s)" in run("inference", data, tmp_path).ok().log
    assert "holds the categories écrou 1" in run("train", data.parent, tmp_path / "x").log
    (data / "ground_truth" / "crack" / "002_mask.png").unlink()
    with pytest.raises(DataError, match="no masks for the defects 002"):
        MVTecImages(data)
    shutil.copytree(data / "test" / "Stain", data / "train" / "Stain")
    with pytest.raises(DataError, match="ground_truth/ is of test/ alone"):
        MVTecImages(data, "train")


def test_configurations_are_joined_only_on_request(tmp_path):
    for name in ("full", "mini"):
        (tmp_path / "data" / name).mkdir(parents=True)
        write_table(tmp_path / "data" / name / "train-00000-of-00001.parquet", 10)
    outcome = run("train", tmp_path / "data", tmp_path, **QUICK)
    assert outcome.codes == [1] and "several configurations or folders: full, mini" in outcome.log
    log = run("train", tmp_path / "data", tmp_path, merge_configurations=True, **QUICK).ok().log
    assert "joins the folders full, mini" in log and "16 training" in log
