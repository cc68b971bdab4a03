import json

import numpy as np
import pytest

from benchmarks.papers import __main__ as papers
from benchmarks.papers import costs, sixfold, studies, tables
from grpedge.data import Sample
from grpedge.data.synthetic import write_bearings
from grpedge.pictures import read_picture, write_picture
from grpedge.training.job import Job


def test_the_six_copies_differ_and_carry_their_boxes(tmp_path):
    pixels = np.zeros((30, 50), np.uint8)
    pixels[2:9, 5:20] = 255
    write_picture(tmp_path / "a.png", pixels)
    sample = Sample(tmp_path / "a.png", 50, 30, np.array([[5.0, 2, 20, 9]]), np.array([0]))
    copies = [sixfold._copy(sample, tmp_path / f"{i}.png", *steps) for i, steps in enumerate(sixfold._COPIES)]
    expected = [pixels, *(np.rot90(pixels, -turns) for turns in (1, 2, 3)), pixels[:, ::-1], pixels[::-1]]
    for copy, wanted in zip(copies, expected, strict=True):
        assert np.array_equal(read_picture(copy.path).pixels, wanted)
        rows, columns = np.nonzero(wanted)
        assert copy.boxes_xyxy.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


@pytest.mark.parametrize("full", [False, True])
def test_the_ablation_has_two_seeds_of_each_network(full):
    runs = list(studies.STUDIES["ablation"](studies.Scale(full, None)))
    assert all(len({run.job.seed for run in runs if run.variant == row}) >= 2 for row in studies.ABLATION)
    assert len({run.job.architecture for run in runs}) == 6


def test_a_study_is_recorded_and_not_repeated(tmp_path, monkeypatch, capsys):
    write_bearings(tmp_path / "aluminium-sheet", 8, size=64, good_share=0)
    experiment = studies.Experiment("tiny", studies.SIXFOLD, Job("wheel-paper", "yolov5n", size="64", epochs=1))
    monkeypatch.setitem(studies.STUDIES, "wheel", lambda scale: [experiment])
    for _ in range(2):
        papers.main(["wheel"], tmp_path, results=tmp_path, work=tmp_path / "work")
        monkeypatch.setattr(papers, "run", None)
    scores = json.loads((tmp_path / "wheel-small.json").read_text())["runs"]["tiny-seed0"]["scores"]
    assert scores.keys() == {"val", "test"} and scores["test"]["images"] % 6 == 0
    assert capsys.readouterr().out.count("| tiny, test |") == 2


def test_costs_are_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "ABLATION", {"GRP": "grp-{}"})
    monkeypatch.setattr(costs, "STRIDE_4", {})
    measured = costs.measure(tmp_path, "n", 64, rounds=1)
    assert 6 < measured["rows"]["GRP"]["float32_mb"] < 7 and measured["rows"]["GRP"]["median_ms"] > 0
    assert "| GRP | 6." in tables.cost_table(measured)
