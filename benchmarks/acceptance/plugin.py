"""Arrays in and out of tests/csrc/plugin_harness.cpp, on the stand-in or on a real driver."""

from dataclasses import dataclass

import numpy as np

from grpedge.detections import Detections

DATA_TYPES = ("float32", "float16", "int8", "int32")  # nvinfer1::DataType
LINEAR, HWC8 = 0, 2  # nvinfer1::TensorFormat


@dataclass(frozen=True)
class Enqueued:
    """`formats` are the (type, format) pairs that each tensor accepts. `shapes` are the outputs'; the batch is -1."""

    outputs: list
    shapes: list
    formats: list

    def detections(self, index, frame, class_names):
        boxes, scores, class_ids, count, status = (output[index] for output in self.outputs)
        assert status in (0, 2)
        rows = boxes[:count], scores[:count], class_ids[:count].astype(np.int64)
        return Detections(*rows, class_names, frame.width, frame.height, bool(status))


def enqueue(run, harness, plugin, program, inputs, rows=300):
    """Features go in as N x H x W x C, which is how kHWC8 lies in memory, and come out so."""
    folder, features = program.parent / f"{program.stem}-tensors", inputs[-1].ndim == 4
    folder.mkdir(exist_ok=True)
    described = []
    for index, array in enumerate(inputs):
        (folder / f"input{index}").write_bytes(array.tobytes())
        shape = array.transpose(0, 3, 1, 2).shape if features else array.shape
        described.append(f"{DATA_TYPES.index(array.dtype.name)}:{','.join(map(str, shape))}")
    lines = [
        line.split() for line in run(harness, plugin, program, rows, folder, *described).stdout.decode().splitlines()
    ]
    formats = [[tuple(map(int, pair.split(":"))) for pair in words[1:]] for words in lines if words[0] == "formats"]
    declared = [list(map(int, words[1:])) for words in lines if words[0] == "output"]
    outputs = []
    for index, (dtype, *shape) in enumerate(declared):
        in_memory = (-1, *shape[2:], shape[1]) if len(shape) == 4 else shape
        outputs.append(np.fromfile(folder / f"output{index}", DATA_TYPES[dtype]).reshape(in_memory))
    return Enqueued(outputs, [tuple(shape) for _, *shape in declared], formats)


def engine_inputs(frame, thresholds):
    """One 8-bit frame at its own size, as an engine's Cast hands it to the plugin."""
    region = 0, 0, frame.height, frame.width, -1, frame.full_scale
    pixels = np.atleast_3d(frame.pixels)[None].astype(np.float16)
    return [pixels, np.array([region], np.float32), np.array([(thresholds.conf, thresholds.iou)], np.float32)]
