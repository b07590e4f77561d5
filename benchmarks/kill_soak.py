"""Kill runs with SIGKILL at random moments, give the same command again, and compare with undisturbed runs.

Run it from the repository as `python -m benchmarks.kill_soak`. It shares the kills among the five bundles and the
adversarial phase, each on one, two and three ranks. Two kills in three hit training, and the others inference.
Validation and checkpoints are frequent, so that many kills land in them. The ranks are forked from a process that has
imported MONAI, so none is spent on imports. Exits non-zero unless all results are identical.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.support.bundles import TINY, config_files, run_files
from tests.support.processes import Job
from tests.support.vgg import write_vgg

STEPS = {"max_epochs": 4, "epoch_length": 6, "batch_size": 6, "accumulation_steps": 2}
OFTEN = {"val_interval": 1, "checkpoint_interval": 2}
SCENARIOS = {
    "segmentation": ("segmentation", "train", {"network_args": {"channels": [4, 8], "dropout": 0.1}}),
    "restoration": ("restoration", "train", {"patch_size": 32}),
    "adversarial": ("restoration", "adversarial", {"patch_size": 16, "discriminator_def#features": 2}),
    "video_sr": ("video_sr", "train", {}),
    "detection": ("detection", "train", {}),
    "embedding": ("embedding", "train", {}),
}
MORE_DATA = {"segmentation": {"count": 24}, "restoration": {"count": 16}}
COMPARED = {
    "train": ["models/model*.pt", "models/discriminator.pt", "models/*.json", "eval/*", "logs/*.csv"],
    "inference": ["predictions/**/*", "predictions.csv"],
}


class Command:
    """One call of a bundle, always into the same folder."""

    def __init__(self, files, stage, ranks, output, settings):
        self.files, self.stage, self.ranks, self.output = files, stage, ranks, output
        self.settings = {**settings, "output_dir": str(output)}

    def start(self):
        workers = random.choice([0, 0, 1])
        return Job(self.ranks, run_files, self.files, None, {**self.settings, "num_workers": workers})

    def finish(self, job):
        job.finish(1200).ok()
        paths = (path for pattern in COMPARED[self.stage] for path in self.output.glob(pattern) if path.is_file())
        return {str(path.relative_to(self.output)): path.read_bytes() for path in paths}

    def progress(self):
        """0 at first, 1 once it writes its cache or claims its outputs, and 2 once it has saved a result."""
        saved = "models/checkpoint.pt" if self.stage == "train" else "predictions/*"
        begun = "cache/**/*.*" if self.stage == "train" else "predictions.csv"
        return 2 if any(self.output.glob(saved)) else int(any(self.output.glob(begun)))


def is_running(job):
    return all(process.is_alive() for process in job.processes)


def undisturbed(command):
    """Its results, and by its progress the seconds at which it got there and at which it ended."""
    job, reached = command.start(), {}
    start = time.monotonic()
    while is_running(job):
        reached.setdefault(command.progress(), time.monotonic() - start)
        time.sleep(0.01)
    return command.finish(job), reached, time.monotonic() - start


def kill(job):
    """Whether a rank was still there to be killed."""
    for process in random.sample(job.processes, len(job.processes)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
        process.kill()
    return -signal.SIGKILL in job.finish().codes


def run_with_kills(command, most, reached, seconds, counts):
    """From an empty folder to the end. The first kill comes before the first result, and the others at any time."""
    shutil.rmtree(command.output)
    first_result, kills = reached.get(2, seconds), 0
    window = (reached.get(1, 0), first_result)
    while kills < most:
        job = command.start()
        deadline = time.monotonic() + random.uniform(*window)
        while is_running(job) and time.monotonic() < deadline:
            time.sleep(0.002)
        if not is_running(job):
            return command.finish(job), kills
        if kill(job):
            kills += 1
            counts[command.stage, command.progress()] += 1
        window = (first_result / 2, first_result + (seconds - first_result) / 2)
    return command.finish(command.start()), kills


def soak(command, kills, counts):
    expected, reached, seconds = undisturbed(command)
    while kills:
        found, done = run_with_kills(command, min(kills, 6), reached, seconds, counts)
        if differing := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            sys.exit(f"After {done} kills, these differ in {command.output}: {differing}")
        kills -= done
    return len(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="at least")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    cells, counts = list(itertools.product(arguments.ranks, arguments.scenarios)), collections.Counter()
    each, root = -(-arguments.kills // len(cells)), Path(tempfile.mkdtemp(prefix="kill_soak"))
    write_vgg(root / "vgg.pth")
    for ranks, name in cells:
        (bundle, mode, own), folder = SCENARIOS[name], root / f"{name}_{ranks}"
        TINY[bundle].write(folder / "data", **MORE_DATA.get(bundle, {}))
        common = {"dataset_dir": str(folder / "data"), "device": arguments.device}
        settings = {**common, **TINY[bundle].settings, **STEPS, **OFTEN, **own}
        settings |= {"vgg": str(root / "vgg.pth")} if mode == "adversarial" else {}
        training = Command(config_files(bundle, mode), "train", ranks, folder / "run", settings)
        settings = {**common, "model_dir": str(folder / "run" / "models"), "dataloader#batch_size": 1}
        inference = Command(config_files(bundle, "inference"), "inference", ranks, folder / "applied", settings)
        files = soak(training, each - each // 3, counts) + soak(inference, each // 3, counts)
        print(f"{name} on {ranks} rank(s): {files} files are identical after {each} kills.", flush=True)
    shutil.rmtree(root)  # it stays if something differs
    print(f"Identical, byte for byte, after {counts.total()} kills:")
    moments = {
        "train": ("before anything was cached", "with a cache, before the first checkpoint", "after a checkpoint"),
        "inference": ("while checking the inputs", "before the first prediction", "after a prediction"),
    }
    for (stage, progress), count in sorted(counts.items()):
        print(f"  {count:4} in {stage}, {moments[stage][progress]}")


if __name__ == "__main__":
    main()
