"""YOLOv5 and GRP-YOLOv5: the only place where the layers are wired."""

import torch
from torch import Tensor, nn

from grpedge.graph.architecture import Architecture
from grpedge.nn.blocks import C3, SPPF, ConvUnit, PConv, ResC2Net


class Network(nn.Module):
    """Takes the canvas after gamma and padding (N x 3 x H x W, RGB on [0, 1]) and gives each head's logits."""

    def __init__(self, architecture: Architecture, classes: int, anchors: int = 3) -> None:
        super().__init__()
        self.architecture, self.classes, self.anchors = architecture, classes, anchors
        self.upsample = nn.Upsample(scale_factor=2)
        self._build_neck(self._build_backbone())

    def _width(self, path: str, default: int) -> int:
        return self.architecture.pruned.get(path, default)

    def _build_backbone(self) -> list[int]:
        """Returns the channels of the levels that feed the neck, finest first."""
        widths, depths = self.architecture.widths, self.architecture.depths
        stage = ResC2Net if self.architecture.res2 else C3
        channels = [self._width("stem", widths[0])]
        self.stem = ConvUnit(3, channels[0], 6, 2)
        self.downs, self.stages = nn.ModuleList(), nn.ModuleList()
        for index, (width, depth) in enumerate(zip(widths[1:], depths, strict=True)):
            down = self._width(f"downs.{index}", width)
            self.downs.append(ConvUnit(channels[-1], down, 3, 2))
            channels.append(self._width(f"stages.{index}", width))
            self.stages.append(stage(down, channels[-1], depth, self._width(f"stages.{index}.hidden", width // 2)))
        pooled = self._width("sppf", widths[-1])
        self.sppf = SPPF(channels[-1], pooled, self._width("sppf.hidden", widths[-1] // 2))
        return [*channels[-len(self.architecture.strides) : -1], pooled]

    def _build_neck(self, levels: list[int]) -> None:
        widths = self.architecture.widths[-len(levels) :]
        self.laterals, self.top_down = nn.ModuleList(), nn.ModuleList()
        channels, laterals = levels[-1], []
        for index, (level, width) in enumerate(zip(levels[-2::-1], widths[-2::-1], strict=True)):
            laterals.append(self._width(f"laterals.{index}", width))
            self.laterals.append(ConvUnit(channels, laterals[-1]))
            channels = self._width(f"top_down.{index}", width)
            self.top_down.append(self._fusion(f"top_down.{index}", laterals[-1] + level, channels, width))
        self.descents, self.bottom_up = nn.ModuleList(), nn.ModuleList()
        outputs = [channels]
        for index, width in enumerate(widths[1:]):
            descent = self._width(f"descents.{index}", widths[index])
            self.descents.append(ConvUnit(outputs[-1], descent, 3, 2))
            outputs.append(self._width(f"bottom_up.{index}", width))
            self.bottom_up.append(self._fusion(f"bottom_up.{index}", descent + laterals.pop(), outputs[-1], width))
        self.heads = nn.ModuleList(nn.Conv2d(width, self.anchors * (5 + self.classes), 1) for width in outputs)

    def _fusion(self, path: str, inputs: int, outputs: int, width: int) -> nn.Module:
        fusion = nn.Sequential()
        if self.architecture.pconv:
            fusion.add_module("pconv", PConv(inputs))
        hidden = self._width(f"{path}.hidden", width // 2)
        fusion.add_module("c3", C3(inputs, outputs, self.architecture.neck_depth, hidden, residual=False))
        return fusion

    def features(self, canvas: Tensor) -> list[Tensor]:
        """What each head reads, finest first."""
        x, levels = self.stem(canvas), []
        for down, stage in zip(self.downs, self.stages, strict=True):
            x = stage(down(x))
            levels.append(x)
        x, laterals = self.sppf(levels.pop()), []
        for lateral, fusion in zip(self.laterals, self.top_down, strict=True):
            laterals.append(lateral(x))
            x = fusion(torch.cat([self.upsample(laterals[-1]), levels.pop()], 1))
        features = [x]
        for descent, fusion in zip(self.descents, self.bottom_up, strict=True):
            features.append(fusion(torch.cat([descent(features[-1]), laterals.pop()], 1)))
        return features

    def forward(self, canvas: Tensor) -> list[Tensor]:
        return [head(x) for head, x in zip(self.heads, self.features(canvas), strict=True)]
