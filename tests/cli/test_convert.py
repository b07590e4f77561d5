import pytest
import torch

from monai_ext.cli import main
from monai_ext.datasets import ClassFolders, RecordIOImages, VerificationPairs
from monai_ext.datasets.synthetic.drawings import write_signs
from tests.support.formats import FIXTURES


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def test_a_pack_becomes_folders_with_the_same_bytes_and_classes(tmp_path, capsys):
    pack = RecordIOImages(FIXTURES / "recordio" / "insightface")
    assert convert(pack.path, tmp_path / "out") == 0
    folders = ClassFolders(tmp_path / "out")
    assert folders.labels.tolist() == pack.labels.tolist() and folders.name(7) == "02/08.png"
    assert all(folders.entry(i)[0].read_bytes() == pack.entry(i)[0].data for i in range(len(pack)))
    assert convert(pack.path, tmp_path / "out") == 1 and "not an empty folder" in capsys.readouterr().err


def test_a_failed_conversion_leaves_nothing(tmp_path):
    data = (FIXTURES / "recordio" / "insightface" / "train.rec").read_bytes()
    (tmp_path / "a.rec").write_bytes(data[:7784] + bytes(20) + data[7804:])
    assert convert(tmp_path / "a.rec", tmp_path / "out") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.rec"]


@pytest.mark.parametrize("source", ["pairs_bin/py2_p2_ndarray.bin", "bcolz/small_lz4"])
def test_pairs_become_images_and_a_list(tmp_path, source):
    assert convert(FIXTURES / source, tmp_path) == 0
    ours, theirs = VerificationPairs(tmp_path / "pairs.txt"), VerificationPairs(FIXTURES / source)
    assert ours.same.tolist() == theirs.same.tolist()
    torch.testing.assert_close([item["image"] for item in ours], [item["image"] for item in theirs])


def test_folders_become_a_seeded_list(tmp_path):
    signs = write_signs(tmp_path / "my signs", 6, 4)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert convert(signs, tmp_path / "lists" / name, "--pairs", 40, "--seed", seed) == 0
    a, b, c = ((tmp_path / "lists" / name).read_text() for name in "abc")
    pairs = VerificationPairs(tmp_path / "lists" / "a")
    owners = [item["name"].split("/")[0] for item in pairs]
    assert a == b != c and [x == y for x, y in zip(owners[::2], owners[1::2], strict=True)] == [True, False] * 20
    assert convert(signs, tmp_path / "lists" / "a") == 1
