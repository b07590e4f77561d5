"""The time and the peak memory of a whole prediction's command, beside a peer's, and the share of equal labels.

`nnunet`: a CT of 512x512x144 and a model of TotalSegmentator's shape, beside nnU-Net. PEER is a Python that has it.
`labels`: a CT of 256x256x192, 118 labels and the short recipe's network. PEER is a checkout of release 0.2.0.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

ROOT = Path(__file__).absolute().parent.parent
# It runs in the peer's checkout, since both read that release's plan.
WRITE_SHORT_MODEL = """
import sys, pathlib, torch
from monai_ext.tasks.segmentation import Plan
rule = {"kind": "ct", "low": -1000, "high": 1000, "mean": 0, "std": 300}
network = {"features": [8, 16, 32, 64], "strides": [2, 2, 2], "blocks": [0, 1, 1, 1], "add_skips": True}
names = {f"label_{value}": value for value in range(118)}
plan = Plan(names, ["CT"], [1.5] * 3, [rule], [48, 48, 32], "ResidualUNet", network, recipe="short")
folder = pathlib.Path(sys.argv[1])
plan.save(folder)
torch.manual_seed(0)
torch.save(plan.build_network().state_dict(), folder / "model.pt")
"""


def write_scan(source, path, shape, spacing):
    """A real CT, stretched to this grid."""
    voxels = nibabel.load(source).get_fdata(dtype=np.float32)
    stretched = ndimage.zoom(voxels, np.divide(shape, voxels.shape), order=1).astype(np.int16)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(stretched, np.diag([*spacing, 1])), path)


def measure(command, folder, output, threads):
    """The seconds and the peak GB of a command, which runs in `folder` and fills `output`."""
    shutil.rmtree(output, ignore_errors=True)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(folder)}
    log = output.with_suffix(".log")
    start = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, cwd=folder, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"A command failed. See {log}.")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def inference(model, inputs, output, *flags):
    config = "bundles/segmentation/configs/inference.json"
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config, "--model_dir", model]
    return [*command, "--dataset_dir", inputs, "--output_dir", output, *flags]


def labels_in(folder):
    (path,) = folder.rglob("*.nii.gz")
    return np.asarray(nibabel.load(path).dataobj)


def main(work, ct, peer, folder, threads, device, amp):
    model, inputs, ours, theirs = (folder.absolute() / work / name for name in ("model", "inputs", "ours", "theirs"))
    if work == "nnunet":
        write_scan(ct, inputs / "scan_0000.nii.gz", (512, 512, 144), (0.7, 0.7, 1.5))
        script = [peer, "-m", "benchmarks.prediction_peer", model]
        subprocess.run(script, check=True, cwd=ROOT)
        peer_call = [*script, "--predict", inputs, theirs, "--device", device], ROOT
    else:
        write_scan(ct, inputs / "scan.nii.gz", (256, 256, 192), (1.5, 1.5, 1.5))
        subprocess.run([sys.executable, "-c", WRITE_SHORT_MODEL, model], check=True, cwd=peer)
        peer_call = inference(model, inputs, theirs, "--device", device), peer
    for count in threads:
        peer_seconds, peer_peak = measure(*peer_call, theirs, count)
        print(f"{count} thread(s), the peer: {peer_seconds:.1f} s, {peer_peak:.2f} GB", flush=True)
        for precision in amp:
            command = inference(model, inputs, ours, "--device", device, "--amp", precision)
            seconds, peak = measure(command, ROOT, ours, count)
            equal = np.mean(labels_in(ours) == labels_in(theirs))
            print(f"{count} thread(s), ours with amp {precision}: {seconds:.1f} s, {peak:.2f} GB")
            print(f"Ours is {peer_seconds / seconds:.2f} times as fast, in {peak / peer_peak:.2f} of the memory.")
            print(f"Equal labels: {equal:.5%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=("nnunet", "labels"))
    parser.add_argument("ct", type=Path, help="any CT, in NIfTI")
    parser.add_argument("peer", type=Path)
    parser.add_argument("folder", type=Path, help="for the files")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--amp", nargs="+", default=["auto"], help="ours; each is timed")
    main(**vars(parser.parse_args()))
