"""Steps a second of segmentation's default run, beside those of a checkout of release 0.2.0.

The two take turns. The time is what each run itself records for loading and computing, so without its validation.
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.prediction import ROOT, measure

STEPS = 200


def steps_a_second(checkout, data, work, threads, flags):
    output = work / "run"
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", "bundles/segmentation/configs/train.json"]
    command += ["--dataset_dir", data, "--output_dir", output, "--cache_dir", work / "cache"]
    command += ["--max_epochs", 1, "--epoch_length", STEPS, *flags]
    work.mkdir(parents=True, exist_ok=True)
    measure(command, checkout, output, threads)
    seconds = json.loads((output / "logs" / "timing.json").read_text())
    shutil.rmtree(output)
    return STEPS / (seconds["waiting for data"] + seconds["computing"])


def main(data, peer, folder, threads, rounds, device):
    data = data.absolute()
    folder = folder.absolute()
    for count in threads:
        ours = []
        theirs = []
        for _ in range(rounds):
            ours.append(steps_a_second(ROOT, data, folder / "ours", count, ["--device", device]))
            theirs.append(steps_a_second(peer, data, folder / "theirs", count, ["--device", device]))
        ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
        print(
            f"{count} thread(s): {statistics.median(ours):.1f} steps a second; 0.2.0, {statistics.median(theirs):.1f}"
        )
        print(f"Ours is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("folder", type=Path, help="for the files")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
