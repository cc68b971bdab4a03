import json

import cv2
import numpy as np
import pytest
from PIL import Image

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


def lines_of(run):
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_the_colour_mode_and_exif_rotation_change_nothing(cli, tmp_path):
    grey, exif = Image.fromarray(BEARING.pixels[:, :, 1]), Image.Exif()
    for mode in ("L", "RGB", "RGBA", "P", "CMYK"):
        grey.convert(mode).save(tmp_path / f"{mode}.tif")
    exif[0x0112] = 6
    grey.rotate(90).save(tmp_path / "turned.png", exif=exif)
    first, *others = (line["detections"] for line in lines_of(cli("detect", tmp_path, *MODEL)))
    assert first and len(others) == 5
    for other in others:
        np.testing.assert_allclose([each["box"] for each in other], [each["box"] for each in first], atol=0.5)


def test_odd_sizes_and_thin_strips_give_boxes_in_their_own_pixels(cli, tmp_path):
    write_picture(tmp_path / "a.png", cv2.resize(BEARING.pixels, None, fx=3, fy=3)[:947, :955])
    write_picture(tmp_path / "b.png", np.full((3, 5001), 90, np.uint8))
    large, strip = lines_of(cli("detect", tmp_path, *MODEL))
    assert [(line["height"], line["width"]) for line in (large, strip)] == [(947, 955), (3, 5001)]
    boxes = np.array([found["box"] for found in large["detections"]])
    assert (box_iou(BEARING.boxes_xyxy * 3, boxes).max(axis=1) > 0.4).all()


def test_a_cap_keeps_the_highest_scores_and_says_so(cli, picture):
    (whole,), (capped,) = (lines_of(cli("detect", picture, *MODEL, *cap)) for cap in ((), ("--max-detections", 1)))
    assert (whole["capped"], capped["capped"]) == (False, True) and capped["detections"] == whole["detections"][:1]


def test_what_is_no_8_or_16_bit_picture_gets_an_error_and_is_not_passed_over(cli, tmp_path):
    write_picture(tmp_path / "float.tif", BEARING.pixels.astype(np.float32))
    for name in ("phone.HEIC", "line.mp4"):
        (tmp_path / name).write_bytes(b"not decoded here")
    floats, phone, video = (line["error"] for line in lines_of(cli("detect", tmp_path, tmp_path / "line.mp4", *MODEL)))
    assert "range is ambiguous" in floats and "phone.HEIC" in phone and "grpedge inspect" in video


def test_a_second_run_does_not_examine_the_first_ones_drawings(cli, picture):
    command = "detect", picture.parent, *MODEL, "--save", picture.parent / "out", "--overwrite"
    first, second = cli(*command), cli(*command)
    assert (first.exit_code, second.exit_code) == (0, 2) and "save outside it" in second.stderr
