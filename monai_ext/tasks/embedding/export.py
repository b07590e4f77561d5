"""The export of an embedding model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.inference import Predictor
from monai_ext.inference.layers import check_input, resized_levels
from monai_ext.inference.task_export import TaskExport, entry
from monai_ext.networks import CosineEmbedder
from monai_ext.tasks.embedding.plan import Plan


class UnitEmbedding(nn.Module):
    """From images in 0..1 of any size to embeddings of unit length."""

    def __init__(self, network: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module = network
        self.size = plan.image_size
        self.mirror = plan.mirror

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [1, 3], True)
        levels = (255 * image.clamp(0.0, 1.0)).round()
        signed = resized_levels(levels, self.size).expand(-1, 3, -1, -1) / 127.5 - 1
        total = self.module(signed)
        return F.normalize(total + self.module(signed.flip([3])) if self.mirror else total)


class JoinedEmbeddings(nn.Module):
    """The embeddings of an ensemble's `members`, joined into one of unit length."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return F.normalize(torch.cat([member(image) for member in self.members], 1))


class Export(TaskExport):
    """The training identities' directions are left out: each is a template of somebody, and inference needs none."""

    scores = ("accuracy", "tar", "far", "tar_at_threshold", "far_at_threshold")
    table = "embeddings.csv"

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        self._is_planned = isinstance(self.network, CosineEmbedder) and "network_def" not in self.plan.overlays
        for part in (part for part in self.network.modules() if isinstance(part, CosineEmbedder)):
            part.directions = nn.Parameter(torch.zeros_like(part.directions[: 1 if self._is_planned else None]), False)

    def public_plan(self) -> Any:
        plan = super().public_plan()
        return dataclasses.replace(plan, num_classes=1, turned_copies=False) if self._is_planned else plan

    def graph(self, network: nn.Module) -> nn.Module:
        return UnitEmbedding(network, self.plan)

    def ensemble_graph(self, graphs: Sequence[nn.Module]) -> nn.Module:
        return JoinedEmbeddings(graphs)

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        gives = "Embeddings of unit length. The product of two is their cosine."
        stated = {}
        if self.threshold is not None:
            stated["threshold"] = self.threshold.value
            gives += f" Above {self.threshold.value:.6g}, they show one identity."
        pred = entry(["embedding"], [], [-1, 1], type="tuples", format="embedding", description=gives)
        size = sum(plan.embedding_size for plan in (self.plan, *self.plan.other_plans))
        return (super().formats()[0], pred | {"num_channels": size, **stated})

    def counts(self) -> dict[str, Any]:
        return {"Training identities": self.plan.num_classes}

    def limits(self) -> list[str]:
        aligned = "Images must be cropped and aligned as those in training were."
        if self.threshold is None:
            return [f"{aligned} Choose a threshold on pairs of your own."]
        origin = f"The threshold was {self.threshold.origin()}, which holds for pairs like those."
        return [aligned, f"{origin} {self.threshold.shortfall()}".strip()]
