import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.cases.layouts.labeled import read_labeled
from monai_ext.cases.splits import given_split, read_split, seeded_split
from monai_ext.cases.table import Case, Table
from monai_ext.errors import DataError, MonaiExtError

NAMES = ["a_1", "b", "c.v2", "é"]


def build(root, files, description=None, encoding="utf-8"):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    if description is not None:
        text = json.dumps(description, ensure_ascii=False, indent=1).replace("\n", "\r\n")
        (root / "dataset.json").write_bytes(text.encode(encoding))
    return read_labeled(root)


def listing(layout):
    assert not layout.problems
    return {case.name: [path.name for path in (*case.images, case.label)] for case in layout.labeled}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_decathlon_as_windows_and_macos_leave_it(tmp_path, encoding):
    files = ["imagesTr/é_0001.NII.GZ", "imagesTr/._é_0001.NII.GZ", "LabelsTr/é_0001.nii.gz"]
    description = {
        "labels": {"0": "background", "5": "côte"},
        "modality": {"1": "ADC", "0": "T2"},
        "training": [{"image": ".\\imagesTr\\é_0001.nii.gz", "label": "./labelsTr/é_0001.nii.gz"}],
    }
    layout = build(tmp_path, files, description, encoding)
    assert listing(layout) == {"é_0001": ["é_0001.NII.GZ", "é_0001.nii.gz"]}
    assert layout.labels.as_dict() == {"background": 0, "côte": 5} and layout.channels == ["T2", "ADC"]


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"training": [{"image": "./imagesTr/p_0007.nii.gz", "label": "./labelsTr/p_0007.nii.gz"}]},
        {
            "dataset": {
                "p_0007": {
                    "images": ["$IMAGES/p_0007_0000.nii.gz", "imagesTr/p_0007_0001.nii.gz"],
                    "label": "labelsTr/p_0007.nii.gz",
                }
            }
        },
    ],
)
def test_nnunet_channels_and_ignore_label(tmp_path, monkeypatch, extra):
    monkeypatch.setenv("IMAGES", str(tmp_path / "imagesTr"))
    files = ["imagesTr/p_0007_0000.nii.gz", "imagesTr/p_0007_0001.nii.gz", "labelsTr/p_0007.nii.gz"]
    layout = build(tmp_path, files, {"labels": {"background": 0, "gland": "1", "ignore": 2}, **extra})
    assert listing(layout) == {"p_0007": [name.split("/")[1] for name in files]}
    assert layout.ignore_label == 2 and layout.labels.names == ("background", "gland")


def test_plain_folders_match_by_name(tmp_path):
    files = ["images/A.hdr", "images/A.img", "labels/a.nii.gz", "labels/._a.nii.gz", "images/Thumbs.db"]
    assert listing(build(tmp_path, files)) == {"A": ["A.hdr", "a.nii.gz"]}


@pytest.mark.parametrize(
    ("files", "description", "message"),
    [
        ([], {"labels": {"background": 0, "core": 2, "whole": [1, 2]}}, "need a .regions_class_order"),
        ([], {"labels": {"core": 2, "whole": [1, 2]}, "regions_class_order": [2, 1]}, "value 2 would be written as 1"),
        ([], {"labels": {"whole": [1, 2], "core": 2}, "regions_class_order": [2, 1]}, "value 1 would be written as 2"),
        ([], {"file_ending": ".npy"}, "Only NIfTI"),
        (["images/a.npy", "labels/a.npy"], None, "a.npy.*Only NIfTI"),
        (["images/a.nii"], None, "labels is missing"),
        (["a.nii"], None, "(?s)holds a.nii.*1 volume.*image,label,patient,fold"),
        ([], {"training": [{"label": "a.nii"}]}, '"image" and "label"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, files, description, message):
    with pytest.raises(DataError, match=message):
        build(tmp_path, files, description)


WORDS = st.sampled_from(
    [
        "labels",
        "training",
        "validation",
        "dataset",
        "modality",
        "image",
        "images",
        "label",
        "ignore",
        "0",
        "1",
        "a.nii",
        "train",
        "val",
        "b",
        "",
        "file_ending",
    ]
)
JSON = st.recursive(
    WORDS | st.integers(-1, 3) | st.none() | st.booleans(),
    lambda s: st.lists(s, max_size=3) | st.dictionaries(WORDS, s),
)


@given(st.dictionaries(WORDS, JSON) | JSON)
def test_any_json_gives_a_result_or_a_clear_error(tmp_path, content):
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    for read in (lambda: read_labeled(tmp_path), lambda: read_split(tmp_path / "dataset.json", 0, NAMES)):
        try:
            read()
        except MonaiExtError as error:
            assert str(tmp_path) in str(error)


def test_split_names_may_be_paths(tmp_path):
    folds = [
        {"train": [], "val": []},
        {"Train": ["x\\A_1_0000.NII.GZ", {"image": "c.v2.nii"}], "validation": ["e\u0301"]},
    ]
    (tmp_path / "splits_final.json").write_text(json.dumps(folds), encoding="utf-16")
    split = given_split(Table(tmp_path, [Case(name, ()) for name in NAMES]), None, 1)
    assert (split.train, split.validation, split.problems) == (["a_1", "c.v2"], ["é"], [])


def test_seeded_folds_cover_each_case_once():
    names = [f"c{i}" for i in range(23)]
    table = Table(cases=[Case(name, ()) for name in names])
    assert sorted(n for number in range(5) for n in seeded_split(table, number, 0).validation) == sorted(names)
    assert seeded_split(table, 0, 0).validation != seeded_split(table, 0, 1).validation
