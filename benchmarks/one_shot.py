"""Score Omniglot's one-shot trials from the embedding bundle's inference on them: one_shot.py RUNS PREDICTIONS."""

import csv
import sys
from pathlib import Path

import numpy as np


def main(runs, predictions):
    with open(predictions / "embeddings.csv", newline="") as file:
        vectors = dict(
            zip((row["name"] for row in csv.DictReader(file)), np.load(predictions / "embeddings.npy"), strict=True)
        )
    right = []
    for answers in sorted(runs.glob("run*/class_labels.txt")):
        trials = dict(line.split() for line in answers.read_text().splitlines())
        candidates = sorted(name for name in vectors if name.startswith(f"{answers.parent.name}/training/"))
        gallery = np.stack([vectors[name] for name in candidates])
        right += [candidates[(gallery @ vectors[test]).argmax()] == match for test, match in trials.items()]
    print(f"{sum(right)} of {len(right)} trials: {np.mean(right):.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
