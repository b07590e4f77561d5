import contextlib
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import Dataset
from PIL import Image

from monai_ext.data import KeyedLoader
from monai_ext.datasets import MaskFolders, ParquetImages, split_indices
from monai_ext.datasets.masks import read_mask
from monai_ext.datasets.parquet import cells as parquet_cells
from monai_ext.datasets.parquet import tables as parquet
from monai_ext.datasets.parquet.split_files import configurations, find_splits
from monai_ext.errors import DataError, MissingExtraError, SettingError
from monai_ext.io.raster import Encoded
from tests.support.formats import CELL, FIXTURES, damaged, encoded, expected, write_table

PLAIN = {"compression": "none", "use_dictionary": False}


@pytest.mark.parametrize("split", ["train", "validation", "test"])
@pytest.mark.parametrize("name", ["embedded", "path_only"])
def test_rows_read_as_datasets_reads_them(name, split):
    rows = ParquetImages(FIXTURES / "parquet" / name / ("tables" if name == "path_only" else ""), split)
    for item, facts in zip(rows, expected(f"parquet/{name}")["rows"][split], strict=True):
        image, mask = facts["image"], facts["mask"]
        assert item["name"] == facts["path"] and item["label"] == (mask is not None)
        assert list(item["image"].shape) == [3, *image["hw"]] and list(item["mask"].shape) == [1, *image["hw"]]
        means = image.get("mean_rgb") or [image["mean_raw"][0] / 257] * 3
        assert (item["image"].mean((1, 2)) * 255).tolist() == pytest.approx(means, abs=0.5)
        marked, nonzero = int(item["mask"].sum()), mask["nonzero_pixels"] if mask else 0
        assert item["mask"].max() <= 1 and (marked == nonzero or (nonzero in (576, 360) and 0 < marked < nonzero))


@pytest.mark.parametrize("name", ["embedded", "path_only"])
def test_split_indices_match_datasets(name):
    facts = expected(f"parquet/{name}")
    for case in facts["train_test_split"]:
        ours = split_indices(facts["counts"][case["split"]], case["test_size"], case["seed"])
        assert ours == (case["train"], case["test"])


def test_split_sizes():
    assert split_indices(10, 1.0, 42) == ([], [5, 6, 0, 7, 3, 2, 4, 9, 1, 8])
    assert split_indices(10, 1, 42)[1] == [5] and len(split_indices(100, 0.07, 0)[1]) == 8
    for size in (0, 11, 1.5, -0.1, "5", True):
        with pytest.raises(SettingError, match="held-out size"):
            split_indices(10, size, 0)


def test_columns(monkeypatch):
    folder, facts = FIXTURES / "parquet" / "embedded", expected("parquet/embedded")["rows"]
    assert ParquetImages(folder, "val", label_column="label").labels.tolist() == [
        r["label"] for r in facts["validation"]
    ]
    assert not ParquetImages(folder, mask_column=None)[0]["mask"].any()
    for options, message in (
        ({"mask_column": "seg"}, r"train-00000-of-00002.parquet has no column 'seg'; it has path, image, mask, label"),
        ({"image_column": "label"}, "holds int64, and not images"),
        ({"split": "extra"}, "it has the splits"),
    ):
        with pytest.raises(DataError, match=message):
            ParquetImages(folder, **options)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtraError, match="pip install pyarrow"):
        ParquetImages(folder)


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        ("data/val-00000-of-00001 train", {"validation": "data/val-00000-of-00001"}),
        ("train/b test_set/train", {"train": "train/b", "test": "test_set/train"}),
        ("train2 train10 val dev .train pretrain", {"train": "train10 train2", "validation": "dev val"}),
        ("Train b", {"train": "Train"}),
        ("b a", {"train": "a b"}),
    ],
)
def test_which_files_form_which_split(tmp_path, files, splits):
    for name in files.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.parquet").touch()
    assert find_splits(tmp_path) == {k: [tmp_path / f"{n}.parquet" for n in v.split()] for k, v in splits.items()}


def test_paths_from_another_computer_and_urls(tmp_path):
    paths = [
        "C:\\Users\\x\\raw\\train\\fake\\00.png",
        "/home/x/raw/train/real/03.png",
        "https://example.org/a.png",
        None,
    ]
    pq.write_table(pa.table({"image": pa.array([{"path": p} for p in paths], CELL)}), tmp_path / "a.parquet")
    rows = ParquetImages(tmp_path, mask_column=None, picture_root=FIXTURES / "parquet" / "path_only")
    assert rows[0]["image"].shape == (3, 30, 26) and rows[1]["image"].ndim == 3
    for source, row, message in (
        (rows, 2, r"a.parquet, row 2, image is the URL .* nothing is fetched"),
        (rows, 3, "row 3, image holds neither"),
        (ParquetImages(tmp_path, mask_column=None), 1, "Set picture_root"),
    ):
        with pytest.raises(DataError, match=message):
            source[row]


@pytest.mark.parametrize(
    ("options", "is_direct"),
    [
        (PLAIN, True),
        ({**PLAIN, "data_page_version": "2.0", "data_page_size": 200, "write_batch_size": 2}, True),
        ({**PLAIN, "data_page_size": 200, "write_batch_size": 3, "write_page_checksum": True}, True),
        ({**PLAIN, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}}, False),
        ({"compression": "zstd"}, False),
    ],
)
def test_every_encoding_gives_the_same_rows(tmp_path, monkeypatch, options, is_direct):
    monkeypatch.setattr(parquet_cells, "BLOCK_BYTES", 300)
    rows = ParquetImages(write_table(tmp_path / "a.parquet", row_group_size=17, **options))
    if is_direct:
        monkeypatch.setattr(pq, "ParquetFile", None)
    for index in np.random.RandomState(0).permutation(40).tolist():
        item = rows[index]
        assert round(item["image"].mean().item() * 255) == index and item["name"] == f"{index}.png"
        assert item["mask"].sum() == 20 * item["label"] == 20 * bool(index % 3)


def test_compressed_groups_are_read_once_a_pass_in_a_keyed_order(tmp_path, monkeypatch):
    path, reads, decompress = (
        write_table(tmp_path / "a.parquet", 200, row_group_size=10),
        [],
        parquet_cells.ImageColumn._decompress,
    )
    monkeypatch.setattr(parquet_cells.ImageColumn, "_decompress", lambda *args: reads.append(1) or decompress(*args))
    monkeypatch.setattr(parquet, "_MIXED_MB", 4000 / 2**20)
    monkeypatch.setattr(parquet, "_CACHE_MB", 14000 / 2**20)
    loader = KeyedLoader(Dataset(ParquetImages(path)), 10)
    batches = [batch["name"] for batch in loader]
    assert sorted(name for batch in batches for name in batch) == sorted(f"{i}.png" for i in range(200))
    assert len(reads) == 2 * 20 and len({int(name[:-4]) // 10 for name in batches[0]}) > 1
    assert KeyedLoader(ParquetImages(path), 10).batch_at(13)["name"] == batches[13] != loader.batch_at(33)["name"]


@given(st.data(), st.booleans())
def test_any_damage_gives_rows_or_a_message(tmp_path, data, is_plain):
    path = write_table(tmp_path / "a.parquet", 6, **(PLAIN if is_plain else {}))
    group = pq.ParquetFile(path).metadata.row_group(0)
    path.write_bytes(data.draw(damaged(path.read_bytes(), [group.column(i).data_page_offset for i in range(4)])))
    with contextlib.suppress(DataError):
        assert all(item["image"].shape[1:] == item["mask"].shape[1:] for item in ParquetImages(path))


def test_masks_of_every_kind_agree():
    truth = np.zeros((32, 32), np.uint8)
    truth[8:24, 8:16] = 1
    dark, reversed_gray = Image.fromarray(truth).convert("P"), Image.fromarray(1 - truth).convert("P")
    dark.putpalette([0, 0, 255, 9, 0, 0])
    reversed_gray.putpalette([255, 255, 255, 0, 0, 0])
    classes = Image.fromarray(truth * np.where(np.arange(32) < 12, 80, 240).astype(np.uint8))
    images = [Image.fromarray(x) for x in (truth, truth * 255, truth > 0, truth.astype(np.uint16) * 65535)]
    files = [*map(encoded, [*images, dark, reversed_gray, classes]), encoded(images[1], "JPEG", quality=60)]
    alpha = Image.fromarray(np.dstack([np.zeros((32, 32, 3), np.uint8), truth * 255]))
    for data in [*files, encoded(alpha), encoded(Image.frombytes("P", (32, 32), truth.tobytes()), "TIFF")]:
        assert np.array_equal(read_mask(Encoded(data, "mask"))[0], truth)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("mark", [(255, 0, 0, 255), (255, 0, 0, 128), (0, 0, 0, 255)])
def test_the_color_under_a_transparent_ground_is_no_mark(mode, mark):
    pixels = np.full((16, 16, 4), (255, 255, 255, 0), np.uint8)
    pixels[4:8, 4:12] = mark
    data = encoded(Image.fromarray(pixels).convert(mode))
    assert np.array_equal(read_mask(Encoded(data, "mask"))[0], pixels[..., 3] > 0)


def test_folders_match_masks_by_stem(tmp_path):
    raw = FIXTURES / "parquet" / "path_only" / "raw" / "train"
    for ours, theirs in zip(MaskFolders(raw), ParquetImages(raw.parents[1] / "tables"), strict=True):
        assert (
            all(torch.equal(ours[key], theirs[key]) for key in ("image", "mask")) and ours["label"] == theirs["label"]
        )
    for source, target in (("fake", "Images"), ("real", "Images"), ("masks", "masks")):
        shutil.copytree(raw / source, tmp_path / target, dirs_exist_ok=True)
    (tmp_path / "masks" / "01.png").rename(tmp_path / "masks" / "01_mask.PNG")
    assert MaskFolders(tmp_path).labels.tolist() == [1, 1, 1, 0, 0, 0]
    (tmp_path / "masks" / "00.png").rename(tmp_path / "masks" / "03.png")
    with pytest.raises(DataError, match=r"03.png is \(30, 26\), but its image"):
        MaskFolders(tmp_path)[3]
    (tmp_path / "Images" / "03.png").unlink()
    with pytest.raises(DataError, match=r"03.png must be the only mask"):
        MaskFolders(tmp_path)


def test_signed_images_are_scaled_and_class_names_name_no_row(tmp_path):
    cell = {"bytes": encoded(Image.fromarray(np.array([[-1000, 0, 3000]], np.int32)), "TIFF")}
    pq.write_table(
        pa.table({"image": pa.array([cell] * 4, CELL), "name": ["dog"] * 4, "id": [b"\xff"] * 4}),
        tmp_path / "a.parquet",
    )
    item = ParquetImages(tmp_path, mask_column=None)[2]
    assert item["image"][0].tolist() == [[0, 0.25, 1]] and item["name"] == "train_000002"


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("en/train-0 de/train-0", "de en"),
        ("data/en/train/0 data/de/train/0", "data/de data/en"),
        ("train/year=1/0 train/year=2/0 train_more/0", "."),
        ("data/train-0 data/train-1", "data"),
    ],
)
def test_which_folders_are_configurations(tmp_path, files, found):
    assert configurations(tmp_path, [tmp_path / f"{name}.parquet" for name in files.split()]) == found.split()
