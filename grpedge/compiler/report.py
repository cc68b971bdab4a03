"""What a compiled Program's launches move and compute, and what their cubins say."""

from typing import Any

from grpedge.compiler.plan import unfused_bytes
from grpedge.compiler.program import ARENA, CompiledProgram
from grpedge.graph.nodes import Graph

FORMAT_VERSION = 1


def report(compiled: CompiledProgram, graph: Graph) -> dict[str, Any]:
    """The fields of `grpedge plan --json`. Blocks, bytes and FLOPs are for the Program's whole batch."""
    program = compiled.program
    launches: list[dict[str, Any]] = []
    for launch in program.launches:
        cubin, (x, y, z) = compiled.cubins[launch.kernel], launch.grid.at(program.batch)
        launches.append(
            {
                "kernel": launch.kernel.name,
                "layers": launch.label,
                "blocks": x * y * z,
                "threads": cubin.threads,
                "bytes": launch.bytes * program.batch,
                "flops": launch.flops * program.batch,
                "weight_bytes": launch.weight_bytes,
                "registers": cubin.registers,
                "spill_bytes": cubin.spill_bytes,
                "shared_bytes": cubin.shared_bytes,
                "load_bytes": cubin.load_bytes,
                "loads": dict(cubin.loads),
                "tensor_cores": cubin.tensor_cores,
                "dependent_launch": cubin.dependent_launch,
                "instructions": dict(cubin.instructions),
            }
        )
    return {
        "format_version": FORMAT_VERSION,
        "arch": f"sm_{compiled.arch}",
        "size": [program.canvas.height, program.canvas.width],
        "batch": program.batch,
        "launches": launches,
        "bytes": sum(launch["bytes"] for launch in launches),
        "unfused_bytes": unfused_bytes(graph, program.canvas) * program.batch,
        "weight_bytes": sum(launch["weight_bytes"] for launch in launches),
        "flops": sum(launch["flops"] for launch in launches),
        "arena_bytes": program.regions[ARENA],
    }
