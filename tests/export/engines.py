"""Ways to run an engine's network without TensorRT."""

import numpy as np

from grpedge.backends.tensorrt_bindings import OUTPUTS
from grpedge.devices import find_gpus
from grpedge.export.tensorrt_build import build_engine
from grpedge.export.tensorrt_onnx import Shapes, engine_onnx
from tests.csrc.programs import CANVAS, tiny_model
from tests.export import fake_tensorrt


class OnnxRunner:
    hardware = "ONNX Runtime"

    def __init__(self, network, batch=2):
        self._session = fake_tensorrt.session(network.SerializeToString())
        self.inputs = {
            each.name: np.full((batch, *each.shape[1:]), 201, np.uint8 if "uint8" in each.type else np.float32)
            for each in self._session.get_inputs()
        }

    def run(self, batch):
        results = self._session.run(OUTPUTS, {name: array[:batch] for name, array in self.inputs.items()})
        return dict(zip(OUTPUTS, results, strict=True))


def write_engine(folder, **options):
    path, shapes = folder / "tiny.engine", Shapes(CANVAS, **options)
    path.write_bytes(build_engine(fake_tensorrt, engine_onnx(tiny_model(), shapes, "none"), shapes, find_gpus()[0]))
    return path
