"""The weights that a run starts from: fresh ones, or whatever fits of another model."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from grpedge.data.classes import class_map
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card
from grpedge.graph.model import Model
from grpedge.nn.blocks import PConv, Res2Block, ResC2Net
from grpedge.nn.network import Network

_OBJECT_PRIOR = 0.005
_RESIDUAL_GAIN = 0.2
_NORM = ("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")


@torch.no_grad()
def fresh_network(architecture: Architecture, card: Card, seed: int) -> Network:
    """Random weights, with heads that expect few defects, and Res2 blocks and PConvs that begin by changing little."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = Network(architecture, len(card.class_names), len(card.heads[0].anchors_wh))
    # Grey pictures move a filter's three channels together, so differences between them would never be trained away.
    stem = network.stem.conv.weight
    stem.copy_(stem[:, :1].clone())
    for module in network.modules():
        if isinstance(module, PConv):
            nn.init.dirac_(module.conv.weight)
        elif isinstance(module, Res2Block):
            module.leave.norm.weight.fill_(_RESIDUAL_GAIN)
    for bias in (value for name, value in network.heads.state_dict().items() if name.endswith("bias")):
        rows = bias.zero_().view(network.anchors, -1)
        rows[:, 4] = math.log(_OBJECT_PRIOR)
        rows[:, 5:] = -math.log(max(network.classes - 1, 1))
    return network


@torch.no_grad()
def carry_over(start: Model, network: Network, card: Card) -> float:
    """Copy every layer of `start` that fits. Returns the share of the network's weights that this filled."""
    theirs = {name: torch.tensor(value, dtype=torch.float32) for name, value in start.state.items()}
    mine = network.state_dict()
    if network.architecture.res2 and not start.architecture.res2:
        for path, module in network.named_modules():
            if isinstance(module, ResC2Net):
                theirs |= _c3_as_resc2net(theirs, path, len(module.blocks))
    filled = _carry_heads(start, theirs, network, card)
    for path, module in network.named_modules():
        if isinstance(module, nn.Conv2d) and not path.startswith("heads."):
            weight = f"{path}.weight"
            if weight in theirs and theirs[weight].shape == mine[weight].shape:
                norm = [f"{path.removesuffix('conv')}{name}" for name in _NORM]
                for name in [weight, *(name for name in norm if name in mine)]:
                    mine[name].copy_(theirs[name])
                filled += mine[weight].numel()
    return filled / sum(weight.numel() for weight in network.parameters() if weight.ndim == 4)


def _c3_as_resc2net(state: Mapping[str, Tensor], path: str, depth: int) -> dict[str, Tensor]:
    """A C3's two entries are the halves of ResC2Net's one, and its exit reads the bypass and the last block."""
    names = ("conv.weight", *_NORM)
    moved = {f"{path}.enter.{n}": torch.cat([state[f"{path}.bypass.{n}"], state[f"{path}.enter.{n}"]]) for n in names}
    chain, bypass = state[f"{path}.leave.conv.weight"].chunk(2, 1)
    return moved | {f"{path}.leave.conv.weight": torch.cat([bypass, *[torch.zeros_like(chain)] * depth, chain], 1)}


def _carry_heads(start: Model, theirs: Mapping[str, Tensor], network: Network, card: Card) -> int:
    """The rows of boxes and objectness, and of each class that keeps its name."""
    if len(start.card.heads[0].anchors_wh) != network.anchors or len(start.card.heads) != len(card.heads):
        return 0
    classes = class_map(start.card.class_names, card.class_names).tolist()
    rows = {row: row for row in range(5)} | {5 + new: 5 + old for old, new in enumerate(classes) if new >= 0}
    filled = 0
    for name, value in network.heads.state_dict().items():
        level = name.partition(".")[0]
        if theirs[f"heads.{level}.weight"].shape[1] == network.heads.get_parameter(f"{level}.weight").shape[1]:
            source = theirs[f"heads.{name}"].unflatten(0, (network.anchors, -1))[:, list(rows.values())]
            value.unflatten(0, (network.anchors, -1))[:, list(rows)] = source
            filled += source.numel() * (value.ndim == 4)
    return filled
