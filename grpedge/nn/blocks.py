"""The building blocks of YOLOv5 and GRP-YOLOv5, in plain torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from grpedge.graph.model import NORM_EPSILON

RES2_SPLITS = 4


class ConvUnit(nn.Module):
    """Convolution, BatchNorm, SiLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=NORM_EPSILON, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.norm(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.mix = ConvUnit(channels, channels)
        self.spatial = ConvUnit(channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.spatial(self.mix(x))
        return x + y if self.residual else y


class C3(nn.Module):
    """A chain of bottlenecks beside a bypass, joined by a 1x1."""

    def __init__(self, inputs: int, outputs: int, depth: int, hidden: int, residual: bool = True) -> None:
        super().__init__()
        self.enter = ConvUnit(inputs, hidden)
        self.bypass = ConvUnit(inputs, hidden)
        self.blocks = nn.Sequential(*(Bottleneck(hidden, residual) for _ in range(depth)))
        self.leave = ConvUnit(2 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        entered, bypassed = self.enter(x), self.bypass(x)
        return self.leave(torch.cat([self.blocks(entered), bypassed], 1))


class Res2Block(nn.Module):
    """1x1, then y1 = x1, y2 = K2(x2), yi = Ki(xi + y(i-1)) on four splits, then 1x1, plus the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels % RES2_SPLITS:
            raise ValueError(f"a Res2 block splits its channels in {RES2_SPLITS}, which {channels} does not allow")
        split = channels // RES2_SPLITS
        self.enter = ConvUnit(channels, channels)
        self.chain = nn.ModuleList(ConvUnit(split, split, 3) for _ in range(RES2_SPLITS - 1))
        self.leave = ConvUnit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        splits = self.enter(x).chunk(RES2_SPLITS, 1)
        ys = [splits[0]]
        for index, stage in enumerate(self.chain, 1):
            ys.append(stage(splits[index] if index == 1 else splits[index] + ys[-1]))
        return x + self.leave(torch.cat(ys, 1))


class ResC2Net(nn.Module):
    """1x1, split in two, Res2 blocks in sequence on the second half, then a 1x1 over both halves and every block."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, hidden: int | None = None) -> None:
        super().__init__()
        hidden = hidden or outputs // 2
        self.enter = ConvUnit(inputs, 2 * hidden)
        self.blocks = nn.ModuleList(Res2Block(hidden) for _ in range(depth))
        self.leave = ConvUnit((2 + depth) * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        halves = self.enter(x).chunk(2, 1)
        parts = [halves[0], halves[1]]
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class PConv(nn.Module):
    """A bare 3x3 on the first quarter of the channels. The rest pass untouched."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sizes = [channels // 4, channels - channels // 4]
        self.conv = nn.Conv2d(channels // 4, channels // 4, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = x.split(self.sizes, 1)
        return torch.cat([self.conv(parts[0]), parts[1]], 1)


class SPPF(nn.Module):
    """Three 5x5 max pools in sequence, all kept, between two 1x1s."""

    def __init__(self, inputs: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.enter = ConvUnit(inputs, hidden)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.leave = ConvUnit(4 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return self.leave(torch.cat(parts, 1))
