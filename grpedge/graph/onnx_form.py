"""The Graph as standard ONNX operators, and the builder that every ONNX file of ours is written with."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from grpedge.graph.card import Card
from grpedge.graph.nodes import Add, Concat, Conv, Graph, Input, MaxPool, Node, Slice, Upsample

OPSET = 19  # the first whose Q/DQ nodes take half precision; TensorRT 10.3 reads it
IR_VERSION = 9
FORMAT_VERSION = 1

Dimensions = Sequence[int | str]


class OnnxBuilder:
    """Collects operators. A tensor is its name, and a Graph's tensors keep theirs, as N x C x H x W in `dtype`.

    With `int8` (a Model's calibration), each convolution reads its input and weights through symmetric Q/DQ nodes.
    TensorRT needs them signed. OpenVINO 2026.5 miscomputes signed ones in these networks, and needs `unsigned`.
    """

    def __init__(
        self, dtype: DTypeLike = np.float32, int8: Mapping[str, np.ndarray] | None = None, unsigned: bool = False
    ) -> None:
        self.dtype = np.dtype(dtype)
        self._zero = np.uint8(128) if unsigned else np.int8(0)
        self._int8 = int8 or {}
        self._quantized: dict[str, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, dtype: DTypeLike, shape: Dimensions) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, name: str, tensor: str, dtype: DTypeLike, shape: Dimensions) -> None:
        if tensor != name:
            self.op("Identity", tensor, name=name)
        self._outputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> str:
        """Python floats become float32 and Python integers int64, unless `dtype` says otherwise."""
        array = np.asarray(value, dtype)
        if dtype is None and array.dtype == np.float64:
            array = array.astype(np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def op(self, kind: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Add an operator with one result. An input that is not a name becomes a constant."""
        return self.op_with_outputs(kind, inputs, [name or f"{kind.lower()}{len(self._nodes)}"], **attributes)[0]

    def op_with_outputs(self, kind: str, inputs: Sequence[Any], outputs: Sequence[str], **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, outputs, name=outputs[0], **attributes))
        return list(outputs)

    def cast(self, tensor: str, dtype: DTypeLike, name: str | None = None) -> str:
        return self.op("Cast", tensor, name=name, to=element_type(dtype))

    def layers(self, graph: Graph, nodes: Iterable[Node] | None = None) -> None:
        """Add the graph's nodes, or some of them. The caller makes the tensors of Inputs and of nodes left out."""
        for node in graph.nodes if nodes is None else nodes:
            if isinstance(node, Conv):
                self._conv(graph, node)
            elif isinstance(node, Slice):
                self.op("Slice", *node.sources, [node.start], [node.stop], [1], name=node.name)
            elif isinstance(node, Concat):
                self.op("Concat", *node.sources, name=node.name, axis=1)
            elif isinstance(node, Add):
                self.op("Add", *node.sources, name=node.name)
            elif isinstance(node, Upsample):
                self.upsample(node.sources[0], name=node.name)
            elif isinstance(node, MaxPool):
                self.max_pool(node.sources[0], node.kernel, name=node.name)
            elif not isinstance(node, Input):
                raise TypeError(f"no ONNX form for {node}")

    def upsample(self, tensor: str, name: str | None = None) -> str:
        nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.op("Resize", tensor, "", [1.0, 1.0, 2.0, 2.0], name=name, **nearest)

    def max_pool(self, tensor: str, kernel: int, name: str | None = None) -> str:
        return self.op("MaxPool", tensor, name=name, kernel_shape=[kernel] * 2, pads=[kernel // 2] * 4)

    def silu(self, tensor: str, name: str | None = None) -> str:
        return self.op("Mul", tensor, self.op("Sigmoid", tensor), name=name)

    def round_weights(self, weight: np.ndarray, steps: int = 127) -> np.ndarray:
        """The values that `int8_weights` will store."""
        scale = self._weight_scale(weight, steps)[:, None, None, None]
        return np.clip(np.rint(weight / scale), -steps, steps) * scale.astype(np.float32)

    def int8_weights(self, weight: np.ndarray, steps: int = 127) -> str:
        """Weights stored as int8, from `-steps` to `steps`, with one scale for each output channel."""
        scale = self._weight_scale(weight, steps)
        stored = np.clip(np.rint(weight / scale[:, None, None, None]), -steps, steps).astype(np.int8)
        return self.op("DequantizeLinear", stored, scale, np.zeros(len(scale), np.int8), axis=0)

    def _weight_scale(self, weight: np.ndarray, steps: int) -> np.ndarray:
        least = max(float(np.finfo(self.dtype.name).tiny), 1e-12)
        return np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / steps, least).astype(self.dtype)

    def _conv(self, graph: Graph, node: Conv) -> None:
        (source,) = node.sources
        folded = graph.weights[node.name]
        weight: Any = folded.weight.astype(self.dtype)
        if source in self._int8:
            source, weight = self._through_int8(source), self.int8_weights(folded.weight)
        geometry: Any = {"strides": [node.stride] * 2, "pads": [node.padding] * 4}
        name = None if node.silu else node.name
        result = self.op("Conv", source, weight, folded.bias.astype(self.dtype), name=name, **geometry)
        if node.silu:
            self.silu(result, node.name)

    def _through_int8(self, tensor: str) -> str:
        if tensor not in self._quantized:
            scale = self.constant(max(float(np.abs(self._int8[tensor]).max()) / 127, 1e-4), self.dtype)
            steps = self.op("QuantizeLinear", tensor, scale, self._zero)
            self._quantized[tensor] = self.op("DequantizeLinear", steps, scale, self._zero)
        return self._quantized[tensor]

    def finish(self, card: Card | None = None, **metadata: str) -> onnx.ModelProto:
        """The ONNX model, with the card as JSON in its metadata."""
        graph = helper.make_graph(self._nodes, "grpedge", self._inputs, self._outputs, self._constants)
        domains = sorted({node.domain for node in self._nodes} - {""})
        opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(graph, producer_name="grpedge", ir_version=IR_VERSION, opset_imports=opsets)
        if card is not None:
            metadata |= {"grpedge_format": str(FORMAT_VERSION), "grpedge_card": json.dumps(card.to_json())}
        helper.set_model_props(model, metadata)
        return model


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
