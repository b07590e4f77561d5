"""The parts that the embedding bundle names. `TASK` declares its settings and roles."""

from monai_ext.tasks.embedding.datasets import Jitter
from monai_ext.tasks.embedding.outputs import EmbeddingInferer
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.embedding.task import TASK

__all__ = ["TASK", "EmbeddingInferer", "Jitter", "Plan"]
