import json
import os
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from grpedge import Detector, InputError
from grpedge.agreement import FLOAT32, HALF, compare, head_error
from grpedge.graph.architecture import Architecture
from grpedge.graph.model import load_model
from grpedge.nn.blocks import C3, SPPF, Bottleneck, ConvUnit
from grpedge.nn.fold import rebuild
from grpedge.nn.untrained import untrained_model
from grpedge.nn.yolov5 import import_checkpoint

ODD = Architecture((8, 24, 40, 72, 136), (2, 1, 2, 1), 2, gamma=False, res2=False, pconv=False)


@pytest.fixture
def named(monkeypatch):
    """Makes a module that is saved under one of YOLOv5's class names."""
    package = types.ModuleType("models.common")
    monkeypatch.setitem(sys.modules, "models", package)
    monkeypatch.setitem(sys.modules, "models.common", package)

    def make(kind, **parts):
        module = vars(package).setdefault(kind, type(kind, (nn.Module,), {"__module__": "models.common"}))()
        for name, part in parts.items():
            setattr(module, name, part)
        return module

    return make


@pytest.fixture(scope="module")
def original():
    return untrained_model(ODD, classes=2)


@pytest.fixture
def saved(original, named):
    """Our own network, with odd widths, in a checkpoint's shape."""

    def renamed(ours):
        if isinstance(ours, ConvUnit):
            return named("Conv", conv=ours.conv, bn=ours.norm, act=nn.SiLU())
        if isinstance(ours, Bottleneck):
            return named("Bottleneck", cv1=renamed(ours.mix), cv2=renamed(ours.spatial), add=ours.residual)
        ends = {"cv1": renamed(ours.enter)}
        if isinstance(ours, SPPF):
            return named("SPPF", **ends, cv2=renamed(ours.leave), m=ours.pool)
        assert isinstance(ours, C3)
        blocks = nn.Sequential(*map(renamed, ours.blocks))
        return named("C3", **ends, cv2=renamed(ours.bypass), cv3=renamed(ours.leave), m=blocks)

    net = rebuild(original)
    layers = [renamed(part) for part in (net.stem, *sum(zip(net.downs, net.stages, strict=True), ()), net.sppf)]
    for lateral, fusion, other in zip(net.laterals, net.top_down, (6, 4), strict=True):
        joined = named("Concat", d=1, f=[-1, other])
        layers += [renamed(lateral), nn.Upsample(scale_factor=2), joined, renamed(fusion.c3)]
    for descent, fusion, other in zip(net.descents, net.bottom_up, (14, 10), strict=True):
        layers += [renamed(descent), named("Concat", d=1, f=[-1, other]), renamed(fusion.c3)]
    layers.append(named("Detect", nc=2, nl=3, m=net.heads, f=[17, 20, 23]))
    layers[-1].register_buffer("anchors", torch.arange(1.0, 19).view(3, 3, 2))
    for layer in layers:
        vars(layer).setdefault("f", -1)
    return named("DetectionModel", model=nn.Sequential(*layers), names={0: "划痕", 1: "dent"})


def test_any_width_depth_and_anchors(original, saved, tmp_path):
    saved.model[0].conv = nn.utils.fuse_conv_bn_eval(saved.model[0].conv, saved.model[0].bn)
    del saved.model[0].bn
    saved.model[1].bn.running_var += saved.model[1].bn.eps - 1e-5
    saved.model[1].bn.eps = 1e-5
    extras = {"best_fitness": np.array([0.5]), "opt": {"imgsz": 416, "project": Path("runs")}, "optimizer": None}
    torch.save({"model": None, "ema": saved, **extras}, tmp_path / "best.pt")
    model = import_checkpoint(tmp_path / "best.pt")
    assert model.architecture == ODD and str(model.card.size) == "416x416" and "GPL" in model.card.licence
    assert model.card.class_names == ("划痕", "dent") and model.card.heads[1].anchors_wh[0] == (7 * 16, 8 * 16)
    x = torch.rand(1, 3, 64, 64)
    ours, theirs = ([y.detach().permute(0, 2, 3, 1).numpy() for y in rebuild(each)(x)] for each in (model, original))
    assert head_error(ours, theirs) < FLOAT32.head


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layers, named: layers.add_module("0", named("Focus", f=-1)), r"model\.0 is Focus"),
        (lambda layers, named: layers.add_module("24", named("Segment")), "is Segment"),
        (lambda layers, named: layers[2].add_module("attention", named("CBAM")), "its part attention"),
        (lambda layers, named: layers[3].add_module("act", nn.LeakyReLU()), "is LeakyReLU"),
        (lambda layers, named: setattr(layers[3].conv, "dilation", (2, 2)), "dilation"),
        (lambda layers, named: setattr(layers[11], "mode", "bilinear"), "mode bilinear"),
        (lambda layers, named: setattr(layers[12], "f", [-1, 5]), "reads other layers"),
    ],
)
def test_another_network_is_refused_by_name(saved, named, tmp_path, change, cause):
    change(saved.model, named)
    torch.save({"model": saved}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=rf"best\.pt is not a YOLOv5.*{cause}"):
        import_checkpoint(tmp_path / "best.pt")


def test_a_checkpoint_cannot_run_code(tmp_path, cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "best.pt")
    run = cli("import", tmp_path / "best.pt", "-o", tmp_path / "m.grp")
    assert run.exit_code == 1 and ".mkdir" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


def test_a_state_dict_or_a_cut_file_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="bare state dict"):
        import_checkpoint(tmp_path / "a.pt")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:500])
    with pytest.raises(InputError, match="cut short"):
        import_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("backend", "pad"), [("torch", "rect"), ("torch", "square"), ("cpu", "rect"), ("cpu", "square"), ("triton", "rect")]
)
def test_every_back_end_reproduces_the_original_code(shared, cli, tmp_path, backend, pad):
    oracle = shared / "yolov5-oracle"
    assert cli("import", oracle / "yolov5n.pt", "-o", tmp_path / "m.grp").exit_code == 0
    detector = Detector(tmp_path / "m.grp", backend, pad=pad)
    found, rows = detector(oracle / "bus.jpg"), json.loads((oracle / "bus.json").read_text())[pad]["detections"]
    names = load_model(tmp_path / "m.grp").card.class_names
    expected = replace(
        found,
        boxes=np.array([row["box"] for row in rows]),
        scores=np.array([row["score"] for row in rows]),
        class_ids=np.array([names.index(row["class"]) for row in rows]),
    )
    agreement = compare(found, expected, detector.thresholds, HALF if backend == "triton" else FLOAT32)
    assert agreement and agreement.matched == len(found) == len(rows), agreement
