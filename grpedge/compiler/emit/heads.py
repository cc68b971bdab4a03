"""The launch of the decode kernel."""

import math

import numpy as np

from grpedge.compiler.emit.builder import Argument, Builder, launch, padded
from grpedge.compiler.ops import VECTOR, DecodeOp, ceil_div, power_of_two, round_up
from grpedge.compiler.program import CANDIDATES, COUNTS, SETTINGS, Grid, Launch, Pointer
from grpedge.compiler.targets import INTERPRETER, Target
from grpedge.kernels.shapes import BOX_COLUMNS, Heads, Level

_NO_CLASS = -1e30  # the logit of a padding column: finite, and never the best


def decode_launch(builder: Builder, op: DecodeOp, target: Target, level_sums: int) -> Launch:
    cell_anchors = len(op.heads[0].anchors_wh)
    columns = op.convs[0].output.channels // cell_anchors
    block_anchors = power_of_two(cell_anchors, 2)
    block_classes = min(power_of_two(max(columns - BOX_COLUMNS, 1), 8), max(8, 128 // block_anchors))
    chunks = ceil_div(max(columns - BOX_COLUMNS, 0), block_classes)
    edges = [BOX_COLUMNS + chunk * block_classes for chunk in range(chunks + 1)]
    block_m, block_k = (512, 256) if target is INTERPRETER else (64, 64)

    levels, biases = [], []
    weights: list[np.ndarray] = []
    tiles = anchors = 0
    for conv, head, view in zip(op.convs, op.heads, op.reads, strict=True):
        cells, first_weight = conv.output.height * conv.output.width, sum(map(len, weights))
        sizes = cells, conv.output.width, head.stride, view.channels, builder.pitch(view)
        levels.append(Level(*sizes, tiles, first_weight, anchors))
        tiles, anchors = tiles + ceil_div(cells, block_m), anchors + cells * cell_anchors
        weight = conv.operands[0].weight.reshape(cell_anchors, columns, -1).transpose(2, 0, 1)
        weight = padded(weight, round_up(view.channels, block_k), block_anchors, edges[-1])
        bias = padded(conv.bias.reshape(cell_anchors, columns), block_anchors, edges[-1], fill=_NO_CLASS)
        weights += [part.ravel() for part in np.split(weight, edges[:-1], axis=2)]
        biases += [part.ravel() for part in np.split(bias, edges[:-1], axis=1)]
    vector = math.gcd(VECTOR, *(size for level in levels for size in (level.channels, level.pitch)))
    blocks = block_m, block_k, block_anchors, block_classes
    heads = Heads(tuple(levels), tiles, anchors, cell_anchors, columns - 5, chunks, vector, *blocks)
    anchor_sizes = padded(np.array([head.anchors_wh for head in op.heads]), len(levels), block_anchors, 2)
    arguments: list[Argument | tuple[Argument, ...]] = [
        tuple(map(builder.view, op.reads)),
        builder.halves(np.concatenate(weights), op),
        builder.floats(np.concatenate(biases)),
        builder.floats(anchor_sizes),
        Argument(builder.layout.scratch[0], "fp32"),
        Argument(Pointer(SETTINGS, 0), "u8"),
        Argument(Pointer(COUNTS, 0), "i32"),
        Argument(Pointer(CANDIDATES, 0), "fp32"),
    ]
    warps, stages = (8, 3) if chunks or block_anchors > 4 else (4, 5)
    return launch(
        op,
        "decode",
        Grid(tiles),
        arguments,
        {"HEADS": heads, "LEVEL_SUMS": level_sums},
        warps,
        stages,
    )
