"""Kill a training run with SIGKILL at random moments, rerun the same command, and compare with an undisturbed run.

Augmentation, dropout, accumulation, a scheduler and EMA are on. Validation and checkpoints are frequent, so that
many kills land in them. Exits non-zero unless weights, scores and curves are identical.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from monai_ext.cli.new import BUNDLES
from monai_ext.datasets.synthetic.phantoms import write_phantoms

COMPARED = ["models/model.pt", "models/model_final.pt", "eval/metrics.json", "eval/cases.csv", "logs/train.csv"]
EPOCHS_PER_KILL = 4


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(root, name, arguments):
    """Start the ranks as a launcher would, each in a process group of its own."""
    config = BUNDLES / "segmentation" / "configs" / "train.json"
    command = [sys.executable, "-m", "monai.bundle", "run", f"--config_file={config}", f"--dataset_dir={root / 'data'}"]
    command += [f"--output_dir={root / name}", f"--max_epochs={EPOCHS_PER_KILL * arguments.kills}", "--epoch_length=5"]
    command += ["--batch_size=4", "--accumulation_steps=2", "--val_interval=1", "--checkpoint_interval=2"]
    command += ["--network_args={'channels': [4, 8], 'dropout': 0.1}", f"--num_workers={random.choice([0, 0, 1])}"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"WORLD_SIZE": str(arguments.ranks), "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return [
        subprocess.Popen(command, env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank)}, **options)
        for rank in range(arguments.ranks)
    ]


def finish(ranks):
    """Wait for a run, and return its seconds per epoch."""
    times = [time.monotonic() for line in ranks[0].stdout if " Epoch " in line]
    if any(rank.wait() for rank in ranks):
        sys.exit("The run failed.")
    return (times[-1] - times[0]) / max(1, len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_phantoms(root / "data", 10, (16, 16, 12))
        epoch_seconds = finish(start(root, "whole", arguments))
        for kill in range(1, arguments.kills + 1):
            ranks, line = start(root, "killed", arguments), ""
            for line in ranks[0].stdout:
                if "Resuming" in line or (kill == 1 and "Settings" in line) or " Epoch " in line:
                    break
            time.sleep(random.uniform(0, EPOCHS_PER_KILL * epoch_seconds))
            if any(rank.poll() is not None for rank in ranks):
                sys.exit(f"The run ended before kill {kill}: {line}{ranks[0].stdout.read()}")
            for rank in random.sample(ranks, len(ranks)):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.communicate()
            print(f"kill {kill}, after: {line.strip()}", flush=True)
        finish(start(root, "killed", arguments))
        differing = [n for n in COMPARED if (root / "whole" / n).read_bytes() != (root / "killed" / n).read_bytes()]
    if differing:
        sys.exit(f"These differ: {differing}")
    print(f"Identical, byte for byte, after {arguments.kills} kills on {arguments.ranks} rank(s): {COMPARED}")


if __name__ == "__main__":
    main()
