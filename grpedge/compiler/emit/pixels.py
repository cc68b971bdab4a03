"""Launches of the resize and gamma kernels."""

from dataclasses import replace

from grpedge.compiler.arena import TICKETS_POINTER
from grpedge.compiler.emit.builder import Argument, Builder, launch
from grpedge.compiler.ops import PixelsOp, ceil_div, power_of_two
from grpedge.compiler.program import COUNTS, FRAMES, Grid, Launch, Pointer
from grpedge.compiler.targets import INTERPRETER, Target
from grpedge.geometry import Canvas
from grpedge.kernels.shapes import Picture

_MOST_GAMMA_PROGRAMS = 512  # for one picture: each of them adds up the whole mean


def level_sums(canvas: Canvas, target: Target) -> int:
    """The resize kernel's programs for one picture, each of which stores a float32 sum."""
    return ceil_div(canvas.height * canvas.width, _block(canvas, target))


def _block(canvas: Canvas, target: Target) -> int:
    return min(power_of_two(canvas.height * canvas.width), 1 << 14) if target is INTERPRETER else 512


def _picture(op: PixelsOp, target: Target) -> Picture:
    canvas = Canvas(2 * op.output.height, 2 * op.output.width)
    gamma = 0.0 if op.settings.gamma == "auto" else float(op.settings.gamma)
    blocks = _block(canvas, target), level_sums(canvas, target)
    return Picture(canvas.height, canvas.width, op.grey, op.settings.resize == "area", gamma, *blocks)


def pixel_launches(builder: Builder, op: PixelsOp, target: Target, scratch: Pointer) -> list[Launch]:
    picture = _picture(op, target)
    frames, sums = Argument(Pointer(FRAMES, 0), "u8"), Argument(scratch, "fp32")
    canvas, counters = (
        builder.view(op.output.whole),
        [Argument(at, "i32") for at in (Pointer(COUNTS, 0), TICKETS_POINTER)],
    )
    resize = launch(op, "resize", Grid(picture.tiles), [frames, canvas, sums, *counters], {"PICTURE": picture})
    # A frame's size is not known yet, so it is counted as one of the canvas's size, in 8 bits.
    resize = replace(resize, bytes=op.bytes + picture.height * picture.width * (1 if op.grey else 3))
    if picture.gamma:
        return [resize]
    block = 4 * picture.block
    programs = min(ceil_div(op.bytes // 2, block), _MOST_GAMMA_PROGRAMS)
    constants = {"PICTURE": picture, "PROGRAMS": programs, "BLOCK": block}
    gamma = launch(op, "gamma", Grid(programs), [frames, sums, canvas], constants)
    return [resize, replace(gamma, bytes=2 * op.bytes)]
