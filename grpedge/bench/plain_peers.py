"""The network as plain ONNX, a node for a node, on OpenVINO and on ONNX Runtime."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.cpu_runtime import core, forbid_telemetry, half_precisions, openvino_config, processor
from grpedge.detections import Detections, Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import Model
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import to_canvas, to_rgb_planes


def plain_onnx(model: Model, canvas: Canvas, int8: Mapping[str, np.ndarray] | None = None) -> bytes:
    builder = OnnxBuilder(int8=int8, unsigned=True)
    builder.input(model.nodes[0].name, np.float32, [1, 3, canvas.height, canvas.width])
    builder.layers(model.graph)
    for index, name in enumerate(model.outputs):
        head = builder.op("Transpose", name, perm=[0, 2, 3, 1])
        builder.output(f"head{index}", head, np.float32, [1, f"rows{index}", f"columns{index}", "channels"])
    return bytes(builder.finish().SerializeToString())


class _PlainPeer(Backend):
    @abstractmethod
    def _run(self, planes: np.ndarray) -> Sequence[np.ndarray]: ...

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        planes = (to_rgb_planes(to_canvas(frame, canvas, self.card.preprocessing))[None] for frame in frames)
        results = [self._run(np.ascontiguousarray(each)) for each in planes]
        return [np.concatenate(head) for head in zip(*results, strict=True)]

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        return self._decode_on_host(self.heads(frames, canvas), frames, canvas, thresholds)


class OpenVinoPeer(_PlainPeer):
    name = "OpenVINO"

    def __init__(self, model: Model, canvas: Canvas, precision: str = "fp32", threads: int | None = None) -> None:
        self.card, self.canvas, self.hardware = model.card, canvas, processor()
        self.precision = Options(precision).choose_precision(self.name, ["fp32", "int8", *half_precisions()])
        network = core().read_model(plain_onnx(model, canvas, model.int8 if precision == "int8" else None))
        self._request = core().compile_model(network, "CPU", openvino_config(precision, threads)).create_infer_request()

    def _run(self, planes: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._request.infer([planes], share_inputs=True).to_tuple())


class OnnxRuntimePeer(_PlainPeer):
    name, precision, hardware = "ONNX Runtime", "fp32", "the CPU"

    def __init__(self, model: Model, canvas: Canvas, threads: int | None = None) -> None:
        forbid_telemetry()
        import onnxruntime

        self.card, self.canvas, self._input = model.card, canvas, model.nodes[0].name
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        # Its threads would otherwise go on spinning into the next rival's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(plain_onnx(model, canvas), options, ["CPUExecutionProvider"])

    def _run(self, planes: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._session.run(None, {self._input: planes}))
