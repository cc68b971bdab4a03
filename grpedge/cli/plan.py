"""`grpedge plan`: compile a model's launches for a GPU, which need not be there, and report what the cubins say."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from grpedge.cli.console import print_json, print_table, progress, say
from grpedge.cli.options import JsonOption, SizeOption
from grpedge.errors import UsageError, require


def command(
    model: Annotated[str, Option("--model", "-m", help="A model, or an untrained architecture such as grp-s.")],
    arch: Annotated[str | None, Option(help="Such as sm_87 (Orin) or sm_90 (H100). Default: this GPU.")] = None,
    size: SizeOption = None,
    batch: Annotated[int, Option(help="The pictures in one run.")] = 1,
    fuse: Annotated[str, Option(help="auto (the fastest), all (fewest launches and bytes) or none.")] = "auto",
    grey: Annotated[bool, Option("--grey", help="Plan for a grey camera.")] = False,
    tune: Annotated[bool, Option("--tune", help="Time the candidates on this GPU, and keep the times.")] = False,
    device: Annotated[int, Option(help="The GPU's index, without --arch.")] = 0,
    json: JsonOption = False,
) -> None:
    """Compile each launch for a GPU architecture, and show its blocks, bytes, registers and spills."""
    require("gpu", "grpedge plan", "triton")
    os.environ.pop("TRITON_INTERPRET", None)  # This command only compiles, which that would prevent.
    from grpedge.compiler import tune as tuning
    from grpedge.compiler.build import compile_plan
    from grpedge.compiler.driver import Device
    from grpedge.compiler.plan import Planner
    from grpedge.compiler.report import report
    from grpedge.compiler.targets import target_named
    from grpedge.devices import find_gpus
    from grpedge.geometry import Canvas

    if tune and (arch or fuse != "auto"):
        raise UsageError("--tune times every candidate on this machine's GPU: leave out --arch and --fuse")
    if arch is None and not 0 <= device < len(find_gpus()):
        way_out = "--tune needs one" if tune else "name an architecture, such as --arch sm_87"
        raise UsageError(f"this machine has no GPU {device}: {way_out}")
    gpu = None if arch else Device(device)
    target = gpu.target() if gpu else target_named(arch or "")
    asked = None if size is None else Canvas.parse(size)
    loaded = _model(model)
    planner = Planner(
        loaded.graph, asked or loaded.card.size, target, card=loaded.card, batch=batch, grey=grey, fuse=fuse
    )
    with progress() as bar:
        task = bar.add_task(f"Compiling for {target.name}", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        if gpu and tune:
            tuning.tune(planner, gpu, advance)
        elif gpu:
            tuning.recall_times(planner, gpu)
        result = report(compile_plan(planner, advance), loaded.graph)
    if json:
        print_json(result)
    else:
        _print(result)
    chosen_by = "times measured on this GPU" if planner.chooser.seconds else "a cost model, not by timing"
    say(f"Tiles were chosen by {chosen_by}.")


def _model(name: str) -> Any:
    from grpedge.graph.architecture import is_architecture_name
    from grpedge.graph.model import load_model

    if Path(name).is_file() or not is_architecture_name(name):
        return load_model(name)
    require("train", f"building {name}")
    from grpedge.nn.untrained import untrained_model

    return untrained_model(name)


def _print(result: dict[str, Any]) -> None:
    launches = result["launches"]
    headers = "kernel", "layers", "blocks", "MB", "MFLOP", "registers", "spilled", "shared KB", "load B", "tensor cores"
    rows = [
        (
            *(each["kernel"], each["layers"], each["blocks"], f"{each['bytes'] / 1e6:.2f}", round(each["flops"] / 1e6)),
            *(each["registers"], each["spill_bytes"], round(each["shared_bytes"] / 1024), each["load_bytes"]),
            next((opcode for opcode in each["instructions"] if "MMA" in opcode), "-"),
        )
        for each in launches
    ]
    height, width = result["size"]
    print_table(headers, rows, f"{result['arch']}, {height}x{width}, batch {result['batch']}")
    moved, unfused = result["bytes"], result["unfused_bytes"]
    print(f"{len(launches)} launches before NMS, with {sum(each['spill_bytes'] for each in launches)} bytes spilled.")
    print(f"They move {moved / 1e6:.1f} MB: {moved / unfused:.2f} of the {unfused / 1e6:.1f} MB unfused.")
    weights, arena, flops = result["weight_bytes"] / 1e6, result["arena_bytes"] / 1e6, result["flops"] / 1e9
    print(f"Weights {weights:.1f} MB, arena {arena:.1f} MB, {flops:.1f} GFLOPs.")
