"""An optimizer that gets a convolutional network further in a few thousand steps than AdamW does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adamw import adamw

_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5  # from Jordan et al., 2024
_ADAM_RMS = 0.2  # the usual size of an entry of Adam's update
_FEWEST_CHANNELS = 8


def orthogonalized(matrices: torch.Tensor) -> torch.Tensor:
    """A batch of matrices with their singular values brought near 1, by Newton-Schulz iterations."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalized(matrices.mT).mT
    first, third, fifth = _POLYNOMIAL
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    identity = torch.eye(rows, dtype=matrices.dtype, device=matrices.device)

    def factor_for(gram: torch.Tensor) -> torch.Tensor:
        return torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth).add_(identity, alpha=first)

    if not matrices.is_cpu:  # a GPU may multiply in TF32, whose rounding would grow without bound in the loop below
        for _ in range(_ITERATIONS):
            matrices = factor_for(matrices @ matrices.mT) @ matrices
        return matrices
    # Each iteration multiplies from the left, so all of them can be done on the small square matrix.
    gram = matrices @ matrices.mT
    product = factor = factor_for(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    return product @ matrices


def _is_kernel(weight: torch.Tensor) -> bool:
    """A hidden convolution's, and not that of an input layer or a head."""
    return weight.ndim > 3 and min(weight.shape[:2]) >= _FEWEST_CHANNELS and math.prod(weight.shape[2:]) > 1


class ConvMuon(torch.optim.Optimizer):
    """Muon for the kernels of hidden convolutions, and AdamW for all other weights.

    A kernel moves along its orthogonalized Nesterov momentum, scaled to the size of Adam's updates, so both take the
    same `lr` and `weight_decay`. Torch's own `Muon` takes only matrices, and works in bfloat16, which a CPU is slow at.

    Args:
        params: weights, or groups of them.
        lr: the learning rate.
        weight_decay: decoupled, as in AdamW.
        momentum: of the kernels.
        betas: AdamW's.
        eps: AdamW's.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        weight_decay: float = 0.05,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, defaults)

    def _nesterov_momentum(self, weight: Any, momentum: float) -> torch.Tensor:
        gradient = weight.grad.flatten(1)
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(mean, momentum)

    def _move_kernels(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Those of one shape go together, since a GPU takes longer to start each operation than to do it."""
        alike = defaultdict(list)
        for weight in weights:
            alike[weight.shape, weight.dtype, weight.device].append(weight)
        for kernels in alike.values():
            momenta = torch.stack([self._nesterov_momentum(weight, group["momentum"]) for weight in kernels])
            rate = group["lr"] * _ADAM_RMS * math.sqrt(max(momenta.shape[1:]))
            for weight, update in zip(kernels, orthogonalized(momenta), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape), alpha=rate)

    def _move_others(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight].update(moments, step=torch.zeros(()))
        means, squares, steps = ([self.state[w][name] for w in weights] for name in ("exp_avg", "exp_avg_sq", "step"))
        options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, [weight.grad for weight in weights], means, squares, [], steps, foreach=True, **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            with torch.no_grad():
                self._move_others([weight for weight in weights if not _is_kernel(weight)], group)
                self._move_kernels([weight for weight in weights if _is_kernel(weight)], group)
        return loss
