"""Where the bundles that come with the package lie."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"  # else a checkout


def bundle_names() -> list[str]:
    return sorted(path.parents[1].name for path in BUNDLES.glob("*/configs/train.json"))
