"""TensorRT itself: its import, its one logger, and our plugin library. Building and running share these."""

import ctypes
import logging
import re
from collections import deque
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from grpedge.devices import Gpu, find_gpus
from grpedge.errors import UnavailableError, require

OLDEST_VERSION = (10, 3)
_ORIGIN_PREFIX = "grpedge engine built by "
_log = logging.getLogger("grpedge")


def import_tensorrt(purpose: str) -> ModuleType:
    require("tensorrt", purpose)
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{purpose} needs TensorRT, which is installed but does not load: {error}") from error
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < OLDEST_VERSION:
        raise UnavailableError(f"{purpose} needs TensorRT 10.3 or later (JetPack 6.1), not {tensorrt.__version__}")
    module: ModuleType = tensorrt
    return module


def find_gpu(index: int) -> Gpu:
    gpus = find_gpus()
    if not 0 <= index < len(gpus):
        raise UnavailableError(
            f"TensorRT needs GPU {index}, and NVIDIA's driver shows {len(gpus)}: run `grpedge doctor`"
        )
    return gpus[index]


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger of a process and ignores later ones, so this one is kept for good."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=4)
            self.warnings: deque[str] = deque(maxlen=32)  # it repeats one for every layer

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif int(severity) == int(trt.ILogger.Severity.WARNING) and message not in self.warnings:
                self.warnings.append(message)
                _log.warning("TensorRT: %s", message)

        def explain(self) -> str:
            """The errors since the last call: TensorRT reports a failure by returning None or False."""
            said = "; ".join(self.errors)
            self.errors.clear()
            return f"TensorRT says: {said}" if said else "TensorRT gave no reason"

    return Logger()


def start(trt: Any, kind: str) -> Any:
    """A new Builder or Runtime. Either fails where the driver is too old for the CUDA that TensorRT was built with."""
    log, made = logger(trt), None
    log.errors.clear()
    with suppress(TypeError):  # what the bindings raise for a null pointer
        made = getattr(trt, kind)(log)
    if made is None or log.errors:
        # A Runtime is returned all the same, and to use or destroy it ends the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
        raise UnavailableError(
            f"TensorRT {trt.__version__} does not start: update NVIDIA's driver, or install the TensorRT for its CUDA "
            f"version, such as tensorrt-cu12. {log.explain()}"
        )
    return made


def load_plugin(owner: Any, trt: Any) -> None:
    """Register our plugin with a Builder or a Runtime. It is never embedded: an engine must not bring host code."""
    from grpedge.backends.cuda_build import plugin_library

    path = plugin_library()
    if owner.get_plugin_registry().load_library(str(path)) is None:
        raise UnavailableError(f"{path} does not load into TensorRT {trt.__version__}. {logger(trt).explain()}")


def machine(trt: Any, gpu: Gpu) -> str:
    """The two things that an engine is bound to."""
    return f"TensorRT {trt.__version__} on {gpu.name} (sm_{gpu.capability})"


def engine_name(trt: Any, gpu: Gpu) -> str:
    """A network's name stands as text in its engine, where it can be read even if the engine does not load."""
    return f"{_ORIGIN_PREFIX}{machine(trt, gpu)};"


def origin_of(plan: bytes) -> str | None:
    """The `machine` that built an engine, unless trtexec did."""
    match = re.search(_ORIGIN_PREFIX.encode() + rb"([ -:<-~]{1,300});", plan)
    return match[1].decode() if match else None
