import contextlib
import hashlib
import pickle
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.data import KeyedLoader
from monai_ext.datasets import RecordIOImages, from_signed, open_identities
from monai_ext.datasets.identity.recordio import walk_records
from monai_ext.datasets.synthetic.drawings import write_signs
from monai_ext.errors import DataError
from tests.support.formats import FIXTURES, damaged, expected, write_pack

PACKS = sorted(path.parent.name for path in (FIXTURES / "recordio").glob("*/train.idx"))
FACTS = expected("recordio/insightface")


@pytest.fixture
def pack(tmp_path):
    return shutil.copytree(FIXTURES / "recordio" / "insightface", tmp_path / "mes données") / "train.rec"


@pytest.mark.parametrize("name", PACKS)
def test_packs_read_as_mxnet_reads_them(name):
    source, facts = RecordIOImages(FIXTURES / "recordio" / name / "train.rec"), expected(f"recordio/{name}")
    assert source.keys.tolist() == facts["image_keys"] and source.labels.tolist() == facts["image_labels"]
    assert source.num_classes == facts.get("property_num_classes", max(facts["image_labels"]) + 1)
    records = {record["key"]: record for record in facts["records"]}
    for index, item in enumerate(source):
        record, image = records[facts["image_keys"][index]], from_signed(item["image"])
        assert hashlib.sha256(source.entry(index)[0].data).hexdigest() == record["body_sha256"]
        assert item["label"] == facts["image_labels"][index] and list(image.shape) == [3, *record["stored_shape"][:2]]
        assert image.float().mean((1, 2)).tolist() == pytest.approx(record["mean_rgb"], abs=0.5)


def test_framing():
    found = [(at, payload.hex()) for at, payload in walk_records(FIXTURES / "recordio" / "raw_no_index" / "data.rec")]
    assert found == [(r["offset"], r["payload_hex"]) for r in expected("recordio/raw_no_index")["records"]]


def test_options_workers_and_a_missing_index(pack):
    plain = RecordIOImages(pack, normalize=False)
    assert torch.equal(
        RecordIOImages(pack, normalize=False, channel_order="BGR")[0]["image"], plain[0]["image"].flip(0)
    )
    assert torch.equal(pickle.loads(pickle.dumps(plain))[-1]["image"], plain[20]["image"])
    flipping = RecordIOImages(pack, flip=True, normalize=False)
    batches = [next(iter(KeyedLoader(flipping, 21, shuffle=False, num_workers=n)))["image"] for n in (0, 2)]
    mirrored = [torch.equal(ours, item["image"].flip(2)) for ours, item in zip(batches[0], plain, strict=True)]
    assert torch.equal(*batches) and 3 < sum(mirrored) < 18
    pack.with_suffix(".idx").unlink()
    assert RecordIOImages(pack.parent).labels.tolist() == FACTS["image_labels"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_and_a_property_file_from_windows(pack, encoding):
    for path in (pack.with_suffix(".idx"), pack.parent / "property"):
        text = path.read_text()
        path.unlink()
        path.with_name(path.name.upper()).write_bytes((text + "\n").replace("\n", "\r\n").encode(encoding))
    assert RecordIOImages(pack).keys.tolist() == FACTS["image_keys"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("train.rec", lambda data: data[:40000], r"train.idx puts record \d+ at byte"),
        ("train.rec", lambda data: data[:-6], r"record \d+ has 26 of its 32 bytes"),
        ("train.rec", lambda data: data[:4] + b"\xff\xff\xff\x1f" + data[8:], "record 1 claims more than the limit"),
        ("train.rec", lambda data: data[:32] + bytes(100) + data[132:], "train.rec, record 1 cannot be read"),
        ("train.idx", lambda data: data.replace(b"\t3880", b"\t18446744073709551615"), "record 2 at byte"),
        ("train.idx", lambda data: data.replace(b"\t3880", b"\t3884"), "record 2: no record starts"),
        ("train.idx", lambda data: data + b"1\t0\n", "record 1 twice"),
        ("train.idx", lambda data: b"#" + data, "train.idx is no index"),
        ("property", lambda data: b"3,112,112", r"record \d+ has the class 3"),
    ],
)
def test_damage_is_named(pack, file, change, message):
    (pack.parent / file).write_bytes(change((pack.parent / file).read_bytes()))
    with pytest.raises(DataError, match=message):
        list(RecordIOImages(pack))


@given(st.data(), st.sampled_from(["train.rec", "train.idx", "property"]))
def test_any_damage_gives_images_or_a_message(pack, data, file):
    shutil.copytree(FIXTURES / "recordio" / "insightface", pack.parent, dirs_exist_ok=True)
    hot = [record["offset"] for record in FACTS["records"]] * (file == "train.rec")
    (pack.parent / file).write_bytes(data.draw(damaged((pack.parent / file).read_bytes(), hot)))
    with contextlib.suppress(DataError):
        source = RecordIOImages(pack)
        assert all(len(item["image"]) == 3 and 0 <= item["label"] < source.num_classes for item in source)
        assert len(source.labels) == len(source)


def test_packs_and_folders_mix(pack, tmp_path):
    signs = write_signs(tmp_path / "signs", 3, 2)
    tiny = write_pack(tmp_path / "b.rec", [(1, path.read_bytes()) for path in sorted(signs.glob("*/00.png"))])
    joined = open_identities([pack, signs, tiny])
    assert joined.num_classes == 11 + 3 + 2 and joined.labels.tolist() == [item["label"] for item in joined]
    assert joined.labels[21:].tolist() == [11, 11, 12, 12, 13, 13, 15, 15, 15]
    assert torch.equal(joined[21]["image"], joined[27]["image"])
