"""A TensorRT engine on a GPU, with its buffers."""

import logging
import math
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.backends.tensorrt_bindings import INPUTS, OUTPUTS
from grpedge.backends.tensorrt_library import find_gpu, import_tensorrt, load_plugin, logger, machine, origin_of, start
from grpedge.compiler.driver import Device
from grpedge.errors import GrpEdgeError, InputError, UnavailableError

_log = logging.getLogger("grpedge")


class Engine:
    """Fill the first rows of `inputs`, then `run`. A batch size that repeats is replayed as one CUDA graph."""

    def __init__(self, plan: bytes, name: str | Path, device: int) -> None:
        self._trt = trt = import_tensorrt("the tensorrt back end")
        self.hardware = machine(trt, find_gpu(device))
        self._name, self._device = name, Device(device)
        self._objects: list[Any] = []  # the runtime, the engine and the execution context
        weakref.finalize(self, _release, self._device, self._objects)
        self._host: dict[str, np.ndarray] = {}
        self._addresses: dict[str, int] = {}
        self._graph: int | None = None
        self._batch, self._may_capture = 0, True
        with self._device.current():
            engine = self._deserialize(plan)
            self._objects.append(engine.create_execution_context())
            self._check(self._context is not None, "make room for")
            batch = engine.get_tensor_profile_shape(INPUTS[0], 0)[2][0]
            for tensor in INPUTS + OUTPUTS:
                shape = (batch, *tuple(engine.get_tensor_shape(tensor))[1:])
                self._bind(tensor, shape, np.dtype(trt.nptype(engine.get_tensor_dtype(tensor))))
        self.inputs = {tensor: self._host[tensor] for tensor in INPUTS}

    def _bind(self, tensor: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._host[tensor] = self._device.pinned(size).view(dtype).reshape(shape)
        self._host[tensor].fill(0)
        self._addresses[tensor] = self._device.allocate(size)
        self._check(self._context.set_tensor_address(tensor, self._addresses[tensor]), "bind")

    @property
    def _context(self) -> Any:
        return self._objects[-1]

    def _deserialize(self, plan: bytes) -> Any:
        trt, without_plugin = self._trt, ""
        self._objects.append(runtime := start(trt, "Runtime"))
        try:
            load_plugin(runtime, trt)
        except UnavailableError as error:
            without_plugin = f" If it was built with the plugin: {error}"
        logger(trt).explain()
        engine = runtime.deserialize_cuda_engine(plan) if plan else None
        if engine is None:
            origin = origin_of(plan)
            built = f"was built by {origin}, and " if origin else ""
            raise InputError(
                f"{self._name} {built}does not load in {self.hardware}. An engine runs only with the TensorRT version "
                f"and the kind of GPU that built it: on this machine, run `grpedge export --model MODEL.grp --format "
                f"tensorrt -o NEW.engine`. {logger(trt).explain()}.{without_plugin}"
            )
        self._objects.append(engine)
        tensors = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        if sorted(tensors) != sorted(INPUTS + OUTPUTS):
            raise InputError(
                f"{self._name} has the tensors {', '.join(tensors)}, so it is not a grpedge engine: make one with "
                "`grpedge export --format tensorrt`"
            )
        return engine

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise GrpEdgeError(f"{self.hardware} could not {action} {self._name}. {logger(self._trt).explain()}")

    def run(self, batch: int) -> Mapping[str, np.ndarray]:
        """The outputs for the first `batch` pictures. The next call overwrites them."""
        with self._device.current():
            if batch != self._batch:
                self._reshape(batch)
            elif self._graph is None and self._may_capture:
                # The first run at a shape finishes TensorRT's setup, which cannot be captured.
                self._capture(batch)
            if self._graph is None:
                self._enqueue(batch)
            else:
                self._device.replay(self._graph)
            self._device.wait()
        self._batch = batch
        return {tensor: self._host[tensor][:batch] for tensor in OUTPUTS}

    def _reshape(self, batch: int) -> None:
        graph, self._graph, self._batch = self._graph, None, 0
        if graph is not None:
            self._device.forget(graph)  # It holds the context's state for the old shape.
        for tensor, array in self.inputs.items():
            self._check(self._context.set_input_shape(tensor, (batch, *array.shape[1:])), "set the batch of")

    def _capture(self, batch: int) -> None:
        try:
            self._graph = self._device.capture(lambda: self._enqueue(batch))
        except GrpEdgeError as error:
            self._may_capture = False
            _log.warning("%s runs without a CUDA graph, which is slower: %s", self._name, error)

    def _enqueue(self, batch: int) -> None:
        for tensor in INPUTS:
            self._device.upload(self._addresses[tensor], self._host[tensor][:batch])
        self._check(self._context.execute_async_v3(self._device.stream), "run")
        for tensor in OUTPUTS:
            self._device.download(self._host[tensor][:batch], self._addresses[tensor])


def _release(device: Device, objects: list[Any]) -> None:
    """Each of TensorRT's objects must go before the one that made it, and while its GPU is current."""
    with suppress(GrpEdgeError), device.current():
        device.wait()
        while objects:
            objects.pop()
    device.close()
