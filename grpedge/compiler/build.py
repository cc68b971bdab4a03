"""Plans and compiles. The cubins have the last word: a launch whose cubin cannot be used is planned again."""

from __future__ import annotations

from typing import Any

from grpedge.compiler.cubins import Progress, compile_kernels
from grpedge.compiler.plan import Planner
from grpedge.compiler.program import CompiledProgram, Cubin
from grpedge.compiler.targets import Target
from grpedge.geometry import Canvas
from grpedge.graph.nodes import Graph


def build(
    graph: Graph, canvas: Canvas, target: Target, progress: Progress | None = None, **options: Any
) -> CompiledProgram:
    """The cost model's Program, compiled. The options are a Planner's."""
    return compile_plan(Planner(graph, canvas, target, **options), progress)


def compile_plan(planner: Planner, progress: Progress | None = None) -> CompiledProgram:
    target = planner.target
    while True:
        plan = planner.plan()
        cubins = compile_kernels((launch.kernel for launch in plan.program.launches), target.arch, progress)
        unfit = {
            step.key
            for launch, step in zip(plan.program.launches, plan.steps, strict=True)
            if step.tile is not None and not fits(cubins[launch.kernel], target)
        }
        if not unfit:
            return CompiledProgram(plan.program, target.arch, cubins)
        planner.chooser.unfit.update(unfit)


def fits(cubin: Cubin, target: Target) -> bool:
    return not cubin.spill_bytes and not cubin.hazard and cubin.shared_bytes <= target.shared_bytes
