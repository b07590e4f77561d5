import base64
import csv
import io
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from scipy import stats

from monai_ext.metrics import DetectionScores, FidelityScores
from monai_ext.reports import page
from monai_ext.reports.case_table import MOST_ROWS
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.charts import histogram, plot
from monai_ext.reports.intervals import interval_of, resampled_units
from monai_ext.reports.scores import score_sections
from monai_ext.utils.files import csv_text
from tests.support.bundles import Report, decoded


def rows_of(columns, names=None):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return [{"case": names[n] if names else f"case_{n}", **row} for n, row in enumerate(rows)]


def report_of(folder, scores, rows, names=()):
    page.save_page(folder / "report.html", "Title", score_sections(scores, rows, names))
    return Report(folder)


def assert_like_scipys(interval, statistic, count):
    """`statistic` takes the numbers of some cases."""
    options = {"n_resamples": 800, "method": "BCa", "random_state": 0, "vectorized": False}
    low, high = stats.bootstrap([np.arange(count)], statistic, **options).confidence_interval
    assert interval == pytest.approx((low, high), abs=0.15 * (high - low))


def test_the_interval_of_a_mean_over_labels_is_that_of_the_score_shown():
    rng = np.random.default_rng(0)
    dice = np.stack([rng.normal(0.9, 0.02, 150), np.where(np.arange(150) < 50, rng.normal(0.5, 0.2, 150), np.nan)], 1)
    cases = CaseColumns(rows_of({"dice": np.nanmean(dice, 1), "dice_a": dice[:, 0], "dice_b": dice[:, 1]}))

    def score(picks):
        return np.nanmean(dice[picks], 0).mean()

    interval = interval_of("dice", score(np.arange(150)), cases, ["a", "b"])
    assert_like_scipys(interval, score, 150)
    assert interval[1] < cases.numbers["dice"].mean(), "the mean over cases is another number"
    assert interval_of("dice", 0.123, cases, ["a", "b"]) is None


@pytest.mark.parametrize("key", ["auc", "f1", "false_positive_rate"])
def test_the_intervals_of_pooled_detection_scores(key):
    rng, metric = np.random.default_rng(1), DetectionScores()
    label = np.arange(200) % 3 == 0
    pixels = rng.integers(0, [300, 80, 80, 900], (200, 4)) * np.where(label[:, None], 1, [0, 1, 0, 1])
    records = np.column_stack([label, rng.normal(0.4 + 0.2 * label, 0.15).round(2), pixels])
    cases = CaseColumns(rows_of(metric.case_scores(records)))
    interval = interval_of(key, metric.summarize([], records)[key], cases)
    assert_like_scipys(interval, lambda picks: metric.summarize([], records[picks])[key], 200)


def test_frames_of_a_clip_and_scans_of_a_patient_count_once():
    means = np.random.default_rng(2).normal(30, 2, 40)
    expected = stats.t.interval(0.95, 39, means.mean(), stats.sem(means))
    owners = np.arange(40).repeat(1 + np.arange(40) % 7)
    names = [f"clip_{owner}/{number}" for number, owner in enumerate(owners)]
    score = FidelityScores().summarize(names, means[owners, None])["psnr"]
    interval = interval_of("psnr", score, CaseColumns(rows_of({"psnr": means[owners]}, names)))
    assert interval == pytest.approx(expected, abs=0.12)
    assert resampled_units(CaseColumns(rows_of({"psnr": means[owners]}, names))) == (40, "clip")
    scans = rows_of({"dice": means.repeat(5), "patient": [f"p{n // 5}" for n in range(200)]})
    assert interval_of("dice", means.mean(), CaseColumns(scans)) == pytest.approx(expected, abs=0.12)


def test_names_stay_text_numbers_get_units_and_patients_are_not_shown(tmp_path):
    names = ["</td><script>alert(1)</script>", 'a"b&amp;{0}']
    columns = {"patient": ["Doe", "Doe", "Roe"], "dice": [0.9, 0.5, np.nan], "hd95": [2.0, 1234.5, np.nan]}
    columns |= {f"{score}_{name}": columns[score] for score in ("dice", "hd95") for name in names}
    scores = {key: float(np.nanmean(values)) for key, values in columns.items() if key != "patient"}
    rows = rows_of(columns, ["007", "=<b>x", "lost"])
    report = report_of(tmp_path, scores, list(csv.DictReader(io.StringIO(csv_text(rows)))), names)
    assert report.texts == report_of(tmp_path, scores, rows, names).texts
    assert [(row["Case"], row["HD95 (mm)"], row[f"Dice: {names[0]}"]) for row in report.table("Case")] == [
        ("lost", "\N{EN DASH}", "\N{EN DASH}"),
        ("=<b>x", "1,234.5", "0.500"),
        ("007", "2.0", "0.900"),
    ]
    assert [(row["Label"], row["Cases"], row["SD"]) for row in report.table("Label")] == [
        (name, "2", "0.283") for name in names
    ]
    assert "mm" in report.texts and "Doe" not in (tmp_path / "report.html").read_text()


def test_117_labels_and_2000_cases_fit_a_megabyte(tmp_path):
    names, dice = [f"organ_{n}" for n in range(117)], np.random.default_rng(3).beta(9, 1, (2000, 117))
    dice[1234, 56] = 0
    columns = {"dice": dice.mean(1), **{f"dice_{name}": values for name, values in zip(names, dice.T, strict=True)}}
    report = report_of(tmp_path, {key: values.mean() for key, values in columns.items()}, rows_of(columns), names)
    cases = {row["Case"]: row for row in report.table("Case")}
    assert len(cases) == 2000 and (cases["case_1234"]["Its label"], cases["case_1234"]["Lowest Dice"]) == (
        "organ_56",
        "0.000",
    )
    assert [float(row["Median"]) for row in report.table("Label")] == pytest.approx(np.median(dice, 0), abs=5e-4)
    assert (tmp_path / "report.html").stat().st_size < 1e6 and "cases.csv has all scores" in "".join(report.texts)


def test_of_too_many_pairs_the_hardest_are_shown_and_the_page_says_so(tmp_path):
    same = np.arange(MOST_ROWS + 2) % 2
    distance = np.concatenate([[4, 0], 2.0 - same[2:-1], [3]])
    report = report_of(tmp_path, {"accuracy": 0.9}, rows_of({"first": same, "same": same, "distance": distance}))
    shown = [row["Case"] for row in report.table("Case")]
    assert shown[0] == f"case_{MOST_ROWS + 1}" and {"case_0", "case_1"}.isdisjoint(shown)
    assert "5,000 of 5,002 cases" in "".join(report.texts) and "different" in report.images["Distance by class"]


def drawn(text):
    """The (x, y) corners of each line or outline in the first series' color."""
    paths = ElementTree.fromstring(base64.b64decode(text)).findall(".//{*}path[@clip-path]")
    shapes = [path.get("d", "") for path in paths if "#1f77b4" in path.get("style")]
    return [np.array(re.findall(r"-?[\d.]+", shape), float).reshape(-1, 2) for shape in shapes]


def test_points_are_joined_and_bars_are_in_proportion():
    (line,) = drawn(plot({"": ([0, 10, 20, 40], [0.2, np.nan, 0.8, 0.5])}, "Step", "Loss"))
    assert ((line - line[0]) / (line[1] - line[0])).ravel() == pytest.approx([0, 0, 1, 1, 2, 0.5])
    (outline,) = drawn(histogram({"": np.array([0.1, 1, 1, 1, np.inf])}, "x"))
    _, lower, higher = np.unique(outline[:, 1].max() - outline[:, 1])
    assert higher == pytest.approx(3 * lower)


def test_a_charts_text_stays_text_and_its_bytes_depend_on_nothing_else(recwarn):
    curves = {"a<b\x00": ([0, 1], [2, 3]), "$x^$ \N{CJK UNIFIED IDEOGRAPH-809D}": ([], [])}
    text = plot(curves, "$1 to $2", "Loss")
    assert {"a<b?", list(curves)[1], "$1 to $2"} <= set(decoded(text))
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert plot(curves, "$1 to $2", "Loss") == text


@pytest.mark.parametrize("values", [[], [np.nan], [0], [1], [5], [-3e-9, -3e-9], [1e30, -1e30], [0.5, 0.5 + 1e-12]])
def test_any_values_can_be_charted(values):
    assert 5 < len(decoded(plot({"": (range(len(values)), values)}, "x", "y"))) < 20
    (outline,) = drawn(histogram({"": np.array(values, float)}, "x"))
    assert (np.ptp(outline[:, 1]) > 0) == np.isfinite(values).any()
