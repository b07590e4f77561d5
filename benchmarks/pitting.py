"""Write BSData's images as parquet tables for the detection bundle: pitting.py BSDATA TABLES."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def main(source, target):
    listed = json.loads((source / "annotations.json").read_text())
    target.mkdir(parents=True, exist_ok=True)
    for split in ("train", "validation"):
        columns = {}
        for key in ("image", "mask"):
            paths = [row[key] and source / row[key] for row in listed if row["split"] == split]
            columns[key] = pa.array([path and {"bytes": path.read_bytes(), "path": path.name} for path in paths], CELL)
        pq.write_table(pa.table(columns), target / f"{split}.parquet", compression="none", use_dictionary=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
