"""What a measurement ran on, and the clocks and power that the machine reports while it works."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from grpedge import __version__

_PACKAGES = ("openvino", "onnxruntime", "torch", "triton", "tensorrt", "numpy")
_NVIDIA_SMI = {
    "driver_version": "gpu_driver",
    "clocks.sm": "gpu_mhz",
    "clocks.max.sm": "gpu_max_mhz",
    "clocks.mem": "gpu_memory_mhz",
    "power.draw": "gpu_watts",
    "power.limit": "gpu_limit_watts",
    "temperature.gpu": "gpu_celsius",
    "memory.used": "gpu_memory_used_mib",
}
_SETTLING_S = 0.3


def describe(root: Path = Path("/")) -> dict[str, Any]:
    cpuinfo = _read(root / "proc/cpuinfo")
    name = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    versions = {"grpedge": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    facts = {
        "board": _read(root / "proc/device-tree/model").rstrip("\0"),
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
    return {key: value for key, value in facts.items() if value}


def under_load(call: Callable[[], object], device: int | None) -> dict[str, Any]:
    """`readings`, taken while `call` keeps the machine busy: idle clocks say nothing."""

    def later() -> dict[str, Any]:
        time.sleep(_SETTLING_S)
        return readings(device)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(later)
        while not result.done():
            call()
        return result.result()


def readings(device: int | None, root: Path = Path("/")) -> dict[str, Any]:
    """Only what the machine reports. `device` is the index of the GPU in use."""
    found: dict[str, Any] = {}
    policy = root / "sys/devices/system/cpu/cpu0/cpufreq"
    if khz := _read(policy / "scaling_cur_freq"):
        found |= {"cpu_mhz": round(int(khz) / 1e3), "cpu_governor": _read(policy / "scaling_governor")}
    elif mhz := re.search(r"^cpu MHz\s*: (\d+)", _read(root / "proc/cpuinfo"), re.MULTILINE):
        found["cpu_mhz"] = int(mhz[1])
    if device is not None:
        query = f"--query-gpu={','.join(_NVIDIA_SMI)}", "--format=csv,noheader,nounits", f"--id={device}"
        values = [value.strip() for value in _output("nvidia-smi", *query).split(",")]
        if len(values) == len(_NVIDIA_SMI):
            found |= {
                key: value for key, value in zip(_NVIDIA_SMI.values(), values, strict=True) if value[:1].isdigit()
            }
    return found | _jetson(root)


def _jetson(root: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if mode := re.search(r"Power Mode: *(.+)", _output("nvpmodel", "-q")):
        found["power_mode"] = mode[1].strip()
    for folder in root.glob("sys/class/devfreq/*"):
        if folder.suffix in (".gpu", ".ga10b") and (hertz := _read(folder / "cur_freq")):
            found["gpu_mhz"] = round(int(hertz) / 1e6)
    for label in sorted(root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label")):
        channel = label.name[2]
        millivolts, milliamps = (_read(label.with_name(f"{kind}{channel}_input")) for kind in ("in", "curr"))
        if millivolts and milliamps:
            found[f"{_read(label)}_watts"] = round(int(millivolts) * int(milliamps) / 1e6, 2)
    return found


def peak_memory_mb() -> float | None:
    """This process's largest resident size so far."""
    if peak := re.search(r"^VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status")), re.MULTILINE):
        return round(int(peak[1]) * 1024 / 1e6, 1)
    return None


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _output(program: str, *arguments: str) -> str:
    if shutil.which(program):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=10, check=True).stdout
    return ""
