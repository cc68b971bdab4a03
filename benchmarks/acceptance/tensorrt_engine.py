"""Each variant of the TensorRT engine: built, checked against the float32 model, and timed with a CUDA graph."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from acceptance.results import Result, Setup
from grpedge.backends.base import Backend
from grpedge.bench.timing import interleave
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError, UnavailableError
from grpedge.export.tensorrt import EngineSettings, open_engine
from grpedge.export.tensorrt_check import Reference
from grpedge.export.tensorrt_onnx import VARIANTS
from grpedge.graph.model import load_model


def run(setup: Setup) -> Iterator[Result]:
    if not setup.on_gpu or find_spec("tensorrt") is None:
        yield Result("TensorRT engines", None, "they need TensorRT and a GPU")
        return
    model = load_model(setup.model_path)
    reference = Reference(model, EngineSettings(setup.canvas), setup.frames)
    engines: dict[str, Backend] = {}
    for variant in VARIANTS:
        name = f"--plugin {variant}"
        try:
            engine = open_engine(model, EngineSettings(setup.canvas, plugin=variant))
            yield Result(name, True, reference.check(engine))
            engines[variant] = engine
        except GrpEdgeError as error:
            yield Result(name, None if isinstance(error, UnavailableError) else False, str(error))
    if engines:
        calls = {
            name: partial(each.detect, setup.frames[:1], setup.canvas, Thresholds()) for name, each in engines.items()
        }
        figures = {f"{name}_ms": latency.p50_ms for name, latency in interleave(calls, 3).items()}
        yield Result("a host frame to boxes", True, figures=figures)
