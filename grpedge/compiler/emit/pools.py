"""The launch of the sppf kernel."""

from grpedge.compiler.emit.builder import Builder, launch
from grpedge.compiler.ops import VECTOR, PoolOp, ceil_div, power_of_two
from grpedge.compiler.program import Grid, Launch
from grpedge.compiler.targets import INTERPRETER, Target
from grpedge.kernels.shapes import Pools


def pool_launch(builder: Builder, op: PoolOp, target: Target) -> Launch:
    shape, halo = op.outputs[0], op.radii[-1]
    tile_width = power_of_two(4 * halo, 32)
    tile_height, block_channels = (min(power_of_two(shape.height), 32), 128) if target is INTERPRETER else (1, 32)
    block_channels = min(block_channels, power_of_two(shape.channels, VECTOR))
    outputs = [tensor.whole for tensor in op.outputs]
    pools = Pools(
        shape.height,
        shape.width,
        shape.channels,
        builder.pitch(op.source),
        tuple(map(builder.pitch, outputs)),
        op.radii,
        tuple(map(_hops, op.radii)),
        tile_height,
        tile_width,
        block_channels,
    )
    tiles = ceil_div(shape.height, tile_height) * ceil_div(shape.width, tile_width - 2 * halo)
    grid = Grid(tiles, y=ceil_div(shape.channels, block_channels))
    return launch(op, "sppf", grid, [builder.view(op.source), tuple(map(builder.view, outputs))], {"POOLS": pools})


def _hops(radius: int) -> tuple[int, ...]:
    """Taking in the maxima a hop to either side adds the hop to the radius, if it leaves no gap."""
    hops: list[int] = []
    while sum(hops) < radius:
        hops.append(min(2 * sum(hops) + 1, radius - sum(hops)))
    return tuple(hops)
