"""OpenVINO, imported quickly and with its usage reporting off, and a cache of the models that it has compiled."""

from __future__ import annotations

import os
import platform
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from grpedge.cache import keep, recall

_CONVERTER = "openvino.tools.ovc"
_IMPORTING = threading.Lock()


def forbid_telemetry() -> None:
    """Call before importing OpenVINO, NNCF or ONNX Runtime: each would otherwise send usage data."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def openvino() -> Any:
    """The package without its model converter, which is most of its import time. That still loads on first use."""
    forbid_telemetry()
    with _IMPORTING:
        if "openvino" not in sys.modules:
            sys.modules[_CONVERTER] = None  # type: ignore[assignment]
            try:
                import_module("openvino").__dict__.setdefault("__getattr__", _converter_attribute)
            finally:
                del sys.modules[_CONVERTER]
    return import_module("openvino")


def _converter_attribute(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


@cache
def core() -> Any:
    return openvino().Core()


@cache
def processor() -> str:
    return str(core().get_property("CPU", "FULL_DEVICE_NAME")).strip()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _features() -> frozenset[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())
    return frozenset()


def half_precisions() -> list[str]:
    """The 16-bit types that this processor multiplies natively. OpenVINO would silently emulate or ignore others."""
    needs = {"bf16": {"avx512_bf16"}, "fp16": {"avx512_fp16", "asimdhp"}}
    return [precision for precision, features in needs.items() if features & _features()]


def sums_int8_exactly() -> bool:
    """Whether products of bytes are summed in 32 bits. x86 before VNNI saturates at 16."""
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not x86 or bool({"avx512_vnni", "avx_vnni"} & _features())


def openvino_config(precision: str = "fp32", threads: int | None = None) -> dict[str, Any]:
    """Left alone, OpenVINO would pick a 16-bit type. The float layers of an INT8 network stay in float32."""
    return {
        "INFERENCE_PRECISION_HINT": {"bf16": "bf16", "fp16": "f16"}.get(precision, "f32"),
        "INFERENCE_NUM_THREADS": threads or 0,
        "ENABLE_CPU_PINNING": False,  # the pinned threads of two processes would fight over the same cores
    }


def compile_cached(identity: str, compile_anew: Callable[[], Any], config: dict[str, Any]) -> Any:
    """What `compile_anew` gives, unless a model of the same `identity` was compiled before."""
    key = identity, sorted(config.items()), openvino().__version__, processor(), sorted(_features()), cores()
    if blob := recall("cpu", key):
        with suppress(RuntimeError):
            return core().import_model(blob, "CPU", config)
    compiled = compile_anew()
    keep("cpu", key, compiled.export_model().getvalue())
    return compiled
