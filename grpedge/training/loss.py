"""The detection loss: which anchors answer for which box, then CIoU on the boxes and BCE on the scores.

Shapes depend only on the number of boxes, and nothing loops over pictures or waits for the device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import one_hot

from grpedge.graph.card import Head
from grpedge.training.batches import Batch
from grpedge.training.layout import ANCHOR_REACH
from grpedge.training.recipe import Recipe

TERMS = ("box_loss", "object_loss", "class_loss")
_EPSILON = 1e-7
_ALIGNED_TOP = 10
_ALIGNED_IOU_POWER = 4.0
_ALIGNED_WEIGHTS = (5.0, 1.0, 1.0)
_CELLS = ((0, 0), (1, 0), (0, 1), (1, 1))


@dataclass(frozen=True)
class _Candidates:
    """For each of G boxes, the K anchors that can reach its centre: those of the four nearest cells on each level."""

    index: Tensor  # [G, K] into the flattened batch
    on_map: Tensor  # [G, K]
    diagonal: Tensor  # [G, K]: the cell shares neither row nor column with the one that holds the centre
    anchors_wh: Tensor  # [K, 2]
    logits: Tensor  # [G, K, 5 + classes]
    iou: Tensor  # [G, K], with no gradient
    box_loss: Tensor  # [G, K]
    class_loss: Tensor  # [G, K], summed over the classes


class DetectionLoss:
    def __init__(self, heads: Sequence[Head], recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._count = len(heads[0].anchors_wh)
        slots = [
            (level, *cell, anchor) for level in range(len(heads)) for cell in _CELLS for anchor in range(self._count)
        ]
        table = torch.tensor(slots, device=device)
        self._level, self._cell_xy, self._anchor = table[:, 0], table[:, 1:3], table[:, 3]
        self._anchors_wh = torch.tensor([head.anchors_wh for head in heads], device=device)[self._level, self._anchor]
        self._stride = torch.tensor([head.stride for head in heads], device=device)[self._level, None]
        self._strides = [head.stride for head in heads]

    def __call__(self, outputs: Sequence[Tensor], batch: Batch, taught: Sequence[Tensor] | None = None) -> Tensor:
        """The three TERMS. `taught` are a teacher's outputs on the same batch, which count as much as the labels."""
        logits = self._flatten(outputs)
        found = self._candidates(outputs, logits, batch)
        if self._recipe.assignment == "aligned":
            terms = self._aligned(logits, found, batch)
        else:
            terms = self._by_anchor_shape(outputs, logits, found, batch)
        return terms if taught is None else terms + _imitation(logits, self._flatten(taught))

    def _flatten(self, outputs: Sequence[Tensor]) -> Tensor:
        """float32 [N, anchors, 5 + classes], in the order in which decoding counts anchors."""
        rows = [
            output.permute(0, 2, 3, 1).reshape(len(output), -1, output.shape[1] // self._count) for output in outputs
        ]
        return torch.cat(rows, 1).float()

    def _candidates(self, outputs: Sequence[Tensor], logits: Tensor, batch: Batch) -> _Candidates:
        maps_wh = torch.tensor([output.shape[:1:-1] for output in outputs]).to(logits.device, non_blocking=True)
        sizes = maps_wh.prod(1) * self._count
        map_wh, start = maps_wh[self._level], (sizes.cumsum(0) - sizes)[self._level]
        boxes = batch.boxes_xyxy[:, None]
        centre = (boxes[..., :2] + boxes[..., 2:]) / 2 / self._stride
        cell = (centre - 0.5).floor().long() + self._cell_xy
        on_map = ((cell >= 0) & (cell < map_wh)).all(2)
        index = start + (cell[..., 1] * map_wh[:, 0] + cell[..., 0]) * self._count + self._anchor
        index = batch.pictures[:, None] * logits.shape[1] + index * on_map
        chosen = logits.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, logits.shape[2])
        unit = 2 * chosen[..., :4].sigmoid()
        middle, half = (unit[..., :2] - 0.5 + cell) * self._stride, unit[..., 2:] ** 2 * self._anchors_wh / 2
        iou, complete = complete_iou(torch.cat([middle - half, middle + half], 2), boxes)
        classes = one_hot(batch.class_ids, logits.shape[2] - 5)[:, None].expand_as(chosen[..., 5:]).float()
        class_loss = bce(chosen[..., 5:], classes, reduction="none").sum(2)
        diagonal = (cell != centre.floor()).all(2)
        return _Candidates(index, on_map, diagonal, self._anchors_wh, chosen, iou.detach(), 1 - complete, class_loss)

    def _aligned(self, logits: Tensor, found: _Candidates, batch: Batch) -> Tensor:
        """Each box goes to the anchors that already score and fit it best, and objectness learns how well they do.

        This is the task-aligned assignment of TOOD (Feng et al., 2021), over the anchors that can reach the box.
        """
        with torch.no_grad():
            own_class = found.logits.take_along_dim(5 + batch.class_ids[:, None, None], 2)[..., 0]
            score = found.logits[..., 4].sigmoid() * own_class.sigmoid()
            fit = (score.sqrt() * found.iou**_ALIGNED_IOU_POWER + 1e-30) * found.on_map
            chosen = found.on_map & (fit >= fit.topk(min(_ALIGNED_TOP, fit.shape[1])).values[:, -1:])
            claim = (found.iou + _EPSILON) * chosen
            chosen &= claim >= _spread(logits, found.index, claim).flatten()[found.index]
            fit = fit * chosen
            quality = fit / fit.amax(1, keepdim=True).clamp(min=1e-30) * claim.amax(1, keepdim=True).clamp(min=0.1)
        objectness = bce(logits[..., 4], _spread(logits, found.index, quality), reduction="sum")
        sums = (found.box_loss * quality).sum(), objectness, (found.class_loss * quality).sum()
        weighted = torch.stack([weight * total for weight, total in zip(_ALIGNED_WEIGHTS, sums, strict=True)])
        return weighted / quality.sum().clamp(min=len(logits) / 4)

    def _by_anchor_shape(self, outputs: Sequence[Tensor], logits: Tensor, found: _Candidates, batch: Batch) -> Tensor:
        """The papers' loss: every anchor of a like shape in the three nearest cells, and a mean over each level.

        They give a learning rate but no weights for the terms, so these are the ones that YOLOv5's rate is meant for.
        """
        ratio = (batch.boxes_xyxy[:, None, 2:] - batch.boxes_xyxy[:, None, :2]) / found.anchors_wh
        chosen = found.on_map & ~found.diagonal & (torch.maximum(ratio, 1 / ratio).amax(2) < ANCHOR_REACH)
        per_level = chosen.unflatten(1, (len(outputs), -1)).sum((0, 2)).clamp(min=1)
        share = chosen / per_level[self._level]
        objectness = bce(logits[..., 4], _spread(logits, found.index, found.iou * chosen), reduction="none")
        levels = objectness.split([output[0, 0].numel() * self._count for output in outputs], 1)
        balance = [max(0.4, (32 / stride) ** 2 / 4) if stride > 4 else 4.0 for stride in self._strides]
        area = batch.pixels.shape[1] * batch.pixels.shape[2] / 640**2
        terms = (
            0.05 * (found.box_loss * share).sum(),
            area * torch.stack([weight * level.mean() for weight, level in zip(balance, levels, strict=True)]).sum(),
            0.5 / 80 * (found.class_loss * share).sum(),
        )
        return torch.stack(terms) * self._recipe.batch


def _spread(logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """[N, anchors]: the largest of the values that name each anchor, or 0."""
    spread = logits.new_zeros(logits.shape[:2])
    spread.view(-1).scatter_reduce_(0, index.flatten(), values.flatten(), "amax")
    return spread


def _imitation(logits: Tensor, taught: Tensor) -> Tensor:
    """The teacher's objectness everywhere, and its boxes and classes where it sees something."""
    targets = taught.sigmoid()
    seen = targets[..., 4]
    boxes = 4 * (logits[..., :4].sigmoid() - targets[..., :4]).abs().sum(2)
    classes = bce(logits[..., 5:], targets[..., 5:], reduction="none").sum(2)
    sums = (boxes * seen).sum(), bce(logits[..., 4], seen, reduction="sum"), (classes * seen).sum()
    return torch.stack(sums) / seen.sum().clamp(min=len(logits) / 4)


def complete_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """IoU, and CIoU: IoU less penalties for the distance between the centres and the difference in shape."""
    near, far, other_near, other_far = *first_xyxy.chunk(2, -1), *second_xyxy.chunk(2, -1)
    size, other_size = far - near, other_far - other_near
    overlap = (torch.minimum(far, other_far) - torch.maximum(near, other_near)).clamp(min=0)
    shared = overlap[..., 0] * overlap[..., 1]
    iou = shared / (size[..., 0] * size[..., 1] + other_size[..., 0] * other_size[..., 1] - shared + _EPSILON)
    hull = torch.maximum(far, other_far) - torch.minimum(near, other_near)
    distance = (near + far - other_near - other_far).square().sum(-1) / 4 / (hull.square().sum(-1) + _EPSILON)
    angle, other_angle = (torch.atan2(wh[..., 0], wh[..., 1] + _EPSILON) for wh in (size, other_size))
    shape = (2 / math.pi * (angle - other_angle)).square()
    return iou, iou - distance - (shape / (1 - iou + shape + _EPSILON)).detach() * shape
