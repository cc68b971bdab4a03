"""The same network in PyTorch, with all that a careful user would do: BatchNorm folded, bytes uploaded from pinned
memory, gamma and decoding on the device, and only the best candidates copied back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from grpedge.backends.base import Backend
from grpedge.detections import Candidates, Detections, Thresholds, finish
from grpedge.errors import GrpEdgeError, UnavailableError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.decode import NOT_FINITE, anchor_table
from grpedge.graph.model import Model
from grpedge.nn.blocks import ConvUnit
from grpedge.nn.fold import rebuild
from grpedge.preprocess import PAD_LEVEL, gamma_of, resize

Way = Literal["eager", "half", "graph", "compile"]
_CANDIDATES = 512
_WARM_UPS = 3


class _Pipeline(nn.Module):
    """From N x H x W x 3 bytes, and each picture's gamma, top, bottom, left and right, to its best candidates."""

    table: Tensor

    def __init__(self, model: Model, canvas: Canvas, dtype: torch.dtype) -> None:
        super().__init__()
        network = rebuild(model)
        for unit in [module for module in network.modules() if isinstance(module, ConvUnit)]:
            unit.conv, unit.norm = fuse_conv_bn_eval(unit.conv, unit.norm), nn.Identity()  # type: ignore[assignment]
        self.network, self._dtype, self._row = network.to(dtype), dtype, 5 + len(model.card.class_names)
        self.register_buffer("table", torch.tensor(anchor_table(model.card.heads, canvas)))
        self.kept = min(_CANDIDATES, len(self.table))

    def forward(self, pixels: Tensor, settings: Tensor) -> Tensor:
        gamma, top, bottom, left, right = settings[:, :, None, None, None].unbind(1)
        y = torch.arange(pixels.shape[1], device=pixels.device)[:, None, None]
        x = torch.arange(pixels.shape[2], device=pixels.device)[:, None]
        inside = ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))
        levels = torch.where(inside, (pixels.flip(3) / 255) ** gamma, PAD_LEVEL / 255)
        heads = self.network(levels.to(self._dtype).permute(0, 3, 1, 2))
        logits = torch.cat([head.permute(0, 2, 3, 1).reshape(len(head), -1, self._row) for head in heads], 1).float()
        best, class_ids = logits[..., 5:].max(2)
        scores, ids = (logits[..., 4].sigmoid() * best.sigmoid()).topk(self.kept)
        doubled, anchors = 2 * logits[..., :4].take_along_dim(ids[..., None], 1).sigmoid(), self.table[ids]
        centre = (doubled[..., :2] - 1) * anchors[..., 2:3] + anchors[..., :2]
        half = doubled[..., 2:].square() * anchors[..., 3:]
        facts = torch.stack([scores, class_ids.take_along_dim(ids, 1).float(), ids.float()], 2)
        return torch.cat([centre - half, centre + half, facts], 2)


class TorchPeer(Backend):
    """Runs on the GPU with index `device`, or without one on the CPU, where only the eager ways exist."""

    name = "PyTorch"

    def __init__(self, model: Model, canvas: Canvas, batch: int, way: Way, device: int | None = None) -> None:
        if (device is not None or way in ("graph", "compile")) and not torch.cuda.is_available():
            raise UnavailableError("PyTorch sees no GPU")
        self.card, self.canvas, self.preferred_batch = model.card, canvas, batch
        self.precision, dtype = ("fp32", torch.float32) if way == "eager" else ("fp16", torch.float16)
        self._on_gpu = device is not None
        self._device = torch.device("cpu") if device is None else torch.device("cuda", device)
        self.hardware = torch.cuda.get_device_name(device) if self._on_gpu else "the CPU"
        pipeline = _Pipeline(model, canvas, dtype).to(self._device)
        if way != "eager" or not self._on_gpu:
            pipeline = pipeline.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._pixels = torch.zeros(batch, canvas.height, canvas.width, 3, dtype=torch.uint8, pin_memory=self._on_gpu)
        self._settings = torch.ones(batch, 5, pin_memory=self._on_gpu)
        self._rows = torch.zeros(batch, pipeline.kept, 7, pin_memory=self._on_gpu)
        # The capture below takes in the copies too, which torch.compile's own CUDA graphs would leave outside.
        compiled = (
            torch.compile(pipeline, mode="max-autotune-no-cudagraphs", dynamic=False) if way == "compile" else None
        )
        self._pipeline: Callable[..., Tensor] = compiled or pipeline
        self._launch = self._captured() if way in ("graph", "compile") else self._enqueue

    def _enqueue(self) -> None:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
            inputs = (each.to(self._device, non_blocking=True) for each in (self._pixels, self._settings))
            self._rows.copy_(self._pipeline(*inputs), non_blocking=True)

    def _captured(self) -> Callable[[], None]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    self._enqueue()
            stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                self._enqueue()
        return graph.replay

    def detect(self, frames: Sequence[Frame], canvas: Canvas, thresholds: Thresholds) -> list[Detections]:
        results = []
        for first in range(0, len(frames), self.preferred_batch):
            part = frames[first : first + self.preferred_batch]
            boxes = [self._load(index, frame, canvas) for index, frame in enumerate(part)]
            self._launch()
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            for box, rows in zip(boxes, self._rows.numpy(), strict=False):
                if not np.isfinite(rows).all():
                    raise GrpEdgeError(NOT_FINITE)
                kept = rows[rows[:, 4] > thresholds.conf]
                found = finish(Candidates(kept[:, :4], *kept[:, 4:].T), box, thresholds, self.card.class_names)
                results.append(replace(found, capped=True) if len(kept) == _CANDIDATES else found)
        return results

    def _load(self, index: int, frame: Frame, canvas: Canvas) -> Letterbox:
        box, settings = Letterbox.fit(frame.height, frame.width, canvas), self.card.preprocessing
        resized = resize(frame, box, settings.resize)
        bottom, right = box.top + box.height, box.left + box.width
        self._settings.numpy()[index] = gamma_of(frame, resized, settings.gamma), box.top, bottom, box.left, right
        pixels = Frame(resized, frame.bit_depth).to_8_bits()
        colour = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if frame.grey else pixels
        self._pixels.numpy()[index, box.top : bottom, box.left : right] = colour
        return box
