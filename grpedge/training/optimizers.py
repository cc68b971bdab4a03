"""How the weights move: Muon or SGD, the learning rate's course, and the running average that becomes the model."""

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from grpedge.nn.network import Network
from grpedge.training.recipe import Recipe

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 4


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalized (Jordan et al., 2024), scaled to the size of AdamW's.

    torch's own takes only matrices, one at a time. This takes convolutions, and does those of one shape together.
    """

    def __init__(self, weights: list[nn.Parameter], recipe: Recipe, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": recipe.learning_rate})
        self._recipe, self._dtype = recipe, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        momentum, by_shape = self._recipe.momentum, defaultdict(list)
        for weight in group["params"]:
            if "velocity" not in self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocity = self.state[weight]["velocity"].lerp_(weight.grad, 1 - momentum)
            update = weight.grad.lerp_(velocity, momentum).permute(0, 2, 3, 1).flatten(1)
            by_shape[update.shape].append((weight, update))
        for shape, pairs in by_shape.items():
            updates = orthogonalize(torch.stack([update for _, update in pairs]), self._dtype)
            for (weight, _), update in zip(pairs, updates, strict=True):
                rows = weight.mul_(1 - group["lr"] * self._recipe.weight_decay).permute(0, 2, 3, 1)
                rows.add_(update.view(rows.shape), alpha=-0.2 * math.sqrt(max(shape)) * group["lr"])


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """float32 matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT.contiguous(), dtype).mT.contiguous()
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()


def make_optimizers(network: Network, recipe: Recipe, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Only convolution weights decay. Muon leaves the stem, the heads, BatchNorm and the biases to AdamW."""
    weights = [weight for weight in network.parameters() if weight.ndim == 4]
    others = [weight for weight in network.parameters() if weight.ndim != 4]
    if recipe.optimizer == "sgd":
        groups: list[dict[str, Any]] = [{"params": weights, "weight_decay": recipe.weight_decay}, {"params": others}]
        return [torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum, nesterov=True, foreach=True)]
    ends = {*network.stem.parameters(), *network.heads.parameters()}
    groups = [{"params": [weight for weight in weights if weight in ends]}, {"params": others, "weight_decay": 0.0}]
    return [
        Muon([weight for weight in weights if weight not in ends], recipe, dtype),
        torch.optim.AdamW(groups, recipe.learning_rate, (0.9, 0.99), weight_decay=recipe.weight_decay, fused=True),
    ]


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """A linear warm-up, then a cosine down to the final rate."""
    warm = min((step + 1) / max(recipe.warmup * steps, recipe.least_warmup_steps), 1)
    cosine = (1 + math.cos(math.pi * step / steps)) / 2
    return recipe.learning_rate * warm * (recipe.final_rate + (1 - recipe.final_rate) * cosine)


class Average:
    """An exponential moving average of a network over about the last `share` of its steps, however many there are."""

    def __init__(self, network: Network, share: float) -> None:
        self._share = share
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._mine, self._theirs = _floats(self.network), _floats(network)

    def update(self, step: int) -> None:
        torch._foreach_lerp_(self._mine, self._theirs, 1 / (1 + self._share * step))


def _floats(network: Network) -> list[Tensor]:
    return [value for value in network.state_dict().values() if value.is_floating_point()]
