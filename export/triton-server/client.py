"""One camera's client: sends pictures to a grpedge engine on Triton Inference Server, and prints their defects."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_bindings import OUTPUTS
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError
from grpedge.pictures import read_picture

TIMEOUT_S = 10


class Server:
    """Stands where a local engine would, so grpedge does the letterbox, the status check and NMS."""

    def __init__(self, url, model):
        self.client, self.model, self.hardware = triton.InferenceServerClient(url), model, url
        self.tensors = self.client.get_model_metadata(model, client_timeout=TIMEOUT_S).inputs
        self.inputs = {
            tensor.name: np.zeros((1, *tensor.shape[1:]), triton_to_np_dtype(tensor.datatype))
            for tensor in self.tensors
        }

    def run(self, batch):
        inputs = [triton.InferInput(each.name, self.inputs[each.name].shape, each.datatype) for each in self.tensors]
        for each in inputs:
            each.set_data_from_numpy(self.inputs[each.name()])
        result = self.client.infer(self.model, inputs, client_timeout=TIMEOUT_S)
        outputs = {name: result.as_numpy(name) for name in OUTPUTS}
        # The server gives a tensor that has only a batch dimension a second one.
        return outputs | {name: outputs[name].ravel() for name in ("count", "status")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's gRPC address, as HOST:PORT")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default="grpedge")
    parser.add_argument("--conf", type=float, default=Thresholds.conf)
    arguments = parser.parse_args()
    backend, failed = TensorRtBackend(Server(arguments.url, arguments.model), arguments.model), False
    for picture in arguments.pictures:
        try:
            line = backend.detect([read_picture(picture)], backend.canvas, Thresholds(arguments.conf))[0].to_json()
        except (GrpEdgeError, InferenceServerException) as error:
            line, failed = {"error": str(error)}, True
        print(json.dumps({"source": str(picture), **line}))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
