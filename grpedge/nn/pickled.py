"""Reads a file from `torch.save` as inert data: no class that it names is imported, and no function is called."""

import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from grpedge.errors import InputError
from grpedge.graph.model import MAX_FILE_BYTES

MAX_PICKLE_BYTES = 16 << 20
_STORAGES = {
    **{"Half": "<f2", "Float": "<f4", "Double": "<f8", "BFloat16": "<u2"},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"},
}
# What a training run leaves beside the layers: its options, best fitness and optimizer state.
_INERT_PACKAGES = ("models.", "torch.nn.modules.", "pathlib.", "utils.activations.")
_INERT_NAMES = {
    *("argparse.Namespace", "collections.defaultdict", "_codecs.encode", "torch.Size", "torch.device"),
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "dict", "list", "bytes")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *("numpy.ndarray", "numpy.dtype", "datetime.datetime"),
}


class Record:
    """Stands for an object of the class `kind`, and holds its attributes in `fields`."""

    kind: ClassVar[str] = ""
    fields: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


# The C unpickler sizes an array by the largest memo index in the file, which a few bytes can make gigabytes.
class _Reader(pickle._Unpickler):
    def __init__(self, archive: zipfile.ZipFile, entry: str, path: Path) -> None:
        super().__init__(archive.open(entry))
        self._archive, self._folder, self._path = archive, entry.removesuffix("data.pkl"), path
        self._storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{module}.{name}"
        if kind == "collections.OrderedDict":
            return OrderedDict
        # Each is a new function, since a pickle may set attributes on whatever it is given.
        if kind == "torch._utils._rebuild_tensor_v2":
            return lambda *arguments: _view(*arguments[:4])
        if kind == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if module == "torch" and name.endswith("Storage") and name.removesuffix("Storage") in _STORAGES:
            return name.removesuffix("Storage")
        if kind in _INERT_NAMES or kind.startswith(_INERT_PACKAGES):
            return type("Record", (Record,), {"kind": kind})
        family = "an ultralytics model (YOLOv5u, YOLOv8 or later), " if module.startswith("ultralytics") else ""
        raise InputError(f"{self._path} is {family}not a classic YOLOv5 checkpoint: it refers to {kind}")

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, element, key, *_ = pid
        if key not in self._storages:
            values = np.frombuffer(self._archive.read(f"{self._folder}data/{key}"), _STORAGES[element])
            self._storages[key] = (values.astype(np.uint32) << 16).view(np.float32) if element == "BFloat16" else values
        return self._storages[key]


def _view(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    size = storage.itemsize
    if math.prod(shape) > storage.size or storage.dtype.hasobject:
        raise ValueError("a tensor is larger than its storage")
    # numpy refuses a view that reaches outside the buffer.
    return np.ndarray(shape, storage.dtype, storage, offset * size, tuple(stride * size for stride in strides))


def read_checkpoint(path: Path) -> Any:
    """The saved object, with numpy arrays for tensors and a Record for every other instance."""
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a PyTorch checkpoint (a zip file since torch 1.6), or is cut short")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if any(name.endswith("/constants.pkl") for name in names):
                raise InputError(f"{path} is a TorchScript export: import the .pt file that training wrote")
            entry = next((name for name in names if name.endswith("/data.pkl")), None)
            if entry is None:
                raise InputError(f"{path} is a zip file, but not a PyTorch checkpoint")
            unpacked = sum(info.file_size for info in archive.infolist())
            if unpacked > MAX_FILE_BYTES or archive.getinfo(entry).file_size > MAX_PICKLE_BYTES:
                raise InputError(
                    f"{path} unpacks to more than a checkpoint may (4 GiB, and 16 MiB besides its tensors)"
                )
            return _Reader(archive, entry, path).load()
    except InputError:
        raise
    except Exception as error:  # pickle documents no bound on what bad data raises
        raise InputError(f"{path} is damaged: {error!r}") from error
