from dataclasses import replace

import numpy as np
import pytest
import torch

from grpedge.errors import UsageError
from grpedge.graph.model import load_model, save_model
from grpedge.nn.fold import rebuild
from grpedge.nn.untrained import untrained_model
from grpedge.training.job import Job, prepare


@pytest.fixture(scope="module")
def yolov5(tmp_path_factory):
    model, path = untrained_model("yolov5n", 3, 64), tmp_path_factory.mktemp("start") / "yolov5.grp"
    card = replace(
        model.card, class_names=("Dark", "dent", "rust"), licence="GPL-3.0", training={"fingerprints": ["seen"]}
    )
    save_model(replace(model, card=card), path, half=False)
    return str(path)


def test_fine_tuning_keeps_the_network_and_the_rows_of_known_classes(spots, yolov5):
    training, start = prepare(spots, Job(start=yolov5)), rebuild(load_model(yolov5))
    canvas = torch.rand(1, 3, 64, 64)
    for ours, theirs in zip(training.network.eval()(canvas), start(canvas), strict=True):
        torch.testing.assert_close(
            ours.unflatten(1, (3, 7))[:, :, [0, 1, 2, 3, 4, 6]], theirs.unflatten(1, (3, 8))[:, :, :6]
        )
    assert training.card.class_names == ("bright", "dark")
    assert training.card.preprocessing.gamma == 1


def test_yolov5s_layers_and_licence_carry_over_to_grp(spots, yolov5):
    training, start = prepare(spots, Job(start=yolov5, architecture="grp-n")), rebuild(load_model(yolov5))
    network = training.network.eval()
    for ours, theirs in zip(network.stages, start.stages, strict=True):
        ours.blocks, theirs.blocks = torch.nn.ModuleList([torch.nn.Identity()] * len(ours.blocks)), torch.nn.Identity()
    canvas = torch.rand(1, 3, 64, 64)
    # Apart from the blocks inside the backbone's stages, the two networks now compute the same.
    for ours, theirs in zip(network.features(canvas), start.features(canvas), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    assert (training.card.licence, training.card.preprocessing.gamma) == ("GPL-3.0", "auto")
    assert "Licence: GPL-3.0" in training.notes
    assert "seen" in training.card.training["fingerprints"]


def test_the_default_starts_from_steel_and_the_papers_from_nothing(spots):
    default = prepare(spots, Job())
    assert np.array_equal(default.network.stem.conv.weight.detach(), load_model("steel").state["stem.conv.weight"])
    assert "Started from" in default.card.origin
    for job in (Job("wheel-paper", "yolov5n"), Job(architecture="grp-s"), Job(start="None")):
        assert prepare(spots, job).notes[0] == "Starting from random weights"


def test_the_card_holds_what_later_steps_need(spots):
    facts = prepare(spots, Job(start="none", size="128")).card.training
    assert (facts["dataset"], facts["scale"], facts["min_scale"], facts["tiled"]) == ("spots", 2, 2, False)
    assert (len(facts["fingerprints"]), len(facts["val_fingerprints"]), facts["leaked"]) == (16, 8, [])
    assert str(spots.root) not in str(facts)


def test_a_copy_across_the_split_is_reported(spots):
    leaky = replace(spots, samples=(*spots.samples, replace(spots.split("train")[0], split="val")))
    assert any("--resplit" in note for note in prepare(leaky, Job(start="none")).notes)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"preset": "best"}, "use default, bearing-paper"),
        ({"gamma": "nan"}, "use auto, off"),
        ({"epochs": 0}, "epochs 0"),
        ({"learning_rate": float("nan")}, "above 0"),
        ({"start": "steel", "architecture": "grp-m"}, "do not fit"),
        ({"teacher": "steel"}, "must have the data set's classes"),
    ],
)
def test_wrong_choices_are_refused(spots, choices, message):
    with pytest.raises(UsageError, match=message):
        prepare(spots, Job(**choices))
