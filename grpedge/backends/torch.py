"""The `torch` back end. It runs the modules and never reads the Graph, so it is the others' reference."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from grpedge.backends.base import Backend, Options
from grpedge.detections import Detections, Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import Model, load_model
from grpedge.nn.fold import rebuild
from grpedge.preprocess import to_canvas, to_rgb_planes

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class TorchBackend(Backend):
    name = "torch"
    preferred_batch = 8

    def __init__(self, model: Model, options: Options | None = None) -> None:
        options = options or Options()
        on_gpu = torch.cuda.is_available()
        self.card = model.card
        self.precision = options.choose_precision(self.name, list(_DTYPES))
        self.hardware = torch.cuda.get_device_name(options.device) if on_gpu else "the CPU"
        self._device = torch.device("cuda", options.device) if on_gpu else torch.device("cpu")
        self._network = rebuild(model).to(self._device, _DTYPES[self.precision])

    def heads(self, frames: Sequence[Frame], canvas: Canvas) -> list[np.ndarray]:
        batch = np.stack([to_rgb_planes(to_canvas(frame, canvas, self.card.preprocessing)) for frame in frames])
        # cuDNN would otherwise round float32 convolutions to TF32, which is no reference for half precision.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            outputs = self._network(torch.from_numpy(batch).to(self._device, _DTYPES[self.precision]))
            return [output.permute(0, 2, 3, 1).float().contiguous().cpu().numpy() for output in outputs]

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        return self._decode_on_host(self.heads(frames, canvas), frames, canvas, thresholds)


def open_backend(path: Path, options: Options) -> Backend:
    return TorchBackend(load_model(path), options)
