"""Torch modules on awkward shapes, and the one comparison of each with the kernels that its Graph is planned into."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from grpedge.compiler.choose import Step
from grpedge.compiler.executor import Executor
from grpedge.compiler.fuse import Group
from grpedge.compiler.plan import Planner
from grpedge.compiler.program import ARENA, Program
from grpedge.compiler.targets import Target
from grpedge.compiler.tiles import GemmTile, Tile
from grpedge.geometry import Canvas
from grpedge.graph.model import Model
from grpedge.graph.nodes import Graph
from grpedge.kernels.shapes import TICKETS
from grpedge.nn.blocks import C3, SPPF, ConvUnit, PConv, Res2Block, ResC2Net
from grpedge.nn.fold import trace

# Of the result's standard deviation. Half precision rounds a value of four deviations by 0.002 at each of a few layers.
TOLERANCE = 0.02
_STRIDE = 32  # of the input, so that a canvas can give it any height and width


class Wired(nn.Module):
    """`wiring(x, *parts)`."""

    def __init__(self, wiring: Callable, *parts: nn.Module) -> None:
        super().__init__()
        self.wiring, self.parts = wiring, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.wiring(x, *self.parts)


@dataclass(frozen=True)
class Case:
    """`shape` is the input's N, H, W, C. `way` picks among each group's ways, and `tile` replaces the planner's."""

    name: str
    kernels: str  # those that it must launch, in order
    shape: tuple[int, int, int, int]
    build: Callable[[], nn.Module]
    way: int = 0
    tile: Tile = None

    @cached_property
    def _made(self) -> tuple[Graph, np.ndarray, np.ndarray]:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            module, x = nn.Sequential(self.build()), torch.randn(self.shape).half().float().permute(0, 3, 1, 2)
            for norm in module.modules():
                if isinstance(norm, nn.BatchNorm2d):
                    norm.momentum = 1.0
                    norm.weight.uniform_(0.6, 1.2)
                    norm.bias.normal_(0.3, 0.4)
            module(x)
            expected = module.eval()(x)
        (first, *nodes), outputs = trace(module, self.shape[3])
        state = {name: value.numpy() for name, value in module.state_dict().items()}
        graph = Model(None, None, (replace(first, stride=_STRIDE), *nodes), outputs, state).graph
        return graph, x.permute(0, 2, 3, 1).numpy(), expected.permute(0, 2, 3, 1).numpy()

    def planner(self, target: Target) -> Planner:
        """It has room for one picture more than it is given."""
        batch, height, width, _ = self.shape
        return Planner(self._made[0], Canvas(height * _STRIDE, width * _STRIDE), target, batch=batch + 1)

    def program(self, target: Target) -> Program:
        planner = self.planner(target)

        def choose(group: Group) -> list[Step]:
            ops = group.ways[min(self.way, len(group.ways) - 1)]
            return [Step(op, self.tile) if self.tile else planner.chooser.ranked(op)[0] for op in ops]

        return planner.plan(choose).program

    def error(self, executor: Executor) -> float:
        """The largest difference from torch, for TOLERANCE, on an arena of NaN. Infinite unless it repeats exactly."""
        _, x, expected = self._made
        arena = np.full(executor.program.regions[ARENA], 0xFF, np.uint8)
        arena[: 4 * TICKETS] = 0  # as the launch that reads the frames leaves them
        executor.write(ARENA, arena)
        (found,) = executor.transform([x])
        repeats = "split" not in self.name or np.array_equal(found, executor.transform([x])[0])
        error = np.abs(found - expected).max() / expected.std()
        return float(error) if repeats and np.isfinite(error) else float("inf")


def _res2(channels: int, height: int, width: int) -> Case:
    name = f"Res2 of {channels} on {height}x{width}"
    return Case(name, "res2", (2, height, width, channels), lambda: Res2Block(channels))


def _up() -> nn.Module:
    return nn.Upsample(scale_factor=2)


def _neck(x, down, up, lateral, fusion):
    return fusion(torch.cat([up(down(x)), lateral(x)], 1))


def _neck_of(coarse: int, fine: int) -> nn.Module:
    fusion = nn.Sequential(PConv(coarse + fine), ConvUnit(coarse + fine, 40))
    return Wired(_neck, ConvUnit(8, coarse, 3, 2), _up(), ConvUnit(8, fine, 3), fusion)


def _unwritten(x, up, pool):
    """Values that no convolution writes, so they must be copied."""
    halves = x.chunk(2, 1)
    return torch.cat([up(pool(torch.cat([halves[1], halves[0]], 1)) + x), up(x)], 1)


CASES = (
    Case("1x1", "conv", (2, 7, 9, 64), lambda: ConvUnit(64, 96)),
    Case("1x1 of ragged channels", "conv", (1, 5, 3, 21), lambda: nn.Conv2d(21, 13, 1)),
    Case("3x3", "conv", (3, 7, 5, 64), lambda: ConvUnit(64, 32, 3)),
    Case("3x3 whose blocks straddle taps", "conv", (2, 9, 11, 24), lambda: ConvUnit(24, 40, 3)),
    Case("3x3 on one pixel", "conv", (4, 1, 1, 16), lambda: ConvUnit(16, 16, 3)),
    Case("3x3 of stride 2", "conv", (2, 10, 14, 32), lambda: ConvUnit(32, 48, 3, 2)),
    Case("6x6 of stride 2", "conv", (1, 12, 10, 3), lambda: ConvUnit(3, 16, 6, 2)),
    Case("1x1 of stride 2", "conv", (2, 6, 10, 16), lambda: ConvUnit(16, 16, 1, 2)),
    Case("large tile", "conv", (2, 13, 11, 64), lambda: ConvUnit(64, 264, 3), tile=GemmTile(128, 256, 64, 8, 2)),
    Case("K split in 3", "conv", (2, 7, 6, 64), lambda: ConvUnit(64, 80, 3), tile=GemmTile(64, 64, 64, 4, 3, 3)),
    Case("K split unevenly", "conv", (1, 9, 5, 72), lambda: ConvUnit(72, 24), tile=GemmTile(32, 32, 16, 2, 3, 4)),
    Case("copies", "conv sppf conv conv", (2, 3, 5, 16), lambda: Wired(_unwritten, _up(), nn.MaxPool2d(3, 1, 1))),
    Case("C3", "conv conv pair", (2, 7, 9, 32), lambda: C3(32, 48, 1, 24, residual=False)),
    Case("C3 with residuals", "conv conv conv conv pair", (1, 6, 7, 32), lambda: C3(32, 32, 2, 16)),
    Case("C3 apart", "conv conv conv conv", (1, 6, 7, 32), lambda: C3(32, 32, 1, 16), way=1),
    Case(
        "pair over column blocks",
        "pair",
        (2, 10, 6, 16),
        lambda: nn.Sequential(ConvUnit(16, 40, 3, 2), ConvUnit(40, 120)),
        tile=GemmTile(64, 32, 32, 4, 3, blocks=2),
    ),
    Case("pconv", "conv conv pconv", (2, 6, 10, 8), lambda: _neck_of(32, 32)),
    Case("pconv over two ragged views", "conv conv pconv", (1, 6, 4, 8), lambda: _neck_of(8, 48)),
    Case("pconv folded", "conv conv conv", (2, 6, 10, 8), lambda: _neck_of(16, 24), way=1),
    Case("pconv apart", "conv conv conv conv", (1, 6, 4, 8), lambda: _neck_of(32, 32), way=2),
    _res2(16, 11, 60), _res2(16, 5, 6), _res2(24, 3, 13), _res2(32, 12, 26),
    _res2(48, 7, 11), _res2(64, 21, 11), _res2(96, 4, 12), _res2(128, 11, 9),
    Case("chain of 32", "conv split_add conv", (2, 11, 26, 32), lambda: Res2Block(32), way=1),
    Case("chain of 192", "conv split_add conv", (1, 3, 11, 192), lambda: Res2Block(192)),
    Case("chain of 256", "conv split_add conv", (1, 11, 4, 256), lambda: Res2Block(256)),
    Case("Res2 apart", "conv conv conv conv conv", (2, 5, 7, 16), lambda: Res2Block(16), way=2),
    Case("ResC2Net", "conv res2 res2 conv", (1, 7, 8, 24), lambda: ResC2Net(24, 64, 2)),
    Case("SPPF", "conv sppf conv", (2, 15, 23, 16), lambda: SPPF(16, 16, 24)),
    Case("SPPF on a small map", "conv sppf conv", (3, 2, 1, 16), lambda: SPPF(16, 16, 40)),
)  # fmt: skip
