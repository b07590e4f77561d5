"""The parts of the embedding bundle. `TASK` declares its settings and outputs."""

from monai_ext.tasks.embedding.cases import Identities
from monai_ext.tasks.embedding.datasets import Jitter, PairedImages, TrainingImages, UnlabeledImages
from monai_ext.tasks.embedding.examples import PairExamples
from monai_ext.tasks.embedding.outputs import EmbeddingInferer, EmbeddingSaver
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.embedding.planner import make_plan
from monai_ext.tasks.embedding.task import TASK

__all__ = [
    "TASK",
    "EmbeddingInferer",
    "EmbeddingSaver",
    "Identities",
    "Jitter",
    "PairExamples",
    "PairedImages",
    "Plan",
    "TrainingImages",
    "UnlabeledImages",
    "make_plan",
]
