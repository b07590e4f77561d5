"""MONAI's supervised engines for one device, several devices and several processes."""

from monai_ext.engines.companions import Companion
from monai_ext.engines.ema import WeightAverage
from monai_ext.engines.evaluator import SupervisedEvaluatorMGPU
from monai_ext.engines.preemption import Preempted
from monai_ext.engines.trainer import SupervisedTrainerMGPU, supervised_trainer_multi_gpu
from monai_ext.utils.devices import get_device_list
from monai_ext.utils.weights import load_weights, save_weights

__all__ = [
    "Companion",
    "Preempted",
    "SupervisedEvaluatorMGPU",
    "SupervisedTrainerMGPU",
    "WeightAverage",
    "get_device_list",
    "load_weights",
    "save_weights",
    "supervised_trainer_multi_gpu",
]
