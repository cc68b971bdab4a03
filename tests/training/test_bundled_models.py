import pytest

from grpedge import Detector
from grpedge.data import load_dataset
from grpedge.graph.model import load_model, locate
from grpedge.metrics import mean_ap


@pytest.mark.parametrize(("name", "credit"), [("steel", "Kechen Song and Yunhui Yan"), ("bearing-demo", "synthetic")])
def test_they_are_small_and_credited(name, credit):
    card = load_model(name).card
    assert locate(name).stat().st_size < 4_000_000
    assert credit in card.origin and card.licence and "GPL" not in card.licence


def test_steel_scores_what_its_card_says(shared):
    dataset, detector = load_dataset(shared / "data" / "neu-det"), Detector("steel", conf=0.001, iou=0.6)
    held_out = dataset.split("val")
    score = mean_ap(detector.batch([sample.path for sample in held_out]), held_out, dataset.class_names)
    facts = detector.card.training
    assert (score.map50, score.map50_95) == pytest.approx((facts["map50"], facts["map50_95"]), abs=0.01)
    assert score.map50 > 0.7 and str(detector.size) == "224x224"
