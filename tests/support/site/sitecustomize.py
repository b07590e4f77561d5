"""For every Python that the tests start: a quarter of MONAI's import time is the collector's, at its usual pace."""

import gc

gc.set_threshold(100_000)
