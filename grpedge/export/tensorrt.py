"""`grpedge export` for TensorRT: build each variant, check it, and keep the fastest; or write its ONNX for trtexec."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from grpedge.backends.base import Backend
from grpedge.backends.cuda_build import PLUGIN_FILE, build_part, build_program, choose_target, plugin_library
from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_engine import Engine
from grpedge.backends.tensorrt_library import find_gpu, import_tensorrt
from grpedge.compiler.driver import Device
from grpedge.detections import Thresholds
from grpedge.devices import OLDEST_CAPABILITY
from grpedge.errors import GrpEdgeError, UnavailableError, UsageError
from grpedge.export.tensorrt_build import build_engine, trtexec_line
from grpedge.export.tensorrt_check import Reference
from grpedge.export.tensorrt_onnx import VARIANTS, Shapes, engine_onnx
from grpedge.files import refuse_existing, write_whole
from grpedge.frames import Frame
from grpedge.graph.model import Model
from grpedge.graph.nodes import Graph

_TIMED_ROUNDS = 30
Say = Callable[[str], None]


@dataclass(frozen=True)
class EngineSettings(Shapes):
    """Without `plugin`, every variant that can be built is tried. `auto` precision is int8 for a calibrated model,
    unless a plugin is asked for. `arch`, `cuda` and `jetpack` name another station than this machine.
    """

    plugin: str | None = None
    precision: str = "auto"
    arch: str | None = None
    cuda: str | None = None
    jetpack: str | None = None
    device: int = 0

    def precision_for(self, model: Model) -> str:
        if self.plugin not in (None, *VARIANTS):
            raise UsageError(f"plugin {self.plugin!r}: choose from {', '.join(VARIANTS)}")
        if self.precision not in ("auto", "fp16", "int8"):
            raise UsageError(f"precision {self.precision}: an engine is fp16 or int8")
        standard = self.plugin in (None, "none")
        if self.precision == "int8" and not standard:
            raise UsageError(f"--plugin {self.plugin} runs in fp16: int8 needs --plugin none")
        if self.precision == "int8" and not model.int8:
            raise UsageError("int8 needs a calibrated model: give pictures with --int8 DATASET")
        return "int8" if model.int8 and standard and self.precision != "fp16" else "fp16"


@dataclass(frozen=True)
class TensorRtExport:
    """What was written, lines that say how it went, and whether `path` is a model that this machine can run."""

    path: Path
    summary: tuple[str, ...]
    runs_here: bool


def export_tensorrt(
    model: Model,
    path: Path,
    settings: EngineSettings,
    *,
    frames: Sequence[Frame] = (),
    overwrite: bool = False,
    say: Say = lambda _: None,
) -> TensorRtExport:
    """Write an engine to `path`. Where none can be built, write its ONNX beside it, and give the trtexec command."""
    precision = settings.precision_for(model)
    try:
        workshop = _Workshop(model, settings)
    except UnavailableError as error:
        refuse_existing(path.with_suffix(".onnx"), overwrite)
        written = _write_onnx(model, path.with_suffix(".onnx"), path, settings, frames, say)
        return TensorRtExport(written.path, (f"No engine was built: {error}.", *written.summary), runs_here=False)

    reference, summary = Reference(model, settings, frames, int8=precision == "int8"), []
    built: dict[str, tuple[bytes, Backend, str]] = {}
    for variant in [settings.plugin] if settings.plugin else ["none"] if precision == "int8" else VARIANTS:
        say(f"Building the {precision} engine with --plugin {variant}")
        try:
            plan, backend = workshop.build(variant)
            built[variant] = plan, backend, reference.check(backend)
        except GrpEdgeError as error:
            if settings.plugin:
                raise
            summary.append(f"--plugin {variant} was left out: {error}")
    if not built:
        raise GrpEdgeError("no engine was written. " + ". ".join(summary))
    times = _milliseconds([backend for _, backend, _ in built.values()], reference.frames[0], settings)
    summary += [
        f"--plugin {variant}: {ms:.3f} ms for {settings.batch}" for variant, ms in zip(built, times, strict=True)
    ]
    _, fastest = min(zip(times, built, strict=True))
    plan, backend, verdict = built[fastest]
    write_whole(path, plan)
    summary.append(f"Kept --plugin {fastest}, {precision}, for {backend.hardware} only: {verdict}.")
    if fastest != "none":
        summary.append(f"Programs that open this engine must first load {plugin_library()}.")
    return TensorRtExport(path, tuple(summary), runs_here=True)


def export_tensorrt_onnx(
    model: Model, path: Path, settings: EngineSettings, *, frames: Sequence[Frame] = (), say: Say = lambda _: None
) -> TensorRtExport:
    """Write the ONNX file that TensorRT builds from, and give the trtexec command for it."""
    return _write_onnx(model, path, path.with_suffix(".engine"), settings, frames, say)


def open_engine(model: Model, settings: EngineSettings) -> Backend:
    """One variant, built in memory and not checked."""
    return _Workshop(model, settings).build(settings.plugin or "none")[1]


class _Programs:
    def __init__(self, model: Model, settings: EngineSettings) -> None:
        self._model, self._settings = model, settings
        self.station = choose_target(settings.arch, settings.cuda, settings.jetpack, settings.device)

    def whole(self) -> bytes:
        settings = self._settings
        return build_program(self._model, self.station, settings.canvas, settings.batch, settings.grey)

    def part(self, graph: Graph, from_pixels: bool) -> bytes:
        settings, card = self._settings, self._model.card if from_pixels else None
        return build_part(graph, self.station, settings.canvas, settings.batch, card, settings.grey and from_pixels)


def _network(model: Model, settings: EngineSettings, variant: str) -> onnx.ModelProto:
    programs = None if variant == "none" else _Programs(model, settings)
    return engine_onnx(model, settings, variant, settings.precision_for(model), programs)


class _Workshop:
    """Builds engines on this machine's GPU. Raises UnavailableError if that cannot give what the settings ask for."""

    def __init__(self, model: Model, settings: EngineSettings) -> None:
        self._model, self._settings = model, settings
        self._trt: Any = import_tensorrt("building an engine")
        self._gpu = gpu = find_gpu(settings.device)
        elsewhere = settings.arch and re.sub(r"\D", "", settings.arch) != str(gpu.capability)
        if elsewhere or (settings.jetpack and not Path("/etc/nv_tegra_release").exists()):
            raise UnavailableError(f"an engine must be built on its station, and this GPU ({gpu.name}) is another kind")
        self._device = Device(settings.device)

    def build(self, variant: str) -> tuple[bytes, Backend]:
        gpu = self._gpu
        if variant != "none":
            if gpu.capability < OLDEST_CAPABILITY:
                raise UnavailableError(f"the plugin needs an Ampere GPU or later, not a {gpu.name}: use --plugin none")
            plugin_library()
        network = _network(self._model, self._settings, variant)
        with self._device.current():
            plan = build_engine(self._trt, network, self._settings, gpu)
        name = f"the engine with --plugin {variant}"
        return plan, TensorRtBackend(Engine(plan, name, self._settings.device), name)


def _write_onnx(
    model: Model, path: Path, engine_path: Path, settings: EngineSettings, frames: Sequence[Frame], say: Say
) -> TensorRtExport:
    variant, precision = settings.plugin or "none", settings.precision_for(model)
    say(f"Writing the {precision} network with --plugin {variant}")
    onnx_file, library = _network(model, settings, variant).SerializeToString(), None
    if variant == "none":
        from grpedge.backends.tensorrt_on_cpu import EngineOnCpu

        reference, network = Reference(model, settings, frames), EngineOnCpu(onnx_file, "the ONNX network")
        if precision == "int8":
            verdict = f"Run on the CPU, {reference.share(network):.0%} of its best candidates are the float32 model's."
        else:
            verdict = f"Run on the CPU, {reference.check(network)}."
    else:
        library = f"./{PLUGIN_FILE}"
        verdict = f"It was not run, since only TensorRT can. Build {PLUGIN_FILE} on the station (docs/tensorrt.md)."
    write_whole(path, onnx_file)
    command = trtexec_line(path, engine_path, settings, library)
    return TensorRtExport(path, (verdict, "On the station, build the engine with:", command), variant == "none")


def _milliseconds(backends: Sequence[Backend], frame: Frame, shapes: Shapes) -> list[float]:
    """The median time of a full batch, frames in to boxes out, taken in turns."""

    def once(backend: Backend) -> float:
        start = time.perf_counter()
        backend.detect([frame] * shapes.batch, shapes.canvas, Thresholds())
        return 1000 * (time.perf_counter() - start)

    rounds = [[once(backend) for backend in backends] for _ in range(_TIMED_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
