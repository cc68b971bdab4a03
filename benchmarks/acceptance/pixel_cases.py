"""Frames of every kind, and the comparison of the canvas that the kernels make of each with the host's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from grpedge.compiler.executor import Executor
from grpedge.compiler.plan import plan
from grpedge.compiler.program import Program
from grpedge.compiler.targets import Target
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.card import Card, Head
from grpedge.graph.nodes import Conv, ConvWeights, Graph, Input
from grpedge.preprocess import Preprocessing, gamma_of, resize, to_canvas, to_rgb_planes

CANVAS = Canvas(32, 64)
_HALF_PRECISION = 4 * 2**-11  # a level is rounded before and after gamma, and undoing a gamma of 0.4 magnifies that


@dataclass(frozen=True)
class PixelCase:
    """`view` turns random pixels of `shape`, which are darker than mid-grey, into the frame's."""

    name: str
    shape: tuple[int, ...]
    settings: Preprocessing = Preprocessing()  # noqa: RUF009 (it is frozen)
    bit_depth: int = 8
    view: Callable[[np.ndarray], np.ndarray] = np.asarray
    mean: float | None = None
    grey_program: bool = False
    levels: float = 0  # where float32 sums in another order can round a mean the other way

    def program(self, target: Target) -> Program:
        """A network whose logits are the canvas: the 2x2 pixels of a cell, each R, G, B."""
        weight = np.eye(12, dtype=np.float32).reshape(12, 2, 2, 3).transpose(0, 3, 1, 2)
        nodes = Input("canvas", (), 3, 1), Conv("cells", ("canvas",), 12, 2, 2, 0, False)
        graph = Graph(nodes, ("cells",), {"cells": ConvWeights(weight, np.zeros(12, np.float32))})
        card = Card(tuple("abcdefg"), (Head(2, ((1.0, 1.0),)),), CANVAS, self.settings)
        return plan(graph, CANVAS, target, card=card, grey=self.grey_program)

    def error(self, executor: Executor) -> float:
        """The largest difference before gamma, as a share of what is allowed: float16 rounding and `levels`."""
        levels = np.random.default_rng(0).random(self.shape) ** 2 * ((1 << self.bit_depth) - 1)
        pixels = self.view(levels.round().astype(np.uint8 if self.bit_depth == 8 else np.uint16))
        logits = np.empty((1, executor.program.anchors, 12), np.float32)
        executor.examine([Frame(pixels, self.bit_depth, self.mean)], 1.0, logits)
        cells = logits.reshape(CANVAS.height // 2, CANVAS.width // 2, 2, 2, 3)
        found = cells.transpose(4, 0, 2, 1, 3).reshape(3, CANVAS.height, CANVAS.width)

        integers = pixels if pixels.dtype.kind == "u" else pixels.astype(np.uint16)
        frame = Frame(
            np.ascontiguousarray(integers if pixels.ndim == 2 else integers[:, :, :3]), self.bit_depth, self.mean
        )
        box = Letterbox.fit(frame.height, frame.width, CANVAS)
        undo = 1 / gamma_of(frame, resize(frame, box, self.settings.resize), self.settings.gamma)
        expected = to_rgb_planes(to_canvas(frame, CANVAS, self.settings)) ** undo
        return float(
            (
                np.abs(found**undo - expected) / (self.levels / frame.full_scale + _HALF_PRECISION * expected + 1e-6)
            ).max()
        )


_BILINEAR = Preprocessing("bilinear", 1.0)
PIXEL_CASES = (
    PixelCase("the canvas's own size", (32, 64, 3)),
    PixelCase("padded, not resized", (32, 41, 3)),
    PixelCase("area by a whole factor", (96, 150, 3)),
    PixelCase("area by two", (64, 100, 3)),
    PixelCase("area by four", (128, 200, 3)),
    PixelCase("area by a fraction", (101, 233, 3), levels=1.5),
    PixelCase("area, barely", (33, 65, 3), levels=1.5),
    PixelCase("enlarged", (9, 14, 3)),
    PixelCase("one pixel", (1, 1, 3)),
    PixelCase("a thin strip", (2, 700, 3), levels=1.5),
    PixelCase("grey on a colour Program", (50, 70), levels=1.5),
    PixelCase("grey on a grey Program", (75, 61), grey_program=True, levels=1.5),
    PixelCase("BGRA", (40, 90, 4), levels=1.5),
    PixelCase("RGB seen as BGR", (40, 90, 3), view=lambda rgb: rgb[:, :, ::-1], levels=1.5),
    PixelCase("a pitched, flipped view", (120, 200, 3), view=lambda whole: whole[100:10:-1, 7:190:2], levels=1.5),
    PixelCase("planar", (3, 45, 80), view=lambda planes: planes.transpose(1, 2, 0), levels=1.5),
    PixelCase("12 bits", (70, 99), bit_depth=12, grey_program=True, levels=1.5),
    PixelCase("16 bits", (70, 99, 3), bit_depth=16, levels=1.5),
    PixelCase(
        "levels in float16", (45, 80, 3), bit_depth=10, view=lambda levels: levels.astype(np.float16), levels=1.5
    ),
    PixelCase(
        "levels in float32", (45, 80, 3), bit_depth=16, view=lambda levels: levels.astype(np.float32), levels=1.5
    ),
    PixelCase("a tile with its frame's mean", (32, 64, 3), mean=0.7),
    PixelCase("bilinear, shrunk", (101, 233, 3), _BILINEAR),
    PixelCase("bilinear, enlarged, 16 bits", (11, 17, 3), _BILINEAR, 16, levels=1.5),
    PixelCase("a fixed gamma", (50, 70, 3), Preprocessing("area", 1.8), levels=1.5),
)
