"""Drop-in modules on the fused ops. Each is its plain namesake with another `forward`, and the same state dict."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from grpedge.nn import blocks
from grpedge.nn.ops.batch_norm import batch_norm_silu, batch_statistics
from grpedge.nn.ops.conv import concat_conv, split_add_conv
from grpedge.nn.ops.gamma import gamma, plain_gamma
from grpedge.nn.ops.library import interpreted
from grpedge.nn.ops.pconv import pconv


def _may_fuse(x: object) -> bool:
    """False on a CPU, and for the tracers behind folding and export, which must see the plain layers."""
    return isinstance(x, Tensor) and (x.is_cuda or interpreted()) and not torch.jit.is_tracing()


class Gamma(nn.Module):
    """Gamma correction of N x C x H x W pictures on [0, 1]: by `exponent`, or by each picture's own mean."""

    def __init__(self, exponent: float | None = None) -> None:
        super().__init__()
        self.exponent = exponent

    def forward(self, images: Tensor) -> Tensor:
        return gamma(images, self.exponent) if _may_fuse(images) else plain_gamma(images, self.exponent)


class PConv(blocks.PConv):
    def forward(self, x: Tensor) -> Tensor:
        return pconv(x, self.conv.weight) if _may_fuse(x) else super().forward(x)


class ConvUnit(blocks.ConvUnit):
    """In training a 1x1 runs on our kernels. Any other convolution stays torch's, with our BatchNorm-SiLU after it."""

    def fuses(self, x: Tensor) -> bool:
        norm = self.norm
        return type(norm) is nn.BatchNorm2d and norm.training and norm.momentum is not None and _may_fuse(x)

    def forward(self, x: Tensor) -> Tensor:
        if not self.fuses(x):
            return super().forward(x)
        conv = self.conv
        if conv.kernel_size == conv.stride == (1, 1):
            return self.mix([x])
        z = conv(x)
        return self._normalize(z, *batch_statistics(z))

    def mix(self, parts: Sequence[Tensor], residual: Tensor | None = None) -> Tensor:
        """`residual + self(cat(parts, 1))` of a 1x1 unit that `fuses`."""
        return self._normalize(*concat_conv(list(parts), self.conv.weight), residual)

    def stage(self, x: Tensor, previous: Tensor | None) -> Tensor:
        """`self(x + previous)` of a 3x3 unit that `fuses`."""
        return self._normalize(*split_add_conv(x, previous, self.conv.weight))

    def _normalize(self, z: Tensor, mean: Tensor, variance: Tensor, residual: Tensor | None = None) -> Tensor:
        norm = self.norm
        y = batch_norm_silu(z, mean, variance, norm.weight, norm.bias, norm.eps, residual)
        running_mean, running_var, batches = norm.running_mean, norm.running_var, norm.num_batches_tracked
        if running_mean is not None and running_var is not None and batches is not None:
            assert norm.momentum is not None
            latest = [mean.to(running_mean.dtype), variance.to(running_var.dtype)]
            torch._foreach_lerp_([running_mean, running_var], latest, norm.momentum)
            batches.add_(1)
        return y


def _fused_units(x: Tensor, *units: nn.Module) -> list[ConvUnit]:
    """All of the units if all of them fuse, or else none."""
    fused = [unit for unit in units if isinstance(unit, ConvUnit) and unit.fuses(x)]
    return fused if len(fused) == len(units) else []


class Res2Block(blocks.Res2Block):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        use_fused_ops(self)

    def forward(self, x: Tensor) -> Tensor:
        units = _fused_units(x, *self.chain, self.leave)
        if not units:
            return super().forward(x)
        *chain, leave = units
        first, *splits = self.enter(x).chunk(blocks.RES2_SPLITS, 1)
        ys = [first]
        for unit, split in zip(chain, splits, strict=True):
            ys.append(unit.stage(split, ys[-1] if len(ys) > 1 else None))
        return leave.mix(ys, residual=x)


class ResC2Net(blocks.ResC2Net):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, hidden: int | None = None) -> None:
        super().__init__(inputs, outputs, depth, hidden)
        use_fused_ops(self)

    def forward(self, x: Tensor) -> Tensor:
        units = _fused_units(x, self.leave)
        if not units:
            return super().forward(x)
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return units[0].mix(parts)


FUSED_TWINS: dict[type[nn.Module], type[nn.Module]] = {
    blocks.ConvUnit: ConvUnit,
    blocks.PConv: PConv,
    blocks.Res2Block: Res2Block,
    blocks.ResC2Net: ResC2Net,
}


def use_fused_ops(network: nn.Module) -> None:
    """Switch the plain blocks in `network` to the ops, in place. Every parameter and buffer stays the same object."""
    for module in network.modules():
        module.__class__ = FUSED_TWINS.get(type(module), type(module))
