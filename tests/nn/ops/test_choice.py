import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from grpedge.graph.architecture import Architecture
from grpedge.nn import blocks
from grpedge.nn.network import Network
from grpedge.nn.ops import Choice, ConvUnit, accelerate, choice, conv

CANVAS = torch.empty(2, 3, 8, 8)


def network():
    return nn.Sequential(blocks.ConvUnit(3, 8, 3, 2), nn.Sequential(blocks.PConv(8), blocks.ConvUnit(8, 4)))


def test_without_a_gpu_nothing_changes():
    plain = network()
    assert accelerate(plain, CANVAS, torch.bfloat16) == Choice(False, "plain modules: there is no GPU")
    assert type(plain[0]) is blocks.ConvUnit


def test_the_trial_leaves_the_network_and_the_random_numbers_alone(launches):
    plain = network()
    state, random = copy.deepcopy(plain.state_dict()), torch.get_rng_state()
    assert "ms a step" in choice.choose(plain, CANVAS, torch.float16).reason
    assert launches
    torch.testing.assert_close(plain.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(each.grad is None for each in plain.parameters())


@pytest.mark.parametrize(("times", "fused"), [([2.0, 1.0], True), ([1.0, 2.0], False)])
def test_the_faster_is_chosen(launches, monkeypatch, times, fused):
    monkeypatch.setattr(choice, "time_steps", lambda *_: times)
    assert choice.choose(network(), CANVAS, None).fused == fused


def test_a_gradient_that_is_a_few_percent_wrong_is_refused(launches, monkeypatch):
    right = conv.weight_gradient
    monkeypatch.setattr(conv, "weight_gradient", lambda *arguments: right(*arguments) * 1.03)
    result = choice.choose(network(), CANVAS, torch.float16)
    assert not result.fused
    assert "in 1.1 (the gradient of conv.weight is off by 3.0%" in result.reason


def test_on_a_gpu_it_switches_on_success_and_survives_a_failure(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of shared memory")

    plain, canvas = network(), SimpleNamespace(is_cuda=True, device="cuda")
    monkeypatch.setattr(choice, "why_no_kernels", lambda *_: None)
    monkeypatch.setattr(choice, "choose", fail)
    assert "out of shared memory" in accelerate(plain, canvas).reason
    assert type(plain[0]) is blocks.ConvUnit
    monkeypatch.setattr(choice, "choose", lambda *_: Choice(True, "faster"))
    assert accelerate(plain, canvas).fused
    assert type(plain[0]) is ConvUnit


@pytest.mark.slow
def test_a_whole_network_passes_in_half_precision_and_matches_in_float32(launches, monkeypatch):
    monkeypatch.setattr(choice, "time_steps", lambda *_: [2.0, 1.0])
    whole = Network(Architecture((8, 16, 16, 32, 32), (1, 1, 2, 1), 1), 2).to(memory_format=torch.channels_last)
    canvas = choice.random_like(torch.empty(3, 3, 64, 64))
    assert choice.disagreement(whole, canvas, None) is None
    result = choice.choose(whole, canvas, torch.float16)
    assert result.fused, result.reason
