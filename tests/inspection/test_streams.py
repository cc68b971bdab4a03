import gc
import sys
import threading
import time

import numpy as np
import pytest

from grpedge import UsageError
from grpedge.inspection import Code, Feed, PartSettings, Record, Shot

BAD = (0, 0.9, (10, 10, 20, 20))


def outcomes(results):
    return [(result.part_id, result.code) for result in results]


def test_interleaved_views_make_one_verdict_a_part(station, picture):
    shots = [Shot(picture(), "a"), Shot(picture(), "b", view=2), Shot(picture(), "c")]
    shots += [Shot(picture(BAD), "b", view=1), Shot(picture(), "a")]
    results = station(part=PartSettings(views=2)).run(shots)
    assert outcomes(results) == [("b", Code.DEFECT), ("a", Code.PASS), ("c", Code.MISSING)]


def test_one_picture_is_not_taken_for_a_stream_of_rows(station, picture):
    with pytest.raises(UsageError, match="call inspect"):
        next(station().run(picture()))


def test_frames_without_ids_are_taken_in_turn(station, picture):
    results = station(part=PartSettings(views=2)).run([picture(), picture(), picture(), None, [picture(), picture()]])
    assert outcomes(results) == [(1, Code.PASS), (2, Code.MISSING), (3, Code.PASS)]


def test_a_view_that_is_late_gives_one_error_while_the_source_still_blocks(station, picture):
    decided = threading.Event()

    def source():
        yield Shot(picture(), "a")
        assert decided.wait(200)
        yield Shot(picture(), "a")
        yield [Shot(picture(), "b"), picture()]
        yield Shot(picture(), "c")

    results = []
    for result in station(part=PartSettings(views=2, timeout_s=0.05)).run(source()):
        results.append(result)
        decided.set()
    assert outcomes(results) == [("a", Code.MISSING), ("b", Code.PASS), ("c", Code.MISSING)]
    assert "came after" in results[2].notes[0]


def test_a_repeated_id_is_reported_and_a_wrapping_counter_is_not(station, picture):
    results = station().run([Shot(picture(BAD), 7), Shot(picture(), 7), Shot(picture(), 8, view=2)])
    assert outcomes(results) == [
        (7, Code.DEFECT),
        ("7 (surplus frame 1)", Code.SURPLUS),
        ("8 (surplus frame 2)", Code.SURPLUS),
    ]
    pair = picture(), picture()
    assert all(result.passed for result in station().run(Shot(pair[n % 2], n % 256) for n in range(300)))


def test_open_parts_are_bounded_and_decided_when_the_source_fails(station, picture):
    def source():
        yield from (Shot(picture(), n) for n in range(70))
        raise ConnectionError

    results = []
    with pytest.raises(ConnectionError):
        results.extend(station(part=PartSettings(views=2, timeout_s=900)).run(source()))
    assert outcomes(results) == [(n, Code.MISSING) for n in range(70)]


def test_a_live_feed_drops_counts_and_reports_what_it_has_no_room_for(station, picture):
    sent = threading.Event()

    def source():
        buffer = picture()
        for number in range(30):
            buffer[:] = picture(*[BAD] * (number % 2))
            yield Shot(buffer, number)
        sent.set()

    feed, results = Feed(source(), live=True, depth=4), []
    for result in station().run(feed):
        assert sent.wait(200)
        results.append(result)
    assert [result.part_id for result in results] == list(range(30))
    assert sum(result.code is Code.DROPPED for result in results) == feed.dropped in (25, 26)
    assert [result.passed for result in results[:4]] == [True, False, True, False]


def test_a_feed_that_is_not_live_waits_and_stops_cleanly(station, picture):
    made, closed = [], threading.Event()

    def source():
        try:
            while True:
                made.append(time.monotonic())
                yield picture()
        finally:
            closed.set()

    feed, seen = Feed(source(), depth=2), 0
    for result in station().run(feed):
        seen += 1
        assert result.passed and len(made) <= seen + 4
        if seen == 20:
            feed.stop()
    assert closed.is_set() and feed.dropped == 0 and 20 <= seen <= 24


def test_nothing_is_kept_for_each_frame(station, picture, tmp_path):
    pictures = [picture(*[BAD] * (n % 2), height=32, width=32) for n in range(4)]
    blocks = []
    with Record(tmp_path / "record.jsonl") as record:
        for result in station(record=record).run(Feed(Shot(pictures[n % 4], f"p{n}") for n in range(2500))):
            if result.part_id in ("p400", "p2400"):
                sys._clear_type_cache()  # it holds on to a few thousand attribute names
                gc.collect()
                blocks.append(sys.getallocatedblocks())
    assert np.diff(blocks) < 400
