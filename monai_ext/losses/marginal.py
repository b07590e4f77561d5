"""Exclusive labels of which some are not drawn."""

from __future__ import annotations

import torch

_NEVER = -1e4  # a logit whose probability is 0 in float32, and which unlike -inf can be multiplied by 0


def merge_unknown(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits and class indices on which a softmax loss is the marginal loss (Shi et al., 2021, arXiv 2007.03868).

    Where a label is unknown, its probability is added to the background's. So the loss is the same however the network
    shares a voxel among those.

    Args:
        logits: (batch, classes, voxels).
        target: (batch, 1, voxels) of class indices, which are returned as they are. Or a channel for each class, with
            1 for the voxel's class, -1 for a label that is not drawn, and else 0. A voxel with no 1 is unannotated, and
            gets the index `classes`.
    """
    count = logits.shape[1]
    if target.shape[1] == 1:
        return logits, target
    logits = logits.float()
    is_unknown = target[:, 1:] < 0
    maybe_background = torch.cat([logits[:, :1], logits[:, 1:].masked_fill(~is_unknown, _NEVER)], 1)
    merged = torch.cat([maybe_background.logsumexp(1, keepdim=True), logits[:, 1:].masked_fill(is_unknown, _NEVER)], 1)
    from_end = torch.arange(count, 0, -1, dtype=torch.int16, device=target.device)[:, None]
    return merged, count - ((target > 0) * from_end).amax(1, keepdim=True)
