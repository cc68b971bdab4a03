import os
import time

import cv2
import numpy as np
import pytest

from grpedge.data import PartRule, Sample, duplicates, load_dataset
from grpedge.data.check import check_dataset
from grpedge.data.fingerprints import fingerprint
from grpedge.data.synthetic import render_bearing


def texture(seed, height=64, width=96):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 1, (height, width)), (0, 0), 1.2)
    return np.clip(120 + 150 * noise, 0, 255).astype(np.uint8)


def turned(pixels, degrees):
    height, width = pixels.shape[:2]
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(pixels, turn, (width, height))


def groups_of(folder, pictures, suffix=".jpg"):
    samples = []
    for index, pixels in enumerate(pictures):
        cv2.imwrite(str(path := folder / f"{index}{suffix}"), pixels)
        samples.append(Sample(path, *pixels.shape[1::-1], np.empty((0, 4)), np.empty(0, int)))
    return [group for group in duplicates.find_copies(samples).groups.all() if len(group) > 1]


EDITS = {
    "same": lambda pixels: pixels,
    "quarter turn": np.rot90,
    "half turn": lambda pixels: pixels[::-1, ::-1],
    "mirrored": lambda pixels: pixels[:, ::-1],
    "transposed": lambda pixels: pixels.T,
    "17 degrees": lambda pixels: turned(pixels, 17),
    "mirrored and 200 degrees": lambda pixels: turned(pixels[::-1].copy(), 200),
    "stretched": lambda pixels: cv2.resize(pixels, (128, 128)),
    "darker": lambda pixels: (pixels * 0.6).astype(np.uint8),
    "colour": lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_copies_are_found(tmp_path, edit):
    assert groups_of(tmp_path, [*map(texture, range(12)), EDITS[edit](texture(4))]) == [[4, 12]]


def test_parts_at_a_fixed_camera_are_not_copies(tmp_path):
    ring = render_bearing(3, defects=0).pixels
    marked = [cv2.circle(ring.copy(), (x, 160), 3, (0, 0, 0), cv2.FILLED) for x in (40, 280)]
    assert groups_of(tmp_path, [ring, *marked, np.rot90(marked[0])]) == [[1, 3]]


def test_blank_and_thin_pictures(tmp_path):
    pictures = [np.full(shape, level, np.uint8) for shape, level in (((9, 9), 0), ((9, 9), 255), ((9, 9), 0))]
    assert groups_of(tmp_path, [*pictures, texture(0, 1, 500), texture(1, 300, 2)], ".png") == [[0, 2]]


def test_a_large_set_is_searched_in_parts_and_compares_few_pictures(tmp_path, monkeypatch):
    compared, compare = [], duplicates.likeness.detail_match
    monkeypatch.setattr(duplicates, "_LEAF", 32)
    monkeypatch.setattr(duplicates.likeness, "detail_match", lambda *pair: compared.append(1) or compare(*pair))
    pictures = [texture(seed, 48, 48) for seed in range(200)]
    found = groups_of(tmp_path, pictures + [np.rot90(pixels) for pixels in pictures[:20]])
    assert found == [[index, 200 + index] for index in range(20)]
    assert len(compared) < len(pictures)


def test_fingerprints_survive_turns_and_lossless_conversion_only(tmp_path):
    pixels = texture(0)
    versions = {"a.png": pixels, "b.bmp": np.rot90(pixels), "c.tif": EDITS["colour"](pixels), "d.png": pixels ^ 1}
    for name, version in versions.items():
        cv2.imwrite(str(tmp_path / name), version)
    marks = [fingerprint(tmp_path / name) for name in versions]
    assert marks[0] == marks[1] == marks[2] != marks[3]


def unsplit_set(folder):
    """Forty parts, ten of them with the rare class. Each has two views, and the first view a mirrored copy."""
    folder.mkdir()
    for part in range(40):
        views = {f"p{part}_a": texture(part), f"p{part}_b": texture(100 + part), f"copy{part}_c": texture(part)[::-1]}
        for name, pixels in views.items():
            cv2.imwrite(str(folder / f"{name}.jpg"), pixels)
            (folder / f"{name}.txt").write_text(f"{int(part < 10)} .5 .5 .2 .2")
    return folder


def test_a_seeded_split_keeps_copies_and_parts_together(tmp_path):
    rule, folder = PartRule(r"^(\w+)_"), unsplit_set(tmp_path / "here")
    dataset = load_dataset(folder, parts=rule)
    held_out = sorted(sample.path.name for sample in dataset.split("val"))
    parts = {name.partition("_")[0].lstrip("copy") for name in held_out}
    assert (len(held_out), len(parts), sum(int(part) < 10 for part in parts)) == (24, 8, 2)
    assert check_dataset(dataset).leaked == 0
    moved = folder.rename(tmp_path / "there")
    for seed, same in ((0, True), (1, False)):
        again = load_dataset(moved, parts=rule, split_seed=seed).split("val")
        assert (sorted(sample.path.name for sample in again) == held_out) is same


def test_the_answer_is_kept_until_a_picture_changes(tmp_path, monkeypatch):
    assert groups_of(tmp_path, [texture(0), texture(1), texture(0)], ".bmp") == [[0, 2]]
    samples = [Sample(tmp_path / f"{at}.bmp", 96, 64, np.empty((0, 4)), np.empty(0, int)) for at in range(3)]
    with monkeypatch.context() as patch:
        patch.delattr(duplicates, "read_picture")
        assert duplicates.find_copies(samples).groups.all() == [[0, 2], [1]]
    before = samples[2].path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    cv2.imwrite(str(samples[2].path), texture(1))
    os.utime(samples[2].path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert duplicates.find_copies(samples).groups.all() == [[0], [1, 2]]
