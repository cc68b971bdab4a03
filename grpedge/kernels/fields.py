"""Reads a field of a FRAME or SETTINGS record inside a kernel, by its name."""

import triton
import triton.language as tl

from grpedge.kernels import records

FRAME_BYTES = tl.constexpr(records.FRAME.itemsize)


@triton.jit
def field(record, NAME: tl.constexpr):
    """`record` points to bytes."""
    return tl.load((record + _offset(NAME)).to(_pointer_type(NAME)))


@triton.constexpr_function
def _offset(name):
    return (records.FRAME.fields | records.SETTINGS.fields)[name][1]


@triton.constexpr_function
def _pointer_type(name):
    dtype = (records.FRAME.fields | records.SETTINGS.fields)[name][0]
    return tl.pointer_type(tl.float32 if dtype.kind == "f" else tl.int32 if dtype.itemsize == 4 else tl.int64)
