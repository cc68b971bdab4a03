"""The ONNX and OpenVINO exports: camera frames of any size in, detections in their own pixels out."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from grpedge.agreement import FLOAT32, HALF, Agreement, before_nms, compare
from grpedge.backends.base import Options
from grpedge.backends.cpu import CpuBackend
from grpedge.backends.cpu_networks import EXPORT_VERSION, read_export, rms_error
from grpedge.backends.cpu_runtime import core, openvino, openvino_config
from grpedge.backends.cuda_self_test import probe_picture
from grpedge.detections import Detections, Thresholds, finish
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.files import write_whole
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph import onnx_stages
from grpedge.graph.decode import decode
from grpedge.graph.model import Model
from grpedge.graph.onnx_cpu import Target, cpu_layers
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import resize

_PICTURES = 8
# Root-mean-square error of the logits, as a share of their spread; a wrong layer gives 0.3 or more. The file's resize
# may round a level the other way than OpenCV's. INT8's accuracy is measured apart, on labels.
_MOST_LOGIT_ERROR = {"exact": 0.001, "resized": 0.1, "int8": 0.25}


@dataclass(frozen=True)
class PortableSettings:
    """With `trim`, each frame is padded only to a multiple of 32, as a Detector does by default."""

    canvas: Canvas
    trim: bool = True
    thresholds: Thresholds = Thresholds()  # noqa: RUF009


def portable_form(model: Model, settings: PortableSettings) -> onnx.ModelProto:
    """In INT8 if the model is calibrated. docs/exports.md describes the inputs and outputs."""
    builder, card = OnnxBuilder(), replace(model.card, size=settings.canvas)
    frames = builder.input("frames", np.uint8, ["batch", "height", "width", "channels"])
    placement = onnx_stages.place(builder, frames, settings.canvas, settings.trim)
    canvas = onnx_stages.preprocess(builder, frames, placement, card.preprocessing)
    canvas = builder.op("Reshape", canvas, [0, 0, 0, 3], name="canvas_bgr")
    if model.int8:
        canvas = builder.op("QuantizeLinear", canvas, 1 / 255, np.uint8(0))
    heads = cpu_layers(builder, model.graph, Target(settings.canvas, False, model.int8, packed=False), canvas)
    decoded = onnx_stages.decode(builder, heads, card)
    found = onnx_stages.suppress(builder, decoded, placement, len(card.class_names), settings.thresholds)
    builder.output("detections", found, np.float32, ["detections", 7])
    builder.output("examined", onnx_stages.all_finite(builder, heads), bool, ["batch"])
    return builder.finish(
        card,
        grpedge_portable=EXPORT_VERSION,
        class_names=json.dumps(card.class_names, ensure_ascii=False),
        pad="rect" if settings.trim else "square",
        precision="int8" if model.int8 else "fp32",
        flops_a_pixel=str(model.graph.flops(settings.canvas) / (settings.canvas.height * settings.canvas.width)),
        conf=str(settings.thresholds.conf),
        iou=str(settings.thresholds.iou),
    )


def export_onnx(model: Model, path: Path, settings: PortableSettings, frames: Sequence[Frame] = ()) -> list[str]:
    """Write the file, unless it differs from the model. Returns lines that say how well it agrees."""
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"{path}: an ONNX file's name ends in .onnx")
    content = portable_form(model, settings).SerializeToString()
    summary = check(core().read_model(content), model, settings, frames)
    write_whole(path, content)
    return summary


def openvino_files(path: Path) -> tuple[Path, Path]:
    """The .xml and the .bin that an output path stands for. Any other name is a folder for them."""
    if path.suffix.lower() in (".onnx", ".grp", ".bin") or (path.suffix.lower() != ".xml" and path.is_file()):
        raise UsageError(f"{path}: name an .xml file or a folder")
    xml = path if path.suffix.lower() == ".xml" else path / "model.xml"
    return xml, xml.with_suffix(".bin")


def export_openvino(model: Model, path: Path, settings: PortableSettings, frames: Sequence[Frame] = ()) -> list[str]:
    """`export_onnx`, as OpenVINO's own pair of files."""
    xml, weights = openvino_files(path)
    network = core().read_model(portable_form(model, settings).SerializeToString())
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.xml")
        openvino().save_model(network, saved, compress_to_fp16=False)
        summary = check(read_export(saved), model, settings, frames)
        # An interruption must not leave new weights under an old description.
        xml.unlink(missing_ok=True)
        write_whole(weights, saved.with_suffix(".bin").read_bytes())
        write_whole(xml, saved.read_bytes())
    return summary


def check(network: Any, model: Model, settings: PortableSettings, frames: Sequence[Frame]) -> list[str]:
    """Run the whole exported network beside the float32 model. Raises GrpEdgeError if they differ."""
    network.add_outputs([f"head{index}" for index in range(len(model.outputs))])
    compiled = core().compile_model(network, "CPU", openvino_config())
    reference, thresholds = CpuBackend(model, Options("fp32")), settings.thresholds
    probe = Frame(probe_picture(settings.canvas, grey=False))
    unresized = Frame(resize(probe, Letterbox.fit(probe.height, probe.width, settings.canvas), "area"))
    pictures = [unresized, probe, *(Frame(frame.to_8_bits()) for frame in frames[:_PICTURES])]
    logit_errors, agreements = [], []
    for frame in pictures:
        canvas = settings.canvas.trimmed_to(frame.height, frame.width) if settings.trim else settings.canvas
        rows, examined, *heads = compiled(np.ascontiguousarray(np.atleast_3d(frame.pixels))[None]).to_tuple()
        expected = reference.heads([frame], canvas)
        logit_errors.append(rms_error(heads, expected))
        kind = "int8" if model.int8 else "exact" if frame is unresized else "resized"
        # A probe is nothing like the pictures that INT8 was calibrated on, and may exceed its ranges.
        most = _MOST_LOGIT_ERROR[kind] * (2 if model.int8 and frame in (unresized, probe) else 1)
        if not (examined.all() and logit_errors[-1] <= most):
            raise GrpEdgeError(f"the export's logits are {logit_errors[-1]:.1%} off the model's, so it is not written")
        # In INT8, decoding and NMS are held against the file's own logits.
        logits = [head[0] for head in (heads if model.int8 else expected)]
        box = Letterbox.fit(frame.height, frame.width, canvas)
        wanted = finish(
            decode(logits, model.card.heads, thresholds.conf), box, before_nms(thresholds), model.card.class_names
        )
        tolerance = HALF if kind == "resized" else FLOAT32
        agreements.append(compare(as_detections(rows, wanted, thresholds), wanted, thresholds, tolerance, canvas))
        if not agreements[-1]:
            raise GrpEdgeError(
                f"the export differs from the model, so it is not written: {agreements[-1].differences[0]}"
            )
    limits = f"conf {thresholds.conf}, IoU {thresholds.iou}"
    return [
        f"{'int8' if model.int8 else 'fp32'}, size {settings.canvas}, any batch, frames of any size, {limits}.",
        f"On {len(pictures)} pictures, its logits are within {max(logit_errors):.2%} of the float32 model's.",
        *([] if model.int8 else _described(agreements)),
    ]


def as_detections(rows: np.ndarray, like: Detections, thresholds: Thresholds) -> Detections:
    """One frame's rows of the `detections` output, with the classes and picture size of `like`."""
    rows = rows[np.argsort(-rows[:, 5], kind="stable")]
    capped = like.capped or len(rows) >= thresholds.max_detections
    return replace(like, boxes=rows[:, 1:5], scores=rows[:, 5], class_ids=rows[:, 6].astype(np.int64), capped=capped)


def _described(agreements: Sequence[Agreement]) -> list[str]:
    matched = sum(each.matched for each in agreements)
    if not matched:
        return ["Neither finds a defect there: give --pictures to compare detections too."]
    box, score = max(each.box_error_px for each in agreements), max(each.score_error for each in agreements)
    return [f"Its {matched} detections agree within {box:.2f} px and {score:.4f} in score."]
