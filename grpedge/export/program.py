"""`export --format program`: one .grpx file that a station runs with the NVIDIA driver alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from grpedge.backends.cuda import SUFFIX, LoadedProgram, gpu_problem
from grpedge.backends.cuda_build import Progress, build_program, choose_target
from grpedge.compiler.toolkit import version_text
from grpedge.errors import UsageError
from grpedge.files import write_whole
from grpedge.geometry import Canvas
from grpedge.graph.model import Model


@dataclass(frozen=True)
class ProgramExport:
    """`tested` says that the Program was loaded on a GPU of this machine, and passed its self-test there."""

    path: Path
    arch: str
    cuda: str
    tested: bool
    summary: tuple[str, ...]


def export_program(
    model: Model,
    path: Path,
    *,
    arch: str | None = None,
    canvas: Canvas | None = None,
    batch: int = 1,
    grey: bool = False,
    cuda: str | None = None,
    jetpack: str | None = None,
    device: int = 0,
    progress: Progress | None = None,
) -> ProgramExport:
    """Compile for the named station, or for this machine's GPU. A Program that fails its self-test is not written."""
    if path.suffix.lower() != SUFFIX:
        raise UsageError(f"{path}: a compiled Program's name ends in {SUFFIX}")
    canvas = canvas or model.card.size
    station = choose_target(arch, cuda, jetpack, device)
    content = build_program(model, station, canvas, batch, grey, progress)
    target, version = station.target.name, version_text(station.ptxas.version)
    problem = f"this machine has no {target} GPU" if station.device is None else gpu_problem(device)
    if problem:
        outcome = f"Not run here ({problem}). The station checks it against the reference at every load."
    else:
        outcome = f"It passed its self-test against the reference on {LoadedProgram(content, str(path), device).gpu}."
    write_whole(path, content)
    frames = "grey frames only" if grey else "grey or colour frames"
    facts = f"{target}, CUDA {version}, fp16, size {canvas}, batch up to {batch}, {frames}, {len(content) / 1e6:.1f} MB"
    return ProgramExport(path, target, version, problem is None, (f"Program for {facts}.", outcome))
