"""`grpedge bench`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from grpedge.cli.console import next_step, print_json, say
from grpedge.cli.options import (
    BackendOption,
    BitDepthOption,
    ConfOption,
    JsonOption,
    OverwriteOption,
    PrecisionOption,
    SizeOption,
)
from grpedge.cli.picture_options import camera_sides, sample_pictures
from grpedge.errors import InputError, UsageError
from grpedge.files import refuse_existing, write_whole

if TYPE_CHECKING:
    from grpedge.frames import Frame
    from grpedge.geometry import Canvas


def command(
    sources: Annotated[
        list[str] | None, Argument(help="Pictures like the line's own. Without any, synthetic bearings are drawn.")
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", "-m", help="A model file, an export, a bundled name, or an untrained one such as grp-s."),
    ] = None,
    recipe: Annotated[Path | None, Option(help="Also time this recipe, from a frame to its verdict.")] = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    size: SizeOption = None,
    conf: ConfOption = 0.25,
    frame: Annotated[str | None, Option(help="Resize the pictures to the camera's size first: 2048x2448.")] = None,
    grey: Annotated[bool, Option("--grey", help="Make the pictures grey first.")] = False,
    bit_depth: BitDepthOption = None,
    batch: Annotated[str, Option(help="The batches whose throughput to measure.")] = "1,8,32",
    pace: Annotated[float | None, Option(help="Also feed this many frames a second, as a line would.")] = None,
    seconds: Annotated[float, Option(help="About how long to measure each figure.")] = 2.0,
    peers: Annotated[bool, Option(help="Time the same network on the other runtimes that are installed.")] = True,
    details: Annotated[bool, Option(help="Time the stages, the layers and a cold start, and read the clocks.")] = True,
    kernel: Annotated[str | None, Option(help="List the launches of this kernel, such as conv, or `all`.")] = None,
    budget_ms: Annotated[
        float | None, Option(help="Exit with 1 if p99 is above this: of the verdict and when paced, if asked for.")
    ] = None,
    device: Annotated[int, Option(help="The GPU's index.")] = 0,
    threads: Annotated[int | None, Option(help="The most cores that the cpu back end may use.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the JSON to this file.", dir_okay=False)
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the result into this .png, .svg or .pdf.", dir_okay=False)] = None,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Measure latency and throughput on this machine, from a frame in memory to its boxes."""
    from grpedge.bench.plot import check_plot_path, plot_report
    from grpedge.bench.run import PICTURES, Benchmark, Plan, fitted, is_untrained, model_file, rendered_frames
    from grpedge.cli.bench_tables import print_report
    from grpedge.detector import Detector

    plan = Plan(seconds, _batches(batch), pace, peers, details, device, threads)
    if budget_ms is not None and not budget_ms > 0:
        raise UsageError(f"budget {budget_ms} ms: it must be above 0")
    check_plot_path(plot)
    for path in filter(None, (output, plot)):
        refuse_existing(path, overwrite)
    sides, verdict = camera_sides(frame), None
    if recipe:
        verdict, recipes_model = _inspection(recipe, device, threads)
        model = model or recipes_model
    if model is None:
        raise UsageError("give --model, or a --recipe that names one")

    def frames(canvas: "Canvas") -> "list[Frame]":
        if sources:
            return [fitted(each, sides, grey) for each in sample_pictures(sources, PICTURES, bit_depth)]
        return rendered_frames(*(sides or (canvas.height, canvas.width)), grey, rough=is_untrained(model))

    with model_file(model, size, precision == "int8", frames) as file:
        detector = Detector(file, backend, conf=conf, size=size, precision=precision, device=device, threads=threads)
        say(detector)
        report = Benchmark(detector, frames(detector.size), plan, say).run(verdict=verdict)
    judged = report.get("verdict") or report.get("paced") or report["latency"]
    if budget_ms is not None:
        report["budget"] = {"budget_ms": budget_ms, "p99_ms": judged["p99_ms"], "met": judged["p99_ms"] <= budget_ms}
    if output:
        write_whole(output, json.dumps(report, indent=2) + "\n")
    if plot:
        plot_report(report, plot)
    print_json(report) if as_json else print_report(report, kernel)
    if not report["detections_per_picture"]:
        say("warning: nothing was detected, so NMS had no work: give pictures with defects that this model knows")
    if budget_ms is not None and not report["budget"]["met"]:
        say(f"error: p99 is {judged['p99_ms']:.2f} ms, over the budget of {budget_ms:g} ms")
        raise Exit(1)
    if recipe:
        next_step("inspect", *(sources or ["PICTURES"]), "--recipe", recipe, "--report", "report.html")
    elif file == model:
        next_step("calibrate", "DATASET", "--model", model)


def _batches(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError as error:
        raise UsageError(f"batch {text!r}: give whole numbers with commas between them, such as 1,8,32") from error


def _inspection(recipe: Path, device: int, threads: int | None) -> tuple[Any, str]:
    """A call that takes a frame to its verdict, and the recipe's model."""
    from grpedge.inspection import Inspector

    inspector = Inspector(recipe, device=device, threads=threads)

    def verdict(frame: "Frame") -> None:
        result = inspector([frame] * inspector.recipe.part.views)
        if result.verdict == "error":
            raise InputError(
                f"{recipe} does not examine these pictures, so there is nothing to time: {result.reasons[0]}"
            )

    return verdict, inspector.recipe.model_source
