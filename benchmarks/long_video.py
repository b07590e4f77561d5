"""The peak memory of the video bundle's inference on an echo cine and on an MP4 of it, as they get longer.

The cine is pydicom's example of 30 frames, repeated. The MP4 has a tone for sound. The network is the default one,
untrained. If ffprobe is installed, it describes each result.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pydicom
from pydicom import encaps, examples

RATE, SAMPLES = 30, 1600  # frames a second, and samples of sound in each
MODEL = """
import sys, torch
from monai_ext.tasks.video_sr import Plan
plan = Plan(3, int(sys.argv[2]), 5, "new_info", False, False, "bicubic", 0, {}, 96, {})
plan.save(sys.argv[1])
torch.save(plan.build_network().state_dict(), sys.argv[1] + "/model.pt")
"""  # in a process of its own, since a child's peak is never less than its parent's size
CONFIG = Path(__file__).parents[1] / "bundles/video_sr/configs/inference.json"


def write_cine(path, repeats):
    cine = pydicom.dcmread(examples.get_path("ybr_color"))
    frames = list(encaps.generate_frames(cine.PixelData, number_of_frames=cine.NumberOfFrames)) * repeats
    cine.PixelData, cine.NumberOfFrames = encaps.encapsulate(frames), len(frames)
    cine.save_as(path)


def write_mp4(path, repeats):
    frames = list(pydicom.pixels.iter_pixels(examples.get_path("ybr_color"))) * repeats
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", RATE, height=frames[0].shape[0], width=frames[0].shape[1])
        audio = file.add_stream("aac", RATE * SAMPLES, layout="mono")
        for number, pixels in enumerate(frames):
            tone = np.sin(np.arange(SAMPLES, dtype=np.float32)[None] * np.float32(np.pi / 50))
            sound = av.AudioFrame.from_ndarray(tone / 4, "fltp", "mono")
            sound.sample_rate, sound.pts = RATE * SAMPLES, number * SAMPLES
            file.mux([*video.encode(av.VideoFrame.from_ndarray(pixels)), *audio.encode(sound)])
        file.mux([*video.encode(), *audio.encode()])


WRITERS = {"dcm": write_cine, "mp4": write_mp4}


def enlarge(path, folder):
    """The peak in MB, and the seconds."""
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", CONFIG]
    command += ["--dataset_dir", path, "--output_dir", folder]
    start = time.perf_counter()
    with open(folder / "log", "w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    assert status == 0, (folder / "log").read_text()
    return usage.ru_maxrss / 2**10, time.perf_counter() - start


def describe(path):
    entries = "stream=codec_name,width,height,avg_frame_rate,nb_read_frames,duration"
    command = ["ffprobe", "-v", "error", "-count_frames", "-of", "json", "-show_entries", entries, path]
    return json.loads(subprocess.check_output(command))["streams"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--scale", type=int, default=2)
    parser.add_argument("--inputs", nargs="+", choices=WRITERS, default=list(WRITERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.check_call([sys.executable, "-c", MODEL, folder / "models", str(arguments.scale)])
        for ending in arguments.inputs:
            for repeats in arguments.repeats:
                WRITERS[ending](path := folder / f"{ending}_{repeats}.{ending}", repeats)
                peak, seconds = enlarge(path, folder)
                print(f"{ending}, {30 * repeats} frames: {peak:.0f} MB, {seconds:.0f} s.", flush=True)
                if shutil.which("ffprobe"):
                    print("  ", *describe(folder / "predictions" / f"{path.stem}.mp4"), flush=True)


if __name__ == "__main__":
    main()
