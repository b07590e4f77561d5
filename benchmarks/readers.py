"""Shuffled reading of parquet tables beside `datasets`, and of RecordIO files beside decoding alone."""

import io
import json
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from scipy import ndimage
from timing import describe_machine, extra_memory, interleaved

from monai_ext.data import KeyedLoader
from monai_ext.datasets import ParquetImages, RecordIOImages

ROWS, GROUP_ROWS = 12_000, 3_000  # of about 35 kB, which makes row groups of 100 MB
RECORDS, READS = 20_000, 500
CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
PLAIN = {"compression": "none", "use_dictionary": False}  # as `datasets` writes images


def jpegs(side, count=64):
    for number in range(count):
        pixels = ndimage.gaussian_filter(np.random.RandomState(number).randn(side, side, 3), (1.5, 1.5, 0)) * 250 + 128
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def write_table(folder, rows, **options):
    folder.mkdir()
    images, features = list(jpegs(256)), {"info": {"features": {"image": {"_type": "Image"}}}}
    schema = pa.schema([("image", CELL)], {"huggingface": json.dumps(features)})
    with pq.ParquetWriter(folder / "train.parquet", schema, **options) as writer:
        for first in range(0, rows, GROUP_ROWS):
            cells = [{"bytes": images[i % 64] + b"%d" % i} for i in range(first, first + GROUP_ROWS)]
            writer.write_table(pa.table({"image": pa.array(cells, CELL)}, schema))
    return folder


def write_recordio(path, records, images):
    with open(path, "wb") as file, open(path.with_suffix(".idx"), "w") as index:
        offset = 0
        for key in range(records):
            payload = struct.pack("<IfQQ", 0, key // 50, key, 0) + images[key % len(images)]
            index.write(f"{key}\t{offset}\n")
            offset += file.write(struct.pack("<II", 0xCED7230A, len(payload)) + payload + bytes(-len(payload) % 4))
    (path.parent / "property").write_text(f"{records // 50 + 1},112,112")
    return path


def reader(source, order):
    """Reads the next items of an order at each call."""
    order = iter(order)
    return lambda: [source(next(order)) and None for _ in range(READS)]


def keyed_order(source):
    loader = KeyedLoader(source, len(source))
    return loader.share(0).indices + loader.share(1).indices


def as_tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1).contiguous() / 255


def parquet(root):
    import datasets

    datasets.disable_progress_bars()
    plain, snappy = write_table(root / "plain", ROWS, **PLAIN), write_table(root / "snappy", 2 * ROWS)
    theirs = datasets.Dataset.from_parquet(str(plain / "train.parquet"), cache_dir=str(root / "copy"))
    ours, compressed = (ParquetImages(folder, mask_column=None) for folder in (plain, snappy))
    order = np.random.RandomState(0).permutation(ROWS).tolist() * 2
    times = interleaved(
        {
            "datasets": reader(lambda row: {"image": as_tensor(theirs[row]["image"])}, order),
            "datasets, stopping at Pillow's image": reader(theirs.__getitem__, order),
            "ours": reader(ours.__getitem__, order),
            "ours, compressed groups": reader(compressed.__getitem__, keyed_order(compressed)),
        },
        ROWS // READS + 8,
        average=np.mean,
    )
    for name, seconds in times.items():
        print(
            f"parquet, {name}: {READS / seconds:,.0f} rows/s, {times['datasets'] / seconds:.2f}x the speed of datasets"
        )
    print(f"datasets' copy: {sum(file.stat().st_size for file in (root / 'copy').rglob('*.arrow')) >> 20} MB")


def recordio(root):
    images = list(jpegs(112))
    records = RecordIOImages(write_recordio(root / "train.rec", RECORDS, images))
    order = np.random.RandomState(0).permutation(RECORDS).tolist()
    decode = reader(lambda key: np.asarray(Image.open(io.BytesIO(images[key % 64])).convert("RGB")).size, order)
    as_bytes = RecordIOImages(records.path, normalize=False)
    ours = {"ours, uint8": reader(as_bytes.__getitem__, order), "ours, -1..1": reader(records.__getitem__, order)}
    times = interleaved({"decoding alone": decode, **ours}, RECORDS // READS - 1)
    for name, seconds in times.items():
        print(f"RecordIO, {name}: {seconds / READS * 1e6:.0f} us, {seconds / times['decoding alone']:.2f}x the time")
    write_recordio(root / "train.rec", 17_000_000, [bytes(100)])  # opening decodes nothing
    start = time.perf_counter()
    megabytes = extra_memory(lambda: RecordIOImages(root / "train.rec").num_classes)
    print(f"Opening 17 million records: {time.perf_counter() - start:.1f} s, {megabytes:.0f} MB at the peak")


def memory_of(path):
    def read():
        source = RecordIOImages(path) if path.suffix else ParquetImages(path, mask_column=None)
        for row in KeyedLoader(source, len(source)).share(0).indices[:: max(1, len(source) // 2000)]:
            source[row]

    print(f"{extra_memory(read):.0f} MB")


def memory(root):
    for rows in (ROWS, 10 * ROWS):
        for kind in ("plain", "snappy", "recordio"):
            with tempfile.TemporaryDirectory(dir=root) as name:
                if kind == "recordio":
                    path = write_recordio(Path(name, "train.rec"), rows, list(jpegs(112)))
                else:
                    path = write_table(Path(name, kind), rows, **(PLAIN if kind == "plain" else {}))
                print(f"Memory to read across {rows:,} rows, {kind}: ", end="", flush=True)
                subprocess.run([sys.executable, __file__, path], check=True)


def main():
    torch.set_num_threads(1)
    if len(sys.argv) > 1 and Path(sys.argv[1]).exists():
        return memory_of(Path(sys.argv[1]))
    describe_machine()
    for part in (parquet, recordio, memory):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
