"""From a model, or a part of its Graph, to the bytes of a .grpx file, for the runtime and the TensorRT plugin."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpedge.backends.cuda_self_test import make_self_test
from grpedge.compiler.driver import Device
from grpedge.compiler.grpx import pack_program
from grpedge.compiler.ops import VECTOR
from grpedge.compiler.plan import Planner
from grpedge.compiler.program import CompiledProgram
from grpedge.compiler.targets import Target, target_for, target_named
from grpedge.compiler.toolkit import JETPACKS, Ptxas, compiling_with, cuda_version, find_ptxas, jetpack_named
from grpedge.devices import find_gpus
from grpedge.errors import UnavailableError, UsageError, require
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.graph.model import Model
from grpedge.graph.nodes import Graph

PLUGIN_FILE = "libgrpedge_plugin.so"
Progress = Callable[[int, int], None]  # kernels compiled, and kernels in all


@dataclass(frozen=True)
class Station:
    """What a Program is compiled for. `device` is a GPU of this machine that can run it, if there is one."""

    target: Target
    ptxas: Ptxas
    device: int | None


def choose_target(
    arch: str | None = None, cuda: str | None = None, jetpack: str | None = None, device: int = 0
) -> Station:
    """The station that the options name. With no `arch` or `jetpack` it is this machine's GPU."""
    require("gpu", "compiling a Program", "triton")
    gpus = find_gpus()
    here = gpus[device].capability if 0 <= device < len(gpus) else None
    capability = target_named(arch).arch if arch else None
    if jetpack:
        release = jetpack_named(jetpack)
        if cuda:
            raise UsageError(f"JetPack {jetpack} has CUDA {release.cuda}: give --jetpack or --cuda, not both")
        cuda, capability = release.cuda, capability or (release.archs[0] if len(release.archs) == 1 else here)
        if capability not in release.archs:
            raise UsageError(f"JetPack {jetpack} needs --arch {' or '.join(f'sm_{each}' for each in release.archs)}")
    capability = capability or here
    if capability is None:
        raise UsageError(f"this machine has no GPU {device}: name the station's with --arch, such as sm_87 for an Orin")
    ptxas = find_ptxas(capability, cuda_version(cuda) if cuda else None)
    if not cuda and capability == here and any(here in release.archs for release in JETPACKS.values()):
        # A desktop driver loads the code of any CUDA of its major version. A Jetson is safest with its own.
        with closing(Device(device)) as jetson, suppress(UsageError):
            ptxas = find_ptxas(capability, jetson.driver_version)
    return Station(target_for(capability), ptxas, device if here == capability else None)


def build_program(
    model: Model,
    station: Station,
    canvas: Canvas,
    batch: int = 1,
    grey: bool = False,
    progress: Progress | None = None,
    tune: bool = True,
) -> bytes:
    """The whole network, from pixels to final boxes, with its self-test.

    Where the station's GPU is here, its times choose among the candidate kernels. Without `tune`, no more are measured.
    """
    compiled = _compile(model.graph, station, canvas, progress, tune, card=model.card, batch=batch, grey=grey)
    return pack_program(compiled, station.ptxas, model.card, make_self_test(model, canvas, grey))


def build_part(
    graph: Graph, station: Station, canvas: Canvas, batch: int = 1, card: Card | None = None, grey: bool = False
) -> bytes:
    """A Graph from its Input nodes to its outputs. With a `card`, it starts from pixels, preprocessed as that says."""
    if any(graph.shapes[name].channels % VECTOR for name in graph.outputs):
        # TensorRT expects zeros in the channels that pad a tensor, and no kernel writes them.
        raise UsageError(f"a part's outputs need a multiple of {VECTOR} channels")
    compiled = _compile(graph, station, canvas, None, True, card=card, batch=batch, grey=grey, decode=False)
    return pack_program(compiled, station.ptxas)


def _compile(
    graph: Graph, station: Station, canvas: Canvas, progress: Progress | None, measure: bool, **options: Any
) -> CompiledProgram:
    from grpedge.compiler.build import build, compile_plan
    from grpedge.compiler.tune import recall_times, tune

    with compiling_with(station.ptxas, station.target.arch):
        if station.device is None:
            return build(graph, canvas, station.target, progress, **options)
        with closing(Device(station.device)) as device:
            planner = Planner(graph, canvas, device.target(), **options)
            if measure:
                tune(planner, device, progress)
            else:
                recall_times(planner, device)
        return compile_plan(planner, progress)


def plugin_library() -> Path:
    """The TensorRT plugin: $GRPEDGE_PLUGIN, or the one that was built with the package."""
    named = os.environ.get("GRPEDGE_PLUGIN")
    path = Path(named) if named else Path(__file__).parent.parent / PLUGIN_FILE
    if path.is_file():
        return path.absolute()
    if named:
        raise UnavailableError(f"GRPEDGE_PLUGIN names {named}, which is not a file: point it at {PLUGIN_FILE}")
    raise UnavailableError(
        "the TensorRT plugin was not built, for lack of TensorRT's headers: in the grpedge checkout, run "
        "`cmake -S csrc -B build -DTENSORRT_ROOT=FOLDER && cmake --build build`, and set "
        f"GRPEDGE_PLUGIN=build/{PLUGIN_FILE}. Or use --plugin none"
    )
