"""Kill runs with SIGKILL at random moments, give the same command again, and compare with undisturbed runs.

Run it from the repository as `python -m benchmarks.kill_soak`. It shares the kills among the five bundles and the
adversarial phase, with their default networks, each on one, two and three ranks. They hit training with its planning,
fine-tuning, inference and the export, which is always one process. Validation and checkpoints are frequent, so that
many kills land in them. The ranks are forked from a process that has imported MONAI, so none is spent on imports. Exits
non-zero unless all results are identical.
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from monai_ext.engines.checkpoint import CheckpointFolder
from monai_ext.inference import export
from tests.support.bundles import TINY, config_files, run_files
from tests.support.processes import Job
from tests.support.vgg import write_vgg

STEPS = {"max_epochs": 4, "epoch_length": 6, "batch_size": 6, "accumulation_steps": 2}
OFTEN = {"val_interval": 1, "checkpoint_interval": 2}
SCENARIOS = {
    "segmentation": ("segmentation", "train", {}),
    "restoration": ("restoration", "train", {"patch_size": 32}),
    "adversarial": ("restoration", "adversarial", {"patch_size": 16}),
    "video_sr": ("video_sr", "train", {}),
    "detection": ("detection", "train", {}),
    "embedding": ("embedding", "train", {}),
}
MORE_DATA = {"segmentation": {"count": 24}, "restoration": {"count": 16}}
TRAINED = ["models/model*.pt", "models/discriminator.pt", "models/*.json", "eval/*", "logs/*.csv"]
COMPARED = {
    "training": TRAINED,
    "fine-tuning": TRAINED,
    "inference": ["predictions/**/*", "*.csv", "review.html", "earlier/**/*"],
    "export": ["**/*"],
}
SHARES = {"training": 0.4, "fine-tuning": 0.2, "inference": 0.25, "export": 0.15}
RESUMED = re.compile("Resuming from step|is already finished|Going on after")
PATIENCE = 1200


class Command:
    """One call of a bundle, always into the same folder."""

    def __init__(self, files, stage, ranks, output, settings):
        self.files, self.stage, self.ranks, self.output = files, stage, ranks, output
        self.settings = {**settings, "output_dir": str(output)}

    def start(self):
        workers = random.choice([0, 0, 1])
        return Job(self.ranks, run_files, self.files, None, {**self.settings, "num_workers": workers})

    def results(self):
        paths = (path for pattern in COMPARED[self.stage] for path in self.output.glob(pattern) if path.is_file())
        return {str(path.relative_to(self.output)): path.read_bytes() for path in paths}

    def cached(self):
        return len(list(self.output.glob("cache/**/[!.]*.*")))

    def can_resume(self):
        if self.stage in ("training", "fine-tuning"):  # the first checkpoint is of step 0, and holds no work
            folder = CheckpointFolder(self.output / "models")
            return folder.previous.exists() and folder.load(quiet=True) is not None
        with contextlib.suppress(FileNotFoundError):  # a finished call removes its journal
            return any(path.stat().st_size for path in self.output.glob(".progress/*/*.jsonl"))
        return False


def export_once(run, folder, device):
    if not folder.exists():  # a kill may come after it is in its place
        export(run, folder, device=device)


class Export(Command):
    """The export of a run. What it leaves beside its folder counts too."""

    def __init__(self, run, output, device):
        super().__init__(None, "export", 1, output, {})
        self.arguments = run, output / "bundle", device

    def start(self):
        return Job(1, export_once, *self.arguments)


class Undisturbed:
    """A whole run: its results, and the seconds until its cache begins and ends, it can resume, and it is done."""

    def __init__(self, command):
        job, seen = command.start(), []
        start = time.monotonic()
        while is_running(job):
            seen.append((time.monotonic() - start, command.cached(), (seen and seen[-1][2]) or command.can_resume()))
            time.sleep(0.01)
        job.finish(PATIENCE).ok()
        self.results, self.cached, self.seconds = command.results(), command.cached(), time.monotonic() - start
        self.resumable = next((seconds for seconds, _, can_resume in seen if can_resume), self.seconds)
        self.caching = [seconds for seconds, cached, _ in seen if 0 < cached < self.cached]
        if not self.results:
            sys.exit(f"{command.output} holds no results.")


def is_running(job):
    return all(process.is_alive() for process in job.processes)


def kill(job):
    """Kill the ranks in a random order, in half of the calls with a pause after each, and return their outcome."""
    pause = random.choice([0, random.uniform(0, 0.3)])
    for process in random.sample(job.processes, len(job.processes)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
        process.kill()
        time.sleep(pause)
    return job.finish()


def moment(command, whole, could_resume, log):
    """What a job was doing when it was killed."""
    if could_resume:
        return "after it had resumed" if RESUMED.search(log) else "while it was starting again"
    if 0 < command.cached() < whole.cached:
        return "with its preprocessing half done"
    return "after its first saved state" if command.can_resume() else "before it had saved any state"


def wait_for_moment(command, job, whole, is_first):
    """A first kill comes during preprocessing, if there is any, or before a state is saved. The others at any time."""
    start, rest = time.monotonic(), whole.seconds - whole.resumable
    cached = random.randrange(1, whole.cached) if is_first and whole.caching else None
    seconds = whole.resumable + random.uniform(-0.3, 0.6) * rest
    if is_first or command.stage == "export":
        seconds = random.uniform(0, whole.resumable)
    while is_running(job) and (command.cached() < cached if cached else time.monotonic() - start < seconds):
        time.sleep(0.002)


def run_with_kills(command, most, whole, counts):
    """From an empty folder to the end, and return the number of kills."""
    shutil.rmtree(command.output)
    kills = 0
    while True:
        could_resume = command.can_resume()
        job = command.start()
        if kills < most:
            wait_for_moment(command, job, whole, is_first=not kills)
        outcome = kill(job) if kills < most and is_running(job) else job.finish(PATIENCE).ok()
        if not any(outcome.codes):
            if could_resume and not RESUMED.search(outcome.log):
                sys.exit(f"{command.output} began again, and did not resume:\n{outcome.log}")
            return kills
        if -signal.SIGKILL not in outcome.codes:
            outcome.ok()
        kills += 1
        counts[command.stage, moment(command, whole, could_resume, outcome.log)] += 1


def soak(command, kills, counts):
    whole = Undisturbed(command)
    while kills:
        done = run_with_kills(command, min(kills, 6), whole, counts)
        expected, found = whole.results, command.results()
        if differing := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
            sys.exit(f"After {done} kills, these differ in {command.output}: {differing}")
        kills -= done
    return len(whole.results)


def commands(name, ranks, folder, device, vgg):
    """Those of one scenario, in their order, on data that this writes."""
    bundle, mode, own = SCENARIOS[name]
    TINY[bundle].write(folder / "data", **MORE_DATA.get(bundle, {}))
    run = folder / "run"
    common = {"dataset_dir": str(folder / "data"), "device": device}
    settings = {**common, **TINY[bundle].settings, **STEPS, **OFTEN, **own}
    settings.pop("network_args", None)
    if mode == "adversarial":
        settings["vgg"] = str(vgg)
    files = config_files(bundle, mode)
    yield Command(files, "training", ranks, run, settings)
    yield Command(files, "fine-tuning", ranks, folder / "tuned", {**settings, "init_weights": str(run)})
    settings = {**common, "model_dir": str(run)}
    if bundle == "embedding":
        settings["dataloader#batch_size"] = 8  # or one batch would hold all
    yield Command(config_files(bundle, "inference"), "inference", ranks, folder / "applied", settings)
    yield Export(run, folder / "exported", device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500, help="at least")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    cells, counts = list(itertools.product(arguments.ranks, arguments.scenarios)), collections.Counter()
    each = arguments.kills / len(cells)
    root = Path(tempfile.mkdtemp(prefix="kill_soak"))
    write_vgg(root / "vgg.pth")
    for ranks, name in cells:
        for command in commands(name, ranks, root / f"{name}_{ranks}", arguments.device, root / "vgg.pth"):
            kills = math.ceil(each * SHARES[command.stage])
            files = soak(command, kills, counts)
            print(f"{name}, {ranks} rank(s), {command.stage}: {files} files are equal after {kills} kills.", flush=True)
    shutil.rmtree(root)  # it stays if something differs
    print(f"Identical, byte for byte, after {counts.total()} kills:")
    for (stage, when), count in sorted(counts.items()):
        print(f"  {count:4} in {stage}, {when}")


if __name__ == "__main__":
    main()
