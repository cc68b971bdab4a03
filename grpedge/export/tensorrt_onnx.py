"""The ONNX file that TensorRT builds from. Its three variants have the same bindings, and only the batch is dynamic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import numpy_helper

from grpedge.backends.tensorrt_bindings import INPUTS, OUTPUTS, VARIANT_KEY, EngineCard, Status
from grpedge.errors import UsageError
from grpedge.export.tensorrt_parts import inputs_of, split_parts, stem_part
from grpedge.frames import Frame
from grpedge.geometry import MAX_CANVAS_SIDE, Canvas, Letterbox
from grpedge.graph.model import Model
from grpedge.graph.nodes import Graph, Input
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.graph.onnx_stages import all_finite, decode
from grpedge.preprocess import GAMMA_RANGE, MEAN_RANGE, PAD_LEVEL, Preprocessing, ResizeFilter, resize

VARIANTS = ("whole", "blocks", "none")
PLUGIN_NAME = "GrpEdgeProgram"
TOP_K = 1024
MAX_BATCH = 1024
_MAX_TENSOR_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Shapes:
    """What an engine is built for. `frame` is a camera's height and width; without it, the host resizes to the canvas.

    `deep` frames have more than 8 bits, and come as float32.
    """

    canvas: Canvas
    batch: int = 1
    frame: tuple[int, int] | None = None
    grey: bool = False
    deep: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.batch <= MAX_BATCH:
            raise UsageError(f"batch {self.batch}: it must be from 1 to {MAX_BATCH}")
        height, width, channels = self.pixels
        if not all(1 <= side <= 2 * MAX_CANVAS_SIDE for side in (height, width)):
            raise UsageError(f"frame {height}x{width}: each side must be from 1 to {2 * MAX_CANVAS_SIDE}")
        if self.batch * height * width * channels > _MAX_TENSOR_ELEMENTS:
            raise UsageError(f"{self.batch} frames of {height}x{width} do not fit one TensorRT tensor: lower --batch")

    @property
    def pixels(self) -> tuple[int, int, int]:
        height, width = self.frame or (self.canvas.height, self.canvas.width)
        return height, width, 1 if self.grey else 3

    @property
    def letterbox(self) -> Letterbox | None:
        """How the engine resizes, if it does."""
        height, width, _ = self.pixels
        same = (height, width) == (self.canvas.height, self.canvas.width)
        return None if same else Letterbox.fit(height, width, self.canvas)

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        """Each input's shape after the batch."""
        return dict(zip(INPUTS, (self.pixels, (6,), (2,)), strict=True))


class Programs(Protocol):
    """Compiles what the plugin runs."""

    def whole(self) -> bytes: ...

    def part(self, graph: Graph, from_pixels: bool) -> bytes: ...


def engine_onnx(
    model: Model, shapes: Shapes, variant: str, precision: str = "fp16", programs: Programs | None = None
) -> onnx.ModelProto:
    """`programs` is needed unless the variant is `none`, which alone can be `int8`."""
    builder = OnnxBuilder(np.float16, model.int8 if precision == "int8" else None)
    for name, shape in shapes.inputs.items():
        builder.input(name, np.uint8 if name == "pixels" and not shapes.deep else np.float32, ["batch", *shape])
    area = shapes.canvas.height * shapes.canvas.width
    rows = min(TOP_K, sum(len(head.anchors_wh) * area // head.stride**2 for head in model.card.heads))
    if variant == "whole":
        assert programs is not None
        results = _plugin(builder, programs.whole(), _plugin_inputs(builder, shapes), OUTPUTS[:5], rows)
    else:
        region = _Region(builder, shapes)
        _layers(builder, model, region, programs if variant == "blocks" else None)
        results = _best_candidates(builder, model, region, rows)

    words = EngineCard(model.card, shapes.canvas, variant, precision).to_words()
    one_a_picture = builder.op("Concat", builder.op("Shape", "regions", end=1), [len(words)], axis=0)
    results.append(builder.op("Expand", words[None], one_a_picture))
    types = np.float32, np.float32, np.int32, np.int32, np.int32, np.int32
    sizes: list[list[int]] = [[rows, 4], [rows], [rows], [], [], [len(words)]]
    for name, tensor, dtype, size in zip(OUTPUTS, results, types, sizes, strict=True):
        builder.output(name, tensor, dtype, ["batch", *size])
    return builder.finish(model.card, **{VARIANT_KEY: variant})


def _plugin(
    builder: OnnxBuilder, program: bytes, inputs: Sequence[str], outputs: Sequence[str], rows: int
) -> list[str]:
    # TensorRT's parser would add a zero byte to a string, and has no uint8 fields.
    fields: Any = {"program": numpy_helper.from_array(np.frombuffer(program, np.int8)), "max_detections": rows}
    return builder.op_with_outputs(
        PLUGIN_NAME, inputs, outputs, domain="trt.plugins", plugin_version="1", plugin_namespace="", **fields
    )


def _plugin_inputs(builder: OnnxBuilder, shapes: Shapes) -> list[str]:
    """Plugins take no uint8. Half precision holds its values exactly."""
    return ["pixels" if shapes.deep else builder.cast("pixels", np.float16), *INPUTS[1:]]


def _layers(builder: OnnxBuilder, model: Model, region: _Region, programs: Programs | None) -> None:
    """Every tensor of the Graph, from standard operators or, with `programs`, partly from the plugin."""
    graph, stem = model.graph, stem_part(model.graph) if programs else None
    parts = [*([stem] if stem else []), *split_parts(graph)] if programs else []
    if stem is None:
        builder.cast(region.canvas(model.card.preprocessing), builder.dtype, name=graph.nodes[0].name)
    owners = {node.name: part for part in parts for node in part.nodes if not isinstance(node, Input)}
    for node in graph.nodes:
        part = owners.get(node.name)
        if part is None:
            builder.layers(graph, [node])
        elif programs and node is part.nodes[-1]:
            inputs = _plugin_inputs(builder, region.shapes) if part is stem else inputs_of(part)
            _plugin(builder, programs.part(part, from_pixels=part is stem), inputs, part.outputs, TOP_K)


class _Region:
    """Preprocessing in standard operators. Each column of `regions` and `thresholds` is a tensor of N x 1."""

    def __init__(self, builder: OnnxBuilder, shapes: Shapes) -> None:
        self.builder, self.shapes = builder, shapes
        op, (height, width, _) = builder.op, shapes.pixels
        columns = (op("Slice", name, [i], [i + 1], [1]) for name in INPUTS[1:] for i in range(shapes.inputs[name][0]))
        self.top, self.left, self.height, self.width, self.mean, self.full_scale, self.conf, self.iou = columns
        spare = op("Sub", float(height), self.height), op("Sub", float(width), self.width)
        # Standard operators cannot resize by a run-time amount, so the picture must already fit, and be centred.
        self._valid = [
            self._within(op("Min" if shapes.letterbox is None else "Max", *spare), 0, 0),
            self._within(self.height, 1, height),
            self._within(self.width, 1, width),
            op("Equal", self.top, op("Floor", op("Div", spare[0], 2.0))),
            op("Equal", self.left, op("Floor", op("Div", spare[1], 2.0))),
            op("LessOrEqual", self.mean, 1.0),
            self._within(self.full_scale, 1, 65535),
            self._within(self.conf, 0, 1),
            self._within(self.iou, 0, 1),
        ]

    def _within(self, value: str, low: float, high: float) -> str:
        op = self.builder.op
        return op("And", op("GreaterOrEqual", value, float(low)), op("LessOrEqual", value, float(high)))

    def _per_picture(self, column: str) -> str:
        return self.builder.op("Reshape", column, [-1, 1, 1, 1])

    def _inside(self) -> str:
        """N x 1 x H x W: whether a place in `pixels` belongs to the picture."""
        op, (height, width, _), sides = self.builder.op, self.shapes.pixels, []
        for start, size, places in (
            (self.top, self.height, np.arange(height, dtype=np.float32).reshape(1, 1, -1, 1)),
            (self.left, self.width, np.arange(width, dtype=np.float32).reshape(1, 1, 1, -1)),
        ):
            offset = op("Sub", places, self._per_picture(start))
            sides.append(op("And", op("GreaterOrEqual", offset, 0.0), op("Less", offset, self._per_picture(size))))
        return op("And", *sides)

    def _planes(self) -> str:
        """N x C x H x W in float32. What lies outside the picture is 0."""
        op = self.builder.op
        planes = op("Transpose", self.builder.cast("pixels", np.float32), perm=[0, 3, 1, 2])
        return planes if self.shapes.letterbox else op("Where", self._inside(), planes, 0.0)

    def faults(self) -> dict[Status, str]:
        """The status bits that the inputs set, each N x 1."""
        op, valid = self.builder.op, self._valid[0]
        for condition in self._valid[1:]:
            valid = op("And", valid, condition)
        faults = {Status.BAD_INPUT: op("Not", valid)}
        if self.shapes.deep:
            brightest = op("Reshape", op("ReduceMax", self._planes(), [1, 2, 3]), [-1, 1])
            faults[Status.ABOVE_FULL_SCALE] = op("Greater", brightest, self.full_scale)
        return faults

    def canvas(self, settings: Preprocessing) -> str:
        """The network's input in float32: resize, mean, gamma, pad."""
        op, box, levels = self.builder.op, self.shapes.letterbox, self._planes()
        area: Any = self._per_picture(op("Mul", self.height, self.width))
        if box is not None:
            method: ResizeFilter = settings.resize if box.shrinks else "bilinear"
            levels = _resample(self.builder, levels, 2, box.source_height, box.height, method)
            levels = op("Round", _resample(self.builder, levels, 3, box.source_width, box.width, method))
            area = float(box.height * box.width)
        levels = op("Div", levels, self._per_picture(self.full_scale))
        if settings.gamma == "auto":
            measured = op("Div", op("ReduceMean", op("ReduceSum", levels, [2, 3]), [1]), area)
            given = self._per_picture(self.mean)
            mean = op("Clip", op("Where", op("Less", given, 0.0), measured, given), *MEAN_RANGE)
            levels = op("Pow", levels, op("Clip", op("Div", math.log(0.5), op("Log", mean)), *GAMMA_RANGE))
        elif settings.gamma != 1:
            levels = op("Pow", levels, float(settings.gamma))
        if box is None:
            levels = op("Where", self._inside(), levels, PAD_LEVEL / 255)
        else:
            bottom, right = box.canvas.height - box.height - box.top, box.canvas.width - box.width - box.left
            levels = op("Pad", levels, [0, 0, box.top, box.left, 0, 0, bottom, right], PAD_LEVEL / 255)
        return op("Gather", levels, [0, 0, 0] if self.shapes.grey else [2, 1, 0], axis=1)


def _resample(builder: OnnxBuilder, planes: str, axis: int, source: int, size: int, method: ResizeFilter) -> str:
    """Resize one axis as a weighted sum of a few neighbours: TensorRT's own Resize cannot average."""
    taps = math.ceil(source / size) + 2
    first = np.arange(size) * source // size - 1
    indices = first[:, None] + (np.arange(taps) - first[:, None]) % taps
    # Each new pixel reads at most one tooth of each comb, so resizing the combs on the host gives the host's weights.
    combs = (np.arange(source)[:, None] % taps == np.arange(taps)).astype(np.float32)
    weights = resize(Frame(combs), Letterbox(source, taps, size, taps, 0, 0, Canvas.around(1, 1)), method)
    neighbours = builder.op("Gather", planes, np.clip(indices, 0, source - 1), axis=axis)
    weighted = builder.op("Mul", neighbours, weights[:, :, None] if axis == 2 else weights)
    return builder.op("ReduceSum", weighted, [axis + 1], keepdims=0)


def _best_candidates(builder: OnnxBuilder, model: Model, region: _Region, rows: int) -> list[str]:
    """The outputs of an engine that leaves NMS to the host."""
    op, cast = builder.op, builder.cast
    heads = [op("Transpose", cast(name, np.float32), perm=[0, 2, 3, 1]) for name in model.graph.outputs]
    boxes, scores, class_ids = decode(builder, heads, model.card)
    passing = op("ReduceSum", cast(op("Greater", scores, region.conf), np.float32), [1])
    scores, anchors = builder.op_with_outputs("TopK", [scores, [rows]], ["best_scores", "best_anchors"], axis=1)
    anchors = op("Unsqueeze", anchors, [2])
    boxes, class_ids = (op("GatherND", each, anchors, batch_dims=1) for each in (boxes, cast(class_ids, np.int32)))
    if box := region.shapes.letterbox:
        scale = [box.source_width / box.width, box.source_height / box.height] * 2
        boxes = op("Mul", op("Sub", boxes, [float(box.left), float(box.top)] * 2), scale)

    faults = region.faults() | {Status.NOT_FINITE: op("Not", op("Unsqueeze", all_finite(builder, heads), [1]))}
    status = op("Sum", *(op("Mul", cast(fault, np.float32), float(bit)) for bit, fault in faults.items()))
    passing = op("Where", op("Equal", status, 0.0), passing, 0.0)
    notes = op(
        "Where", op("Greater", passing, float(rows)), float(Status.NEEDS_NMS | Status.CAPPED), float(Status.NEEDS_NMS)
    )
    used = op("Less", np.arange(rows, dtype=np.float32)[None], passing)
    return [
        op("Where", op("Unsqueeze", used, [2]), boxes, 0.0),
        op("Where", used, scores, 0.0),
        op("Where", used, class_ids, np.int32(0)),
        op("Reshape", cast(op("Min", passing, float(rows)), np.int32), [-1]),
        op("Reshape", cast(op("Add", status, notes), np.int32), [-1]),
    ]
