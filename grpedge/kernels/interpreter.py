"""Runs a kernel on the CPU, in Triton's interpreter, on raw host addresses.

TRITON_INTERPRET would decide for the whole process, at import, and nothing could be compiled afterwards. Here Triton
is switched over for the length of one launch and then restored, so the same functions can be interpreted and compiled.
"""

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# Held while Triton's language is switched over. Whoever compiles must hold it too.
LOCK = threading.RLock()


@dataclass(frozen=True)
class Address:
    """A host pointer to elements of a Triton type such as `fp16`."""

    value: int
    dtype: str


def interpret(kernel: JITFunction, grid: tuple[int, ...], *args: Any, seed: int | None = None, **keywords: Any) -> None:
    """Run every program of `grid`, in order or shuffled by `seed`. A pointer is an Address or a CPU torch tensor.

    Launch options among the keywords, such as `num_warps`, are ignored.
    """
    shape = (*grid, 1, 1)[:3]
    programs = list(itertools.product(*map(range, shape)))
    if seed is not None:
        random.Random(seed).shuffle(programs)
    # A GPU overflows to infinity in silence, and kernels count on that.
    with LOCK, _interpreting(type(kernel)), np.errstate(all="ignore"):
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        constants = {name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)}
        values = {
            name: given[name] if name in constants else _tensor(given[name])
            for name in kernel.arg_names
            if name in given
        }
        interpreter.interpreter_builder.set_grid_dim(*shape)
        for program in programs:
            interpreter.interpreter_builder.set_grid_idx(*program)
            kernel(**values)


def _tensor(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_tensor, value))
    if isinstance(value, Address):
        pointer = tl.str_to_ty(f"*{value.dtype}", None)
        return tl.tensor(interpreter.TensorHandle(np.array([value.value], np.uint64), pointer), pointer)
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    rewritten: Callable[..., Any] = interpreter.FunctionRewriter(function).rewrite_ast()
    return rewritten


def _call(kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **kwargs)


def _dot(first: Any, second: Any, sums: Any, *_: Any) -> Any:
    """In float32 throughout, where NumPy has BLAS."""
    product = first.data.astype(np.float32, copy=False) @ second.data.astype(np.float32, copy=False)
    return interpreter.TensorHandle((product + sums.data).astype(sums.data.dtype, copy=False), sums.dtype.scalar)


def _splat(block: Any, value: Any) -> Any:
    """A view, where Triton fills an array."""
    return interpreter.TensorHandle(np.broadcast_to(value.data.reshape(-1)[0], block.shape), value.dtype.scalar)


@contextmanager
def _interpreting(kernel_type: type) -> Iterator[None]:
    """`kernel_type` is what `triton.jit` makes, which is another class if TRITON_INTERPRET is set after all."""
    builder = interpreter.interpreter_builder
    # Triton patches the modules that a function's globals name: here `tl`, and `core` for its standard library.
    scopes = [interpreter._patch_lang(_call), interpreter._patch_lang(tl.zeros.fn)]
    try:
        scopes[-1].set_attr(kernel_type, "__call__", _call)
        # Triton 3.6 converts a one-element array with int(), which NumPy 2.4 refuses.
        scopes[-1].set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        # The overflow checks triple the integer work, and their result is dropped unless Triton is debugging.
        scopes[-1].set_attr(builder, "options", replace(builder.options, sanitize_overflow=False))
        scopes[-1].set_attr(builder, "create_dot", _dot)
        scopes[-1].set_attr(builder, "create_splat", _splat)
        yield
    finally:
        for scope in reversed(scopes):
            scope.restore()
