import json

import cv2
import numpy as np
import pytest

from grpedge import Detector
from grpedge.data.synthetic import render_bearing
from grpedge.frames import Frame
from grpedge.graph.model import load_model, locate

Explainer = pytest.importorskip("grpedge.nn.explain").Explainer


def test_heat_lies_on_the_defects_and_a_good_part_stays_cold():
    explainer = Explainer(load_model(locate("bearing-demo")))
    cold = explainer(Frame(render_bearing(3, defects=0).pixels)).heat.max()
    for seed in (1, 2):
        bearing = render_bearing(seed, defects=1)
        pixels = cv2.copyMakeBorder(bearing.pixels, 0, 0, 0, 45, cv2.BORDER_REPLICATE)
        heat = cv2.resize(explainer(Frame(pixels)).heat, pixels.shape[1::-1])
        y, x = np.unravel_index(heat.argmax(), heat.shape)
        x1, y1, x2, y2 = bearing.boxes_xyxy[0]
        assert x1 - 4 <= x <= x2 + 4 and y1 - 4 <= y <= y2 + 4 and heat.max() > 2 * cold


def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("ring.png", render_bearing(1, defects=3).pixels)
    run = cli("explain", "ring.png", "--model", "bearing-demo")
    found = [each["box"] for each in json.loads(run.stdout)["detections"]]
    np.testing.assert_allclose(found, Detector("bearing-demo", "torch")("ring.png").boxes, atol=0.1)
    assert cv2.imread("ring.explained.png").shape == (448, 896, 3)
    for more in ((), ("-o", "ring.png", "--overwrite"), ("--overwrite", "--class", "rust")):
        assert cli("explain", "ring.png", "--model", "bearing-demo", *more).exit_code == 2
