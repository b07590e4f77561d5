"""The processor time and size of a report's parts, for many labels and cases and for a large scan."""

import csv
import io
import time

import numpy as np

from monai_ext.datasets.synthetic.abdomens import ABDOMEN_LABELS, make_abdomen
from monai_ext.io.geometry import resize_labels
from monai_ext.metrics import LabelScores
from monai_ext.reports.planes import ErrorPlanes
from monai_ext.reports.scores import score_sections
from monai_ext.utils.files import csv_text


def generated_scores(names, cases):
    """The contents of a metrics.json and a cases.csv, with surface scores. Each case lacks a third of the labels."""
    rng, shape = np.random.default_rng(0), (cases, len(names))
    true = rng.lognormal(rng.uniform(7, 13, len(names)), 0.3, shape) * (rng.random(shape) > 1 / 3)
    recall = rng.beta(rng.uniform(4, 60, len(names)), 1.5, shape) * (rng.random(shape) > 0.004)
    counts = [true * recall, true * (recall + rng.beta(1.5, 25, shape)), true, np.full(shape, 0.003375)]
    surfaces = np.where(true > 0, [1.5 + 30 * (1 - recall), recall**2], np.nan)
    records, metric = np.stack([*counts, *surfaces], axis=1), LabelScores(["background", *names], surface_tolerance=1)
    columns = metric.case_scores(records)
    rows = np.stack(list(columns.values()), axis=1).tolist()
    named = [{"case": f"s{number:04d}", **dict(zip(columns, row, strict=True))} for number, row in enumerate(rows)]
    return metric.summarize([], records), csv_text(named)


def timed(work, *arguments):
    """The result, and the least seconds of three."""
    seconds = []
    for _ in range(3):
        start, result = time.process_time(), work(*arguments)
        seconds.append(time.process_time() - start)
    return result, min(seconds)


def sections(scores, text, names):
    return "".join(score_sections(scores, list(csv.DictReader(io.StringIO(text))), names))


def main():
    for labels, cases in ((5, 50), (117, 2000)):
        names = [f"label_{number}" for number in range(labels)]
        html, seconds = timed(sections, *generated_scores(names, cases), names)
        print(f"Scores of {labels} labels and {cases} cases: {seconds:.2f} s, {len(html) / 1e6:.2f} MB")
    image, truth = (resize_labels(array[None], (512, 512, 300))[0] for array in make_abdomen(0))
    planes, seconds = timed(ErrorPlanes, truth, np.roll(truth, 2, 1), (0.7, 0.5, 0.7), ABDOMEN_LABELS)
    print(f"Finding the worst error in 512 x 512 x 300 voxels: {seconds:.2f} s")
    drawn, seconds = timed(planes.draw, image)
    print(f"Drawing its nine images: {seconds:.2f} s, {sum(map(len, drawn['images'].values())) / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
