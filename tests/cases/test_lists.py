"""Datalists and manifests, and the splits that they give."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.leaks import Relations
from monai_ext.cases.manifests import read_list
from monai_ext.cases.splits import given_split, seeded_split
from monai_ext.cases.table import Case, Table
from monai_ext.cases.writing import write_manifest
from monai_ext.cli import main
from monai_ext.errors import DataError, MonaiExtError, SettingError

ROWS = [
    ["image", "image2", "label", "patient", "fold"],
    ["scans/é 1_t1.nii.gz", "scans/é 1_t2.nii.gz", "masks/é 1.nii.gz", "Doe, Jane", "0"],
    ["scans/b_t1.nii.gz", "scans/b_t2.nii.gz", "masks/b.nii.gz", "Doe, Jane", "0"],
    ["scans/c_t1.nii.gz", "scans/c_t2.nii.gz", "masks/c.nii.gz", "Roe", "1"],
]


def table(rows=ROWS, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def manifest(root, text, encoding="utf-8"):
    touch(root, [cell for row in ROWS[1:] for cell in row[:3]])
    (root / "cases.CSV").write_bytes(text.encode(encoding))
    return read_labeled(root / "cases.CSV")


def datalist(root, content, name="list.json"):
    cases = [case for side in content.values() if isinstance(side, list) for case in side if isinstance(case, dict)]
    touch(root, [case[key] for case in cases for key in ("image", "label") if key in case])
    (root / name).write_text(json.dumps(content))
    return read_labeled(root if name == "dataset.json" else root / name)


def case(name, **more):
    return {"image": f"i/{name}.nii", "label": f"l/{name}.nii", **more}


def split_of(layout, fold=None, split_file=None):
    relations = Relations(layout, {})
    split = given_split(layout, split_file, fold) or seeded_split(layout, fold, 0, relations.groups())
    return split._replace(problems=[problem.text for problem in (*split.problems, *relations.leaks(split))])


SAVED_AS = {
    "plain": (table(), "utf-8"),
    "excel, semicolons": (table(delimiter=";"), "cp1252"),
    "excel, unicode text": (table(delimiter="\t"), "utf-16"),
    "marked, all quoted": (table(quoting=csv.QUOTE_ALL), "utf-8-sig"),
    "old mac": (table(lineterminator="\r"), "utf-8"),
    "title and hint": ('sep=;\nImage;;;;\n"Study 7; of Doe";;;;\n;;;;\n' + table(delimiter=";"), "utf-8"),
    "empty rows and columns": (table([["", *row, ""] for row in (ROWS[0], [""] * 5, *ROWS[1:])]) + "\n\n", "utf-8"),
    "other spelling": (table([["Image ", "IMAGE_2", "Mask", "Patient ID", " Fold"], *ROWS[1:]]), "utf-8"),
    "other order": (table([row[::-1] for row in ROWS]), "utf-8"),
    "windows paths": (table().replace("/", "\\").replace("scans", "SCANS"), "utf-8"),
    "decimal folds": (table([ROWS[0], *([*row[:4], f"{row[4]},0"] for row in ROWS[1:])], ";"), "utf-8"),
    "numpy folds": (table([ROWS[0], *([*row[:4], f"{row[4]}.0e+00"] for row in ROWS[1:])]), "utf-8"),
    "two files joined": (table(ROWS[:2]) + table([ROWS[0], *ROWS[2:]]), "utf-8"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_manifest_as_spreadsheets_save_it(tmp_path, form):
    layout = manifest(tmp_path, *SAVED_AS[form])
    files = [[path.relative_to(tmp_path).as_posix() for path in (*c.images, c.label)] for c in layout.labeled]
    assert files == [ROWS[row][:3] for row in (2, 3, 1)] and not layout.problems and not layout.notes
    assert layout.folds == {"é 1": 0, "b": 0, "c": 1}
    assert layout.patients["b"] == layout.patients["é 1"] != layout.patients["c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table(ROWS[1:]), "(?s)no header.*image,label,patient,fold"),
        (table().replace('"', ""), "line 2 has 6 cells"),
        (table().replace("Roe", '"Roe'), "line 4.*quotes"),
        (table().replace("Roe,1", "Roe,1.5"), "line 4: the fold"),
        (table().replace("fold", "split"), "line 2: the split"),
        (table().replace("image2", "Image"), "'image' twice"),
        (table().replace("scans/c_t1.nii.gz", ""), "line 4.*each further channel"),
        (table(ROWS[:1]), "lists no cases"),
    ],
)
def test_what_is_ambiguous_is_refused_by_line_and_names_no_patient(tmp_path, text, message):
    with pytest.raises(DataError, match=message) as error:
        manifest(tmp_path, text)
    assert "cases.CSV" in str(error.value) and "Doe" not in str(error.value) and "Roe" not in str(error.value)


CELLS = st.sampled_from(
    ["image", "label", "fold", "image2", "split", "val", "a.nii", "..", "1", "", '"', "\0", "~x", "/"]
)


@given(st.lists(st.lists(CELLS, max_size=4), max_size=5), st.sampled_from(",;\t"))
def test_any_table_gives_a_result_or_a_clear_error(tmp_path, rows, separator):
    (tmp_path / "a.csv").write_text("\n".join(map(separator.join, rows)))
    try:
        assert all(entry.images for entry in read_list(tmp_path / "a.csv").cases)
    except MonaiExtError as error:
        assert "a.csv" in str(error)


def test_nothing_is_passed_over_without_a_note(tmp_path):
    layout = manifest(tmp_path, table([[*row, "Name" if row is ROWS[0] else "Doe", ""] for row in ROWS]))
    assert [note.text.partition("not used: ")[2] for note in layout.notes] == ["'Name'."]
    content = {"training": [case("a", weight=2)], "holdout": [case("b")], "description": "x", "labels": {}}
    notes = [note.text for note in datalist(tmp_path, content).notes]
    assert len(notes) == 2 and "'holdout'" in notes[0] and "'weight'" in notes[1]


@pytest.mark.parametrize("name", ["dataset.json", "folds.json"])
def test_folds_and_test_lists_are_honored(tmp_path, name):
    training = [case(f"c{n}", fold=n % 3 + 1) for n in range(6)] + [case("always", fold=-1)]
    layout = datalist(tmp_path, {"training": training, "testing": [case("t"), {"image": "u.nii"}, "gone.nii"]}, name)
    assert not layout.problems and layout.test == ["t"]
    assert split_of(layout, 2)[:2] == (["always", "c0", "c2", "c3", "c5"], ["c1", "c4"])
    assert split_of(layout).validation == ["c0", "c3"]
    assert layout.usable == ["always", *(f"c{n}" for n in range(6))]
    with pytest.raises(SettingError, match="has the folds 1, 2, 3"):
        split_of(layout, 0)


def test_the_written_table_keeps_a_lists_folds(tmp_path):
    layout = datalist(tmp_path, {"training": [case("a", fold=0), case("b", fold=1), case("always")]})
    write_manifest(tmp_path / "a.csv", layout, given_split(layout, None, 0))
    assert read_labeled(tmp_path / "a.csv").folds == {"a": 0, "b": 1, "always": -1}


def test_what_overrides_the_folds_says_so(tmp_path):
    content = {"training": [case(f"c{n}", fold=n % 2) for n in range(4)], "validation": [case("v")]}
    layout = datalist(tmp_path, content, "dataset.json")
    assert split_of(layout).validation == ["v"] and "folds" in split_of(layout).notes[0]
    assert split_of(layout, 1)[:2] == (["c0", "c2"], ["c1", "c3"]) and "validation list" in split_of(layout, 1).notes[0]


def test_further_channels_and_a_dataroot(tmp_path):
    touch(tmp_path, [f"data/{name}" for name in ("p/ct.nii", "p/pet.nii", "p/mr.nii", "p/p_seg.nii")])
    entry = {"image10": "p/mr.nii", "image": ["p/ct.nii"], "image2": "p/pet.nii", "label": "p/p_seg.nii"}
    (tmp_path / "a.json").write_text(json.dumps({"dataroot": "data", "training": [entry]}))
    assert [path.stem for path in read_labeled(tmp_path / "a.json").cases[0].images] == ["ct", "pet", "mr"]


def test_cases_with_one_file_name_are_named_by_their_folders(tmp_path):
    content = {"training": [{"image": f"{p}/scan/ct.nii", "label": f"{p}/seg.nii"} for p in ("p1", "p2")]}
    assert datalist(tmp_path, content).names == ["p1", "p2"]
    twice = datalist(tmp_path, {"training": [case("a"), case("a"), case("b")]})
    assert "a twice" in twice.problems[0].text


@given(st.lists(st.integers(0, 9), min_size=2, max_size=30), st.integers(0, 3))
def test_a_seeded_split_keeps_each_patient_on_one_side(owners, seed):
    patients = {f"c{number}": f"p{owner}" for number, owner in enumerate(owners)}
    table = Table(cases=[Case(name, ()) for name in patients])
    splits = [seeded_split(table, number, seed, patients) for number in range(5)]
    assert sorted(name for split in splits for name in split.validation) == sorted(patients)
    for split in splits:
        assert not {patients[name] for name in split.train} & {patients[name] for name in split.validation}


def test_a_patient_on_both_sides_is_named_by_its_cases(tmp_path):
    split = split_of(manifest(tmp_path, table().replace('Jane",0\r\nscans/b', 'Jane",1\r\nscans/b')))
    assert "é 1 (" in split.problems[0] and "b (" in split.problems[0] and "doe" not in split.problems[0].lower()


def test_one_id_for_everybody_is_no_patient(tmp_path):
    layout = datalist(tmp_path, {"training": [case(f"c{n}", patient="anonymous") for n in range(5)]})
    assert len(split_of(layout).validation) == 1 and "one patient id" in layout.notes[0].text


@pytest.mark.parametrize("again", [case("b"), "i/b.nii", case("b", case="other")])
def test_a_test_list_that_repeats_another_lists_case_gets_a_note(tmp_path, again):
    content = {"training": [case("a")], "validation": [case("b")], "test": [again, case("t")]}
    layout = datalist(tmp_path, content, "dataset.json")
    assert split_of(layout)[:2] == (["a"], ["b"]) and layout.test == ["t"] and not layout.problems
    assert [note.case for note in layout.notes] == ["b"]


def test_one_fold_for_all_leaves_the_validation_list_in_force(tmp_path):
    layout = datalist(tmp_path, {"training": [case(name, fold=0) for name in "ab"], "validation": [case("v")]})
    assert split_of(layout, 0)[:2] == (["a", "b"], ["v"])


def test_a_row_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text(",image,label,patient,kind\n0,a.nii,b.nii,Doe,image\n1,c.nii,d.nii,Roe,image")
    listing = read_list(tmp_path / "a.csv")
    assert [entry.name for entry in listing.cases] == ["a", "c"] and "Doe" not in str(listing.notes)


def test_a_split_files_unknown_entry_names_no_patient(tmp_path):
    layout = datalist(tmp_path, {"training": [case("a"), case("b")]})
    (tmp_path / "s.json").write_text(json.dumps({"training": [case("a")], "validation": [case("x", patient="Doe")]}))
    (problem,) = split_of(layout, split_file="s.json").problems
    assert "i/x.nii" in problem and "Doe" not in problem


def test_a_given_name_is_that_of_one_file(tmp_path):
    layout = datalist(tmp_path, {"training": [case("a", case="site/1"), case("b", case="site_1"), case("c", case=0)]})
    assert layout.names == ["0", "site_1_a", "site_1_b"]


@pytest.mark.parametrize("form", ["{case}_{part}.nii", "{part}_{case}.nii", "{part}/{case}.nii"])
def test_files_name_the_channels_and_a_row_in_another_order_is_a_problem(tmp_path, form):
    orders = {"a": ("t1", "flair"), "b": ("flair", "t1"), "c": ("t1", "flair")}
    rows = [[*(form.format(case=n, part=part) for part in parts), f"{n}.nii", n] for n, parts in orders.items()]
    touch(tmp_path, [path for row in rows for path in row[:3]])
    layout = manifest(tmp_path, table([["image", "image2", "label", "case"], *rows]))
    assert layout.channels == ["t1", "flair"] and [problem.case for problem in layout.problems] == ["b"]
    cases = [{"image": row[:2], "label": row[2]} for row in rows]
    for declared, bad in ((["x", "y"], ["b"]), (["FLAIR", "T1"], ["a", "c"])):
        (tmp_path / "a.json").write_text(json.dumps({"training": cases, "modality": declared}))
        layout = read_labeled(tmp_path / "a.json")
        assert layout.channels == declared and [problem.case for problem in layout.problems] == bad


def test_patients_match_by_value_and_odd_rows_are_named(tmp_path):
    touch(tmp_path, [f"{name}.nii" for name in "abcdwxyz"])
    rows = "image,label,patient\na.nii,w.nii,007\nb.nii,x.nii,7.0\nc.nii,y.nii,70\nd.nii,y.nii,\nD:\\e.nii,z.nii,7"
    layout = manifest(tmp_path, rows)
    assert layout.patients["a"] == layout.patients["b"] != layout.patients["c"]
    assert "no patient for d" in split_of(layout).problems[0] and "also the label of c" in layout.notes[0].text
    assert layout.problems[0].text.startswith("D:/e.nii is a path on a Windows drive")


@pytest.mark.parametrize("other", ["1 001", "1.001E+03", '"1,001E+03"', "NaN", "NA", "#N/A", "#DIV/0!", "-"])
def test_a_patient_in_another_notation_matches_and_a_placeholder_is_none(tmp_path, other):
    touch(tmp_path, [f"{name}.nii" for name in "abcxyz"])
    layout = manifest(tmp_path, f"image,label,patient\na.nii,x.nii,1001\nb.nii,y.nii,{other}\nc.nii,z.nii,2")
    if "001" in other:
        assert layout.patients["a"] == layout.patients["b"] and not layout.notes
    else:
        assert "b" not in layout.patients and "no patient for b" in split_of(layout).problems[0]


def test_a_fold_that_contradicts_the_split_is_refused(tmp_path):
    with pytest.raises(DataError, match="line 2: the fold says test, and the split train"):
        manifest(tmp_path, "image,label,fold,split\na.nii,x.nii,test,train")


def test_check_tells_of_a_test_patient_who_validates_and_of_unlabeled_tests(phantoms, capsys):
    names = sorted(path.name for path in (phantoms / "images").iterdir())
    sides = ["1,train", "2,train", "3,train", "4,val", "4,test"]
    rows = [f"images/{name},labels/{name},{side}" for name, side in zip(names, sides, strict=False)]
    (phantoms / "cases.csv").write_text("\n".join(["image,label,patient,split", *rows, f"images/{names[5]},,5,test"]))
    assert main(["check", str(phantoms / "cases.csv")]) == 1
    printed = capsys.readouterr().out
    assert "phantom_003 (validation) with phantom_004 (test)" in printed and "1 test; 1 test without labels" in printed


def test_an_empty_channel_is_a_problem_of_its_case(tmp_path):
    layout = manifest(tmp_path, table().replace("scans/c_t2.nii.gz", ""))
    (problem,) = layout.problems
    assert problem.case and "line 4 has no path under image2" in problem.text and len(layout.labeled) == 2
