"""Write BSData's images as parquet tables for the detection bundle."""

import argparse
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def main(source, target, test):
    listed = json.loads((source / "annotations.json").read_text())
    target.mkdir(parents=True, exist_ok=True)
    if test:
        held_out = sorted({row["position"] for row in listed if row["split"] == "train"})[1::4]
        for row in listed:
            own = "validation" if row["position"] in held_out else "train"
            row["split"] = "test" if row["split"] == "validation" else own
    for split in {row["split"] for row in listed}:
        columns = {}
        for key in ("image", "mask"):
            paths = [row[key] and source / row[key] for row in listed if row["split"] == split]
            columns[key] = pa.array([path and {"bytes": path.read_bytes(), "path": path.name} for path in paths], CELL)
        pq.write_table(pa.table(columns), target / f"{split}.parquet", compression="none", use_dictionary=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--test", action="store_true", help="validate on three training positions, and test on its own")
    main(**vars(parser.parse_args()))
