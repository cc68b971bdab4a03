import math

import numpy as np
import pytest
import torch

from grpedge.geometry import box_iou
from grpedge.graph.card import default_heads
from grpedge.graph.decode import decode
from grpedge.training.batches import Batch
from grpedge.training.loss import DetectionLoss, complete_iou
from grpedge.training.recipe import Recipe

HEADS = default_heads((8, 16, 32))
BOXES = torch.tensor([[3.0, 5, 30, 21], [20, 10, 96, 64]])
BATCH = Batch(torch.zeros(2, 64, 96, 1), torch.tensor([1, 1]), BOXES, torch.tensor([2, 0]))
EMPTY = Batch(BATCH.pixels, *(values[:0] for values in BATCH[1:]))


def free_logits():
    outputs = [torch.zeros(2, 3, 8, 64 // head.stride, 96 // head.stride) for head in HEADS]
    for output in outputs:
        output[:, :, 4] = -4
    return [output.flatten(1, 2).requires_grad_() for output in outputs]


def minimized(loss, *arguments):
    outputs = free_logits()
    optimizer = torch.optim.Adam(outputs, 0.2, (0.5, 0.9))
    for step in range(80):
        optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / 80)
        optimizer.zero_grad()
        loss(outputs, *arguments).sum().backward()
        optimizer.step()
    return [output.detach() for output in outputs]


def decoded(outputs, picture, conf=0.5):
    return decode([output[picture].permute(1, 2, 0).numpy() for output in outputs], HEADS, conf)


@pytest.mark.parametrize("assignment", ["aligned", "anchors"])
def test_its_minimum_decodes_to_the_labels(assignment):
    outputs = minimized(DetectionLoss(HEADS, Recipe(assignment=assignment), torch.device("cpu")), BATCH)
    found = decoded(outputs, 1)
    overlaps = box_iou(found.boxes_xyxy, BOXES.numpy())
    assert (overlaps.max(axis=0) > 0.95).all() and (overlaps.max(axis=1) > 0.7).all()
    assert np.array_equal(found.class_ids, BATCH.class_ids.numpy()[overlaps.argmax(axis=1)])
    assert not len(decoded(outputs, 0, 0.02).scores)


@pytest.mark.parametrize("assignment", ["aligned", "anchors"])
def test_a_batch_of_good_parts_lowers_objectness_only(assignment):
    outputs = free_logits()
    terms = DetectionLoss(HEADS, Recipe(assignment=assignment), torch.device("cpu"))(outputs, EMPTY)
    terms.sum().backward()
    gradient = outputs[0].grad.unflatten(1, (3, 8))
    assert terms[0] == terms[2] == 0
    assert (gradient[:, :, 4] > 0).all() and gradient.count_nonzero() == gradient[:, :, 4].numel()


def test_a_teacher_passes_on_what_the_labels_lack():
    loss = DetectionLoss(HEADS, Recipe(), torch.device("cpu"))
    found = decoded(minimized(loss, EMPTY, minimized(loss, BATCH)), 1, 0.01)
    assert not len(decoded(minimized(loss, EMPTY), 1, 0.01).scores)
    assert (box_iou(found.boxes_xyxy, BOXES.numpy()).max(axis=0) > 0.9).all()


def test_complete_iou_follows_the_papers_formula():
    iou, complete = complete_iou(torch.tensor([0.0, 0, 4, 2]), torch.tensor([2.0, 0, 6, 4]))
    shape = 4 / math.pi**2 * (math.atan(1) - math.atan(2)) ** 2
    assert iou == pytest.approx(0.2)
    assert complete == pytest.approx(0.2 - 5 / 52 - shape**2 / (0.8 + shape))
