"""The paper's gamma correction, with the exponent that a picture's mean decides."""

import triton
import triton.language as tl

from grpedge.kernels.common import await_inputs, gamma_for_mean, power
from grpedge.kernels.fields import FRAME_BYTES, field
from grpedge.kernels.resize import level_sum


@triton.jit
def gamma(
    frames, level_sums, canvas, batch,
    PICTURE: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """canvas = canvas ** gamma(mean), in place on what `resize` wrote. Padding, which is negative, only loses its sign.

    PROGRAMS programs share a picture, BLOCK values at a time. Each adds up the mean itself, in the same order.
    """
    VALUES: tl.constexpr = PICTURE.height * PICTURE.width * (1 if PICTURE.grey else 4)
    picture = tl.program_id(0) // PROGRAMS
    frame = frames + picture * FRAME_BYTES
    await_inputs(ARCH)
    pixels = field(frame, "height") * field(frame, "width")
    given = field(frame, "mean")
    measured = level_sum(level_sums, picture, PICTURE.tiles) / pixels.to(tl.float32)
    exponent = gamma_for_mean(tl.where(given < 0, measured, given))
    for block in range(tl.program_id(0) % PROGRAMS, (VALUES + BLOCK - 1) // BLOCK, PROGRAMS):
        index = block * BLOCK + tl.arange(0, BLOCK)
        levels = tl.load(canvas + picture * VALUES + index, mask=index < VALUES, other=0.0).to(tl.float32)
        corrected = tl.where(levels < 0, -levels, power(levels, exponent))
        tl.store(canvas + picture * VALUES + index, corrected.to(tl.float16), mask=index < VALUES)
