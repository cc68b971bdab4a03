"""Which back end runs which file, and what `auto` picks."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from grpedge.backends.base import Backend, Options
from grpedge.devices import OLDEST_CAPABILITY, find_gpus
from grpedge.errors import EXTRAS, UsageError, require


@dataclass(frozen=True)
class Entry:
    """`exports` are the suffixes of the files that only this back end runs. `extra` is what it needs installed."""

    exports: tuple[str, ...] = ()
    extra: str | None = None


BACKENDS = {
    "cpu": Entry((".onnx", ".xml")),
    "triton": Entry(extra="gpu"),
    "cuda": Entry((".grpx",)),
    "tensorrt": Entry((".engine", ".plan", ".trt")),
    "torch": Entry(extra="train"),
}


def open_backend(name: str, path: Path, options: Options) -> Backend:
    """Open the named back end, or the one that suits the file and the machine for `auto`."""
    if name != "auto" and name not in BACKENDS:
        raise UsageError(f"back end {name!r}: choose from auto, {', '.join(BACKENDS)}")
    suffix = ".xml" if path.is_dir() else path.suffix.lower()
    only = next((each for each, entry in BACKENDS.items() if suffix in entry.exports), None)
    if name == "auto":
        name = only or _fastest(options)
    if only not in (None, name):
        raise UsageError(f"{path} was exported for the {only} back end: give the {name} back end the .grp file")
    if extra := BACKENDS[name].extra:
        require(extra, f"the {name} back end")
    backend: Backend = import_module(f"grpedge.backends.{name}").open_backend(path, options)
    return backend


def _fastest(options: Options) -> str:
    if options.precision in ("auto", "fp16") and all(map(find_spec, EXTRAS["gpu"])):
        gpus = find_gpus()[options.device :]
        if gpus and gpus[0].capability >= OLDEST_CAPABILITY:
            return "triton"
    return "cpu"
