"""Where the `cpu` back end gets a network for one canvas: from a model file, or from an ONNX or OpenVINO export."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from grpedge.agreement import head_spread
from grpedge.backends.cpu_runtime import core, half_precisions, openvino, sums_int8_exactly
from grpedge.backends.tensorrt_bindings import VARIANT_KEY
from grpedge.errors import InputError
from grpedge.files import sha256_of
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.graph.model import MAX_FILE_BYTES, Model

EXPORT_VERSION = "1"
_MOST_METADATA_BYTES = 32 << 20
_MOST_FORM_ERROR = 0.25  # one INT8 step that is rounded otherwise spreads through the layers


class Networks(Protocol):
    """A network's input is what `cpu_form` describes, and its outputs are the heads."""

    card: Card
    canvas: Canvas | None  # set where it was exported for one canvas
    precisions: list[str]  # the default first
    takes_grey: bool

    @property
    def identity(self) -> str:
        """Differs whenever `compile` would give another network."""

    def flops(self, canvas: Canvas) -> float: ...

    def compile(self, canvas: Canvas | None, grey: bool, precision: str, config: dict[str, Any]) -> Any:
        """Without a `canvas`, a slower network that takes any."""


class ModelNetworks:
    """`as_exported` rounds INT8 weights as an ONNX or OpenVINO export does."""

    canvas: Canvas | None = None
    takes_grey = True

    def __init__(self, model: Model, as_exported: bool = False) -> None:
        self._model, self._as_exported = model, as_exported
        self.card = model.card
        self.precisions = [*(["int8"] if model.int8 else []), "fp32", *half_precisions()]

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256(repr((self._model.nodes, self._model.outputs, self._as_exported)).encode())
        for tensors in (self._model.state, self._model.int8):
            for name in sorted(tensors):
                digest.update(name.encode())
                digest.update(np.ascontiguousarray(tensors[name]).data)
        # The code that rewrites the network is part of what was compiled.
        for source in sorted((Path(__file__).parent.parent / "graph").glob("*.py")):
            digest.update(source.read_bytes())
        return digest.hexdigest()

    def flops(self, canvas: Canvas) -> float:
        return self._model.graph.flops(canvas)

    def compile(self, canvas: Canvas | None, grey: bool, precision: str, config: dict[str, Any]) -> Any:
        from grpedge.graph.onnx_cpu import ANY_PROCESSORS_STEPS, Target, cpu_form

        int8 = self._model.int8 if precision == "int8" else {}
        shapes = self._model.graph.shapes.items()
        if int8 and not all(
            np.shape(int8.get(n, ())) == (2, s.channels) and np.isfinite(int8[n]).all() for n, s in shapes
        ):
            raise InputError("the model's INT8 calibration does not fit its layers: run `grpedge compress` again")
        steps = ANY_PROCESSORS_STEPS if self._as_exported or not sums_int8_exactly() else 127

        def compiled(packed: bool) -> Any:
            form = cpu_form(self._model.graph, Target(canvas or self.card.size, grey, int8, steps, packed))
            network = core().read_model(form.SerializeToString())
            if canvas is None:
                network.reshape([1, -1, -1, network.input().shape[3]])
            return core().compile_model(network, "CPU", config)

        ordinary = compiled(packed=False)
        if not int8 or canvas is None:
            return ordinary
        # The fast form has shapes that OpenVINO rarely meets, so each compilation of it must match the ordinary one.
        fast = compiled(packed=True)
        return fast if _agree(ordinary, fast) else ordinary


def _agree(ordinary: Any, fast: Any) -> bool:
    _, height, width, channels = ordinary.input().shape
    coarse = np.random.default_rng(0).random((height // 4, width // 4, channels), np.float32)
    probe = cv2.resize(50 + 150 * coarse, (width, height)).astype(np.uint8)[None]
    expected, found = (form.create_infer_request().infer([probe]).to_tuple() for form in (ordinary, fast))
    return rms_error(found, expected) <= _MOST_FORM_ERROR


class ExportedNetworks:
    """Runs the file's own layers. The host's preprocessing and NMS stand in for the file's, and take any bit depth."""

    takes_grey = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._network = read_export(path)
        try:
            if (version := self._fact("grpedge_portable")) != EXPORT_VERSION:
                raise InputError(f"{path} has export format {version}: upgrade grpedge")
            self.card = Card.from_json(json.loads(self._fact("grpedge_card")))
            self._flops_a_pixel = float(self._fact("flops_a_pixel"))
            self.canvas = self.card.size if self._fact("pad") == "square" else None
            self.precisions = ["int8"] if self._fact("precision") == "int8" else ["fp32", *half_precisions()]
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} was not written by `grpedge export --format onnx` or `openvino` without --plugin: "
                "give the cpu back end such a file, or the .grp"
            ) from error

    def _fact(self, key: str) -> str:
        return str(self._network.get_rt_info(["framework", key]).astype(str))

    @cached_property
    def identity(self) -> str:
        return sha256_of(self._path)

    def flops(self, canvas: Canvas) -> float:
        return self._flops_a_pixel * canvas.height * canvas.width

    def compile(self, canvas: Canvas | None, grey: bool, precision: str, config: dict[str, Any]) -> Any:
        network = self._network.clone()
        tensors = {name: port for node in network.get_ops() for port in node.outputs() for name in port.get_names()}
        parameter = openvino().opset13.parameter(
            [1, *((canvas.height, canvas.width) if canvas else (-1, -1)), 3], np.float32
        )
        try:
            for reader in tensors["canvas_bgr"].get_target_inputs():
                reader.replace_source_output(parameter.output(0))
            heads = [tensors[f"head{index}"] for index in range(len(self.card.heads))]
        except KeyError as error:
            raise InputError(f"{self._path} has been edited, and lacks the tensor {error}: export it again") from error
        layers = openvino().Model(heads, [parameter])
        layers.validate_nodes_and_infer_types()
        return core().compile_model(layers, "CPU", config)


def rms_error(found: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The worst head's root-mean-square error, as a share of the spread. In INT8 the largest error says little."""
    errors = [np.sqrt(np.mean(np.square(ours - theirs))) for ours, theirs in zip(found, reference, strict=True)]
    return float(np.max(errors)) / head_spread(reference)


def is_for_tensorrt(path: Path) -> bool:
    """Metadata is the last part of an ONNX file, and looking there spares parsing one that OpenVINO cannot read."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MOST_METADATA_BYTES))
        return b"\n%c%b\x12" % (len(VARIANT_KEY), VARIANT_KEY.encode()) in file.read()


def read_export(path: Path) -> Any:
    """An .onnx or .xml file, or the one .xml in a folder, as an OpenVINO model."""
    files = sorted(path.glob("*.xml")) if path.is_dir() else [path]
    if len(files) != 1:
        raise InputError(f"{path} is a folder with {len(files)} .xml files: name the model file")
    if files[0].stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than a model file may be ({MAX_FILE_BYTES >> 30} GiB)")
    weights, is_xml = files[0].with_suffix(".bin"), files[0].suffix.lower() == ".xml"
    if is_xml and not weights.is_file():
        raise InputError(f"{files[0]} needs its weights beside it, and {weights.name} is missing")
    try:
        # Reading bytes keeps OpenVINO from mapping a file that may be replaced, and from opening files that it names.
        return core().read_model(files[0].read_bytes(), weights.read_bytes() if is_xml else b"")
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is no model: export it again") from error
