"""The time to write `review.html` for many scans and labels, its size, and how quickly Chromium answers on it."""

import argparse
import math
import shutil
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from playwright.sync_api import sync_playwright

from monai_ext.reports.outlines import draw_outlines
from monai_ext.reports.review import Result, save_review

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def results(ct, label_map, scans, labels, doubtful):
    scan = nibabel.as_closest_canonical(nibabel.load(ct))
    drawn = np.asarray(nibabel.as_closest_canonical(nibabel.load(label_map)).dataobj)
    names = {value: (f"label_{value}", value) for value in range(1, labels + 1)}
    drawing = draw_outlines(scan.get_fdata(), drawn, names, 5, scan.header.get_zooms(), scan.affine, True)
    rng = np.random.default_rng(0)
    for number in range(scans):
        rows = [
            {"label": name, "volume_ml": value * rng.uniform(1, 3), "parts": 1, "confidence": rng.uniform(0.8, 1)}
            | {"agreement": math.nan, "voxels": 1, "reason": "", "usual_volumes": [value, 2.5 * value]}
            for name, value in names.values()
        ]
        for row in rows[: 3 * (number < doubtful)]:
            row["reason"] = f"{row['label']} is doubted."
        reasons = [row["reason"] for row in rows if row["reason"]]
        images = {name: text[:-8] + f"{number:08d}" for name, text in drawing["images"].items()}  # or one is decoded
        own = drawing | {"images": images} if reasons else {}
        yield Result(f"scan_{number}", f"/scans/scan_{number}.nii.gz", True, reasons, "", rng.uniform(), rows, own)


def timed(name, work):
    start = time.perf_counter()
    work()
    print(f"{name}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ct", type=Path)
    parser.add_argument("label_map", type=Path)
    parser.add_argument("--scans", type=int, default=1000)
    parser.add_argument("--labels", type=int, default=118)
    parser.add_argument("--doubtful", type=int, default=1000)
    rows = list(results(**vars(parser.parse_args())))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "review.html")
        timed("Writing", lambda: save_review(path, rows))
        print(f"Size: {path.stat().st_size / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        timed("Opening", lambda: (page.goto(path.as_uri()), page.evaluate(PAINTED)))
        sort = "document.querySelector('.filtered th').click()"
        timed("Sorting", lambda: (page.evaluate(sort), page.evaluate(PAINTED)))
        timed("Filtering", lambda: (page.locator("input[type=search]").fill("scan_1"), page.evaluate(PAINTED)))
