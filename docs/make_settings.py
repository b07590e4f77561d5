"""Write the tables of settings in the bundles' manuals from the tasks' declarations: `python -m docs.make_settings`."""

import json
import re
from pathlib import Path

from monai_ext.workflow import schema

BUNDLES = Path(__file__).parents[1] / "bundles"
HEADER = "| Setting | Default | Meaning | Used in |\n|---|---|---|---|\n"


def row(setting):
    default = "" if setting.default is None else f"`{json.dumps(setting.default).strip(chr(34))}`"
    modes = "all" if setting.modes == schema.ALWAYS else ", ".join(setting.modes) or "an overlay"
    return f"| `{setting.name}` | {default} | {setting.help} | {modes} |\n"


def pages():
    """Each manual's path, and its text with the table as it should be."""
    declared = {BUNDLES / "common.md": schema.COMMON}
    for config in sorted(BUNDLES.glob("*/configs/train.json")):
        task = schema.find_task(json.loads(config.read_text())["runtime"]["task"])
        declared[config.parents[1] / "docs" / "README.md"] = task.settings
    for path, settings in declared.items():
        table = HEADER + "".join(map(row, settings))
        text = path.read_text(encoding="utf-8")
        yield path, re.sub(r"\| Setting \| Default \|.*\n(\|.*\n)+", lambda _, table=table: table, text)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
