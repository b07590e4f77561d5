import contextlib
import hashlib
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_ext.datasets import VerificationPairs, from_signed
from monai_ext.datasets.identity.pair_lists import draw_pairs
from monai_ext.datasets.synthetic.drawings import write_signs
from monai_ext.errors import DataError, MissingExtraError
from tests.support.formats import FIXTURES, damaged, expected

BINS, ARRAYS = expected("pairs_bin"), expected("bcolz")


@pytest.mark.parametrize("name", BINS["files"])
def test_pickles_of_every_python_and_numpy(name):
    pairs = VerificationPairs(FIXTURES / "pairs_bin" / name)
    assert pairs.same.tolist() == BINS["issame"]
    for index, (item, facts) in enumerate(zip(pairs, BINS["images"], strict=True)):
        assert hashlib.sha256(pairs.source(index).data).hexdigest() == facts["sha256"]
        assert from_signed(item["image"]).float().mean((1, 2)).tolist() == pytest.approx(facts["mean_rgb"], abs=0.5)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_nothing_and_takes_no_more_memory_than_it_has_bytes(tmp_path):
    path = tmp_path / "lfw.bin"
    for content, message in (
        (pickle.dumps(([MakesAFolder(tmp_path / "made")], [])), "asks for posix.mkdir"),
        (pickle.dumps(([b"a", b"b"], np.array([None], object))), "neither bytes nor flags"),
        (pickle.dumps(([b"a", b"b", b"c"], [True])), "3 images for 1 pairs"),
        (pickle.dumps(([b"a", b"b"], [2])), "pair 0 has a flag"),
        (b"\x80\x04]r\xff\xff\xff\x7f.", "instruction LONG_BINPUT"),
        (b"\x80\x05\x96\x00\x00\x00\x00\x10\x00\x00\x00.", "is damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"lfw.bin .*{message}|lfw.bin, {message}"):
            VerificationPairs(path)
    assert not (tmp_path / "made").exists()
    path.write_bytes(pickle.dumps(([b"a", b"b"], np.array([True]))))
    with pytest.raises(DataError, match=r"lfw.bin, image 1 cannot be read"):
        VerificationPairs(path)[1]


def assert_pairs_or_a_message(path):
    with contextlib.suppress(DataError):
        pairs = VerificationPairs(path)
        assert [len(item["image"]) for item in pairs] == [3] * 2 * len(pairs.same)


@given(st.data(), st.sampled_from(sorted(BINS["files"])))
def test_any_damage_to_a_pickle(tmp_path, data, name):
    whole = (FIXTURES / "pairs_bin" / name).read_bytes()
    (tmp_path / "a.bin").write_bytes(data.draw(damaged(whole, [40, 80, 120, len(whole) - 40])))
    assert_pairs_or_a_message(tmp_path / "a.bin")


@pytest.mark.parametrize("name", ARRAYS)
def test_bcolz(name, caplog):
    stored, facts = VerificationPairs(FIXTURES / "bcolz" / name, channel_order="bgr"), ARRAYS[name]
    rows = torch.stack([item["image"] for item in stored])
    assert hashlib.sha256(rows.numpy().tobytes()).hexdigest() == facts["sha256_c_order"]
    assert stored.same.tolist() == facts["issame"]
    assert ("last 2 image(s)" in caplog.text) == bool(facts["all_zero_rows"])
    red, _, blue = VerificationPairs(FIXTURES / "bcolz" / name)[0]["image"][:, 1, 1]
    assert red > blue + 0.5


@given(st.data(), st.sampled_from(["a/meta/sizes", "a/meta/storage", "a/data/__0.blp", "a/data/__3.blp", "a_list.npy"]))
def test_any_damage_to_a_bcolz_array(tmp_path, data, file):
    shutil.copytree(FIXTURES / "bcolz" / "small_lz4", tmp_path / "a", dirs_exist_ok=True)
    shutil.copy(FIXTURES / "bcolz" / "small_lz4_list.npy", tmp_path / "a_list.npy")
    (tmp_path / file).write_bytes(data.draw(damaged((tmp_path / file).read_bytes())))
    assert_pairs_or_a_message(tmp_path / "a")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "blosc", None)
    with pytest.raises(MissingExtraError, match="pip install blosc"):
        VerificationPairs(FIXTURES / "bcolz" / "small_lz4")


@pytest.fixture
def signs(tmp_path):
    write_signs(tmp_path, 2, 2)
    (tmp_path / "sign_000").rename(tmp_path / "a é")
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        "a é/00.png\ta é/01.png\t1\na é/00.png\tsign_001/00.png\t0\n".encode(),
        "first;second;same\r\nA É\\00.PNG;a é\\01.png;TRUE;\r\n\r\na é/00.png;sign_001/00.png;FALSE;\r\n".encode(
            "utf-16"
        ),
        '"a é/00.png" "a é/01.png" 1\n"a é/00.png", "sign_001/00.png", -1'.encode("utf-8-sig"),
    ],
)
def test_pair_lists_as_people_save_them(signs, content):
    (signs / "pairs.txt").write_bytes(content)
    pairs = VerificationPairs(signs / "pairs.txt")
    assert pairs.same.tolist() == [True, False]
    assert [item["name"] for item in pairs] == ["a é/00.png", "a é/01.png", "a é/00.png", "sign_001/00.png"]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Doe, J 'n' B.png", "{0}\t{0}\t1"),
        ("Doe, J.png", "{0};{0};1"),
        ("Doe, J;.png", '"{0}","{0}",1'),
        ("Doe, J.png", '"{0}" "{0}" 1'),
        ("Doe,J.png", "{0}  {0} 1"),
    ],
)
def test_separators_within_names(tmp_path, name, line):
    Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "pairs.txt").write_text(line.format(name))
    assert VerificationPairs(tmp_path / "pairs.txt").source(1).name == name


def test_lfws_own_list(tmp_path):
    for name in ("A_B/A_B_0001.jpg", "A_B/A_B_0012.jpg", "C/C_0003.jpg"):
        (tmp_path / "lfw" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "lfw" / name)
    (tmp_path / "pairs.txt").write_text("1\t1\nA_B\t1\t12\nA_B\t12\tC\t3\n")
    pairs = VerificationPairs(tmp_path / "pairs.txt")
    assert pairs.same.tolist() == [True, False] and pairs[3]["name"] == "C/C_0003.jpg"
    (tmp_path / "lfw" / "C" / "C_0003.jpg").unlink()
    with pytest.raises(DataError, match=r"lacks: C/C_0003.jpg"):
        VerificationPairs(tmp_path / "pairs.txt")


@given(damaged(b"sign_001/00.png sign_001/01.png 1\nsign_001/01.png\tsign_001/00.png\t0\n"))
def test_any_damage_to_a_list(signs, content):
    (signs / "pairs.txt").write_bytes(content)
    assert_pairs_or_a_message(signs / "pairs.txt")


@given(st.lists(st.integers(0, 6), max_size=30), st.integers(2, 60), st.integers(0, 9))
def test_drawn_pairs_are_true_distinct_and_balanced(more, count, seed):
    labels = np.array([*more, 3, 3, 4])
    pairs, same = draw_pairs(labels, count, seed)
    assert np.array_equal(labels[pairs[:, 0]] == labels[pairs[:, 1]], same) and same.sum() * 2 == len(same) <= count
    assert len({frozenset(pair) for pair in pairs.tolist() if pair[0] != pair[1]}) == len(pairs)
    assert np.array_equal(draw_pairs(labels, count, seed)[0], pairs)
