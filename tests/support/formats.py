"""Fixtures from real writers, ways to damage them, and writers for larger files."""

import io
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st
from PIL import Image

from tests.support.processes import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
MAGIC = struct.pack("<I", 0xCED7230A)


def expected(folder):
    return json.loads((FIXTURES / folder / "expected.json").read_text())


@st.composite
def damaged(draw, data, hot=()):
    """`data` with a few bytes overwritten, inserted or cut off, often near the `hot` offsets of its headers."""
    data = bytearray(data)
    anywhere = st.integers(0, len(data))
    places = anywhere | st.builds(sum, st.tuples(st.sampled_from([0, *hot]), st.integers(0, 40)))
    for _ in range(draw(st.integers(1, 3))):
        place, new = draw(places), draw(st.binary(min_size=1, max_size=4) | st.just(b"\xff\xff\xff\x7f"))
        end = draw(st.sampled_from([place + len(new)] * 4 + [place, None]))
        data[place:end] = new
    return bytes(data)


def write_pack(path, records):
    """Write (label, image bytes) as a `.rec` with its `.idx`."""
    lines = []
    with open(path, "wb") as file:
        for key, (label, body) in enumerate(records):
            payload = struct.pack("<IfQQ", 0, label, key, 0) + body
            assert MAGIC not in payload
            lines.append(f"{key}\t{file.tell()}\n")
            file.write(MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4))
    path.with_suffix(".idx").write_text("".join(lines))
    return path


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_table(path, count=40, **options):
    """Row i has an image of the value i, and a mask unless 3 divides i."""
    images = [{"bytes": encoded(Image.new("L", (5, 4), i)), "path": f"{i}.png"} for i in range(count)]
    masks = [{"bytes": encoded(Image.new("1", (5, 4), 1))} if i % 3 else None for i in range(count)]
    pq.write_table(pa.table({"image": pa.array(images, CELL), "mask": pa.array(masks, CELL)}), path, **options)
    return path
