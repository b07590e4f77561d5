import codecs
import csv
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.errors import DataError, WriteError
from monai_ext.utils import files
from monai_ext.utils.paths import locate


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_json_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"côte": 1\r\n}'.encode(encoding))
    assert files.read_json(tmp_path / "a.json") == {"côte": 1}


@pytest.mark.parametrize("text", ["", "José\r\n", "5°/0.png\t€/1.png\t1\n", '<?xml encoding="koi8-r"?>é'])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF8, "cp1252"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
def test_short_texts_as_excel_and_notepad_save_them(tmp_path, text, mark, encoding):
    (tmp_path / "a.txt").write_bytes(mark + text.encode(encoding))
    assert files.read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    "raw", [b"a\x81", *("José,1".encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le"))]
)
def test_text_in_another_encoding_is_refused_with_the_fix(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw)
    with pytest.raises(DataError, match=r"a\.txt is not text in .* byte-order mark\. Save it as UTF-8"):
        files.read_text(tmp_path / "a.txt")


@pytest.mark.parametrize(("text", "message"), [('{"a": 1,}', "line 1"), ('{"a": 1, "a": 2}', "'a'"), ("", "not valid")])
def test_bad_json_names_file_and_place(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=f"a.json.*{message}"):
        files.read_json(tmp_path / "a.json")


@given(st.binary(max_size=40))
def test_any_bytes_give_json_or_a_clear_error(tmp_path, raw):
    (tmp_path / "a.json").write_bytes(raw)
    try:
        files.read_json(tmp_path / "a.json")
    except DataError as error:
        assert "a.json" in str(error)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(tmp_path / "a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_broken_link_is_named_as_the_cause(tmp_path):
    (tmp_path / "scratch").symlink_to("purged")
    with pytest.raises(WriteError, match="scratch is a link to nothing"):
        files.write_text(tmp_path / "scratch" / "run" / "a", "")


def test_outputs_are_strict_and_text_stays_text(tmp_path):
    files.write_json(tmp_path / "a.json", {"x": math.nan, "y": [math.inf]})
    assert json.loads((tmp_path / "a.json").read_text()) == {"x": None, "y": [None]}
    files.write_csv(tmp_path / "a.csv", [{"case": "=1+1", "x": -1.5}, {"case": 'a,"b"\nc', "x": math.nan}])
    with open(tmp_path / "a.csv", newline="") as file:
        assert list(csv.reader(file)) == [["case", "x"], ["'=1+1", "-1.5"], ['a,"b"\nc', ""]]


def test_locate_ignores_slashes_case_and_accent_form(tmp_path):
    files.write_text(tmp_path / "Images" / "cafe\u0301.NII", "")
    assert locate(tmp_path, ".\\images\\Caf\u00e9.nii").exists()
    assert not locate(tmp_path, "images/other.nii").exists()
