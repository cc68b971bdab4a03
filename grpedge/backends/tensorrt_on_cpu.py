"""Runs the ONNX file that TensorRT builds from on OpenVINO, to check it and use it where there is no GPU."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.cpu_runtime import core, openvino_config, processor
from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_bindings import INPUTS, OUTPUTS, VARIANT_KEY
from grpedge.errors import UsageError


class _OpenVinoRunner:
    def __init__(self, onnx_file: bytes, threads: int | None) -> None:
        network = core().read_model(onnx_file)
        network.reshape(
            {name: [1, *(side.get_length() for side in network.input(name).partial_shape[1:])] for name in INPUTS}
        )
        # OpenVINO 2026.5 gets this Q/DQ graph wrong when it turns it into integer arithmetic, so it stays simulated.
        config = openvino_config("fp32", threads) | {"LP_TRANSFORMS_MODE": "NO"}
        self._request = core().compile_model(network, "CPU", config).create_infer_request()
        self.inputs = {name: self._request.get_tensor(name).data for name in INPUTS}
        for array in self.inputs.values():
            array.fill(0)
        self.hardware = processor()

    def run(self, batch: int) -> Mapping[str, np.ndarray]:
        self._request.infer()
        return {name: self._request.get_tensor(name).data for name in OUTPUTS}


class EngineOnCpu(TensorRtBackend):
    name = "cpu"

    def __init__(self, onnx_file: bytes, source: str | Path, options: Options | None = None) -> None:
        super().__init__(_OpenVinoRunner(onnx_file, options.threads if options else None), source, options)


def open_backend(path: Path, options: Options) -> Backend:
    import onnx

    onnx_file = path.read_bytes()
    variant = {each.key: each.value for each in onnx.load_from_string(onnx_file).metadata_props}[VARIANT_KEY]
    if variant != "none":
        raise UsageError(
            f"{path} was exported with --plugin {variant}, so only TensorRT can run it: build an engine from it with "
            "the trtexec line that the export printed, and give that as the model"
        )
    return EngineOnCpu(onnx_file, path, options)
