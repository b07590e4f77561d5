import numpy as np
import pytest
from scipy import stats

from monai_ext.utils.files import write_csv, write_json
from tests.support.results import command, record, table

LABELS = ("liver", "left_kidney", "rib")


def write(folder, values, cases, **about):
    rows = [{"case": f"c{n}", "dice": values[n].mean()} | dict(zip(COLUMNS, values[n], strict=True)) for n in cases]
    write_csv(folder / "cases.csv", rows)
    write_json(folder / "metrics.json", about)
    return folder


COLUMNS = [f"dice_{label}" for label in LABELS]
A = np.random.default_rng(0).beta(6, 2, (42, 3))
B = A + np.random.default_rng(1).normal([0.02, 0.008, 0], 0.02, A.shape)


def test_differences_and_tests_are_scipys(tmp_path, capsys):
    b = B.copy()
    b[5, 2] = np.nan
    folders = write(tmp_path / "a", A, range(41)), write(tmp_path / "b", b, range(41, 0, -1))
    assert command("compare", *folders, "--output", tmp_path / "out") == 0
    result, said = record(tmp_path / "out" / "comparison.json"), capsys.readouterr().out
    assert result["unpaired"] == {"a": ["c0"], "b": ["c41"]} and "(c0)" in said and "(c41)" in said
    entries = [result["scores"][key] for key in COLUMNS]
    for entry, differences in zip(entries, (b - A)[1:41].T, strict=True):
        differences = differences[~np.isnan(differences)]
        assert (entry["difference"], entry["p"]) == pytest.approx((differences.mean(), stats.wilcoxon(differences)[1]))
        interval = stats.ttest_1samp(differences, 0).confidence_interval()
        assert (entry["low"], entry["high"]) == pytest.approx(interval, abs=0.25 * stats.sem(differences))
    assert [entry["p_holm"] / entry["p"] for entry in entries] == pytest.approx([3, 2, 1])
    assert (entries[2]["count"], entries[2]["only_a"], entries[2]["only_b"]) == (39, 1, 0)
    assert [row["label"] for row in table(tmp_path / "out" / "comparison.csv")] == ["", *LABELS]


def test_a_clip_with_a_failed_frame_stops_the_comparison(tmp_path, capsys):
    rows = [{"case": f"{clip}/{n}", "failure": "", "psnr": 30.0 + n} for clip in "xy" for n in range(2)]
    write_csv(tmp_path / "a" / "cases.csv", rows)
    write_csv(tmp_path / "b" / "cases.csv", [rows[0] | {"failure": "damaged", "psnr": None}, *rows[1:]])
    assert command("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path) == 1
    assert "has no scores for x" in capsys.readouterr().err


def test_what_cannot_be_compared_is_named(tmp_path, capsys):
    a = write(tmp_path / "a", A, range(20), surface_tolerance=1.0, stage="validation")
    cut = write(tmp_path / "cut", B, range(20))
    (cut / "cases.csv").write_text((cut / "cases.csv").read_text()[:-30])
    for other, text in (
        (write(tmp_path / "others", B, range(20, 30)), "No case is in both"),
        (write(tmp_path / "wider", B, range(20), surface_tolerance=2.0), "surface_tolerance 1.0"),
        (write(tmp_path / "twice", B, [0, 1, 1]), "several rows for c1"),
        (cut, "shorter than its header"),
        (tmp_path, "has no cases.csv"),
    ):
        assert command("compare", a, other) == 1 and text in capsys.readouterr().err
    assert command("compare", a, a / "cases.csv") == 0 and "A are optimistic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffScores\nCase;Dice;\nc0;0.5;\n;;\nc1;0.7;\n", "Paired: 2 cases"),
        ("\ufeffcase;dice\nc0;0,5\n", "line 2 has '0,5' in the column dice"),
        ("case,dice_liver\nc0,0\nc1,81\n", "line 3 has 81 in the column dice_liver"),
        ("case,dice\nc0,81%\n", "percent sign"),
        ("case,dice\nc0,none\n", "text in the column dice"),
        ("case,dice,Dice\nc0,1,1\n", "several columns dice"),
        (",case,dice\n0,c0,1\n", "column without a name"),
        ("case,dice\nc0,1\n,1\n", "line 3 has nothing"),
    ],
)
def test_a_spreadsheet_is_read_or_its_fault_is_named(tmp_path, capsys, text, expected):
    (tmp_path / "b.csv").write_text(text, encoding="utf-8")
    code = command("compare", write(tmp_path / "a", A, range(2)), tmp_path / "b.csv")
    assert expected in capsys.readouterr()[code]


def test_a_folder_with_several_meanings_is_refused(tmp_path, capsys):
    (tmp_path / "fold_0").mkdir()
    for inner, text in (
        ("fold_0", "monai-ext summarize"),
        ("summary", str(tmp_path / "summary")),
        ("eval", str(tmp_path / "eval")),
        ("", "several results"),
    ):
        folder = write(tmp_path / inner, A, range(3))
        assert command("compare", tmp_path, folder / "cases.csv") == 1 and text in capsys.readouterr().err


def test_a_table_of_labels_alone_gets_holms_correction(tmp_path):
    for name, values in (("a", A), ("b", B)):
        rows = [{"case": f"c{n}"} | dict(zip(COLUMNS, row, strict=True)) for n, row in enumerate(values)]
        write_csv(tmp_path / f"{name}.csv", rows)
    assert command("compare", tmp_path / "a.csv", tmp_path / "b.csv", "--output", tmp_path / "out") == 0
    first = record(tmp_path / "out" / "comparison.json")["scores"][COLUMNS[0]]
    assert first["p_holm"] / first["p"] == pytest.approx(3)
