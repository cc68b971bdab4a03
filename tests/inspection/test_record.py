import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import datetime

import numpy as np
import pytest

from grpedge import Frame, InputError, UsageError
from grpedge.data import load_dataset
from grpedge.inspection import Code, Keeper, Record, read_record
from grpedge.pictures import read_picture

BAD = (1, 0.9, (10, 20, 30, 50))
WRITER = """
import itertools, os, sys
from grpedge.inspection.record import Record, stamp
with Record(sys.argv[1]) as record:
    for number in itertools.count():
        record.append(stamp(0) | {"part": number, "padding": "x" * 6000})
        os.write(1, b".")
"""


def test_each_verdict_is_appended_with_its_time_and_hashes(station, picture, tmp_path):
    path = tmp_path / "new" / "record.jsonl"
    for part_id in ('a\n"b', np.int64(3)):
        with Record(path) as record:
            inspector = station(record=record)
            result = inspector(picture(BAD), part_id)
    first, second = read_record(path)
    assert (first["part"], second["part"], second["verdict"], second["code"]) == ('a\n"b', "3", "fail", 201)
    assert (second["model_sha256"], second["recipe_sha256"]) == (inspector.detector.sha256, inspector.recipe.sha256)
    assert datetime.fromisoformat(second["time"][:-1] + "+00:00").timestamp() == pytest.approx(result.time, abs=0.002)


def test_no_confirmed_line_is_lost_to_kill_9(tmp_path):
    path = tmp_path / "record.jsonl"
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
        confirmed = len(writer.stdout.read(200))
        with pytest.raises(UsageError, match="another process"):
            Record(path)
        writer.kill()
        confirmed += len(writer.stdout.read())
    parts = [line["part"] for line in read_record(path)]
    assert parts == list(range(len(parts))) and len(parts) >= confirmed >= 200


def test_an_unfinished_line_is_removed_and_noted(station, picture, tmp_path):
    path = tmp_path / "record.jsonl"
    path.write_text('{"record": 1, "part": 0}\n{"record": 1, "ti')
    assert len(list(read_record(path))) == 1
    with Record(path) as record:
        station(record=record)(picture())
    assert "17 bytes were removed" in json.loads(path.read_text().splitlines()[1])["notes"][0]


def test_another_file_is_not_appended_to_or_read(tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text('{"source": "a"}\nmore')
    with pytest.raises(UsageError, match="not a record"):
        Record(path)
    with pytest.raises(InputError, match="line 1"):
        list(read_record(path))
    assert path.read_text() == '{"source": "a"}\nmore'


@contextmanager
def files_limited_to(size):
    """As on a full disk, a write is cut short, and the next one fails."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_turns_verdicts_into_errors_and_leaves_whole_lines(station, picture, tmp_path):
    path = tmp_path / "record.jsonl"
    with Record(path) as record:
        inspector = station(record=record)
        with files_limited_to(1000):
            codes = [inspector(picture()).code for _ in range(5)]
        assert codes == [Code.PASS] * 2 + [Code.NOT_RECORDED] * 3 and path.read_bytes().endswith(b"}\n")
        assert inspector(picture()).passed
    lines = list(read_record(path))
    assert [line["part"] for line in lines] == [1, 2, 6]
    assert lines[2]["notes"] == ["3 verdicts before this one were not recorded"]


def test_kept_pictures_are_a_data_set_without_the_frames_that_were_not_examined(station, picture, tmp_path):
    pixels, folder = picture(BAD), tmp_path / "kept"
    with Keeper(folder, ["scratch", "pit"]) as keeper:
        inspector = station(keeper=keeper)
        for image in (
            picture(),
            pixels,
            picture((0, 0.3, (5, 5, 9, 9))),
            Frame.of(np.ones((40, 40), np.uint16), 12),
            None,
        ):
            inspector(image, "../../same name")
    dataset = load_dataset(folder)
    failed, doubtful = sorted(dataset.samples, key=lambda sample: sample.path)
    assert dataset.class_names == ("scratch", "pit") and "-review-" in doubtful.path.name
    assert failed.boxes_xyxy[0] == pytest.approx(BAD[2], abs=0.01) and failed.class_ids.tolist() == [1]
    assert np.array_equal(read_picture(failed.path).pixels, pixels)
    assert [read_picture(path, 16).pixels.max() for path in (folder / "errors").iterdir()] == [16]
    assert (folder / "labels" / "classes.txt").read_text() == "scratch\npit\n"


def test_the_oldest_pictures_make_room_but_not_the_users_work(station, picture, tmp_path):
    folder = tmp_path / "kept"

    def run(numbers):
        with Keeper(folder, ["scratch", "pit"], max_mb=0.15) as keeper:
            inspector = station(keeper=keeper)
            for number in numbers:
                inspector(picture(BAD), f"p{number}")
        return sorted(path.name.split("-")[4] for path in folder.glob("images/2*"))

    assert run([0, 1]) == ["p0", "p1"]
    (edited,) = folder.glob("labels/*p1*")
    os.utime(edited, (0, edited.stat().st_mtime + 60))
    (folder / "images" / "mine.png").write_text("mine")
    kept = run(range(10, 30))
    assert kept[0] == "p1" and kept[-1] == "p29" and "p10" not in kept and (folder / "images" / "mine.png").exists()
    assert 80_000 < sum(path.stat().st_size for path in folder.glob("*/2*") if "-p1-" not in path.name) <= 150_000
    with pytest.raises(UsageError, match="holds other files"):
        Keeper(folder, ["other"])


def test_a_picture_that_cannot_be_kept_is_noted(station, picture, tmp_path):
    with Keeper(tmp_path / "kept", ["scratch", "pit"]) as keeper, files_limited_to(5000):
        inspector = station(keeper=keeper)
        assert inspector(picture(BAD)).code is Code.DEFECT
        keeper.close()
    assert keeper.skipped == 1 and not list(keeper.folder.glob("*/*2*"))
