"""Picks a way and its tiles for each group: by the times measured on the device, or else by the cost model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from grpedge.compiler.cost import estimate
from grpedge.compiler.fuse import Group
from grpedge.compiler.ops import ChainOp, ConvOp, Op, PairOp
from grpedge.compiler.targets import INTERPRETER, Target
from grpedge.compiler.tiles import Tile, candidates
from grpedge.errors import GrpEdgeError, UsageError

FUSIONS = ("auto", "all", "none")


@dataclass(frozen=True)
class Step:
    op: Op
    tile: Tile

    @property
    def key(self) -> str:
        """Equal for steps that take the same time on one device at one batch, whatever their weights."""
        return f"{_signature(self.op)} {self.tile}"


def _signature(op: Op) -> str:
    if isinstance(op, PairOp):
        return f"pair({_signature(op.inner)}, {_signature(op.outer)})"
    if isinstance(op, ConvOp):
        operands = [(each.view.channels, each.kernel, each.view.upsample) for each in op.operands]
        size = op.output.height, op.output.width, op.output.channels
        return f"conv{operands}/{op.stride}->{size} silu={op.silu} stored={op.stored} total={op.total is not None}"
    if isinstance(op, ChainOp):
        return f"{type(op).__name__}{op.output.height, op.output.width, op.split}"
    return op.label


@dataclass(frozen=True)
class Chooser:
    """`seconds` has the steps that were timed on the device, by key, and `unfit` those whose cubin cannot be used.

    `all` takes the most fused way and moves the fewest bytes, so it never splits K. `none` takes the plain way.
    """

    target: Target
    batch: int
    fuse: str
    split_k: bool
    seconds: dict[str, float] = field(default_factory=dict)
    unfit: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.fuse not in FUSIONS:
            raise UsageError(f"fuse {self.fuse!r}: use {', '.join(FUSIONS)}")

    def ranked(self, op: Op) -> list[Step]:
        """The usable steps for an op, the cost model's favourite first."""
        tiles = candidates(op, self.target, self.batch, self.split_k and self.fuse != "all")
        steps = [step for step in (Step(op, tile) for tile in tiles) if not self.unfit or step.key not in self.unfit]
        return sorted(steps, key=self._estimate)

    def __call__(self, group: Group) -> list[Step]:
        ways = []
        for way in group.ways[-1:] if self.fuse == "none" else group.ways:
            choices = [self.ranked(op) for op in way]
            if all(choices):
                ways.append([min(steps, key=self._measured) for steps in choices])
                if self.fuse == "all" or self.target is INTERPRETER:
                    break
        if not ways:
            raise GrpEdgeError(f"{group.ways[-1][0].label}: no tile size fits {self.target.name}")
        # An estimate is never weighed against a measurement.
        timed = [way for way in ways if all(step.key in self.seconds for step in way)]
        cost: Callable[[Step], float] = self._measured if timed else self._estimate
        return min(timed or ways, key=lambda way: sum(map(cost, way)))

    def _estimate(self, step: Step) -> float:
        return estimate(step.op, step.tile, self.target, self.batch)

    def _measured(self, step: Step) -> float:
        return self.seconds.get(step.key, math.inf) if self.seconds else math.inf
