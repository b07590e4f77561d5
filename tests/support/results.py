"""Calling `monai-ext` in process, and reading what it writes."""

import csv
import json

from monai_ext.cli import main


def command(*words):
    return main(list(map(str, words)))


def record(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(path.read_text(), parse_constant=refuse)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))
