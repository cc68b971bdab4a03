"""The model file (.grp): one safetensors file, read without torch and without pickle.

It stores each weight once, as the modules hold it, and BatchNorm is folded in on loading. So the same tensors serve
the Graph and rebuild the modules for fine-tuning.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from grpedge.errors import InputError, UsageError
from grpedge.files import write_whole
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card
from grpedge.graph.nodes import NODE_KINDS, Conv, ConvWeights, Graph, Node, Shape

FORMAT_VERSION = 1
NORM_EPSILON = 1e-3
MAX_FILE_BYTES = 4 << 30
BUNDLED = Path(__file__).parent.parent / "models"
_METADATA_KEY = "grpedge"
_INT8_PREFIX = "int8/"


@dataclass(frozen=True, eq=False)
class Model:
    """`state` is the torch modules' state dict. `int8` holds the calibration of a quantized model, or nothing."""

    card: Card
    architecture: Architecture
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    state: Mapping[str, np.ndarray]
    int8: Mapping[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        weights = {node.name: _fold(node.name, self.state) for node in self.nodes if isinstance(node, Conv)}
        return Graph(self.nodes, self.outputs, weights)

    def check(self) -> None:
        """Raise KeyError or ValueError unless the card, the nodes and the weights fit together."""
        per_anchor = 5 + len(self.card.class_names)
        heads = [Shape(len(head.anchors_wh) * per_anchor, head.stride) for head in self.card.heads]
        if not heads or [self.graph.shapes[name] for name in self.outputs] != heads:
            raise ValueError("its heads do not fit its classes and anchors")
        for name, folded in self.graph.weights.items():
            if not (np.isfinite(folded.weight).all() and np.isfinite(folded.bias).all()):
                raise ValueError(f"the weights of {name} are not finite")


def _fold(path: str, state: Mapping[str, np.ndarray]) -> ConvWeights:
    if f"{path}.weight" in state:
        weight = state[f"{path}.weight"].astype(np.float32)
        return ConvWeights(weight, state.get(f"{path}.bias", np.zeros(len(weight))).astype(np.float32))
    gain, shift, mean, variance = (
        state[f"{path}.norm.{name}"].astype(np.float32) for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + np.float32(NORM_EPSILON))
    return ConvWeights(
        state[f"{path}.conv.weight"].astype(np.float32) * scale[:, None, None, None], shift - mean * scale
    )


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.grp"))


def locate(model: str | Path) -> Path:
    """The file or folder that a bundled name or a path stands for."""
    path = Path(model)
    if not path.is_file() and str(model) in bundled_names():
        return BUNDLED / f"{model}.grp"
    if not path.exists():
        raise UsageError(f"{model}: no such model file, and the bundled models are {', '.join(bundled_names())}")
    return path


def save_model(model: Model, path: Path, *, half: bool = True) -> None:
    """Write the file whole or not at all. `half` stores convolution weights as float16; BatchNorm's stay float32."""
    with np.errstate(over="ignore"):
        tensors = {
            name: np.ascontiguousarray(value, np.float16 if half and value.ndim == 4 else np.float32)
            for name, value in model.state.items()
        }
    replace(model, state=tensors).check()
    tensors |= {_INT8_PREFIX + name: np.ascontiguousarray(value) for name, value in model.int8.items()}
    body = {
        "card": model.card.to_json(),
        "architecture": asdict(model.architecture),
        "nodes": [{"kind": type(node).__name__.lower(), **asdict(node)} for node in model.nodes],
        "outputs": model.outputs,
    }
    header = {"format_version": FORMAT_VERSION, "crc32": _checksum(body, tensors), **body}
    write_whole(path, save(tensors, {_METADATA_KEY: json.dumps(header, separators=(",", ":"))}))


def load_model(model: str | Path) -> Model:
    """Read a model file, given its path or a bundled name."""
    path = locate(model)
    if path.suffix.lower() in (".pt", ".pth"):
        raise InputError(f"{path} is a PyTorch checkpoint: convert a YOLOv5 one with `grpedge import {path} -o M.grp`")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than a model file may be ({MAX_FILE_BYTES >> 30} GiB)")
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise InputError(f"{path} is a safetensors file of another program, not a grpedge model")
            body = json.loads(text)
            version = body.pop("format_version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has model format {version}, and this grpedge reads up to {FORMAT_VERSION}: upgrade grpedge"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if body.pop("crc32") != _checksum(body, tensors):
            raise ValueError("its checksum does not match")
        return _assemble(body, tensors)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a grpedge model file, or is cut short ({error})") from error
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again from its source") from error


def _assemble(body: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Model:
    def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

    model = Model(
        Card.from_json(body["card"]),
        Architecture(**with_tuples(body["architecture"])),
        tuple(NODE_KINDS[fields.pop("kind")](**fields) for fields in map(with_tuples, body["nodes"])),
        tuple(body["outputs"]),
        {name: value for name, value in tensors.items() if not name.startswith(_INT8_PREFIX)},
        {name.removeprefix(_INT8_PREFIX): value for name, value in tensors.items() if name.startswith(_INT8_PREFIX)},
    )
    model.check()
    return model


def _checksum(body: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> int:
    # The round trip makes the text the same before saving and after loading, whatever the types of the keys were.
    checksum = zlib.crc32(json.dumps(json.loads(json.dumps(body)), sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return checksum
