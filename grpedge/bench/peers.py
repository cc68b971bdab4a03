"""Other ways to run the same network. Each is a back end, so it has our preprocessing, decoding and NMS for free."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from grpedge.backends.base import Backend
from grpedge.errors import UnavailableError
from grpedge.geometry import Canvas
from grpedge.graph.model import Model


@dataclass(frozen=True)
class Peer:
    """`open` raises GrpEdgeError where the peer cannot run."""

    name: str
    open: Callable[[], Backend]


def cpu_peers(model: Model, canvas: Canvas, threads: int | None = None, batch: int = 1) -> list[Peer]:
    plain = "grpedge.bench.plain_peers"
    precisions = ["fp32", "bf16", *(["int8"] if model.int8 else [])]
    return [
        _peer("PyTorch eager, fp32", "torch", "grpedge.bench.torch_peers", "TorchPeer", model, canvas, batch, "eager"),
        _peer("ONNX Runtime, fp32", "onnxruntime", plain, "OnnxRuntimePeer", model, canvas, threads),
        *(
            _peer(f"OpenVINO on plain ONNX, {each}", "openvino", plain, "OpenVinoPeer", model, canvas, each, threads)
            for each in precisions
        ),
    ]


def gpu_peers(model: Model, canvas: Canvas, batch: int = 1, device: int = 0) -> list[Peer]:
    """The first is the way that the paper timed its model."""
    ways = {
        "eager": "PyTorch eager, fp32",
        "half": "PyTorch eager, fp16, channels-last",
        "graph": "PyTorch, fp16, channels-last, CUDA graph",
        "compile": "torch.compile max-autotune, fp16, CUDA graph",
    }

    def engine(precision: str) -> Backend:
        from grpedge.export.tensorrt import EngineSettings, open_engine

        return open_engine(model, EngineSettings(canvas, batch, plugin="none", precision=precision, device=device))

    return [
        *(
            _peer(name, "torch", "grpedge.bench.torch_peers", "TorchPeer", model, canvas, batch, way, device)
            for way, name in ways.items()
        ),
        Peer("TensorRT, fp16, CUDA graph", lambda: engine("fp16")),
        Peer("TensorRT, int8, CUDA graph", lambda: engine("int8")),
    ]


def _peer(name: str, needs: str, module: str, kind: str, *arguments: Any) -> Peer:
    def open_peer() -> Backend:
        if find_spec(needs) is None:
            raise UnavailableError(f"{needs} is not installed")
        backend: Backend = getattr(import_module(module), kind)(*arguments)
        return backend

    return Peer(name, open_peer)
