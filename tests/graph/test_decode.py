import numpy as np
import pytest

from grpedge import GrpEdgeError
from grpedge.graph.card import Head
from grpedge.graph.decode import decode, logit

HEADS = (Head(8, ((10, 20), (30, 40))), Head(16, ((50, 60), (70, 80))))


def background():
    return [np.full((side, side, 2 * 7), -20, np.float32) for side in (4, 2)]


def test_a_cell_decodes_by_the_heads_formula():
    outputs = background()
    outputs[1][1, 0, 7:] = [logit(share) for share in (0.5, 0.75, 0.5, 0.25, 0.8, 0.1, 0.5)]
    found = decode(outputs, HEADS, conf=0.39)
    np.testing.assert_allclose(found.boxes_xyxy, [[8 - 35, 32 - 10, 8 + 35, 32 + 10]], atol=1e-3)
    np.testing.assert_allclose(found.scores, [0.4], atol=1e-6)
    assert (found.class_ids.tolist(), found.anchor_ids.tolist()) == ([1], [32 + 2 * 2 + 1])
    assert not len(decode(outputs, HEADS, conf=0.41).scores)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_never_an_empty_result(value):
    outputs = background()
    outputs[0][0, 0, 4] = value
    with pytest.raises(GrpEdgeError, match="not examined"):
        decode(outputs, HEADS, conf=0.25)
