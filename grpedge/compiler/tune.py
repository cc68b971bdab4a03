"""Times the cost model's favourite candidates on the GPU itself, and keeps the times for later plans."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np
import triton

from grpedge import cache
from grpedge.compiler.build import fits
from grpedge.compiler.choose import Chooser, Step
from grpedge.compiler.cubins import Progress, compile_kernels
from grpedge.compiler.driver import Device
from grpedge.compiler.fuse import Group
from grpedge.compiler.gpu import GpuExecutor
from grpedge.compiler.ops import Op
from grpedge.compiler.plan import Planner
from grpedge.compiler.program import ARENA, CompiledProgram
from grpedge.compiler.tiles import GemmTile

TILES_TRIED = 4  # for each op of each way


def _key(device: Device, planner: Planner) -> object:
    return device.name, planner.target, planner.batch, triton.__version__


def recall_times(planner: Planner, device: Device) -> None:
    """Let what was measured on this kind of GPU overrule the planner's cost model."""
    planner.chooser.seconds.update(json.loads(cache.recall("kernel-times", _key(device, planner)) or b"{}"))


def tune(planner: Planner, device: Device, progress: Progress | None = None, tiles: int = TILES_TRIED) -> None:
    """Time every way of every group, each op with its `tiles` most promising tiles. What was timed before is not."""
    recall_times(planner, device)
    chooser, trials = planner.chooser, []
    shortlists = {op: _shortlist(chooser, op, tiles) for group in planner.groups for way in group.ways for op in way}
    seen = set(chooser.seconds)
    for way_index in range(max(len(group.ways) for group in planner.groups)):
        for rank in range(tiles):

            def choose(group: Group, way_index: int = way_index, rank: int = rank) -> list[Step]:
                ways = [way for way in group.ways if all(shortlists[op] for op in way)]
                return [shortlists[op][rank % len(shortlists[op])] for op in ways[min(way_index, len(ways) - 1)]]

            plan = planner.plan(choose)
            fresh = {
                step.key: launch
                for launch, step in zip(plan.program.launches, plan.steps, strict=True)
                if step.tile is not None and step.key not in seen
            }
            seen.update(fresh)
            trials.append((plan.program, fresh))

    kernels = [launch.kernel for _, fresh in trials for launch in fresh.values()]
    cubins = compile_kernels(kernels, planner.target.arch, progress)
    for program, fresh in trials:
        usable = {key: launch for key, launch in fresh.items() if fits(cubins[launch.kernel], planner.target)}
        chooser.unfit.update(fresh.keys() - usable.keys())
        if not usable:
            continue
        needed = {launch.kernel: cubins[launch.kernel] for launch in usable.values()}
        trial = CompiledProgram(replace(program, launches=tuple(usable.values())), planner.target.arch, needed)
        executor = GpuExecutor(trial, device.index)
        try:
            # These launches take the same time on any values, but split-K needs its tickets at zero.
            executor.write(ARENA, np.zeros(program.regions[ARENA], np.uint8))
            chooser.seconds.update(zip(usable, executor.time_launches(planner.batch), strict=True))
        finally:
            executor.close()
    cache.keep("kernel-times", _key(device, planner), json.dumps(chooser.seconds).encode())


def _shortlist(chooser: Chooser, op: Op, count: int) -> list[Step]:
    """The best pipeline for each shape of tile: the model is less sure between shapes than within one."""
    best: dict[object, Step] = {}
    for step in chooser.ranked(op):
        shape = tile = step.tile
        if isinstance(tile, GemmTile):
            shape = replace(tile, block_k=0, stages=min(tile.stages, 2), splits=min(tile.splits, 2))
        best.setdefault(shape, step)
    return list(best.values())[:count]
