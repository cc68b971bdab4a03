"""Heat maps of what a model's detections rest on."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from grpedge.detections import Detections, Thresholds, finish
from grpedge.errors import UsageError
from grpedge.frames import Frame
from grpedge.geometry import MAX_CANVAS_SIDE, Canvas, Letterbox
from grpedge.graph.decode import decode
from grpedge.graph.model import Model
from grpedge.nn.fold import rebuild
from grpedge.preprocess import to_canvas, to_rgb_planes

MAX_PIXELS = 6_000_000  # on the canvas, since every activation is kept for its gradient


@dataclass(frozen=True, eq=False)
class Explanation:
    """`heat` covers the picture at the network's resolution. It runs from 0 to the best score in the picture."""

    found: Detections
    heat: np.ndarray


class Explainer:
    """Class activation maps (LayerCAM, Jiang et al. 2021) on the backbone's stages at strides 4, 8 and 16.

    The target is the sum of the scores above the threshold, so the heat shows the evidence for the detections. In a
    picture with none it shows the evidence for the highest scores, as faintly as those are low.
    """

    def __init__(self, model: Model, thresholds: Thresholds | None = None, size: Canvas | None = None) -> None:
        self.card, self.thresholds = model.card, thresholds or Thresholds()
        self._size = size
        self._network = rebuild(model).requires_grad_(False)

    def _size_for(self, frame: Frame) -> Canvas:
        """A model that was trained on tiles sees the whole frame at their scale."""
        if self._size or not self.card.training.get("tiled"):
            return self._size or self.card.size
        side = math.ceil(max(frame.height, frame.width) * self.card.training["scale"])
        if frame.height * frame.width * self.card.training["scale"] ** 2 > MAX_PIXELS or side > MAX_CANVAS_SIDE:
            raise UsageError("the picture is too large to explain at the model's scale: crop it, or give a --size")
        return Canvas.parse(side)

    def __call__(self, frame: Frame, class_id: int | None = None) -> Explanation:
        card, canvas = self.card, self._size_for(frame).trimmed_to(frame.height, frame.width)
        box = Letterbox.fit(frame.height, frame.width, canvas)
        planes = np.array(to_rgb_planes(to_canvas(frame, canvas, card.preprocessing)))[None]
        features: list[torch.Tensor] = []
        stages = self._network.stages[:-1]
        hooks = [stage.register_forward_hook(lambda _, __, output: features.append(output)) for stage in stages]
        try:
            with torch.enable_grad():
                outputs = [
                    head[0].permute(1, 2, 0) for head in self._network(torch.from_numpy(planes).requires_grad_())
                ]
                units = torch.cat([each.reshape(-1, 5 + len(card.class_names)) for each in outputs]).sigmoid()
                scores = units[:, 4] * (units[:, 5:].amax(dim=1) if class_id is None else units[:, 5 + class_id])
                best = float(scores.detach().max())
                chosen = scores[scores > min(self.thresholds.conf, best / 2)]
                # A logit's gradient does not fade as its score nears 1, so sure detections stay bright.
                gradients = torch.autograd.grad((chosen.detach() * chosen.logit(1e-6)).sum(), features)
        finally:
            for hook in hooks:
                hook.remove()
        heat = np.zeros((canvas.height, canvas.width), np.float32)
        for feature, gradient in zip(features, gradients, strict=True):
            level = (feature.detach() * gradient.relu()).sum(dim=1).relu()[0].numpy()
            stride = canvas.height / len(level)
            heat += cv2.GaussianBlur(cv2.resize(level, heat.shape[::-1]), (0, 0), max(stride / 2, 4))
        heat = heat[box.top : box.top + box.height, box.left : box.left + box.width]
        candidates = decode([each.detach().contiguous().numpy() for each in outputs], card.heads, self.thresholds.conf)
        found = finish(candidates, box, self.thresholds, card.class_names)
        found = found if class_id is None else found.select(found.class_ids == class_id)
        return Explanation(found, heat * (best / max(float(heat.max()), 1e-20)))


def overlay(pixels_bgr: np.ndarray, explanation: Explanation) -> np.ndarray:
    """The heat over a picture, from blue to red. Red is the picture's peak, or a score of 0.5 if that is more."""
    levels = (explanation.heat / max(0.5, float(explanation.heat.max())) * 255).astype(np.uint8)
    colours = cv2.applyColorMap(cv2.resize(levels, pixels_bgr.shape[1::-1]), cv2.COLORMAP_TURBO)
    return cv2.addWeighted(pixels_bgr, 0.55, colours, 0.45, 0)
