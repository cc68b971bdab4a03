"""INT8 calibration: the range of every channel of every tensor, seen through the model's own preprocessing."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from grpedge.backends.cpu_runtime import core, openvino_config
from grpedge.errors import InputError
from grpedge.frames import Frame
from grpedge.graph.model import Model
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import to_canvas, to_rgb_planes


def calibrate(model: Model, frames: Iterable[Frame]) -> Model:
    """The model with an `int8` table. Nothing is clipped: the rare strong responses are the defects."""
    graph, canvas, builder = model.graph, model.card.size, OnnxBuilder()
    builder.input(graph.nodes[0].name, np.float32, [1, 3, canvas.height, canvas.width])
    builder.layers(graph)
    for kind in ("ReduceMin", "ReduceMax"):
        extremes = (builder.op(kind, name, [0, 2, 3], keepdims=0) for name in graph.shapes)
        builder.output(kind, builder.op("Concat", *extremes, axis=0), np.float32, ["channels"])
    network = core().read_model(builder.finish().SerializeToString())
    compiled = core().compile_model(network, "CPU", openvino_config())
    seen = [
        compiled(
            np.ascontiguousarray(to_rgb_planes(to_canvas(frame, canvas, model.card.preprocessing))[None])
        ).to_tuple()
        for frame in frames
    ]
    if not seen or not np.isfinite(seen).all():
        raise InputError("INT8 calibration needs at least one picture, and a model that gives finite values on it")
    lows, highs = np.swapaxes(seen, 0, 1)
    ranges = np.stack([lows.min(axis=0), highs.max(axis=0)])
    edges = np.cumsum([shape.channels for shape in graph.shapes.values()])[:-1]
    return replace(model, int8=dict(zip(graph.shapes, np.split(ranges, edges, axis=1), strict=True)))
