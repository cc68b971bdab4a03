import gc
import itertools
import json
import signal
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import cv2
import pytest

from grpedge.inspection import read_record
from grpedge.inspection.record import stamp
from grpedge.inspection.report import write_report

BAD = (0, 0.9, (10, 10, 40, 20))
MARKUP = "<img src=x onerror=alert(1)>\"'&{{7*7}}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def recipe(model):
    model.with_name("recipe.toml").write_text(f'model = "{model.name}"')
    return model.with_name("recipe.toml")


@pytest.fixture
def pictures(tmp_path, picture):
    (tmp_path / "in").mkdir()
    for name, pixels in {"a": picture(), f"b {MARKUP} 划痕": picture(BAD), "c": picture() * 0}.items():
        (tmp_path / "in" / f"{name}.PNG").write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
    return tmp_path / "in"


def test_each_picture_gets_detects_line_and_a_verdict(cli, recipe, pictures):
    done = cli("inspect", pictures, pictures / "absent.jpg", "--recipe", recipe)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["verdict"] for line in lines] == ["pass", "fail", "error", "error"] and done.exit_code == 1
    assert lines[1]["detections"] == [{"class": "scratch", "score": 0.8984, "box": [10, 10, 40, 20]}]
    assert (lines[0]["source"], lines[0]["width"], lines[0]["height"]) == (str(pictures / "a.PNG"), 128, 128)
    assert "black frame" in lines[2]["error"] and "4 parts: 1 pass, 0 review, 1 fail, 2 error" in done.stderr
    assert cli("inspect", pictures / "b*", "--recipe", recipe).exit_code == 0


def test_the_report_is_self_contained_and_names_stay_text(cli, recipe, pictures, backend, tmp_path):
    object.__setattr__(backend.card, "class_names", (f"</title></svg>{MARKUP}", "pit"))
    assert cli("inspect", pictures, "--recipe", recipe, "--report", tmp_path / "r.html").exit_code == 1
    page = Page(tmp_path / "r.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert len(page.links) == 2 and all(link.startswith("data:image/jpeg;") for link in page.links)
    assert f"b {MARKUP} 划痕.PNG" in page.text and f"</title></svg>{MARKUP}, score 0.9" in page.text


def test_a_record_grows_and_can_be_reported_on_later(cli, recipe, pictures, tmp_path):
    record, report = tmp_path / "shift.jsonl", tmp_path / "r.html"
    for _ in range(2):
        assert not cli("inspect", pictures, "--recipe", recipe, "--jsonl", record, "--keep", tmp_path / "kept").stdout
    for path in pictures.iterdir():
        path.unlink()
    assert cli("inspect", "--recipe", recipe, "--jsonl", record, "--report", report).exit_code == 0
    assert len(list(read_record(record))) == 6 and len(Page(report).links) == 4


def test_nothing_is_overwritten(cli, recipe, pictures, tmp_path):
    (tmp_path / "old.html").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for options in (
        ["--report", tmp_path / "old.html"],
        ["--report", pictures / "a.PNG", "--overwrite"],
        ["--jsonl", pictures / "a.PNG", "--overwrite"],
        ["--jsonl", recipe],
        ["--keep", pictures / "kept"],
        ["--keep", tmp_path],
    ):
        assert cli("inspect", pictures, "--recipe", recipe, *options).exit_code == 2
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize("parts", [0, 1, 5000])
def test_a_report_stays_small(tmp_path, parts):
    with (tmp_path / "record.jsonl").open("w") as file:
        for n in range(parts):
            found = [{"class": f"c{n % 40}", "score": 0.9, "box": [n % 97, n % 89, 100, 100]}]
            line = {"part": n, "verdict": "fail", "code": 201, "reason": "", "defect": f"c{n % 40}", "source": "\udc80"}
            line |= {"width": 100, "height": 100, "detections": found, "latency_ms": n % 7, "notes": ["drift"]}
            print(json.dumps(stamp(1.8e9 + n * 600) | line | {"model_sha256": "m", "recipe_sha256": "r"}), file=file)
    write_report(tmp_path / "record.jsonl", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert (f"Parts{parts:,}" if parts else "No part") in page.text and len(page.tags) < 3000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_live_run_cleanly_in_the_base_install(tmp_path, picture, number):
    (tmp_path / "recipe.toml").write_text('[model]\npath = "steel"\nbackend = "cpu"')
    (tmp_path / "in").mkdir()
    cv2.imwrite(str(tmp_path / "in" / "a.png"), picture())
    program = "import sys; sys.modules['torch'] = None; from grpedge.cli.main import main; main()"
    options = ["--watch", "--recipe", tmp_path / "recipe.toml", "--report", tmp_path / "r.html"]
    command = [sys.executable, "-c", program, "inspect", tmp_path / "in", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as station:
        line = station.stdout.readline()
        station.send_signal(number)
        errors = station.communicate(timeout=300)[1]
    assert station.returncode == 0 and "1 parts" in errors and "Traceback" not in errors
    assert json.loads(line)["verdict"] != "error" and "Parts1" in Page(tmp_path / "r.html").text


def verdicts(run):
    return [json.loads(line)["verdict"] for line in run.stdout.splitlines()]


def test_videos_in_a_folder_are_inspected_and_a_lost_frame_is_an_error(cli, recipe, pictures, picture):
    writer = cv2.VideoWriter(str(pictures / "line.AVI"), cv2.VideoWriter_fourcc(*"MJPG"), 25, (128, 128))
    for pixels in (picture(), picture() * 0, picture()):
        writer.write(pixels)
    writer.release()
    run = cli("inspect", pictures, "--recipe", recipe)
    assert verdicts(run)[3:] == ["pass", "error", "pass"] and "line.AVI#2" in run.stderr


def test_a_lost_camera_is_an_error_and_is_connected_again(cli, recipe, picture, monkeypatch):
    frames = [picture(), None, picture()]

    def read():
        if not frames:
            signal.raise_signal(signal.SIGTERM)
        pixels = frames.pop(0) if frames else None
        return pixels is not None, pixels

    monkeypatch.setattr(cv2, "VideoCapture", lambda _: SimpleNamespace(read=read, release=lambda: None))
    run = cli("inspect", 0, "--recipe", recipe)
    assert verdicts(run)[:3] == ["pass", "error", "pass"] and "connecting again" in run.stderr


def test_a_defect_on_a_seam_is_one_box(cli, recipe, picture, tmp_path):
    cv2.imwrite(str(tmp_path / "wide.png"), picture((0, 0.9, (40, 20, 260, 26)), width=300))
    run = cli("inspect", tmp_path / "wide.png", "--recipe", recipe)
    line = json.loads(run.stdout)
    assert line["tiles"] == 3 and [found["box"] for found in line["detections"]] == [[40, 20, 260, 26]]
    assert "tiles.enabled" in run.stderr


def test_memory_does_not_grow_over_a_stream(cli, recipe, picture, backend, tmp_path, monkeypatch):
    writer = cv2.VideoWriter(str(tmp_path / "long.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 25, (48, 48))
    for _ in range(1500):
        writer.write(picture(height=48, width=48))
    writer.release()
    calls, held, detect = itertools.count(1), [], backend.detect

    def counting(*arguments):
        if next(calls) in (1050, 1450):  # the progress bar keeps its last thousand steps
            gc.collect()
            sys._clear_type_cache()  # it holds up to 4,096 names
            held.append(sys.getallocatedblocks())
        return detect(*arguments)

    monkeypatch.setattr(backend, "detect", counting)
    assert cli("inspect", tmp_path / "long.avi", "--recipe", recipe, "--jsonl", tmp_path / "r.jsonl").exit_code == 0
    assert held[1] - held[0] < 200  # half a block a frame
