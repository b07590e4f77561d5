"""An nnU-Net model's Dice; that at the start of fine-tuning it; and after equal time, beside a run from scratch."""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def dice_after(output, *words):
    subprocess.run([sys.executable, "-m", "monai_ext", *map(str, words)], check=True)
    return json.loads((output / "eval" / "metrics.json").read_text())["dice"]


def main(model, data, work, seconds, validated):
    names = json.loads((data / "split.json").read_text())["validation"]
    split = work / "split.json"
    work.mkdir(parents=True, exist_ok=True)
    split.write_text(json.dumps({"train": names[:10], "val": names[-validated:]}))
    source = work / "source"
    scores = {"source": dice_after(source, "evaluate", model, data, "--split_file", split, "--output_dir", source)}
    runs = {
        "start": ["--init_weights", model, "--max_epochs", 1, "--epoch_length", 1, "--learning_rate", 1e-9],
        "fine-tuned": ["--init_weights", model, "--train_time", seconds],
        "from scratch": ["--train_time", seconds],
    }
    for name, flags in runs.items():
        scores[name] = dice_after(
            work / name, "train", "segmentation", data, work / name, "--split_file", split, *flags
        )
    print(*(f"{name}: {dice:.4f}" for name, dice in scores.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="one fold of it")
    parser.add_argument("data", type=Path, help="the first ten of its split.json's validation cases train")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--validated", type=int, default=20, help="the number of cases that are scored")
    main(**vars(parser.parse_args()))
