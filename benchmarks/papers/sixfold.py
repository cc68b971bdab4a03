"""The wheel paper's data: each picture six times (three turns and two flips), then a random 7:2:1 split.

That puts copies of nearly every test picture into training. To measure what this adds, a fifth of the photographs is
set aside first, with all their copies. One model is then scored on both: `val` is the paper's held-out pictures (its
validation and test splits, neither of which picks anything here), and `test` is the photographs that it never saw.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from grpedge.data import Dataset, Sample, load_dataset
from grpedge.pictures import read_picture, write_picture

# Whether to swap the axes, and then to mirror x and y: as it is, turned by 90, 180 and 270 degrees, and the two flips.
_COPIES = ((0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1), (0, 1, 0), (0, 0, 1))
_TRAIN_SHARE = 0.7


def sixfold(source: Path, folder: Path) -> Dataset:
    """Writes the copies into `folder`, unless they are there."""
    dataset = load_dataset(source, resplit=True)
    random, samples = np.random.default_rng(0), []
    for number, sample in enumerate(dataset.samples):
        for index, steps in enumerate(_COPIES):
            split = "test" if sample.split == "val" else "train" if random.random() < _TRAIN_SHARE else "val"
            samples.append(replace(_copy(sample, folder / f"{number}-{index}.png", *steps), split=split))
    return replace(dataset, root=folder, samples=tuple(samples))


def _copy(sample: Sample, path: Path, swap: int, mirror_x: int, mirror_y: int) -> Sample:
    corners, size_wh = sample.boxes_xyxy.reshape(-1, 2, 2), np.array((sample.width, sample.height))
    if swap:
        corners, size_wh = corners[:, :, ::-1], size_wh[::-1]
    corners = np.sort(np.where((mirror_x, mirror_y), size_wh - corners, corners), axis=1)
    if not path.exists():
        pixels = read_picture(sample.path).pixels
        pixels = pixels.swapaxes(0, 1) if swap else pixels
        write_picture(path, np.ascontiguousarray(pixels[:: 1 - 2 * mirror_y, :: 1 - 2 * mirror_x]))
    return replace(sample, path=path, width=int(size_wh[0]), height=int(size_wh[1]), boxes_xyxy=corners.reshape(-1, 4))
