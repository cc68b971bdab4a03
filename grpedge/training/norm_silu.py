"""Faster training on a CPU: BatchNorm and SiLU as one C++ kernel, and a one-channel stem for grey pictures.

In eager torch the first two take most of the time outside convolutions, and torch.compile does not shorten them.
The kernel is built for this very processor when training starts, in about two seconds, and nothing stays on the disk.
"""

import ctypes
import os
import platform
import subprocess
import tempfile
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from grpedge.nn.blocks import ConvUnit

_FLAGS = ("-std=c++17", "-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")


@cache
def _library() -> ctypes.CDLL:
    wide = ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "norm_silu.so"
        command = [
            os.environ.get("CXX", "c++"),
            *_FLAGS,
            *wide,
            str(Path(__file__).with_suffix(".cpp")),
            "-o",
            str(built),
        ]
        subprocess.run(command, check=True, capture_output=True)
        library = ctypes.CDLL(str(built))
    shape: list[Any] = [c_bool, c_int, c_int64, c_int64]
    library.norm_silu_forward.argtypes = [*shape, *[c_void_p] * 7, c_float, c_float]
    library.norm_silu_backward.argtypes = [*shape, c_void_p, c_void_p, c_int64, *[c_void_p] * 4]
    return library


def _shape(x: Tensor) -> tuple[bool, int, int, int]:
    return x.dtype == torch.bfloat16, torch.get_num_threads(), x.numel() // x.shape[1], x.shape[1]


class _NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, norm: Any) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        y, saved = torch.empty_like(x), gain.new_empty(4, len(gain))
        tensors = x, y, gain, shift, norm.running_mean, norm.running_var, saved
        _library().norm_silu_forward(*_shape(x), *map(Tensor.data_ptr, tensors), norm.eps, norm.momentum)
        ctx.save_for_backward(x, saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, saved = ctx.saved_tensors
        _, channels, height, width = x.shape
        pitch = dy.stride(3)
        if dy.stride() != (height * width * pitch, 1, width * pitch, pitch):
            dy, pitch = dy.contiguous(memory_format=torch.channels_last), channels
        dx, dgain, dshift = torch.empty_like(x), saved.new_empty(channels), saved.new_empty(channels)
        results = map(Tensor.data_ptr, (saved, dx, dgain, dshift))
        _library().norm_silu_backward(*_shape(x), x.data_ptr(), dy.data_ptr(), pitch, *results)
        return dx, dgain, dshift, None


class _FusedUnit(ConvUnit):
    def forward(self, x: Tensor) -> Tensor:
        y = self._grey_stem(x) if x.stride(1) == 0 and self.conv.kernel_size == (6, 6) else self.conv(x)
        suits_kernel = (
            y.is_cpu and y.dtype in (torch.float32, torch.bfloat16) and self.norm.weight.dtype == torch.float32
        )
        if self.norm.training and suits_kernel:
            return _NormSilu.apply(y, self.norm.weight, self.norm.bias, self.norm)
        return functional.silu(self.norm(y))

    def _grey_stem(self, x: Tensor) -> Tensor:
        """The 6x6 of stride 2 on three equal channels is a 3x3 on the 2x2 space-to-depth of one."""
        weight = functional.pixel_unshuffle(self.conv.weight.sum(1, keepdim=True), 2)
        cells = functional.pixel_unshuffle(x[:, :1], 2).contiguous(memory_format=torch.channels_last)
        return functional.conv2d(cells, weight, padding=1)


def fuse_for_cpu(network: nn.Module) -> str:
    """Switch a float32 network's ConvUnits in place, keeping their parameters. Returns what was done, in words."""
    try:
        _library()
    except (OSError, subprocess.CalledProcessError):
        return "plain BatchNorm and SiLU (with g++ installed, a fused kernel trains faster)"
    for module in network.modules():
        if type(module) is ConvUnit:
            module.__class__ = _FusedUnit
    return "fused BatchNorm and SiLU"
