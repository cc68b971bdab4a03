import cv2
import numpy as np
import pytest

from grpedge.data import load_dataset
from grpedge.data.synthetic import CLASS_NAMES, render_bearing, write_bearings
from grpedge.errors import UsageError


def test_a_seed_fixes_the_picture():
    first, again, other = (render_bearing(seed, 96).pixels for seed in (1, 1, 2))
    assert first.shape == (96, 96, 3)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_each_box_holds_a_visible_defect():
    seen = set()
    for seed in range(8):
        bearing = render_bearing(seed, defects=2)
        grey = cv2.cvtColor(bearing.pixels, cv2.COLOR_BGR2GRAY)
        marks = cv2.absdiff(grey, cv2.medianBlur(grey, 9))
        for x1, y1, x2, y2 in bearing.boxes_xyxy.astype(int):
            assert min(x2 - x1, y2 - y1) >= 3 and max(x2 - x1, y2 - y1) < 90
            assert marks[y1:y2, x1:x2].max() > 5 * np.median(marks)
        seen.update(bearing.class_ids.tolist())
    assert seen == set(range(len(CLASS_NAMES)))


def test_a_written_set_reads_back(tmp_path):
    dataset = load_dataset(write_bearings(tmp_path / "set", 10, size=64, good_share=0.3))
    assert (dataset.class_names, dataset.split_sizes, dataset.problems) == (CLASS_NAMES, {"train": 8, "val": 2}, ())
    assert sum(sample.good for sample in dataset.samples) == 3
    np.testing.assert_allclose(dataset.samples[0].boxes_xyxy, render_bearing(0, 64).boxes_xyxy, atol=1e-3)
    with pytest.raises(UsageError, match="not empty"):
        write_bearings(tmp_path / "set", 10)
