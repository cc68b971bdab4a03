"""The ways in which neighbouring ops can share a launch. Fewer launches are not always faster, so all ways are kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpedge.compiler.lower import Lowered, join_labels
from grpedge.compiler.ops import ChainOp, ConvOp, Op, Operand, PairOp, Res2Op, Tensor, View
from grpedge.kernels.shapes import RES2_SPLITS

# Past these widths a tile's intermediate results no longer fit the registers.
MAX_RES2_SPLIT = 32
MAX_CHAIN_SPLIT = 64
MAX_INNER_CHANNELS = 256


@dataclass(frozen=True)
class Group:
    """Sequences of ops that each give the same result, from the most fused to the plain one."""

    ways: tuple[tuple[Op, ...], ...]


def groups(lowered: Lowered) -> list[Group]:
    ops, found = list(lowered.ops), []
    while ops:
        group = _res2(ops, lowered) or (not _res2(ops[1:], lowered) and _pair(ops, lowered)) or Group(((ops[0],),))
        found.append(group)
        del ops[: len(group.ways[-1])]
    return found


def _private(tensors: Sequence[Tensor], later: Sequence[Op], lowered: Lowered) -> bool:
    """Whether nothing outside a group needs these tensors."""
    outside = {view.tensor for op in later for view in op.reads} | {tensor for _, tensor in lowered.outputs}
    return not outside.intersection(tensors)


def _res2(ops: Sequence[Op], lowered: Lowered) -> Group | None:
    convs = [op for op in ops[: RES2_SPLITS + 1] if isinstance(op, ConvOp) and op.silu and op.stride == 1]
    if len(convs) <= RES2_SPLITS:
        return None
    enter, *stages, leave = convs
    split = stages[0].output.channels
    xs = [View(enter.output, index * split, (index + 1) * split) for index in range(RES2_SPLITS)]
    inputs = [xs[1], *(stage.total and stage.total.whole for stage in stages[:-1])]
    wired = (
        enter.pointwise
        and leave.pointwise
        and enter.output.channels == leave.output.channels == RES2_SPLITS * split
        and enter.reads == [leave.residual]
        and [[(o.view, o.kernel) for o in stage.operands] for stage in stages] == [[(view, 3)] for view in inputs]
        and [stage.residual for stage in stages] == [*xs[2:], None]
        and [operand.view for operand in leave.operands] == [xs[0], *(stage.output.whole for stage in stages)]
        and stages[-1].output.channels == split
    )
    inner = [tensor for op in convs[:-1] for tensor in op.writes]
    if not wired or leave.stored or not _private(inner, ops[len(convs) :], lowered) or split > MAX_CHAIN_SPLIT:
        return None
    assert leave.residual and leave.total
    block = enter.label.rpartition(".")[0] or enter.label
    ys = replace(stages[0].output, name=f"{enter.label} (chain)", channels=len(stages) * split)
    source = replace(xs[1], stop=xs[-1].stop)
    chain = ChainOp(f"{block}.chain", sum(stage.flops for stage in stages), source, tuple(stages), ys)
    over_ys = Operand(ys.whole, np.concatenate([operand.weight for operand in leave.operands[1:]], axis=1))
    ways: list[tuple[Op, ...]] = [(enter, chain, replace(leave, operands=(leave.operands[0], over_ys))), tuple(convs)]
    if split <= MAX_RES2_SPLIT:
        flops = sum(conv.flops for conv in convs)
        ways.insert(0, (Res2Op(block, flops, leave.residual, tuple(stages), leave.total, enter, leave),))
    return Group(tuple(ways))


def _pair(ops: Sequence[Op], lowered: Lowered) -> Group | None:
    if len(ops) < 2:
        return None
    inner, outer = ops[:2]
    if not (isinstance(inner, ConvOp) and isinstance(outer, ConvOp) and outer.pointwise and len(inner.writes) == 1):
        return None
    (passed,) = inner.writes
    if [view for view in outer.reads if view.tensor == passed] != [passed.whole] or outer.residual == passed.whole:
        return None
    if not _private([passed], ops[2:], lowered):
        return None
    (weight,) = [operand.weight[:, :, 0, 0] for operand in outer.operands if operand.view.tensor == passed]
    rest = tuple(operand for operand in outer.operands if operand.view.tensor != passed)
    label, flops = join_labels([inner.label, outer.label]), inner.flops + outer.flops
    ways: list[tuple[Op, ...]] = []
    if passed.channels <= MAX_INNER_CHANNELS:
        ways.append((PairOp(label, flops, inner, weight, replace(outer, operands=rest)),))
    if not inner.silu and inner.stride == 1 and inner.residual is None:
        # Both are linear, so the 1x1 folds into the weights before it. That costs arithmetic and saves the second GEMM.
        folded = tuple(Operand(each.view, np.tensordot(weight, each.weight, 1)) for each in inner.operands)
        bias = outer.bias + weight @ inner.bias
        ways.append((replace(outer, label=label, flops=flops, operands=folded + rest, bias=bias),))
    return Group((*ways, (inner, outer))) if ways else None
