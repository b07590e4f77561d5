"""What the server of `processes.py` does once, so that its forks need not."""

import gc
import importlib

for name in ("segmentation", "restoration", "video_sr", "detection", "embedding"):
    importlib.import_module(f"monai_ext.tasks.{name}")
for name in ("monai_ext.cli", "torch._inductor.config", "matplotlib.backends.backend_agg", "hypothesis", "pytest"):
    importlib.import_module(name)
importlib.import_module("monai_ext.degradation.compiled").load()
gc.freeze()  # a fork's first collection would copy every page
gc.set_threshold(700)  # the usual pace, which sitecustomize.py lowers
