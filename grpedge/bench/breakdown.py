"""Where a frame's time goes: each stage and each layer or launch, beside the least that the hardware allows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from grpedge.bench.timing import interleave, over
from grpedge.detections import Thresholds, finish
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.decode import anchor_table, decode_rows
from grpedge.graph.nodes import Graph

if TYPE_CHECKING:
    from grpedge.backends.cpu import CpuBackend
    from grpedge.backends.triton import TritonBackend

_BYTES_A_VALUE = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1}
_COPIED_BYTES = 64 << 20


@dataclass(frozen=True)
class Roofline:
    """The most arithmetic and memory traffic that the hardware does in a second, and where those figures come from."""

    flops_per_s: float
    bytes_per_s: float
    source: str

    def row(self, name: str, seconds: float, flops: float = 0, moved: float = 0, **facts: Any) -> dict[str, Any]:
        least = max(flops / self.flops_per_s, moved / self.bytes_per_s)
        figures = {"flops": int(flops), "bytes": int(moved), "roofline_ms": round(1e3 * least, 5)}
        return {"name": name, **facts, "ms": round(1e3 * seconds, 5), **figures}


@dataclass(frozen=True)
class Breakdown:
    roofline: Roofline
    stages: list[dict[str, Any]]
    launches: list[dict[str, Any]]


def of_cpu(
    backend: CpuBackend,
    graph: Graph | None,
    frames: Sequence[Frame],
    canvas: Canvas,
    thresholds: Thresholds,
    seconds: float,
    threads: int | None,
) -> Breakdown:
    """An export has no `graph`, so its layers are not listed. Activations are taken to stay in the caches."""
    roofline = _measure_cpu(backend.precision, threads, seconds / 4)
    request, frame = backend.request_for(frames[0], canvas)
    box = request.load(frame)
    request.run()
    table, logits = anchor_table(backend.card.heads, canvas), request.logits.copy()
    candidates = decode_rows(logits, table, thresholds.conf)

    def load(each: Frame) -> None:
        loader, simplest = backend.request_for(each, canvas)
        loader.load(simplest)

    calls = {
        "resize and gamma": over(load, frames),
        "network": request.run,
        "decode": lambda: decode_rows(logits, table, thresholds.conf),
        "NMS": lambda: finish(candidates, box, thresholds, backend.card.class_names),
    }
    work = {"resize and gamma": (0, frames[0].pixels.nbytes), "decode": (0, logits.nbytes)}
    launches = _layers(backend, graph, frames[0], canvas, roofline, seconds / 4) if graph else []
    work["network"] = sum(row["flops"] for row in launches), sum(row["bytes"] for row in launches)
    times = interleave(calls, seconds / len(calls), rounds=2)
    return Breakdown(
        roofline, [roofline.row(name, times[name].p50_ms / 1e3, *work.get(name, ())) for name in calls], launches
    )


def _layers(
    backend: CpuBackend, graph: Graph, frame: Frame, canvas: Canvas, roofline: Roofline, seconds: float
) -> list[dict[str, Any]]:
    """OpenVINO's own counters, summed over the pieces of each convolution, and over each other kind of node."""
    request, frame = backend.request_for(frame, canvas, profile=True)
    request.load(frame)
    interleave({"profile": request.run}, seconds, rounds=1)
    spent: Counter[str] = Counter()
    for node in request.compiled.get_runtime_model().get_ordered_ops():
        facts, name = node.get_rt_info(), re.split("[:/]", node.get_friendly_name())[0]
        microseconds, kind = facts["execTimeMcs"].astype(str), facts["layerType"].astype(str)
        if microseconds.isdigit():
            spent[name if kind == "Convolution" and name in graph.weights else kind] += int(microseconds)
    rows = []
    for conv in graph.convs:
        weights = graph.weights[conv.name].weight.size // (3 if frame.grey and conv is graph.convs[0] else 1)
        flops = 2 * weights * canvas.height * canvas.width // graph.shapes[conv.name].stride ** 2
        moved = weights * _BYTES_A_VALUE[backend.precision]
        rows.append(roofline.row(conv.name, spent.pop(conv.name, 0) / 1e6, flops, moved, kernel="conv"))
    return rows + [roofline.row(f"every {kind}", time / 1e6, kernel=kind.lower()) for kind, time in spent.most_common()]


def _measure_cpu(precision: str, threads: int | None, seconds: float) -> Roofline:
    from grpedge.backends.cpu_runtime import core, openvino_config
    from grpedge.graph.onnx_form import OnnxBuilder

    channels, side, builder = 256, 32, OnnxBuilder()
    weight = np.random.default_rng(0).normal(0, 0.01, (channels, channels, 3, 3)).astype(np.float32)
    tensor = builder.input("x", np.uint8 if precision == "int8" else np.float32, [1, side, side, channels])
    if precision == "int8":
        tensor = builder.op("DequantizeLinear", tensor, 0.5, np.uint8(0))
    planes = builder.op("Transpose", tensor, perm=[0, 3, 1, 2])
    result = builder.op("Conv", planes, builder.int8_weights(weight) if precision == "int8" else weight)
    builder.output(
        "y", builder.op("Transpose", result, perm=[0, 2, 3, 1]), np.float32, [1, side - 2, side - 2, channels]
    )
    network = core().read_model(builder.finish().SerializeToString())
    request = core().compile_model(network, "CPU", openvino_config(precision, threads)).create_infer_request()
    request.get_input_tensor(0).data.fill(1)
    source, copy = np.ones((2, _COPIED_BYTES), np.uint8)
    calls = {"conv": lambda: request.infer(share_outputs=True), "copy": lambda: np.copyto(copy, source)}
    best = {name: min(latency.seconds) for name, latency in interleave(calls, seconds / 2, rounds=2).items()}
    flops = 2 * weight.size * (side - 2) ** 2
    return Roofline(
        flops / best["conv"], 2 * _COPIED_BYTES / best["copy"], "measured on one large convolution and copy"
    )


def of_triton(backend: TritonBackend, frames: Sequence[Frame], canvas: Canvas, whole_s: float) -> Breakdown:
    """Each launch timed alone on the device. `whole_s` is a frame's time from end to end."""
    roofline = Roofline(backend.target.flops_per_s, backend.target.bytes_per_s, "the GPU's nominal peaks")
    launches = [
        roofline.row(launch.label, seconds, launch.flops, launch.bytes + launch.weight_bytes, kernel=launch.kernel.name)
        for launch, seconds in backend.time_launches(frames[:1], canvas)
    ]
    totals = [sum(row[key] for row in launches) for key in ("ms", "flops", "bytes")]
    stages = [
        roofline.row("launches, pixels to candidates", totals[0] / 1e3, *totals[1:]),
        roofline.row("the rest: upload, Python and NMS", max(whole_s - totals[0] / 1e3, 0)),
    ]
    return Breakdown(roofline, stages, launches)
