"""Detects defects with a grpedge TensorRT engine, using only TensorRT, pycuda and OpenCV."""

import argparse
import json
import sys
from pathlib import Path

import cv2
import numpy as np
import pycuda.autoprimaryctx  # noqa: F401 (TensorRT works in the primary context)
import pycuda.driver as cuda
import tensorrt as trt

INPUTS = ("pixels", "regions", "thresholds")
OUTPUTS = ("boxes", "scores", "class_ids", "count", "status", "card")
CAPPED, NEEDS_NMS = 2, 8  # any other bit of `status` means "not examined"
LOGGER = trt.Logger(trt.Logger.WARNING)


class Engine:
    def __init__(self, path, plugin=None):
        self.runtime = trt.Runtime(LOGGER)
        if plugin and self.runtime.get_plugin_registry().load_library(str(plugin.absolute())) is None:
            raise RuntimeError(f"{plugin} did not load")
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        if self.engine is None:
            raise RuntimeError(f"{path} did not load: build it on this machine, and give --plugin if it has one")
        self.context, self.stream = self.engine.create_execution_context(), cuda.Stream()
        self.host, self.device = {}, {}
        for name in INPUTS + OUTPUTS:
            shape = (1, *tuple(self.engine.get_tensor_shape(name))[1:])
            self.host[name] = cuda.pagelocked_zeros(shape, trt.nptype(self.engine.get_tensor_dtype(name)))
            self.device[name] = cuda.mem_alloc(self.host[name].nbytes)
            self.context.set_tensor_address(name, int(self.device[name]))
            if name in INPUTS:
                self.context.set_input_shape(name, shape)

    def __call__(self, frame, conf=0.25, iou=0.45):
        """The defects in an 8-bit frame of the engine's size, grey or BGR as the engine is."""
        _, height, width, _ = self.host["pixels"].shape
        if frame.shape[:2] != (height, width):
            raise ValueError(f"the engine takes {height}x{width}: export it with --frame {len(frame)}x{frame.shape[1]}")
        self.host["pixels"][0] = np.atleast_3d(frame)
        self.host["regions"][0] = 0, 0, height, width, -1, 255  # -1: measure the frame's mean
        self.host["thresholds"][0] = conf, iou
        for name in INPUTS:
            cuda.memcpy_htod_async(self.device[name], self.host[name], self.stream)
        if not self.context.execute_async_v3(self.stream.handle):
            raise RuntimeError("the engine did not run")
        for name in OUTPUTS:
            cuda.memcpy_dtoh_async(self.host[name], self.device[name], self.stream)
        self.stream.synchronize()

        boxes, scores, class_ids, count, status, card = (self.host[name][0] for name in OUTPUTS)
        if status & ~(CAPPED | NEEDS_NMS):
            raise RuntimeError(f"the frame was not examined: status {status}")
        kept = range(count)
        if status & NEEDS_NMS:
            xywh = np.hstack([boxes[:count, :2], boxes[:count, 2:] - boxes[:count, :2]])
            kept = cv2.dnn.NMSBoxesBatched(xywh.astype(float), scores[:count], class_ids[:count], 0, iou)
        names, boxes = json.loads(card.tobytes())["class_names"], boxes.clip(0, [width, height] * 2).round(2)
        return [{"class": names[class_ids[i]], "score": float(scores[i]), "box": boxes[i].tolist()} for i in kept]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("pictures", nargs="+")
    parser.add_argument("--plugin", type=Path, help="libgrpedge_plugin.so, if the engine was built with it")
    arguments = parser.parse_args()
    engine, failed = Engine(arguments.engine, arguments.plugin), False
    colour = cv2.IMREAD_GRAYSCALE if engine.host["pixels"].shape[3] == 1 else cv2.IMREAD_COLOR
    for picture in arguments.pictures:
        try:
            frame = cv2.imread(picture, colour | cv2.IMREAD_ANYDEPTH)
            if frame is None or frame.dtype != np.uint8:
                raise ValueError("it is not an 8-bit picture")
            print(json.dumps({"source": picture, "detections": engine(frame)}))
        except (RuntimeError, ValueError) as error:
            print(json.dumps({"source": picture, "error": str(error)}))
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
