"""Write `docs/api.md` and `docs/task_api.md` from the docstrings: `python -m docs.make_api`.

It reads the imported objects, not their source, since some docstrings take their `Args` from a base class.
"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

import monai_ext

PAGE = Path(__file__).with_name("api.md")
TASK_PAGE = Path(__file__).with_name("task_api.md")
OF_TASKS = ("monai_ext.workflow", "monai_ext.tasks.")
BASES_OF_TASKS = ("TaskExport", "TaskPrediction", "ExampleSaver", "FidelityExamples", "CaseMetric")
METHOD = """`python -m docs.make_api` generates this page from the docstrings, so edit those. An argument that means the
same as further up in its package is not explained again. The tensor functions behind the transforms, and the
bundles' own plans, have only their first sentence here; `help()` gives the rest."""
INTRODUCTIONS = {
    PAGE: f"""# API

What you call from a script or a config of your own. The examples assume `import torch` and `import numpy as np`.
{METHOD}""",
    TASK_PAGE: f"""# API for tasks

The parts that the bundles' configs name, and those from which you build [a task](recipes.md#a-task).
{METHOD}""",
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?: .*\n|\n)+)", re.M)


def packages():
    """The packages that have an `__all__`."""
    root = Path(monai_ext.__file__).parent
    paths = [path for path in root.rglob("__init__.py") if "__all__" in path.read_text()]
    names = sorted(".".join(path.parent.relative_to(root.parent).parts) for path in paths)
    return [importlib.import_module(name) for name in names]


def has_docstring(item):
    """Whether `item` is of a kind that can have one. A constant is described in its package's."""
    return inspect.isclass(item) or inspect.isroutine(item)


def parameters(item):
    if inspect.isclass(item) and issubclass(item, BaseException):
        return []
    return [parameter for parameter in inspect.signature(item).parameters.values() if parameter.name != "self"]


def signature(name, item):
    """The call with its defaults, wrapped between arguments. A default with no stable text shows as `...`."""
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters(item)])
    text = re.sub(r"=<.*?>(?=[,)])", "=...", f"{name}{bare}")
    lines = [""]
    for piece in re.split(r"(?<=,) (?=\*|\w+=)", text):
        if len(lines[-1]) + len(piece) > 100:
            lines.append("    ")
        lines[-1] += f"{piece} "
    return "\n".join(line.rstrip() for line in lines)


def section(match):
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```\n\n"
    entries = re.sub(r"^([\w*, ]+):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
    return f"{title}:\n\n{entries}\n\n"


def markdown(item):
    text = SECTION.sub(section, inspect.cleandoc(item.__doc__ or "") + "\n")
    return text.strip()


def blocks(name, item):
    """A name's entry. Of a class's methods it lists the public ones that it defines and documents."""
    yield f"### {name}"
    if not has_docstring(item):
        yield "A constant, described at the start of this section."
        return
    yield f"```text\n{signature(name, item)}\n```"
    yield markdown(item)
    for key in vars(item) if inspect.isclass(item) else ():
        method = getattr(item, key, None)
        if not key.startswith("_") and (inspect.isfunction(method) or inspect.ismethod(method)) and method.__doc__:
            call = " ".join(signature(f"{name}.{key}", method).split())
            yield f"**`{call}`**: {markdown(method)}"


def brief_blocks(name, item):
    """The entry of a name that few users call."""
    yield f"### {name}"
    if inspect.isroutine(item):
        yield f"```text\n{signature(name, item)}\n```"
    yield markdown(item).partition("\n\n")[0]


def without_repeats(block, explained):
    """Leave out the entries of arguments that are among the `explained` ones, and add the others to those."""
    lines = []
    for line in block.splitlines():
        if not (line.startswith("- `") and line in explained):
            lines.append(line)
        explained.add(line)
    return re.sub(r"\n\n(Args|Attributes):\n(?!\n- )", "", "\n".join(lines)).strip()


def pages():
    """Each page's path, and its text as it should be."""
    parts = {path: [text] for path, text in INTRODUCTIONS.items()}
    bases = ["## Classes to build on"]
    for package in packages():
        own = parts[TASK_PAGE if package.__name__.startswith(OF_TASKS) else PAGE]
        own += [f"## {package.__name__}", markdown(package)]
        explained = set()
        for name in package.__all__:
            item = getattr(package, name)
            if name in BASES_OF_TASKS:
                bases += blocks(f"{package.__name__}.{name}", item)
            elif name == "Plan" or (package.__name__ == "monai_ext.degradation" and inspect.isroutine(item)):
                own += brief_blocks(name, item)
            else:
                own += [without_repeats(block, explained) for block in blocks(name, item)]
    parts[TASK_PAGE] += bases
    return {path: "\n\n".join(filter(None, own)) + "\n" for path, own in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
