"""How the ops are registered, where their kernels can run, and the layout that the kernels take.

An op has three layers. The public op chooses between the kernels and plain torch, so the fallback, autocast and ONNX
export need nothing more. Below it an autograd Function saves tensors. Below that, private ops launch kernels, and are
all that torch.compile sees.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, List, TypeVar, cast  # noqa: UP035

import torch
from torch import Tensor

Tensors = List[Tensor]  # noqa: UP006 (older releases of torch derive a schema from this spelling only)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("grpedge", "DEF")
_FIRST_CAPABILITY = (8, 0)  # Triton gives older GPUs no tensor cores
_FIRST_TRITON = (3, 6)
_interpreting = False


def _register(function: _Function, dispatch_key: str) -> _Function:
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, dispatch_key)
    return cast(_Function, getattr(torch.ops.grpedge, name).default)


def public_op(function: _Function) -> _Function:
    """Register a function that is written in other ops, and takes its gradient from them."""
    return _register(function, "CompositeImplicitAutograd")


def kernel_op(fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Register a function that launches kernels. `fake` only allocates its results."""

    def register(function: _Function) -> _Function:
        op = _register(function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"grpedge::{function.__name__}", fake, lib=_LIBRARY)
        return op

    return register


@contextmanager
def interpreting() -> Iterator[None]:
    """Run the kernels on CPU tensors too, in Triton's interpreter. It is slow, and proves them without a GPU."""
    global _interpreting
    before, _interpreting = _interpreting, True
    try:
        yield
    finally:
        _interpreting = before


def interpreted() -> bool:
    return _interpreting or os.environ.get("TRITON_INTERPRET") == "1"


@cache
def why_no_kernels(device: torch.device, dtype: torch.dtype, in_interpreter: bool = False) -> str | None:
    """What keeps the kernels from running on `device` in `dtype`, if anything."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the kernels do not take {dtype}"
    if find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _FIRST_TRITON:
        return f"the kernels need Triton 3.6 or later, not {triton.__version__}"
    if in_interpreter and device.type == "cpu":
        return "Triton's interpreter gets bfloat16 wrong" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        return f"the kernels need an Ampere GPU or later, not a {torch.cuda.get_device_name(device)}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its launcher here, and reports a missing C compiler in several ways.
        return f"Triton cannot start: {error}"
    return None


def kernels_take(dtype: torch.dtype, first: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels can work in `dtype` on a batch of pictures and the tensors that go with it."""
    device = first.device
    return (
        first.dim() == 4
        and first.numel() > 0
        and why_no_kernels(device, dtype, not first.is_cuda and interpreted()) is None
        and all(other is None or other.device == device for other in others)
        and not torch.onnx.is_in_onnx_export()
    )


def convolution_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch would convolve `x`."""
    kind = "cuda" if x.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


def pixel_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` with each pixel's channels side by side, and the elements from one pixel to the next.

    A channels-last tensor, or a slice of its channels, is not copied.
    """
    _, channels, height, width = x.shape
    strides = x.stride()
    pitch = strides[3]
    if pitch >= channels and strides == (height * width * pitch, 1, width * pitch, pitch):
        return x, pitch
    return x.contiguous(memory_format=torch.channels_last), channels


def empty_pixels(like: Tensor, channels: int) -> Tensor:
    """A channels-last tensor of the same pictures."""
    batch, _, height, width = like.shape
    return like.new_empty_strided(
        (batch, channels, height, width), (height * width * channels, 1, width * channels, channels)
    )


def pixel_count(x: Tensor) -> int:
    batch, _, height, width = x.shape
    return batch * height * width


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the GPU that holds its output, which need not be the current one."""
    if output.is_cuda or not _interpreting:
        with torch.cuda.device_of(output):
            kernel[grid](output, *arguments, **constants)
    else:
        from grpedge.kernels.interpreter import interpret

        constants = {name: value for name, value in constants.items() if name not in ("num_warps", "num_stages")}
        interpret(kernel, grid, output, *arguments, seed=0, **constants)
