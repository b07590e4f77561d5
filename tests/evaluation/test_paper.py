"""The figures and tables of `summarize`, `compare` and `score`."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from monai_ext.reports.colors import ERRORS, label_color
from monai_ext.reports.paper_figures import Sample, cases_figure
from tests.support.bundles import Report
from tests.support.judged import write_boxes
from tests.support.results import command, table, write_label_scores

LABELS = ["[liver] & 100%", r"\input{x}_$5 ~^#<|>", "rib"]


def texts_in(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    a, b = (write_label_scores(folder / side, LABELS, shift, 30) for side, shift in (("a", 0), ("b", 0.0002)))
    assert command("summarize", a, "--output", folder / "summary") == 0
    assert command("compare", a, b, "--output", folder / "comparison") == 0
    return folder


def test_each_figure_is_an_svg_and_a_pdf_and_is_in_the_report(written):
    expected = {"summary": ["bland_altman", "dice"], "comparison": ["bland_altman_a", "bland_altman_b", "dice"]}
    for name, figures in expected.items():
        folder = written / name / "figures"
        assert names_in(folder) == [f"{name}_{figure}.{ending}" for figure in figures for ending in ("pdf", "svg")]
        assert all(
            b"/Type3" not in path.read_bytes() and path.read_bytes()[:4] == b"%PDF" for path in folder.glob("*.pdf")
        )
        shown = list(Report(written / name, f"{name}.html").images.values())
        assert all(texts_in(path) in shown for path in folder.glob("*.svg"))
    assert f"{LABELS[1]} (n = 30)" in texts_in(written / "summary" / "figures" / "summary_dice.svg")


def test_bland_and_altmans_limits(written):
    rows = table(written / "a" / "cases.csv")
    differences = np.array([float(row["volume_rib"]) - float(row["true_volume_rib"]) for row in rows])
    bias, reach = differences.mean(), 1.96 * differences.std(ddof=1)
    expected = f"bias {bias:.0f}, limits {bias - reach:.0f} to {bias + reach:.0f}"
    assert expected in texts_in(written / "summary" / "figures" / "summary_bland_altman.svg")


def test_a_column_has_one_number_of_digits(written):
    tables = [re.findall(r"(?m)^.* & .*(?= \\\\$)", path.read_text())[1:] for path in written.glob("*/tables/*.tex")]
    rows = [[line.split(" & ")[1:] for line in lines] for lines in tables]
    for path in written.glob("*/*.md"):
        blocks = [block.splitlines()[2:] for block in path.read_text().split("\n\n") if block.startswith("|")]
        rows += [[line.split(" | ")[1:] for line in lines] for lines in blocks]
    assert len(rows) == 12
    for column in (column for own in rows for column in zip(*own, strict=True)):
        numbers = re.findall(r"\d[\d,]*(?:\.(\d+))?", " ".join(column))
        assert len(set(map(len, numbers))) <= 1, column
    assert (
        r" & 0.0002 & 0.0002 to 0.0002 & \textless{}0.0001 & "
        in (written / "comparison/tables/comparison_dice.tex").read_text()
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_sets_the_tables_and_figures(written, tmp_path):
    parts = [rf"\input{{{path}}}" for path in written.glob("*/tables/*.tex")]
    parts += [rf"\includegraphics[width=9cm]{{{path}}}" for path in written.glob("*/figures/*.pdf")]
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([start, *parts, r"\end{document}"]))
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    too_wide = re.findall(r"Overfull .hbox \((\d+)", (tmp_path / "paper.log").read_text(errors="replace"))
    assert (tmp_path / "paper.pdf").stat().st_size and max(map(int, too_wide), default=0) < 60


def test_score_writes_them_too_and_earlier_ones_go_with_their_scores(tmp_path):
    truth = write_boxes(tmp_path / "data", 2)
    arguments = ("score", truth / "labelsTr", truth, "--output", tmp_path / "out")
    assert command(*arguments) == 0
    figures = {path.stem.removeprefix("scores_") for path in (tmp_path / "out" / "figures").iterdir()}
    assert figures == {"dice", "hd95", "surface_dice", "bland_altman"}
    assert r"bright & 2 & 1.0000 & 0.0000 & 1.0000" in (tmp_path / "out" / "tables" / "scores_dice.tex").read_text()
    (tmp_path / "out" / "figures" / "mine.svg").touch()
    assert command(*arguments, "--surface-tolerance", 2, "--no-report") == 0
    assert names_in(tmp_path / "out" / "figures") == ["mine.svg"] and not names_in(tmp_path / "out" / "tables")
    assert "scores_dice.pdf" in names_in(tmp_path / "out" / "earlier" / "1" / "figures")


def test_many_labels_share_a_panel_and_a_second_call_gives_the_same_bytes(tmp_path):
    scores = write_label_scores(tmp_path / "a", [f"rib {number}" for number in range(13)], cases=3)
    for name in ("one", "two"):
        assert command("summarize", scores, "--output", tmp_path / name) == 0
    assert "All 13 labels" in texts_in(tmp_path / "one" / "figures" / "summary_bland_altman.svg")
    for path in (tmp_path / "one" / "figures").iterdir():
        assert path.read_bytes() == (tmp_path / "two" / "figures" / path.name).read_bytes()


def test_a_figure_says_what_it_cannot_show():
    samples = {"far": Sample(np.array([1, np.inf, np.nan]), np.inf, np.nan, np.nan)}
    samples["none"] = Sample(np.array([np.nan]), np.nan, np.nan, np.nan)
    svg = cases_figure(samples, "HD95")["svg"].decode()
    assert "far (n = 2, 1 infinite)" in svg and "none (n = 0)" in svg


def test_no_label_has_a_color_near_an_errors():
    labels = rgb2lab(np.array([label_color(number) for number in range(1, 513)], np.uint8))
    errors = rgb2lab(np.array(list(ERRORS.values()), np.uint8))
    assert deltaE_ciede2000(labels[:, None], errors[None]).min() > 25
    assert (deltaE_ciede2000(labels[:12, None], labels[None, :12]) + 99 * np.eye(12)).min() > 15
