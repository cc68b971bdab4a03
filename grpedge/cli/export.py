"""`grpedge export`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from grpedge.cli.console import next_step, progress, say
from grpedge.cli.options import BitDepthOption, OverwriteOption, SizeOption
from grpedge.cli.picture_options import camera_sides, sample_pictures
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.files import refuse_existing

if TYPE_CHECKING:
    from grpedge.backends.base import Backend
    from grpedge.frames import Frame
    from grpedge.geometry import Canvas
    from grpedge.graph.model import Model

Format = Literal["onnx", "openvino", "program", "tensorrt"]
_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "program": ".grpx", "tensorrt": ".engine"}
_FOR_A_GPU = {"--batch", "--grey", "--arch", "--cuda", "--jetpack", "--device"}
_TAKES = {
    "portable": {"--conf", "--iou", "--int8"},
    "program": _FOR_A_GPU,
    "engine": _FOR_A_GPU | {"--plugin", "--frame", "--deep", "--int8"},
}
_PRECISIONS = {"portable": ("fp32", "int8"), "program": ("fp16",), "engine": ("fp16", "int8")}
_CHECKED_PICTURES = 8


def command(
    model: Annotated[str, Option("--model", "-m", help="A .grp file, or a bundled name such as steel.")],
    kind: Annotated[Format | None, Option("--format", help="By default, what the output's suffix says.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, named after the model.")] = None,
    size: SizeOption = None,
    precision: Annotated[str, Option(help="auto keeps a compressed model's int8. Or fp32, fp16 or int8.")] = "auto",
    int8: Annotated[
        Path | None, Option(metavar="DATASET", help="Quantize on this labelled set, and check the accuracy.")
    ] = None,
    max_loss: Annotated[float, Option(help="The points of mAP50 that --int8 may cost.", min=0)] = 1.0,
    pictures: Annotated[list[str] | None, Option(help="Check the export on these pictures too.")] = None,
    recipe: Annotated[Path | None, Option(help="The recipe to name in the next step.")] = None,
    conf: Annotated[float | None, Option(help="onnx, openvino: the file's own threshold (0.25).")] = None,
    iou: Annotated[float | None, Option(help="onnx, openvino: the file's own NMS overlap (0.45).")] = None,
    batch: Annotated[int | None, Option(help="program, tensorrt: the largest batch (1).")] = None,
    grey: Annotated[bool, Option("--grey", help="program, tensorrt: for grey frames only, which is faster.")] = False,
    arch: Annotated[str | None, Option(help="The station's GPU, such as sm_87. By default, this machine's.")] = None,
    cuda: Annotated[str | None, Option(help="The station's CUDA version, such as 12.6.")] = None,
    jetpack: Annotated[str | None, Option(help="The station's JetPack version, such as 6.2.")] = None,
    device: Annotated[int | None, Option(help="The index of this machine's GPU (0).")] = None,
    plugin: Annotated[
        Literal["whole", "blocks", "none"] | None,
        Option(help="What our TensorRT plugin runs. With --format onnx, write the file that TensorRT builds from."),
    ] = None,
    frame: Annotated[str | None, Option(help="tensorrt: the camera's HxW, to resize on the GPU.")] = None,
    deep: Annotated[bool, Option("--deep", help="tensorrt: for frames of more than 8 bits.")] = False,
    bit_depth: BitDepthOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a model for another runtime or machine. The result is checked, and is a valid --model too."""
    from grpedge.geometry import Canvas, is_whole_canvas
    from grpedge.graph.model import load_model, locate

    kind = kind or _format_of(output)
    route = (
        "program"
        if kind == "program"
        else "engine"
        if kind == "tensorrt" or (plugin and kind == "onnx")
        else "portable"
    )
    given = {"--conf": conf, "--iou": iou, "--int8": int8, "--batch": batch, "--grey": grey or None, "--arch": arch}
    given |= {"--cuda": cuda, "--jetpack": jetpack, "--device": device, "--plugin": plugin, "--frame": frame}
    _refuse_unused(given | {"--deep": deep or None}, route, kind, precision)
    output = output or Path(locate(model).stem + _SUFFIXES[kind])
    _refuse_output(output, kind, overwrite)
    loaded, sides = load_model(model), camera_sides(frame)
    canvas = loaded.card.size if size is None else Canvas.parse(size)
    frames = sample_pictures(pictures, _CHECKED_PICTURES, bit_depth) if pictures else []
    if int8:
        if precision not in ("auto", "int8") or plugin not in (None, "none"):
            raise UsageError("--int8 goes with neither another --precision nor --plugin whole or blocks")
        loaded, labelled = _quantized(loaded, canvas, int8, route, max_loss, bit_depth)
        frames, precision = frames or labelled, "int8"
    if precision == "int8" and not loaded.int8:
        raise UsageError("int8 needs calibration: give a labelled set with --int8 DATASET")

    station: dict[str, Any] = {"arch": arch, "cuda": cuda, "jetpack": jetpack, "device": device or 0}
    shapes: dict[str, Any] = {"canvas": canvas, "batch": 1 if batch is None else batch, "grey": grey}
    if route == "portable":
        loaded = replace(loaded, int8={}) if precision == "fp32" else loaded
        trim = not is_whole_canvas(size)
        summary, runs_here = _portable(loaded, output, kind, canvas, trim, {"conf": conf, "iou": iou}, frames), True
    elif route == "program":
        summary, runs_here = _program(loaded, output, station | shapes)
    else:
        from grpedge.export.tensorrt import EngineSettings, export_tensorrt, export_tensorrt_onnx

        settings = EngineSettings(**station, **shapes, frame=sides, deep=deep, plugin=plugin, precision=precision)
        if kind == "onnx":
            written = export_tensorrt_onnx(loaded, output, settings, frames=frames, say=say)
        else:
            written = export_tensorrt(loaded, output, settings, frames=frames, overwrite=overwrite, say=say)
        output, summary, runs_here = written.path, written.summary, written.runs_here
    print(f"Wrote {output}", *summary, sep="\n")
    if not runs_here:
        say("Copy it to the station, and there:")
    timed = output.with_suffix(".engine") if route == "engine" and not runs_here else output
    next_step("bench", *(pictures or ()), "--model", timed, *(["--recipe", recipe] if recipe else ()))


def _format_of(output: Path | None) -> Format:
    suffix = output.suffix.lower() if output else ""
    for kind, each in _SUFFIXES.items():
        if suffix == each:
            return kind  # type: ignore[return-value]
    raise UsageError(f"give --format, or an output that ends in {', '.join(_SUFFIXES.values())}")


def _refuse_unused(given: Mapping[str, object], route: str, kind: str, precision: str) -> None:
    if unused := [flag for flag, value in given.items() if value is not None and flag not in _TAKES[route]]:
        hint = ", which takes any batch and frame; --plugin writes the ONNX for TensorRT" if route == "portable" else ""
        raise UsageError(f"{', '.join(unused)}: not for --format {kind}{hint}")
    if precision not in ("auto", *_PRECISIONS[route]):
        raise UsageError(f"precision {precision}: this export is {' or '.join(_PRECISIONS[route])}")


def _refuse_output(output: Path, kind: str, overwrite: bool) -> None:
    if kind == "openvino":
        from grpedge.export.portable import openvino_files

        for path in openvino_files(output):
            refuse_existing(path, overwrite)
        return
    suffixes = (".engine", ".plan", ".trt") if kind == "tensorrt" else (_SUFFIXES[kind],)
    if output.is_dir() or output.suffix.lower() not in suffixes:
        raise UsageError(f"{output}: name a file that ends in {suffixes[0]}, which is how --model knows it")
    refuse_existing(output, overwrite)


def _quantized(
    model: Model, canvas: Canvas, source: Path, route: str, max_loss: float, bit_depth: int | None
) -> tuple[Model, list[Frame]]:
    """The calibrated model, and a few of the set's pictures."""
    from grpedge.cli.dataset_options import open_dataset, part_rule
    from grpedge.training.compress_int8 import Yardstick

    dataset = open_dataset(source, part_rule(None, None, None, None, model.card), model.card)
    yardstick = Yardstick(dataset, model.card, bit_depth)
    sized = replace(model, card=replace(model.card, size=canvas), int8={})
    say("Calibrating INT8, and scoring it beside float")
    calibrated = yardstick.quantized(sized)
    before, after = (yardstick.scored("", each, _as_exported(each, route)) for each in (sized, calibrated))
    if before.map50 - after.map50 > max_loss:
        raise GrpEdgeError(
            f"INT8 takes mAP50 from {before.map50:.1f} to {after.map50:.1f}, so nothing is written: "
            "export without --int8, or accept the loss with --max-loss"
        )
    print(f"mAP50 on the {dataset.held_out} split: {before.map50:.1f} in float, {after.map50:.1f} in int8")
    if route == "portable":
        float_ms, int8_ms = yardstick.milliseconds([sized, calibrated], seconds=0.5)
        print(f"A picture on the cpu back end: {float_ms:.2f} ms in float, {int8_ms:.2f} ms in int8")
    return replace(model, int8=after.model.int8), yardstick.frames(sized.card)


def _as_exported(model: Model, route: str) -> Backend:
    """Runs the model on the CPU, rounded as this kind of export rounds it."""
    from grpedge.backends.cpu import CpuBackend
    from grpedge.backends.cpu_networks import ModelNetworks

    if route == "portable":
        return CpuBackend(ModelNetworks(model, as_exported=True))
    from grpedge.backends.tensorrt_on_cpu import EngineOnCpu
    from grpedge.export.tensorrt_onnx import Shapes, engine_onnx

    precision = "int8" if model.int8 else "fp16"
    return EngineOnCpu(engine_onnx(model, Shapes(model.card.size), "none", precision).SerializeToString(), precision)


def _portable(
    model: Model,
    output: Path,
    kind: str,
    canvas: Canvas,
    trim: bool,
    thresholds: Mapping[str, float | None],
    frames: Sequence[Frame],
) -> Sequence[str]:
    from grpedge.detections import Thresholds
    from grpedge.export.portable import PortableSettings, export_onnx, export_openvino

    chosen = Thresholds(**{name: value for name, value in thresholds.items() if value is not None})  # type: ignore[arg-type]
    return (export_onnx if kind == "onnx" else export_openvino)(
        model, output, PortableSettings(canvas, trim, chosen), frames
    )


def _program(model: Model, output: Path, options: Mapping[str, Any]) -> tuple[Sequence[str], bool]:
    from grpedge.export.program import export_program

    with progress() as bar:
        task = bar.add_task("Compiling", total=None)
        written = export_program(
            model,
            output,
            **options,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    return written.summary, written.tested
