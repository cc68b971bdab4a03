"""The heads and their decoding against grpedge.graph.decode."""

import numpy as np
import pytest

from grpedge.compiler.frames import split_heads
from grpedge.compiler.host import HostExecutor
from grpedge.compiler.plan import plan
from grpedge.compiler.targets import INTERPRETER, target_for
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.card import Card, Head
from grpedge.graph.decode import decode
from grpedge.graph.nodes import Conv, ConvWeights, Graph, Input
from grpedge.preprocess import Preprocessing

CANVAS = Canvas(32, 32)
FRAMES = [Frame(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)) for seed in (0, 1)]


def two_heads(classes, anchors, gain=1.0):
    width, random = anchors * (5 + classes), np.random.default_rng(0)
    layers = ("stem", "canvas", 3, 8, 2), ("fine", "stem", 8, 72, 2), ("coarse", "fine", 72, 12, 2)
    layers += ("head0", "fine", 72, width, 1), ("head1", "coarse", 12, width, 1)
    nodes, weights = [Input("canvas", (), 3, 1)], {}
    for name, source, inputs, outputs, side in layers:
        nodes.append(Conv(name, (source,), outputs, side, side, 0, side == 2))
        weight = random.normal(0, gain * 2 / side / inputs**0.5, (outputs, inputs, side, side))
        weights[name] = ConvWeights(weight.astype(np.float32), random.normal(0, 0.3, outputs).astype(np.float32))
    heads = tuple(Head(stride, tuple((stride + i, 9.0 - i) for i in range(anchors))) for stride in (4, 8))
    card = Card(tuple(map(str, range(classes))), heads, CANVAS, Preprocessing(gamma=1.0))
    return Graph(tuple(nodes), ("head0", "head1"), weights), card


@pytest.mark.parametrize(
    ("classes", "anchors", "conf"), [(1, 3, 0.3), (3, 3, 0.0), (4, 1, 0.3), (80, 3, 0.5), (11, 5, 0.6)]
)
def test_candidates_are_the_hosts(classes, anchors, conf, strict):
    graph, card = two_heads(classes, anchors)
    program = plan(graph, CANVAS, target_for(90) if classes == 80 else INTERPRETER, card=card, batch=2)
    executor, logits = strict(program), np.full((2, program.anchors, 5 + classes), np.nan, np.float32)
    executor.examine(FRAMES, 1.0, logits)
    heads = split_heads(logits, card, CANVAS)
    for index, found in enumerate(executor.examine(FRAMES, conf)):
        expected, order = decode([head[index] for head in heads], card.heads, conf), np.argsort(found.anchor_ids)
        assert len(order) == program.anchors if conf == 0 else 0 < len(order) < program.anchors
        assert np.array_equal(found.anchor_ids[order], np.sort(expected.anchor_ids))
        theirs = np.argsort(expected.anchor_ids)
        assert np.array_equal(found.class_ids[order], expected.class_ids[theirs])
        np.testing.assert_allclose(found.scores[order], expected.scores[theirs], atol=1e-5)
        np.testing.assert_allclose(found.boxes_xyxy[order], expected.boxes_xyxy[theirs], atol=1e-3)


@pytest.mark.parametrize("classes", [2, 20])
def test_an_overflow_is_an_error_not_an_empty_result(classes):
    graph, card = two_heads(classes, 3, gain=300)
    with pytest.raises(GrpEdgeError, match="not finite"):
        HostExecutor(plan(graph, CANVAS, INTERPRETER, card=card)).examine(FRAMES[:1], 0.0)
