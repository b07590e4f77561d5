"""The Dice after some steps of the full recipe, with either optimizer, and of nnU-Net's trainer at equal small sizes.

The last 40 training cases of the data's split.json are held out to choose by. Its validation cases are only reported.
Nothing is mirrored. What is finished is not run again.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

HELD_OUT = 40
EPOCH_LENGTH = 250
SIZES = ["--patch_size", "[16,32,16]", "--batch_size", 2, "--network_args", "{'features': [8, 16, 32]}"]


def call(*words):
    subprocess.run(list(map(str, words)), check=True)


def ours(arguments, optimizer, steps):
    """The Dice by case."""
    output = arguments.work / f"{optimizer}_{steps}"
    scores = output / "eval" / "cases.csv"
    epochs = steps // EPOCH_LENGTH
    if not scores.exists():
        flags = ["--recipe", "full", "--gpu_memory", 8, "--plan#optimizer_kind", optimizer, "--mirror_axes", "[]"]
        flags += ["--max_epochs", epochs, "--val_interval", epochs, "--split_file", arguments.work / "split.json"]
        command = [sys.executable, "-m", "monai_ext", "train", "segmentation", arguments.data, output]
        call(*command, *flags, *SIZES, "--device", arguments.device)
    with scores.open() as file:
        return {row["case"]: float(row["dice"]) for row in csv.DictReader(file)}


def nnunet(arguments, steps):
    """The Dice by case. It takes its sizes from the plan of one of our runs."""
    work = arguments.work / "nnunet"
    pattern = f"results_{steps}/*/*/fold_0/validation/summary.json"
    if not any(work.glob(pattern)):
        plan = next(arguments.work.glob("*/models/plan.json"))
        flags = ["--steps", steps, "--split_file", arguments.work / "split.json", "--device", arguments.device]
        call(arguments.peer, Path(__file__).with_name("nnunet_peer.py"), arguments.data, plan, work, *flags)
    scores = {}
    for case in json.loads(next(work.glob(pattern)).read_text())["metric_per_case"]:
        name = Path(case["prediction_file"]).name.partition(".")[0]
        scores[name] = mean(label["Dice"] for label in case["metrics"].values())
    return scores


def main(arguments):
    split = json.loads((arguments.data / "split.json").read_text())
    to_choose_by = split["train"][-HELD_OUT:]
    arguments.work.mkdir(parents=True, exist_ok=True)
    own_split = {"train": split["train"][:-HELD_OUT], "validation": to_choose_by + split["validation"]}
    (arguments.work / "split.json").write_text(json.dumps(own_split))
    for steps in arguments.steps:
        for trainer in arguments.trainers:
            scores = nnunet(arguments, steps) if trainer == "nnunet" else ours(arguments, trainer, steps)
            held_out, validation = (mean(map(scores.get, names)) for names in (to_choose_by, split["validation"]))
            print(f"{trainer}, {steps} steps: {held_out:.4f} to choose by, {validation:.4f} in validation", flush=True)


if __name__ == "__main__":
    trainers = ["muon", "sgd", "nnunet"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the hippocampus")
    parser.add_argument("peer", type=Path, help="a Python that has nnunetv2")
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 4000, 16000])
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=trainers)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args())
