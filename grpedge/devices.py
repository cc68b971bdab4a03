"""The NVIDIA GPUs of this machine, asked of the driver alone, so that looking costs no import of torch."""

import ctypes
import sys
from dataclasses import dataclass

# CUdevice_attribute in cuda.h
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
OLDEST_CAPABILITY = 80  # Triton gives older GPUs no tensor cores


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 87 for sm_87


def open_driver() -> ctypes.CDLL:
    """Raises OSError where there is no driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def find_gpus() -> list[Gpu]:
    """The GPUs in the driver's order. Empty where there is no driver, or it does not start."""
    try:
        driver = open_driver()
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus = []
    for index in range(count.value):
        if (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device)
        ):
            break
        gpus.append(Gpu(name.value.decode(), 10 * major.value + minor.value))
    return gpus
