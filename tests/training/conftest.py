import cv2
import numpy as np
import pytest

from grpedge.data import load_dataset


def write_spots(root, train=16, val=8, side=64, classes=("bright", "dark")):
    """A YOLO set that a network learns in a few dozen steps: one bright or dark rectangle on grey noise."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(110, 146, (side, side), np.uint8)
            size = random.integers(16, 28, 2)
            near = random.integers(0, side - size)
            pixels[near[1] : near[1] + size[1], near[0] : near[0] + size[0]] = (240, 15)[index % 2]
            cv2.imwrite(str(root / split / "images" / f"{index}.png"), pixels)
            numbers = " ".join(map(str, np.concatenate([near + size / 2, size]) / side))
            (root / split / "labels" / f"{index}.txt").write_text(f"{index % 2} {numbers}\n")
    (root / "classes.txt").write_text("\n".join(classes))
    return root


@pytest.fixture(scope="session")
def make_spots():
    return write_spots


@pytest.fixture(scope="session")
def spots(tmp_path_factory):
    return load_dataset(write_spots(tmp_path_factory.mktemp("sets") / "spots"))
