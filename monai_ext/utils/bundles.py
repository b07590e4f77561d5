"""Finding a bundle: one that comes with the package, or a user's own."""

from pathlib import Path

from monai_ext.errors import SettingError

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"  # else a checkout


def bundle_names() -> list[str]:
    return sorted(path.parents[1].name for path in BUNDLES.glob("*/configs/train.json"))


def find_bundle(given: object, task: str) -> Path:
    """The folder of the bundle that the user has `given`, by its name or folder; else the installed one for the `task`.

    The task may come from somebody else's run, so it never stands for a folder.
    """
    if given is None:
        if task not in bundle_names():
            raise SettingError(
                f"No installed bundle has the task {task!r}. Give a bundle that you trust with --bundle."
            )
        return BUNDLES / task
    folder = Path(str(given)).expanduser()
    if (folder / "configs").is_dir():
        return folder.absolute()
    if given not in bundle_names():
        raise SettingError(f"{given} is neither a bundle's folder nor one of {', '.join(bundle_names())}.")
    return BUNDLES / folder
