"""An untrained model that is fit to be checked and timed.

A freshly initialized network gives nearly the same output for any input, even with a layer zeroed. So this one gets
random biases, and BatchNorm statistics from real input.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from grpedge.detections import Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card, default_heads
from grpedge.graph.decode import logit
from grpedge.graph.model import Model
from grpedge.nn.fold import fold
from grpedge.nn.network import Network
from grpedge.preprocess import Preprocessing, to_canvas, to_rgb_planes
from grpedge.texture import texture

_SMALLEST_STATISTICS_CANVAS = 192  # gives the deepest map enough cells for a variance
_CANDIDATES_PER_HEAD = 8


def untrained_model(
    architecture: Architecture | str,
    classes: int = 3,
    size: Canvas | int | str = 640,
    frames: Sequence[Frame] = (),
    seed: int = 0,
) -> Model:
    """Random weights, tuned so that each of `frames` (by default a random texture) gives a few candidates a head."""
    if isinstance(architecture, str):
        architecture = Architecture.named(architecture)
    card = Card(
        tuple(f"class{index}" for index in range(classes)),
        default_heads(architecture.strides),
        Canvas.parse(size),
        Preprocessing(gamma="auto" if architecture.gamma else 1.0),
        origin="Untrained: random weights, for checks and timing only",
    )
    side = _SMALLEST_STATISTICS_CANVAS
    canvas = Canvas(max(side, card.size.height), max(side, card.size.width)) if frames else Canvas(side, side)
    frames = frames or [Frame(texture(side, side, seed))]
    planes = [to_rgb_planes(to_canvas(frame, canvas, card.preprocessing)) for frame in frames]
    batch = torch.from_numpy(np.stack(planes))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network = Network(architecture, classes)
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                # With a gain of 1 and no bias, a deep random network is chaotic and magnifies rounding errors.
                module.momentum = 1.0
                module.weight.uniform_(0.4, 0.8)
                module.bias.normal_(0.5, 0.3)
        network.train()(batch)
        for head, logits in zip(network.heads, network.eval()(batch), strict=True):
            _spread_scores(head, logits, network.anchors)
    return fold(network, card)


def _spread_scores(head: nn.Module, logits: torch.Tensor, anchors: int) -> None:
    assert isinstance(head, nn.Conv2d) and head.bias is not None
    mean, deviation = logits.mean((0, 2, 3)), logits.std((0, 2, 3))
    gain = torch.full_like(mean, 0.3).view(anchors, -1)
    gain[:, 4] = 1
    gain = gain.flatten() / deviation
    head.weight *= gain[:, None, None, None]
    head.bias.copy_((head.bias - mean) * gain)
    objectness = ((logits - mean[:, None, None]) * gain[:, None, None]).unflatten(1, (anchors, -1))[:, :, 4]
    cut = objectness.flatten().topk(_CANDIDATES_PER_HEAD * len(logits)).values[-1]
    bias = head.bias.view(anchors, -1)
    bias[:, 4] += logit(Thresholds().conf) + 0.3 - cut
    # Each anchor favours one class, since rounding would decide a tie between two.
    bias[range(anchors), torch.randint(5, bias.shape[1], (anchors,))] += 3
