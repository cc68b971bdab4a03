"""The `cpu` back end: OpenVINO on our ONNX. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.cpu_runtime import core
from grpedge.detections import Detections, Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import Model, load_model
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import to_canvas, to_rgb_planes


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, model: Model, options: Options | None = None) -> None:
        self._options = options or Options()
        self._model = model
        self._requests: dict[Canvas, Any] = {}
        self.card = model.card
        self.precision = self._options.choose_precision(self.name, ["fp32", "bf16"])
        self.hardware = core().get_property("CPU", "FULL_DEVICE_NAME").strip()

    def _request(self, canvas: Canvas) -> Any:
        if canvas not in self._requests:
            builder, graph = OnnxBuilder(), self._model.graph
            builder.input("canvas", np.float32, [1, 3, canvas.height, canvas.width])
            builder.layers(graph)
            for index, name in enumerate(graph.outputs):
                builder.output(f"head{index}", builder.op("Transpose", name, perm=[0, 2, 3, 1]), np.float32, "nhwc")
            config = {
                "INFERENCE_PRECISION_HINT": self.precision.replace("fp", "f"),
                "INFERENCE_NUM_THREADS": self._options.threads or 0,
            }
            network = core().read_model(builder.finish().SerializeToString())
            self._requests[canvas] = core().compile_model(network, "CPU", config).create_infer_request()
        return self._requests[canvas]

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        planes = (to_rgb_planes(to_canvas(frame, canvas, self.card.preprocessing))[None] for frame in frames)
        results = [self._request(canvas).infer([np.ascontiguousarray(each)]).to_tuple() for each in planes]
        return [np.concatenate(head) for head in zip(*results, strict=True)]

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        return self._decode_on_host(self.heads(frames, canvas), frames, canvas, thresholds)


def open_backend(path: Path, options: Options) -> Backend:
    return CpuBackend(load_model(path), options)
