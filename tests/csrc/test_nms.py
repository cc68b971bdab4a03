"""The CUDA C++ kernels' own source, on host threads, against the host's `finish` and `Letterbox`."""

import ctypes
import os
from dataclasses import astuple
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpedge.compiler.cuda_kernels import compile_cuda_kernel
from grpedge.compiler.toolkit import find_ptxas
from grpedge.detections import MAX_CANDIDATES, Candidates, Thresholds, finish
from grpedge.geometry import Canvas, Letterbox
from grpedge.kernels import records
from tests.csrc.native import built, run

BOX = Letterbox.fit(1000, 2448, Canvas(320, 640))
SELECTION = np.dtype("<f4, <f4, <i4, <i4, <i4, <i4")


def crowd(count, seed, classes=3, grid=None):
    """Boxes that overlap a lot. On a `grid` many scores tie, and many overlaps are exactly a threshold."""
    random = np.random.default_rng(seed)
    corners, sizes, scores = (
        random.uniform(-20, 400, (count, 2)),
        random.uniform(0, 120, (count, 2)),
        random.random(count),
    )
    if grid:
        corners, sizes, scores = corners // grid * 8, sizes // grid * 8, (scores * 8 // 1 + 1) / 8
    rows = np.zeros(count, records.CANDIDATE)
    rows["box_xyxy"], rows["score"] = np.hstack([corners, corners + sizes]), scores
    rows["class_id"], rows["anchor_id"] = random.integers(classes, size=count), random.permutation(count) * 7
    return rows


def in_process(memory, blocks, offsets, numbers):
    values = [memory.ctypes.data + offset for offset in offsets] + numbers
    ctypes.CDLL(str(built("libhost_kernels.so"))).launch_grpedge_nms(blocks, (ctypes.c_uint64 * 12)(*values))
    return memory.tobytes()


def under_thread_sanitizer(memory, blocks, offsets, numbers):
    # ThreadSanitizer cannot place its shadow memory under the wider address randomization of newer kernels.
    command = (
        "setarch",
        os.uname().machine,
        "-R",
        built("nms_threads"),
        blocks,
        *(f"@{each}" for each in offsets),
        *numbers,
    )
    return run(*command, input=memory.tobytes()).stdout


def check(pictures, thresholds, launch=in_process):
    batch, rows, anchors = len(pictures), thresholds.max_detections + 3, max(map(len, pictures)) + 1
    frames, counts = np.zeros(batch, records.FRAME), np.zeros(batch, records.COUNT)
    for name in ("source_height", "source_width", "height", "width", "top", "left"):
        frames[name] = getattr(BOX, name)
    candidates = np.full((batch, anchors, 8), -1, np.int32).view(records.CANDIDATE)[..., 0]
    for index, picture in enumerate(pictures):
        counts["candidates"][index], candidates[index, : len(picture)] = len(picture), picture
    selections = np.array([(*astuple(thresholds), 0, 0, 0)] * batch, SELECTION)
    shapes = ((batch, rows, 4), "<f4"), ((batch, rows), "<f4"), ((batch, rows), "<i4"), (batch, "<i4"), (batch, "<i4")
    arrays = [frames, selections, counts, candidates, *(np.full(shape, 77, dtype) for shape, dtype in shapes)]
    parts = [array.tobytes() + bytes(-array.nbytes % 16) for array in arrays]
    offsets = [0, *accumulate(map(len, parts))][:-1]
    memory = launch(np.frombuffer(b"".join(parts), np.uint8).copy(), batch, offsets, [anchors, rows, 1])
    outputs = [np.ndarray(a.shape, a.dtype, memory, offset) for a, offset in zip(arrays[4:], offsets[4:], strict=True)]

    results = []
    for picture, boxes, scores, class_ids, count, status in zip(pictures, *outputs, strict=True):
        above = picture[picture["score"] > np.float32(thresholds.conf)]
        columns = (above[name] for name in ("box_xyxy", "score", "class_id", "anchor_id"))
        expected = finish(Candidates(*columns), BOX, thresholds, ())
        assert (count, status) == (len(expected), 2 * expected.capped)
        for found, wanted in ((boxes, expected.boxes), (scores, expected.scores), (class_ids, expected.class_ids)):
            np.testing.assert_array_equal(found[:count], wanted)
            assert not found[count:].any()
        results.append(expected)
    return results


@settings(max_examples=120)
@given(
    counts=st.lists(st.integers(0, 200), min_size=1, max_size=3),
    seed=st.integers(0, 1000),
    grid=st.sampled_from([None, 20, 40]),
    conf=st.sampled_from([0.0, 0.25, 0.5]),
    iou=st.sampled_from([0.0, 0.2, 0.25, 1 / 3, 0.45, 0.5, 0.6, 1.0]),
    limit=st.sampled_from([1, 10, 300]),
)
def test_nms_equals_the_host_bit_for_bit(counts, seed, grid, conf, iou, limit):
    check([crowd(count, seed + index, grid=grid) for index, count in enumerate(counts)], Thresholds(conf, iou, limit))


@pytest.mark.parametrize(("iou", "grid"), [(0.3, None), (1.0, 20)])
def test_the_cap_keeps_the_best_candidates(iou, grid):
    pictures = [crowd(count, count, grid=grid) for count in (MAX_CANDIDATES, MAX_CANDIDATES + 1, 25200)]
    assert [found.capped for found in check(pictures, Thresholds(0.0, iou, MAX_CANDIDATES))] == [False, True, True]


def test_candidates_below_a_pictures_own_threshold_do_not_count_towards_the_cap():
    (found,) = check([crowd(9000, 1)], Thresholds(0.9, 0.1, 1000))
    assert len(found) > 10 and not found.capped


def test_nms_has_no_data_race_with_all_its_threads():
    check([crowd(4200, 2, classes=1), crowd(40, 3, grid=40)], Thresholds(0.01, 0.2, 12), under_thread_sanitizer)


def test_a_missing_barrier_is_seen_as_a_race(monkeypatch):
    monkeypatch.setenv("SKIPPED_BARRIER", "0")
    monkeypatch.setenv("TSAN_OPTIONS", "halt_on_error=1")
    with pytest.raises(AssertionError, match="data race"):
        check([crowd(40, 3)], Thresholds(), under_thread_sanitizer)


@settings(max_examples=500)
@given(
    source=st.tuples(*[st.integers(1, 300) | st.integers(1, 2**30) | st.integers(1, 40).map(lambda n: 64 * n)] * 2),
    cells=st.tuples(*[st.integers(1, 8) | st.integers(1, 256)] * 2),
)
def test_the_letterbox_in_cpp_is_the_one_in_python(source, cells):
    canvas, box = Canvas(32 * cells[0], 32 * cells[1]), (ctypes.c_int * 6)()
    ctypes.CDLL(str(built("libhost_kernels.so"))).fit_letterbox(*source, canvas.height, canvas.width, box)
    assert tuple(box) == astuple(Letterbox.fit(*source, canvas))[:6]


@pytest.mark.parametrize("arch", [80, 87, 90, 110, 120])
def test_nms_compiles_without_nvcc_and_does_not_spill(arch):
    cubins = pytest.importorskip("grpedge.compiler.cubins")
    kernel = compile_cuda_kernel("nms", arch, find_ptxas(arch))
    cubin = cubins.read_cubin(kernel.binary, kernel.entry, kernel.threads, 0)
    assert (len(cubin.parameters), cubin.spill_bytes) == (kernel.parameters, 0)
