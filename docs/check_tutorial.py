"""Run the tutorial as it is written, in a new environment. This takes some minutes, and installs torch.

    python -m docs.check_tutorial SOURCE FOLDER [--extras]

`FOLDER` is empty, or holds `scans/` and `new_scans/`. SOURCE is a clone, a wheel, or a URL that starts with `git+`.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("tutorial.md")
RESULTS = ("run/report.html", "run/eval/metrics.json", "results/review.html", "exported_predictions/**/*_pred.nii.gz")


def script(source, folder, extras):
    if extras:
        source = f"monai_ext[all] @ {source}" if source.startswith("git+") else f"{source}[all]"
    lines = ["set -euxo pipefail"]
    for kind, code in re.findall(r"```(bash|python)\n(.*?)```", PAGE.read_text(), re.S):
        if kind == "python":
            lines += [] if (folder / "scans").exists() else [f"python -c {shlex.quote(code)}"]
            continue
        if "exported_predictions" in code:  # the conversion that the text asks for
            series = [path.relative_to(folder) for path in (folder / "new_scans").glob("*") if path.is_dir()]
            lines += [shlex.join(["monai-ext", "convert", str(path), f"{path}.nii.gz"]) for path in series]
        lines.append(code.replace("SOURCE", shlex.quote(source)).replace("python -m venv", f"{sys.executable} -m venv"))
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--extras", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["bash", "-c", script(**vars(arguments))], cwd=arguments.folder, check=True)
    if missing := [pattern for pattern in RESULTS if not any(arguments.folder.glob(pattern))]:
        sys.exit(f"The tutorial did not write {missing}.")
    print("The tutorial ran to its end.")


if __name__ == "__main__":
    main()
