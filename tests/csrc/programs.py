"""A network small enough to compile and interpret in a moment, its Program, and pictures for it."""

from functools import cache

import cv2
import numpy as np

from grpedge.agreement import HALF, before_nms, compare
from grpedge.backends.base import Options
from grpedge.backends.cpu import CpuBackend
from grpedge.backends.cuda_build import build_program, choose_target
from grpedge.detections import Thresholds
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card, Head
from grpedge.graph.model import Model
from grpedge.graph.nodes import Conv, Input
from grpedge.preprocess import Preprocessing
from tests.csrc.native import standin

CANVAS = Canvas(32, 64)


@cache
def tiny_model():
    nodes = (
        Input("canvas", (), 3, 1),
        Conv("stem", ("canvas",), 16, 6, 2, 2, True),
        Conv("down", ("stem",), 16, 3, 2, 1, True),
        Conv("head", ("down",), 14, 1, 1, 0, False),
    )
    random = np.random.default_rng(3)
    state = {}
    for node, inputs, gain in zip(nodes[1:], (3, 16, 16), (6, 1.5, 1.5), strict=True):
        weight = random.normal(0, gain / (node.kernel * inputs**0.5), (node.channels, inputs, node.kernel, node.kernel))
        state[f"{node.name}.weight"] = (
            (weight - weight.mean((1, 2, 3), keepdims=True)).astype(np.float16).astype(np.float32)
        )
        state[f"{node.name}.bias"] = random.normal(0, 0.2, node.channels).astype(np.float32)
    state["head.bias"].reshape(2, 7)[:, 4] -= 1.5
    card = Card(("dent", "划痕"), (Head(4, ((10.0, 8.0), (6.0, 14.0))),), CANVAS, Preprocessing())
    return Model(card, Architecture.named("grp-n"), nodes, ("head",), state)


@cache
def tiny_program(arch="sm_87"):
    """The path of its .grpx file, for batches of up to two, which the stand-in can run."""
    path = standin().folder / f"tiny-{arch}.grpx"
    with standin().learning():
        path.write_bytes(build_program(tiny_model(), choose_target(arch), CANVAS, batch=2))
    return path


def blotches(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6 + 2, width // 6 + 2, 3), np.uint8)
    return cv2.resize(coarse, (width, height))


@cache
def reference_for(model):
    return CpuBackend(model, Options("fp32"))


def assert_agrees(found, frame, thresholds=None, model=None, canvas=CANVAS):
    """The cpu back end finds the same, and that is something."""
    thresholds = thresholds or Thresholds()
    (expected,) = reference_for(model or tiny_model()).detect([frame], canvas, before_nms(thresholds))
    agreement = compare(found, expected, thresholds, HALF, canvas)
    assert agreement and agreement.matched, agreement
