import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.datasets import ClassFolders, from_signed, to_signed
from monai_ext.errors import DataError


def save(path, value=0, size=(8, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (value, 0, 255)).save(path, "PNG")


def test_classes_are_in_text_order_and_roots_follow_each_other(tmp_path):
    for name in ("a/0/x.png", "a/1/X.PNG", "a/1/y.png", "a/10/x.png", "a/2/é.png", "b/0/x.png"):
        save(tmp_path / name)
    for stray in ("a/.cache/x.png", "a/1/._y.png", "a/__MACOSX/1/x.png", "a/loose.png"):
        save(tmp_path / stray)
    (tmp_path / "a" / "1" / "Thumbs.db").write_bytes(b"x")
    source = ClassFolders([tmp_path / "a", str(tmp_path / "b")])
    assert source.classes == ["0", "1", "10", "2", "0"] and source.num_classes == 5
    assert [item["label"] for item in source] == [0, 1, 1, 2, 3, 4] and source[4]["name"] == "2/é.png"
    assert source[0]["image"].shape == (3, 6, 8) and source[0]["image"][:, 0, 0].tolist() == [-1, -1, 1]


def test_depth(tmp_path):
    for name in ("ann/2020/a.png", "ann/2021/a.png", "ann b/2020/a.png"):
        save(tmp_path / name)
    assert ClassFolders(tmp_path).labels.tolist() == [0, 1, 2]
    assert ClassFolders(tmp_path, depth=1).labels.tolist() == [0, 0, 1]
    with pytest.raises(DataError, match="no folders with images"):
        ClassFolders(tmp_path / "ann" / "2020")


def test_normalization_has_an_exact_inverse():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(from_signed(to_signed(levels)), levels)
    torch.testing.assert_close(to_signed(levels), (levels / 255 - 0.5) / 0.5)


def test_cut_off_jpegs_need_the_option_and_are_logged(tmp_path, caplog):
    path = tmp_path / "who" / "cut.jpg"
    path.parent.mkdir()
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (96, 96, 3), np.uint8)).save(path)
    whole = ClassFolders(tmp_path)[0]["image"]
    path.write_bytes(path.read_bytes()[:3500])
    with pytest.raises(DataError, match=r"cut.jpg is a cut-off JPEG.*allow_truncated"):
        ClassFolders(tmp_path)[0]
    source = ClassFolders(tmp_path, allow_truncated=True)
    assert torch.equal(source[0]["image"][:, :14], whole[:, :14]) and source[0]["image"][:, -8:].std() == 0
    assert caplog.text.count("cut.jpg") == 1
    path.write_bytes(b"<html>")
    with pytest.raises(DataError, match=r"cut.jpg cannot be read"):
        source[0]
