"""A `tensorrt` module for the stand-in driver. An engine is its ONNX file, which ONNX Runtime runs in stream order.

As in TensorRT, a failure is logged and returns None or False, and the first run at a shape cannot be captured.
"""

import ctypes
import enum
import pickle
import sys
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx

from grpedge.backends.cpu_runtime import forbid_telemetry

__version__ = "10.16.1.11"
calls = []
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
nptype = onnx.helper.tensor_dtype_to_np_dtype


@contextmanager
def installed():
    module = sys.modules[__name__]
    calls.clear()
    with mock.patch.object(module, "__spec__", ModuleSpec("tensorrt", None)):
        sys.modules["tensorrt"] = module
        try:
            yield module
        finally:
            del sys.modules["tensorrt"]


def session(onnx_file):
    forbid_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(onnx_file, options)


def _driver(name, *arguments):
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class Logger(ILogger):
    WARNING = ILogger.Severity.WARNING

    def __init__(self, min_severity):
        pass

    def log(self, severity, message):
        print(message, file=sys.stderr)


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network.onnx = model
        return True


class IBuilderConfig:
    def add_optimization_profile(self, profile):
        self._profile = profile

    def create_timing_cache(self, serialized):
        calls.append(("timings", serialized))
        return SimpleNamespace(serialize=lambda: b"measured")

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        self.__dict__[input] = min, opt, max


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        return SimpleNamespace(name="")

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        return pickle.dumps((__version__, network.name, network.onnx, vars(config._profile)))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def get_plugin_registry(self):
        return SimpleNamespace(load_library=lambda path: path)

    def deserialize_cuda_engine(self, plan):
        try:
            version, _, onnx_file, profile = pickle.loads(plan)
        except pickle.UnpicklingError:
            return self._logger.log(ILogger.Severity.ERROR, "Magic tag does not match")
        if version != __version__:
            return self._logger.log(ILogger.Severity.ERROR, "Version tag does not match")
        return ICudaEngine(onnx_file, profile)


class ICudaEngine:
    def __init__(self, onnx_file, profile):
        graph = onnx.load_from_string(onnx_file).graph
        self._types = {each.name: each.type.tensor_type for each in (*graph.input, *graph.output)}
        self._session, self._profile = session(onnx_file), profile

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_shape(self, name):
        return [side.dim_value or -1 for side in self._types[name].shape.dim]

    def get_tensor_dtype(self, name):
        return self._types[name].elem_type

    def get_tensor_profile_shape(self, name, profile_index):
        return self._profile[name]

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._ready, self._work = engine, {}, {}, False, []

    def set_input_shape(self, name, shape):
        self._shapes[name], self._ready = tuple(shape), False
        return shape[0] <= self._engine._profile[name][2][0]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        engine, stream, capturing = self._engine, c_void_p(stream_handle), c_int()
        assert _driver("cuStreamIsCapturing", stream, byref(capturing)), "no context is current"
        calls.append("captured" if capturing.value else "enqueued")
        if not self._ready:
            if capturing.value:
                return False
            (batch,) = {self._shapes[name][0] for name in engine._profile}
            self._prepare(batch)
        host, function = self._work[-1]
        for name in engine._types:
            device, array = c_uint64(self._addresses[name]), host[name]
            if name in engine._profile:
                assert _driver(
                    "cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), device, c_size_t(array.nbytes), stream
                )
        assert _driver("cuLaunchHostFunc", stream, function, None)
        for name in engine._types.keys() - engine._profile.keys():
            device, array = c_uint64(self._addresses[name]), host[name]
            assert _driver("cuMemcpyHtoDAsync_v2", device, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
        return True

    def _prepare(self, batch):
        engine = self._engine
        host = {
            name: pinned((batch, *engine.get_tensor_shape(name)[1:]), nptype(engine.get_tensor_dtype(name)))
            for name in engine._types
        }

        def compute(_):
            names = [name for name in host if name not in engine._profile]
            results = engine._session.run(names, {name: host[name] for name in engine._profile})
            for name, result in zip(names, results, strict=True):
                host[name][...] = result

        self._work.append((host, ctypes.CFUNCTYPE(None, c_void_p)(compute)))
        self._ready = True

    def __del__(self):
        for host, _ in self._work:
            for array in host.values():
                _driver("cuMemFreeHost", c_void_p(array.ctypes.data))


def pinned(shape, dtype):
    address, size = c_void_p(), int(np.prod(shape)) * np.dtype(dtype).itemsize
    assert _driver("cuMemHostAlloc", byref(address), c_size_t(size), 0)
    array = np.frombuffer((ctypes.c_char * size).from_address(address.value), dtype).reshape(shape)
    array.fill(0)
    return array
