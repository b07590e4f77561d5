"""The parts of the embedding bundle."""

from monai_ext.tasks.embedding.data import Identities
from monai_ext.tasks.embedding.examples import PairExamples
from monai_ext.tasks.embedding.export import EmbeddingInferer, EmbeddingSaver
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.embedding.planner import make_plan
from monai_ext.tasks.embedding.sources import Jitter, PairedPictures, TrainingPictures, UnlabelledPictures

__all__ = [
    "EmbeddingInferer",
    "EmbeddingSaver",
    "Identities",
    "Jitter",
    "PairExamples",
    "PairedPictures",
    "Plan",
    "TrainingPictures",
    "UnlabelledPictures",
    "make_plan",
]
