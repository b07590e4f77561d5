"""`python -m tests.support.cuda GPUS MODULE ...` runs a module on simulated devices, also under `torchrun`."""

import runpy
import sys

from tests.support import cuda

cuda.install(int(sys.argv[1]))
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
