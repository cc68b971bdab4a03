"""A stand-in model whose detections are painted into the picture, so that every verdict can be foretold."""

from collections import deque

import cv2
import numpy as np
import pytest

from grpedge.backends.base import Backend
from grpedge.detections import Detections
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.inspection import Inspector, ModelChoice, Recipe
from grpedge.preprocess import Preprocessing

CLASSES = ("scratch", "pit")


class Painted(Backend):
    """Reports each patch whose green is 0 and red is not: blue is its class, and red / 256 its score."""

    name, hardware = "painted", "nothing"

    def __init__(self):
        self.card = Card(CLASSES, (), Canvas(128, 128), Preprocessing(), training={"scale": 1.0, "fingerprints": []})
        self.precision, self.calls = "fp32", deque(maxlen=50)

    def detect(self, frames, canvas, thresholds):
        self.calls.append([frame.mean for frame in frames])
        return [self.patches(frame, thresholds) for frame in frames]

    def patches(self, frame, thresholds):
        pixels = np.atleast_3d(frame.pixels)
        mask = (pixels[:, :, len(pixels[0, 0]) // 2] == 0) & (pixels[:, :, -1] > 256 * thresholds.conf)
        rows = []
        _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
        for label, (x, y, w, h, _) in enumerate(boxes[1:], 1):
            blue, _, red = pixels[y, x + np.argmax(labels[y, x:] == label)]
            rows.append((red / 256, blue, x, y, x + w, y + h))
        table = np.array(sorted(rows, reverse=True), np.float32).reshape(-1, 6)[: thresholds.max_detections]
        names, capped = self.card.class_names, len(rows) > len(table)
        return Detections(table[:, 2:], table[:, 0], table[:, 1].astype(int), names, frame.width, frame.height, capped)


@pytest.fixture
def backend(monkeypatch):
    painted = Painted()

    def open_backend(name, path, options):
        options.choose_precision("painted", ["fp32"])
        return painted

    monkeypatch.setattr("grpedge.detector.open_backend", open_backend)
    return painted


@pytest.fixture
def model(backend, tmp_path):
    (tmp_path / "painted.grp").write_bytes(b"stands for a model")
    return tmp_path / "painted.grp"


@pytest.fixture
def station(model):
    """Makes an Inspector from a recipe's fields."""

    def make(record=None, keeper=None, **fields):
        return Inspector(Recipe(ModelChoice(str(model)), **fields), record=record, keeper=keeper)

    return make


@pytest.fixture
def picture():
    """Makes a new piece of sound texture, with defects of (class id, score, box)."""
    random = np.random.default_rng(0)

    def make(*defects, height=128, width=128):
        grain = cv2.resize(random.integers(60, 180, (height // 3, width // 3), np.uint8), (width, height))
        pixels = cv2.cvtColor(grain, cv2.COLOR_GRAY2BGR)
        for class_id, score, (x1, y1, x2, y2) in defects:
            pixels[y1:y2, x1:x2] = class_id, 0, round(score * 256)
        return pixels

    return make


@pytest.fixture
def labelled(tmp_path, picture):
    """Writes {name: defects} as a YOLO set. A defect of score 0 is labelled, and one of class id + 10 is not."""

    def write(pictures, names=CLASSES):
        root = tmp_path / "set"
        for kind in ("images", "labels"):
            (root / kind).mkdir(parents=True, exist_ok=True)
        for name, defects in pictures.items():
            painted = [(class_id % 10, score, box) for class_id, score, box in defects if score]
            cv2.imwrite(str(root / "images" / f"{name}.png"), picture(*painted, height=48, width=48))
            rows = [
                (c, (x1 + x2) / 96, (y1 + y2) / 96, (x2 - x1) / 48, (y2 - y1) / 48)
                for c, _, (x1, y1, x2, y2) in defects
            ]
            lines = [" ".join(map(str, row)) + "\n" for row in rows if row[0] < 10]
            (root / "labels" / f"{name}.txt").write_text("".join(lines))
        (root / "data.yaml").write_text(f"train: images\nnames: {list(names)}\n")
        return root

    return write
