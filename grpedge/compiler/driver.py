"""The few CUDA driver calls that run a Program from Python. Names, numbers and layouts follow cuda.h.

Cubins are launched directly, so a station needs no C compiler for Triton's launcher, and a run needs no torch.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from grpedge.compiler.program import Cubin
from grpedge.compiler.targets import Target, target_for
from grpedge.devices import CAPABILITY_MAJOR, CAPABILITY_MINOR, open_driver
from grpedge.errors import GrpEdgeError, UnavailableError

_MULTIPROCESSORS, _MOST_SHARED_BYTES = 16, 97  # CUdevice_attribute
_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_POINTER_CONTEXT, _DEVICE_ORDINAL = 1, 9  # CUpointer_attribute
_PROGRAMMATIC_SERIALIZATION = 6  # CUlaunchAttributeID
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
_CAPTURE_RELAXED = 2  # stricter modes fail the CUDA calls of other threads, or of a finalizer in this one


class _LaunchAttribute(Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint64 * 8))


class _LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Device:
    """A stream in a GPU's primary context, and everything made through it, which `close` frees.

    Apart from `close`, call the methods inside `current()`.
    """

    def __init__(self, index: int) -> None:
        try:
            self._driver = open_driver()
        except OSError as error:
            raise UnavailableError("there is no NVIDIA driver: run `grpedge doctor`") from error
        self.index, self.name = index, f"GPU {index}"
        self._device, self._context, self._stream = c_int(), c_void_p(), c_void_p()
        self._owned: dict[tuple[str, int], Any] = {}
        name, version = ctypes.create_string_buffer(256), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(self._device), index)
        self._call("cuDeviceGetName", name, len(name), self._device)
        self._call("cuDriverGetVersion", byref(version))
        self.name, self.driver_version = name.value.decode(), version.value
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.close = weakref.finalize(
            self, _close, self._driver, self._device, self._context, self._stream, self._owned
        )
        self.close.atexit = False  # By then the driver may be gone, and it frees everything itself.
        with self.current():
            self._stream.value = self._make("cuStreamCreate", "cuStreamDestroy_v2", _STREAM_NON_BLOCKING)
            self._ready = c_void_p(self._make("cuEventCreate", "cuEventDestroy_v2", _EVENT_DISABLE_TIMING))

    @property
    def stream(self) -> int:
        return self._stream.value or 0

    def target(self) -> Target:
        major, minor, multiprocessors, shared_bytes = map(
            self._attribute, (CAPABILITY_MAJOR, CAPABILITY_MINOR, _MULTIPROCESSORS, _MOST_SHARED_BYTES)
        )
        return replace(target_for(10 * major + minor), multiprocessors=multiprocessors, shared_bytes=shared_bytes)

    @contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def allocate(self, size: int) -> int:
        return self._make("cuMemAlloc_v2", "cuMemFree_v2", c_size_t(size))

    def free(self, address: int) -> None:
        self._release("cuMemFree_v2", address)

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked bytes, which must not be touched after `close`."""
        address = self._make("cuMemHostAlloc", "cuMemFreeHost", c_size_t(size), 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, data: np.ndarray) -> None:
        """Queue a copy of contiguous `data`. Unless it is pinned, it has been read when this returns."""
        source = c_void_p(data.ctypes.data)
        self._call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, c_size_t(data.nbytes), self._stream)

    def download(self, data: np.ndarray, address: int) -> None:
        destination = c_void_p(data.ctypes.data)
        self._call("cuMemcpyDtoHAsync_v2", destination, c_uint64(address), c_size_t(data.nbytes), self._stream)

    def holds(self, address: int) -> bool:
        """Whether this GPU has the memory, in our context or, as with a memory pool, in none."""
        context, ordinal = c_void_p(), c_int(-1)
        questions = (c_int * 2)(_POINTER_CONTEXT, _DEVICE_ORDINAL)
        answers = (c_void_p * 2)(ctypes.addressof(context), ctypes.addressof(ordinal))
        self._call("cuPointerGetAttributes", 2, questions, answers, c_uint64(address))
        return ordinal.value == self.index and context.value in (None, self._context.value)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def follow(self, stream: int) -> None:
        """Have later work wait for what is now queued on another stream."""
        self._call("cuEventRecord", self._ready, c_void_p(stream))
        self._call("cuStreamWaitEvent", self._stream, self._ready, 0)

    def load(self, cubin: Cubin) -> int:
        module, function = c_void_p(self._make("cuModuleLoadData", "cuModuleUnload", cubin.binary)), c_void_p()
        self._call("cuModuleGetFunction", byref(function), module, cubin.entry.encode())
        self._call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, cubin.shared_bytes)
        return function.value or 0

    def launch(
        self, function: int, cubin: Cubin, grid: Sequence[int], arguments: Sequence[int], dependent: bool
    ) -> None:
        """With `dependent`, a kernel that is made for it may start while the kernel before it still runs."""
        count = len(cubin.parameters)
        values = (c_uint64 * count)(*arguments)  # The rest are null, and an int32 is the low half of its slot.
        slots = (c_void_p * (count + 1))(*range(ctypes.addressof(values), ctypes.addressof(values) + 8 * count, 8))
        overlap = _LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, (1,))
        config = _LaunchConfig(tuple(grid), (cubin.threads, 1, 1), cubin.shared_bytes, self._stream)
        if dependent and cubin.dependent_launch:
            config.attributes, config.attribute_count = ctypes.pointer(overlap), 1
        self._call("cuLaunchKernelEx", byref(config), c_void_p(function), slots, None)

    def capture(self, enqueue: Callable[[], None]) -> int:
        """A graph of the work that `enqueue` puts on the stream, which does not run yet."""
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        try:
            try:
                enqueue()
            finally:
                ended = self._driver.cuStreamEndCapture(self._stream, byref(graph))
            self._check("cuStreamEndCapture", ended)
            return self._make("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, c_uint64(0))
        finally:
            if graph:
                self._driver.cuGraphDestroy(graph)

    def replay(self, graph: int) -> None:
        self._call("cuGraphLaunch", c_void_p(graph), self._stream)

    def forget(self, graph: int) -> None:
        self._release("cuGraphExecDestroy", graph)

    def time(self, enqueue: Callable[[], None], rounds: int) -> list[float]:
        """The device's seconds for `enqueue`'s work as a graph, in each of `rounds` that follow a warm-up."""
        graph = self.capture(enqueue)
        events = [c_void_p(self._make("cuEventCreate", "cuEventDestroy_v2", 0)) for _ in range(rounds + 1)]
        for event in events:
            self.replay(graph)
            self._call("cuEventRecord", event, self._stream)
        self.wait()
        milliseconds, seconds = c_float(), []
        for start, stop in pairwise(events):
            self._call("cuEventElapsedTime", byref(milliseconds), start, stop)
            seconds.append(milliseconds.value / 1000)
        for event in events:
            self._release("cuEventDestroy_v2", event.value or 0)
        self.forget(graph)
        return seconds

    def _attribute(self, number: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    def _make(self, create: str, destroy: str, *arguments: Any) -> int:
        handle = c_uint64()
        self._call(create, byref(handle), *arguments)
        self._owned[destroy, handle.value] = handle
        return handle.value

    def _release(self, destroy: str, handle: int) -> None:
        self._call(destroy, self._owned.pop((destroy, handle)))

    def _call(self, name: str, *arguments: Any) -> None:
        self._check(name, getattr(self._driver, name)(*arguments))

    def _check(self, name: str, result: int) -> None:
        if result:
            text = c_char_p()
            self._driver.cuGetErrorString(result, byref(text))
            raise GrpEdgeError(f"{self.name}: {name} failed: {text.value.decode() if text.value else result}")


def _close(driver: Any, device: c_int, context: c_void_p, stream: c_void_p, owned: dict[tuple[str, int], Any]) -> None:
    """Nothing can be done about a failure here."""
    if not driver.cuCtxPushCurrent_v2(context):
        driver.cuStreamSynchronize(stream)
        for (destroy, _), handle in reversed(owned.items()):
            getattr(driver, destroy)(handle)
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))
    driver.cuDevicePrimaryCtxRelease_v2(device)
