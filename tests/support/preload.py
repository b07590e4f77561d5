"""What the server of `processes.py` does once, so that its forks need not."""

import functools
import gc
import importlib

from monai.bundle import ComponentLocator

find_in_module = functools.cache(functools.partial(ComponentLocator._find_classes_or_functions, None))


def find_components(locator, modules):
    """MONAI searches all of its modules for each config, which takes a quarter of a second."""
    table = {}
    for module in modules:
        for name in find_in_module(module):
            table.setdefault(name, []).append(module)
    return table


def warm_up():
    """What is slow only the first time: MONAI's search, the fonts of a chart, and a step on the meta device."""
    ComponentLocator._find_classes_or_functions = find_components
    ComponentLocator().get_component_module_name("Compose")
    importlib.import_module("monai_ext.reports.charts").plot({"a": ([0, 1], [0, 1])}, "x", "y")
    plan = importlib.import_module("monai_ext.tasks.segmentation").Plan.example()
    importlib.import_module("monai_ext.tasks.segmentation.planning.trials").step_bytes(plan, 2, False)


for name in ("segmentation", "restoration", "video_sr", "detection", "embedding"):
    importlib.import_module(f"monai_ext.tasks.{name}")
for name in ("monai_ext.cli", "torch._inductor.config", "matplotlib.backends.backend_agg", "hypothesis", "pytest"):
    importlib.import_module(name)
importlib.import_module("monai_ext.degradation.compiled").load()
warm_up()
gc.freeze()  # a fork's first collection would copy every page
gc.set_threshold(700)  # the usual pace, which sitecustomize.py lowers
