import ast
import configparser

from tests.support.processes import ROOT

PACKAGE = ROOT / "monai_ext"
PARTS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
TASKS = {path.parent.name for path in PACKAGE.glob("tasks/*/__init__.py")}
NEVER = {"torchvision", "mxnet", "bcolz", "datasets", "lightning", "pyarrow", "blosc"}  # the extras load by `require`
MAY_IMPORT = {
    "transforms": {"degradation"},
    "handlers": {"metrics", "reports"},
    "cases": {"io"},
    "datasets": {"cases", "io"},
    "volumes": {"degradation", "io", "metrics"},
    "models": {"engines", "io"},
    "engines": {"data"},
    "reports": {"metrics"},
    "workflow": PARTS - {"cli", "diagnostics", "evaluation", "inference", "tasks"},
    "evaluation": {"models", "cases", "datasets", "handlers", "io", "metrics", "reports", "workflow"},
    "inference": PARTS - {"cli", "diagnostics", "tasks"},
    "diagnostics": {"data", "engines", "losses"},
    "tasks": PARTS - {"cli", "diagnostics", "evaluation"},
    "cli": PARTS,
    "__main__.py": {"cli"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".split(".") for alias in node.names)


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        part, modules = path.relative_to(PACKAGE).parts[0], list(imports(path))
        used = {module[1] for module in modules if module[0] == "monai_ext"} & PARTS
        assert used <= {part, "utils", *MAY_IMPORT.get(part, ())}, path
        if part == "tasks":
            others = {module[2] for module in modules if module[:2] == ["monai_ext", "tasks"]} & TASKS
            assert others <= {path.relative_to(PACKAGE).parts[1]}, path
        assert not {module[0] for module in modules} & NEVER, path
        assert part != "degradation" or all(module[0] != "monai" for module in modules), path


def test_every_package_is_shipped():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    present = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("__init__.py")}
    assert set(config["options"]["packages"].split()) == present | {"monai_ext.bundles"}
