"""Run the manual's SLURM script on a private one-node cluster, interrupt it, and compare with an undisturbed job.

A job of higher priority pre-empts it twice, without and with a grace time. Then it gets the signal that precedes its
time limit. Exits non-zero unless weights, scores and curves are identical, and a job that really fails stays failed.

It needs root, two cores, and Debian's slurmctld, slurmd, slurm-client and munge. The cluster listens on loopback only.
"""

import argparse
import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from monai_ext.datasets.synthetic.phantoms import write_phantoms

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
COMPARED = ["models/model.pt", "models/model_final.pt", "eval/metrics.json", "eval/cases.csv", "logs/train.csv"]
TRAINING = "--max_epochs 40 --epoch_length 20 --val_interval 4 --device cpu --num_workers 1"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def call(*words):
    return subprocess.check_output([str(word) for word in words], text=True).strip()


def wait_until(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds} s in vain for {what}.")
        time.sleep(0.5)


def configuration(root):
    settings = {
        "ClusterName": "private",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "AuthInfo": f"socket={root / 'munge.socket'},cred_expire=10",  # a requeued job waits for that to pass
        "SlurmUser": "root",
        "StateSaveLocation": root,
        "SlurmdSpoolDir": root / "spool",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "sched_interval=2",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "MailProg": "/bin/true",
        "SlurmctldPidFile": root / "slurmctld.pid",
        "SlurmdPidFile": root / "slurmd.pid",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += ["NodeName=localhost NodeAddr=127.0.0.1 CPUs=2", "PartitionName=urgent Nodes=ALL PriorityTier=2"]
    return "\n".join([*lines, "PartitionName=usual Nodes=ALL PriorityTier=1 Default=YES", ""])


@contextlib.contextmanager
def cluster(root):
    os.environ.update(SLURM_CONF=str(root / "slurm.conf"), GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (root / "slurm.conf").write_text(configuration(root))
    (root / "spool").mkdir()
    call("mungekey", "--create", "--keyfile", root / "munge.key")
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munge = ["munged", "--foreground", "--force", *(f"--{flag}={root}/munge.{end}" for flag, end in files.items())]
    with contextlib.ExitStack() as stack:
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            log = stack.enter_context(open(root / f"{command[0]}.log", "w"))
            # In a session of its own, a daemon outlives a Ctrl-C for long enough to cancel the jobs.
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True))
            stack.callback(daemon.terminate)
            wait_until((root / "munge.socket").exists, "munge", 30)
        wait_until(lambda: call("sinfo", "--noheader", "--format=%t") == "idle", "the node", 60)
        stack.callback(wait_until, lambda: not call("squeue", "--noheader"), "the jobs to end", 60)
        stack.callback(call, "scancel", "--user=root")
        yield


def documented_script(data, output):
    """Cut to one node with two CPU ranks."""
    script = re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs" / "gpus.md").read_text(), re.S)[1]
    for old, new in {
        "--nodes=2": "--nodes=1",
        " --gpus-per-node=4": "",
        "--cpus-per-task=24": "--cpus-per-task=2",
        "--nproc_per_node 4": "--nproc_per_node 2 --local-addr 127.0.0.1",
        ":29500": f":{free_port()}",
        "--dataset_dir DATA --output_dir OUT": f"--dataset_dir {data} --output_dir {output} {TRAINING}",
    }.items():
        if old not in script:
            sys.exit(f"The manual's script no longer has {old!r}.")
        script = script.replace(old, new)
    return script


class Job:
    def __init__(self, root, name, data="data"):
        self.output, self._log = root / name, root / f"{name}.log"
        (root / f"{name}.sh").write_text(documented_script(root / data, self.output))
        self._log.touch()
        self.number = call("sbatch", "--parsable", f"--chdir={ROOT}", f"--output={self._log}", root / f"{name}.sh")

    def log(self):
        return self._log.read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", call("scontrol", "show", "job", self.number))[1]

    def _is_over(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "PREEMPTED")

    def wait_for_training(self, start):
        """Until the job has been started that often, and has trained for two more epochs."""

        def is_training():
            starts = self.log().split("Settings:")[1:]
            return len(starts) >= start and starts[-1].count(" Epoch ") >= 2

        wait_until(lambda: is_training() or self._is_over(), f"start {start}")
        if self._is_over():
            sys.exit(f"{self.log()}\nThe job ended as {self.field('JobState')} around start {start}.")
        if "PreemptTime=2" in call("scontrol", "show", "job", self.number):
            sys.exit("The job still counts as pre-empted, so the script would queue it again after any failure.")

    def finish(self, state="COMPLETED"):
        wait_until(self._is_over, "the end of the job")
        if self.field("JobState") != state:
            sys.exit(f"{self.log()}\nThe job ended as {self.field('JobState')}.")


def preempt(grace_seconds):
    call("scontrol", "update", "PartitionName=usual", f"GraceTime={grace_seconds}")
    call("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 2")


def compare(root):
    write_phantoms(root / "data", 10, (16, 16, 12))
    whole = Job(root, "whole")
    whole.finish()
    job = Job(root, "interrupted")
    interruptions = {
        "pre-empted without a grace time": lambda: preempt(0),
        "pre-empted with a grace time": lambda: preempt(30),
        "warned of its time limit": lambda: call("scancel", "--batch", "--signal=USR1", job.number),
    }
    for start, interrupt in enumerate(interruptions.values(), 1):
        job.wait_for_training(start)
        interrupt()
    job.finish()
    saved, resumed = (re.findall(rf"{words} step (\d+)", job.log()) for words in ("after", "Resuming from"))
    if saved != resumed or int(job.field("Restarts")) != len(interruptions) or len(saved) != len(interruptions):
        sys.exit(f"{job.log()}\nSaved after steps {saved}, resumed from {resumed}, {job.field('Restarts')} restarts.")
    for name, step in zip(interruptions, saved, strict=True):
        print(f"The job was {name}, saved step {step}, was requeued, and resumed from there.")
    if differing := [n for n in COMPARED if (whole.output / n).read_bytes() != (job.output / n).read_bytes()]:
        sys.exit(f"These differ: {differing}")
    print(f"Identical, byte for byte, under {call('sinfo', '--version')}: {COMPARED}")
    Job(root, "failing", data="missing").finish("FAILED")
    print("A job without its data failed, and was not queued again.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="keep the folder with the cluster's and the jobs' logs")
    arguments = parser.parse_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"{', '.join(missing)} not found: apt install slurmctld slurmd slurm-client munge")
    if os.geteuid():
        sys.exit("SLURM's daemons need root. Run this in a container or a virtual machine.")
    root = Path(tempfile.mkdtemp(prefix="slurm-"))
    try:
        with cluster(root):
            compare(root)
    finally:
        if arguments.keep:
            print(f"Logs: {root}")
        else:
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
