from dataclasses import replace

import pytest
import torch

from grpedge import UsageError
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.nn.blocks import PConv, Res2Block
from grpedge.nn.fold import fold, rebuild, trace
from grpedge.nn.network import Network
from grpedge.nn.untrained import untrained_model


def folded_parameters(name):
    with torch.device("meta"):
        network = Network(Architecture.named(name), classes=3)
    # Folding turns BatchNorm's gain and shift into one bias.
    return sum(value.numel() for key, value in network.named_parameters() if not key.endswith("norm.weight"))


@pytest.mark.parametrize(("name", "parameters", "gflops"), [("yolov5s", 7_018_216, 15.8), ("grp-s", 6_853_120, 15.4)])
def test_size_and_cost(name, parameters, gflops):
    assert folded_parameters(name) == parameters
    assert untrained_model(name).graph.flops(Canvas(640, 640)) / 1e9 == pytest.approx(gflops, abs=0.05)


@pytest.mark.parametrize("name", ["grp-m", "grp-l", "yolov5n+g", "yolov5n+r", "yolov5n+p", "grp-n+p2"])
def test_every_switch_gives_one_head_for_each_stride(name):
    architecture = Architecture.named(name)
    with torch.device("meta"):
        network = Network(architecture, classes=2)
    nodes, outputs = trace(network)
    shapes = {}
    for node in nodes:
        shapes[node.name] = node.shape([shapes[source] for source in node.sources])
    assert [(shapes[name].stride, shapes[name].channels) for name in outputs] == [(s, 21) for s in architecture.strides]
    assert any(".chain." in node.name for node in nodes) == architecture.res2
    assert any(".pconv." in node.name for node in nodes) == architecture.pconv


def test_names():
    assert Architecture.named("yolov5s+g+r+p") == Architecture.named("GRP-s")
    with pytest.raises(UsageError, match="grp-n"):
        Architecture.named("yolov8s")


def test_a_res2_block_follows_the_papers_equation():
    block, x = Res2Block(16).eval(), torch.randn(1, 16, 6, 6)
    x1, x2, x3, x4 = block.enter(x).chunk(4, 1)
    k2, k3, k4 = block.chain
    y2 = k2(x2)
    y3 = k3(x3 + y2)
    torch.testing.assert_close(block(x), x + block.leave(torch.cat([x1, y2, y3, k4(x4 + y3)], 1)))


def test_pconv_touches_only_the_first_quarter():
    x = torch.randn(1, 16, 6, 6)
    assert (PConv(16)(x) == x).flatten(2).all(2).tolist() == [[False] * 4 + [True] * 12]


def test_a_model_rebuilds_its_modules_with_pruned_widths():
    pruned = {"stem": 8, "stages.1.hidden": 16, "stages.1": 48, "laterals.0": 64, "bottom_up.0.hidden": 32}
    model = untrained_model(replace(Architecture.named("grp-n"), pruned=pruned))
    again = fold(rebuild(model), model.card)
    assert again.nodes == model.nodes and model.graph.shapes["stages.1.leave"].channels == 48
    assert all((again.state[name] == value).all() for name, value in model.state.items())
