"""Launches of the split_add and res2 kernels. Packing pixels into cells changes only their weights."""

import numpy as np

from grpedge.compiler.emit.builder import Argument, Builder, launch, padded
from grpedge.compiler.ops import ChainOp, ConvOp, Res2Op, round_up
from grpedge.compiler.program import Grid, Launch
from grpedge.compiler.tiles import ChainGeometry, ChainTile
from grpedge.kernels.shapes import RES2_SPLITS, Chain


def chain_launch(builder: Builder, op: ChainOp, tile: ChainTile) -> Launch:
    geometry = ChainGeometry.of(op)
    pack, block = geometry.pack, geometry.block
    chain = Chain(
        geometry.height,
        geometry.width,
        pack,
        op.split,
        block,
        geometry.columns,
        geometry.stacked,
        tile.height,
        tile.width,
        geometry.halo_width,
        builder.pitch(op.source),
        builder.pitch(op.output.whole),
    )
    taps = np.stack([padded(_cell_taps(stage, pack), 3, 3, block, block) for stage in op.stages])
    if geometry.stacked:
        taps = padded(taps, len(op.stages), 4, 3, block, block).transpose(0, 2, 3, 1, 4)
    else:
        taps = taps.reshape(len(op.stages), 9 * block, -1, geometry.columns).transpose(0, 2, 1, 3)
    biases = np.stack([padded(np.tile(stage.bias, pack), block) for stage in op.stages])
    weights = [builder.halves(taps, op), builder.floats(biases)]
    name, constants = "split_add", {}
    if isinstance(op, Res2Op):
        name, constants = "res2", {"BLOCK_C": tile.block_channels}
        weights = [*_entering(builder, op, geometry, tile), *weights, *_leaving(builder, op, geometry, tile)]
    return launch(
        op,
        name,
        Grid(geometry.tiles(tile)),
        [builder.view(op.source), *weights, builder.view(op.output.whole)],
        {"CHAIN": chain, **constants},
        tile.warps,
        tile.stages,
    )


def _cell_taps(stage: ConvOp, pack: int) -> np.ndarray:
    """The 3x3 over pixels as a 3x3 over cells: [row, column, pack * in, pack * out]."""
    weight = stage.operands[0].weight.transpose(2, 3, 1, 0)
    split = weight.shape[2]
    taps = np.zeros((3, 3, pack, split, pack, split), np.float32)
    for pixel in range(pack):
        for column in range(3):
            cell, neighbour = divmod(pixel + column - 1, pack)
            taps[:, cell + 1, neighbour, :, pixel] = weight[:, column]
    return taps.reshape(3, 3, pack * split, pack * split)


def _by_split(matrices: np.ndarray, geometry: ChainGeometry, tile: ChainTile) -> np.ndarray:
    """[split, channels, split's channels] for one pixel as [step, split, block_channels, block] for a cell."""
    cells = np.stack([np.kron(np.eye(geometry.pack), matrix) for matrix in matrices])
    lanes = round_up(cells.shape[1], tile.block_channels)
    steps = padded(cells, RES2_SPLITS, lanes, geometry.block).reshape(
        RES2_SPLITS, -1, tile.block_channels, geometry.block
    )
    return steps.transpose(1, 0, 2, 3)


def _entering(builder: Builder, op: Res2Op, geometry: ChainGeometry, tile: ChainTile) -> list[Argument]:
    matrices = op.enter.operands[0].weight.reshape(RES2_SPLITS, op.split, -1).transpose(0, 2, 1)
    bias = padded(np.tile(op.enter.bias.reshape(RES2_SPLITS, -1), geometry.pack), RES2_SPLITS, geometry.block)
    return [builder.halves(_by_split(matrices, geometry, tile).transpose(0, 2, 1, 3), op), builder.floats(bias)]


def _leaving(builder: Builder, op: Res2Op, geometry: ChainGeometry, tile: ChainTile) -> list[Argument]:
    matrices = np.stack([operand.weight[:, :, 0, 0] for operand in op.leave.operands])
    bias = np.tile(op.leave.bias, geometry.pack)
    return [
        builder.halves(_by_split(matrices, geometry, tile).transpose(0, 1, 3, 2), op),
        builder.floats(padded(bias, round_up(len(bias), tile.block_channels))),
    ]
