import json

import numpy as np
import pytest
from grpedge.data.synthetic import render_bearing

from grpedge.geometry import box_iou
from grpedge.pictures import read_picture, write_picture

BEARING = render_bearing(100_003, defects=2)
MODEL = ("--model", "bearing-demo", "--backend", "cpu")


@pytest.fixture
def picture(tmp_path):
    write_picture(tmp_path / "in" / "轴承 [1].JPG", BEARING.pixels)
    return tmp_path / "in" / "轴承 [1].JPG"


def test_one_line_a_picture_and_the_rest_go_on_after_a_bad_one(cli, picture, tmp_path):
    (picture.parent / "cut.jpg").write_bytes(picture.read_bytes()[:3000])
    (tmp_path / "empty").mkdir()
    run = cli("detect", picture.parent, tmp_path / "empty", tmp_path / "missing.png", *MODEL)
    cut, good, empty, missing = map(json.loads, run.stdout.splitlines())
    assert run.exit_code == 1 and "synthetic" in run.stderr.lower()
    assert set(cut) == {"source", "error"} and "truncated" in cut["error"]
    assert "no picture" in empty["error"] and "No such file" in missing["error"]
    assert (good["source"], good["width"], good["height"]) == (str(picture), 320, 320)
    assert set(good["detections"][0]) == {"class", "score", "box"}


def test_pictures_with_one_name_are_saved_apart(cli, picture, tmp_path):
    for name in ("a/x.png", "b/x.png", "b/x.ppm", "b/x.ppm.png"):
        write_picture(picture.parent / name, BEARING.pixels)
    run = cli("detect", picture.parent, *MODEL, "--save", tmp_path / "out", "--jsonl", tmp_path / "found.jsonl")
    assert (run.exit_code, run.stdout) == (0, "")
    assert len(list((tmp_path / "out").rglob("*.*"))) == len((tmp_path / "found.jsonl").read_text().splitlines()) == 5
    assert 0 < (read_picture(tmp_path / "out/a/x.png").pixels != BEARING.pixels).mean() < 0.2


def test_nothing_is_overwritten_unasked_and_an_input_never(cli, picture, tmp_path):
    before, save = picture.read_bytes(), ("detect", picture, *MODEL, "--save")
    codes = [cli(*save, tmp_path / "out", *more).exit_code for more in ((), (), ("--overwrite",))]
    assert codes == [0, 2, 0]
    assert cli(*save, picture.parent, "--overwrite").exit_code == 2
    assert picture.read_bytes() == before


def test_a_deep_picture_needs_its_depth_stated(cli, tmp_path):
    write_picture(tmp_path / "deep.png", BEARING.pixels.astype(np.uint16) * 16)
    assert "--bit-depth 12" in json.loads(cli("detect", tmp_path / "deep.png", *MODEL).stdout)["error"]
    run = cli("detect", tmp_path / "deep.png", *MODEL, "--bit-depth", 12, "--save", tmp_path / "out")
    boxes = np.array([found["box"] for found in json.loads(run.stdout)["detections"]])
    assert (box_iou(BEARING.boxes_xyxy, boxes).max(axis=1) > 0.4).all()


@pytest.mark.parametrize("wrong", [("--conf", 25), ("--size", "big"), ("--bit-depth", 40), ("--no-such-flag",)])
def test_wrong_usage_exits_with_2(cli, picture, wrong):
    run = cli("detect", picture, *MODEL, *wrong)
    assert (run.exit_code, run.stdout) == (2, "") and run.stderr


def test_steel_finds_real_scratches(cli, shared):
    run = cli("detect", shared / "data/neu-det/val/images/scratches_*.jpg", "--model", "steel")
    best = [line["detections"][0]["class"] for line in map(json.loads, run.stdout.splitlines()) if line["detections"]]
    assert best.count("scratches") >= 0.9 * len(run.stdout.splitlines()) > 0
