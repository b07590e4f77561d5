import csv

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist

from monai_ext.cli import main
from monai_ext.evaluation import neighbors


def search(folder, rows, *flags):
    np.save(folder / "été 1.npy", rows)
    return main(["neighbors", str(folder / "été 1.npy"), "--output", str(folder / "out"), *flags])


def table(folder, name):
    with open(folder / "out" / name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("tile", "count"), [(1024, 3), (7, 10), (59, 100)])
def test_it_agrees_with_scipy(tmp_path, monkeypatch, tile, count):
    monkeypatch.setattr(neighbors, "_TILE", tile)
    rows = np.random.default_rng(0).normal(size=(60, 3))
    assert search(tmp_path, rows, "--count", str(count), "--duplicates", "0.95") == 0
    distances, listed = cdist(rows, rows, "cosine"), table(tmp_path, "neighbors.csv")
    assert [int(row["neighbor"]) for row in listed] == distances.argsort(1)[:, 1 : count + 1].ravel().tolist()
    for row in listed + [{**row, "neighbor": row["nearest"]} for row in table(tmp_path, "duplicates.csv")]:
        assert float(row["cosine"]) == pytest.approx(1 - distances[int(row["name"]), int(row["neighbor"])], abs=2e-6)
    clusters, groups = fcluster(linkage(rows, "single", "cosine"), 0.05, "distance"), {}
    for row in table(tmp_path, "duplicates.csv"):
        groups.setdefault(row["group"], []).append(int(row["name"]))
    expected = [np.flatnonzero(clusters == cluster).tolist() for cluster in set(clusters)]
    assert sorted(groups.values()) == sorted(group for group in expected if len(group) > 1) and len(groups) > 3


def test_copies_make_one_group_and_names_stay_text(tmp_path, capsys):
    (tmp_path / "été 1.csv").write_text('Name\n=a\n"b,c"\nd\né\n', encoding="cp1252")
    rows = np.array([[3, 1, 7], [3, 1, 7], [0, 1, 0], [6, 2, 14]], np.float16)
    assert search(tmp_path, rows, "--count", "1", "--duplicates", "1") == 0
    assert [(row["group"], row["name"]) for row in table(tmp_path, "duplicates.csv")] == [
        ("1", name) for name in ("'=a", "b,c", "é")
    ]
    assert search(tmp_path, rows) == 1 and "not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "names", "message"),
    [
        ([[1, 0], [0, 0]], None, "row 1 (1) is zero or not finite"),
        ([[np.inf, 0], [0, 1]], None, "row 0 (0) is zero or not finite"),
        ([1, 2], None, "two rows or more"),
        ([{}, {}], None, "not a whole .npy file"),
        (np.eye(2), "name\na\n", "the 2 rows"),
        (np.eye(2), "Row;Name\n1;a\n0;b\n", "in their order"),
        (np.eye(2), "name\nDoe, Jo\nb\n", "line 2 has 2 cells"),
        (np.eye(2), "row,name\n0,a\n1,\n", "line 3 has no `name`"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, capsys, rows, names, message):
    if names:
        (tmp_path / "été 1.csv").write_text(names)
    assert search(tmp_path, np.array(rows)) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
