"""Imports a classic YOLOv5 checkpoint (v6.0 to v7.0) by walking its saved layers beside our own modules."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from grpedge.errors import InputError
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card, Head
from grpedge.graph.model import NORM_EPSILON, Model
from grpedge.nn.blocks import C3, SPPF, Bottleneck, ConvUnit
from grpedge.nn.fold import trace
from grpedge.nn.network import Network
from grpedge.nn.pickled import Record, read_checkpoint
from grpedge.preprocess import Preprocessing

LICENCE = (
    "Derived from a YOLOv5 checkpoint, whose licence (GPL-3.0 or AGPL-3.0, or your own terms for it) still applies."
)

# The checkpoint's layers in order: class, our module, and any layers that it reads besides the one before it.
_LAYERS: tuple[tuple[str, str | None, int | None], ...] = (
    ("Conv", "stem", None),
    *(row for i in range(4) for row in (("Conv", f"downs.{i}", None), ("C3", f"stages.{i}", None))),
    ("SPPF", "sppf", None),
    *(("Conv", "laterals.0", None), ("Upsample", None, None), ("Concat", None, 6), ("C3", "top_down.0.c3", None)),
    *(("Conv", "laterals.1", None), ("Upsample", None, None), ("Concat", None, 4), ("C3", "top_down.1.c3", None)),
    *(("Conv", "descents.0", None), ("Concat", None, 14), ("C3", "bottom_up.0.c3", None)),
    *(("Conv", "descents.1", None), ("Concat", None, 10), ("C3", "bottom_up.1.c3", None)),
)
_HEAD_SOURCES = [17, 20, 23]
# Our blocks: the checkpoint's class, and its name for each of our children.
_BLOCKS: dict[type, tuple[str, dict[str, str]]] = {
    C3: ("C3", {"enter": "cv1", "bypass": "cv2", "leave": "cv3", "blocks": "m"}),
    Bottleneck: ("Bottleneck", {"mix": "cv1", "spatial": "cv2"}),
    SPPF: ("SPPF", {"enter": "cv1", "leave": "cv2", "pool": "m"}),
}
Tensors = Iterator[tuple[str, np.ndarray]]


class _Layer:
    """A saved torch module: its children, tensors and settings by name."""

    def __init__(self, record: Record, path: str) -> None:
        self.kind, self.path, self._fields = record.kind.rpartition(".")[2], path, record.fields
        self.children = {name: child for name, child in self._fields["_modules"].items() if child is not None}

    def __getitem__(self, name: str) -> Any:
        if name in self.children:
            return _Layer(self.children[name], f"{self.path}.{name}".lstrip("."))
        return {**self._fields, **self._fields["_buffers"], **self._fields["_parameters"]}[name]

    def expect(self, *kinds: str, **settings: Any) -> None:
        if self.kind not in kinds:
            raise ValueError(f"{self.path or 'the model'} is {self.kind}, where YOLOv5 has {kinds[0]}")
        for name, value in settings.items():
            if self[name] != value:
                raise ValueError(f"{self.path} ({self.kind}) has {name} {self[name]}, where YOLOv5 has {value}")


def import_checkpoint(path: Path) -> Model:
    """The checkpoint's averaged weights if it has them, else its plain ones. Anything unknown is refused by name."""
    checkpoint = read_checkpoint(path)
    try:
        return _convert(checkpoint, path)
    except ValueError as error:
        raise InputError(f"{path} is not a YOLOv5 v6.0 to v7.0 detector: {error}") from error
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a YOLOv5 v6.0 to v7.0 detector: a layer is incomplete ({error!r})") from error


def _convert(checkpoint: Any, path: Path) -> Model:
    fields = checkpoint if isinstance(checkpoint, dict) else {"model": checkpoint}
    saved = fields.get("ema") or fields.get("model")
    if not isinstance(saved, Record):
        raise ValueError("it holds no model (a bare state dict has no layers, anchors or class names)")
    root = _Layer(saved, "")
    root.expect("DetectionModel", "Model")
    layers = [root["model"][name] for name in root["model"].children]
    _check_wiring(layers)
    detect = layers[-1]
    widths = tuple(len(layers[index]["conv"]["weight"]) for index in (0, 1, 3, 5, 7))
    *depths, neck_depth = (len(layers[index]["m"].children) for index in (2, 4, 6, 8, 13))
    architecture = Architecture(widths, tuple(depths), neck_depth, gamma=False, res2=False, pconv=False)
    heads = tuple(
        Head(stride, tuple((w * stride, h * stride) for w, h in anchors.tolist()))
        for stride, anchors in zip(architecture.strides, detect["anchors"], strict=True)
    )
    with torch.device("meta"):
        network = Network(architecture, int(detect["nc"]), len(heads[0].anchors_wh))
    pairs = [(ours, layer) for (_, ours, _), layer in zip(_LAYERS, layers, strict=False) if ours]
    state = dict(
        tensor
        for ours, layer in [*pairs, ("heads", detect["m"])]
        for tensor in _tensors(network.get_submodule(ours), layer, ours)
    )
    names = root["names"] if "names" in saved.fields else None
    options = fields.get("opt")
    size = options.get("imgsz") if isinstance(options, dict) else None
    card = Card(
        tuple(
            str(names[index] if names and len(names) >= network.classes else index) for index in range(network.classes)
        ),
        heads,
        Canvas.parse(size if isinstance(size, int) else 640),
        Preprocessing("bilinear", 1.0),
        origin=f"Imported from the YOLOv5 checkpoint {path.name}",
        licence=LICENCE,
    )
    model = Model(card, architecture, *trace(network), state)
    model.check()
    return model


def _check_wiring(layers: list[_Layer]) -> None:
    if len(layers) > len(_LAYERS) + 1 and layers[-1].kind == "Detect" and layers[-1]["nl"] != 3:
        raise ValueError(f"it has {layers[-1]['nl']} heads (a P2 or P6 model), where YOLOv5 has 3")
    for index, ((kind, _, other), layer) in enumerate(zip(_LAYERS, layers, strict=False)):
        layer.expect(kind)
        if _sources(layer, index) != [index - 1] + ([] if other is None else [other]):
            raise ValueError(f"{layer.path} ({kind}) reads other layers than in YOLOv5")
        if kind == "Upsample":
            layer.expect(kind, mode="nearest", scale_factor=2)
        if kind == "Concat":
            layer.expect(kind, d=1)
    layers[len(_LAYERS)].expect("Detect")
    if len(layers) != len(_LAYERS) + 1 or _sources(layers[-1], len(_LAYERS)) != _HEAD_SOURCES:
        raise ValueError("its Detect reads other layers than in YOLOv5")


def _sources(layer: _Layer, index: int) -> list[int]:
    sources = layer["f"] if isinstance(layer["f"], list) else [layer["f"]]
    return [source + index if source < 0 else source for source in sources]


def _tensors(ours: nn.Module, theirs: _Layer, path: str) -> Tensors:
    """The state of `ours`, from a saved layer that must compute the same thing."""
    if isinstance(ours, ConvUnit):
        yield from _unit_tensors(ours, theirs, path)
    elif isinstance(ours, nn.Conv2d):
        yield f"{path}.weight", _conv_weight(ours, theirs)
        yield f"{path}.bias", theirs["bias"]
    elif isinstance(ours, nn.MaxPool2d):
        theirs.expect("MaxPool2d", kernel_size=ours.kernel_size, stride=ours.stride, padding=ours.padding)
    else:
        same_names = type(ours).__name__, {name: name for name, _ in ours.named_children()}
        kind, names = _BLOCKS.get(type(ours), same_names)
        theirs.expect(kind, **({"add": ours.residual} if isinstance(ours, Bottleneck) else {}))
        _expect_children(theirs, set(names.values()))
        for name, their_name in names.items():
            yield from _tensors(ours.get_submodule(name), theirs[their_name], f"{path}.{name}")


def _expect_children(theirs: _Layer, names: set[str]) -> None:
    if differing := names ^ set(theirs.children):
        raise ValueError(f"{theirs.path} ({theirs.kind}) differs from YOLOv5's in its part {min(differing)}")


def _unit_tensors(ours: ConvUnit, theirs: _Layer, path: str) -> Tensors:
    theirs.expect("Conv")
    fused = "bn" not in theirs.children
    _expect_children(theirs, {"conv", "act"} if fused else {"conv", "bn", "act"})
    theirs["act"].expect("SiLU")
    weight = _conv_weight(ours.conv, theirs["conv"])
    yield f"{path}.conv.weight", weight
    ones = np.ones(len(weight), np.float32)
    gain, shift, mean, variance = ones, 0 * ones, 0 * ones, ones
    if not fused:
        norm = theirs["bn"]
        norm.expect("BatchNorm2d", "SyncBatchNorm")
        gain, shift, mean = norm["weight"], norm["bias"], norm["running_mean"]
        variance = norm["running_var"].astype(np.float32) + np.float32(norm["eps"])
    bias = theirs["conv"]["bias"]
    yield f"{path}.norm.weight", gain
    yield f"{path}.norm.bias", shift
    yield f"{path}.norm.running_mean", mean if bias is None else mean.astype(np.float32) - bias
    yield f"{path}.norm.running_var", variance - np.float32(NORM_EPSILON)


def _conv_weight(ours: nn.Conv2d, theirs: _Layer) -> np.ndarray:
    settings = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    theirs.expect("Conv2d", **{name: getattr(ours, name) for name in settings})
    weight: np.ndarray = theirs["weight"]
    return weight
