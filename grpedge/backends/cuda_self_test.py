"""Makes the self-test that a compiled Program carries. csrc/runtime/self_test.cpp runs it at every load."""

import math
from importlib import import_module
from importlib.util import find_spec

import cv2
import numpy as np

from grpedge.agreement import HALF, head_spread
from grpedge.backends.base import Backend, Options
from grpedge.compiler.grpx import DETECTION, SelfTest
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.decode import decode
from grpedge.graph.model import Model

_LONGEST_SIDE = 800
_SAMPLED_ANCHORS = 1024  # of each head
_LEADING_BOXES = 32


def make_self_test(model: Model, canvas: Canvas, grey: bool) -> SelfTest:
    frame = Frame(probe_picture(canvas, grey))
    heads = float32_backend(model).heads([frame], canvas)
    tolerance = HALF.head * head_spread(heads)
    per_head = [head.reshape(-1, 5 + len(model.card.class_names)) for head in heads]
    logits = np.concatenate(per_head)
    random = np.random.default_rng(0)
    ranges = np.split(np.arange(len(logits)), np.cumsum([len(rows) for rows in per_head])[:-1])
    sampled = np.sort(np.concatenate([random.permutation(ids)[:_SAMPLED_ANCHORS] for ids in ranges]))

    # A picture without defects has scores too small for float32's tanh, so they are worked out here as logarithms.
    classes = np.sort(logits[:, 5:].astype(np.float64), axis=1)
    log_scores = -np.logaddexp(0, -logits[:, 4].astype(np.float64)) - np.logaddexp(0, -classes[:, -1])
    order = np.argsort(-log_scores, kind="stable")
    log_conf = log_scores[order[:_LEADING_BOXES]].min() - 2 * tolerance
    order = order[log_scores[order] >= log_conf - 2 * tolerance]
    every = decode([head[0] for head in heads], model.card.heads, conf=-1)
    box = Letterbox.fit(frame.height, frame.width, canvas)
    candidates = np.empty(len(order), DETECTION)
    candidates["box_xyxy"] = box.to_source(every.boxes_xyxy[order])
    candidates["score"] = np.exp(log_scores[order])
    near_ties = (classes[order, :-1] >= classes[order, -1:] - 2 * tolerance).any(axis=1)
    candidates["class_id"] = np.where(near_ties, -1, every.class_ids[order])

    # A centre moves by at most half a cell for each unit of its logit.
    box_px = (HALF.box_px + tolerance * model.card.heads[-1].stride / 2) * frame.width / box.width
    return SelfTest(frame.pixels, math.exp(log_conf), tolerance, box_px, sampled, logits[sampled], candidates)


def probe_picture(canvas: Canvas, grey: bool) -> np.ndarray:
    """Blotches and scratches, darker than mid-grey and not of the canvas's shape: gamma, resize and pad all act."""
    scale = min(1.25, _LONGEST_SIDE / max(canvas.height, canvas.width))
    height, width = max(8, round(0.875 * scale * canvas.height)), max(8, round(scale * canvas.width))
    random = np.random.default_rng(0)
    levels = sum(
        cv2.resize(random.normal(0, 20, (height // cell + 2, width // cell + 2, 3)), (width, height))
        for cell in (3, 12, 48)
    )
    pixels = np.clip(levels + 100, 0, 255).astype(np.uint8)
    for x1, y1, x2, y2, level in random.integers(0, (width, height, width, height, 256), (8, 5)).tolist():
        cv2.line(pixels, (x1, y1), (x2, y2), (level,) * 3, 2)
    return np.ascontiguousarray(pixels[:, :, 1]) if grey else pixels


def float32_backend(model: Model) -> Backend:
    module, name = ("cpu", "CpuBackend") if find_spec("openvino") else ("torch", "TorchBackend")
    backend: Backend = getattr(import_module(f"grpedge.backends.{module}"), name)(model, Options("fp32"))
    return backend
