"""What would spoil training or flatter its result, found before it starts."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from grpedge.data.dataset import Dataset, Problem, Sample
from grpedge.data.duplicates import Copies, Progress, find_copies
from grpedge.geometry import MAX_CANVAS_SIDE, Canvas, Letterbox

# On the network's canvas, a defect needs to span this many pixels along its longer and its shorter side.
MIN_LENGTH, MIN_THICKNESS = 6, 1.5
FEW_BOXES = 20
IMBALANCE = 20
_USUAL_SIDE = 640


@dataclass(frozen=True, eq=False)
class Report:
    """`leaked` counts the held-out pictures of which a copy, or another picture of the same part, is trained on."""

    dataset: Dataset
    size: Canvas
    problems: tuple[Problem, ...]
    copies: list[list[Sample]]
    leaked: int

    @property
    def usable(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        dataset = self.dataset
        return {
            "version": 1,
            "format": dataset.format,
            **_counts(dataset.samples, dataset.class_names),
            "splits": {name: _counts(dataset.split(name), dataset.class_names) for name in dataset.split_sizes},
            "seeded_split": dataset.seeded_split,
            "size": str(self.size),
            "duplicates": [[_shown(dataset, sample) for sample in group] for group in self.copies],
            "leaked": self.leaked,
            "problems": [asdict(problem) for problem in self.problems],
        }


def check_dataset(
    dataset: Dataset, size: Canvas | None = None, bit_depth: int | None = None, progress: Progress | None = None
) -> Report:
    """Decode every picture and judge the set. `size` is the input size, by default the pictures' own up to 640."""
    samples = dataset.samples
    side = min(_USUAL_SIDE, max((max(sample.width, sample.height) for sample in samples), default=_USUAL_SIDE))
    size = size or Canvas.parse(side)
    copies = find_copies(samples, bit_depth, progress)
    groups = [[samples[at] for at in group] for group in copies.groups.all() if len(group) > 1]
    leaked = leaked_samples(samples, copies)
    problems = [
        *dataset.problems,
        *(Problem("unreadable", "error", "", str(error)) for _, error in sorted(copies.unreadable.items())),
        *_leaks(dataset, groups, leaked),
        *_balance(dataset),
        *_small_defects(dataset, size),
    ]
    problems.sort(key=lambda problem: problem.severity != "error")
    return Report(dataset, size, tuple(problems), groups, len(leaked))


def leaked_samples(samples: Sequence[Sample], copies: Copies) -> list[Sample]:
    """The held-out pictures whose part, or a copy of which, is among the training pictures."""
    keys = [(copies.groups.leader(at), sample.part) for at, sample in enumerate(samples)]
    trained = {key for both, sample in zip(keys, samples, strict=True) if sample.split == "train" for key in both}
    return [
        sample for both, sample in zip(keys, samples, strict=True) if sample.split != "train" and trained & set(both)
    ]


def _class_counts(samples: Sequence[Sample], class_names: Sequence[str]) -> dict[str, int]:
    class_ids = np.concatenate([np.empty(0, np.int64), *(sample.class_ids for sample in samples)])
    return dict(zip(class_names, np.bincount(class_ids, minlength=len(class_names)).tolist(), strict=True))


def _counts(samples: Sequence[Sample], class_names: Sequence[str]) -> dict[str, Any]:
    classes = _class_counts(samples, class_names)
    return {
        "images": len(samples),
        "boxes": sum(classes.values()),
        "classes": classes,
        "good_images": sum(sample.good for sample in samples),
        "parts": len({sample.part for sample in samples}),
    }


def _shown(dataset: Dataset, sample: Sample) -> str:
    return os.path.relpath(sample.path, dataset.root)


def _leaks(dataset: Dataset, groups: list[list[Sample]], leaked: list[Sample]) -> Iterator[Problem]:
    def problem(kind: str, group: list[Sample], relation: str) -> Problem:
        first, *others = sorted(group, key=lambda sample: sample.split == "train")
        listed = ", ".join(f"{_shown(dataset, other)} ({other.split})" for other in others[-8:])
        return Problem(kind, "warning", _shown(dataset, first), f"this {first.split} picture {relation} {listed}")

    if leaked:
        held_out = sum(sample.split != "train" for sample in dataset.samples)
        message = (
            f"{len(leaked)} of {held_out} held-out pictures have a copy or their part among the training pictures, "
            "so scores on them will be too high: train with --resplit"
        )
        yield Problem("leak", "warning", "", message)
    for group in groups:
        across = len({sample.split for sample in group}) > 1
        yield problem("duplicate_across_splits" if across else "duplicate", group, "is a duplicate of")
    parts = defaultdict(list)
    for sample in dataset.samples:
        parts[sample.part].append(sample)
    for group in parts.values():
        if len({sample.split for sample in group}) > 1:
            yield problem("part_across_splits", group, "shows the same part as")


def _balance(dataset: Dataset) -> Iterator[Problem]:
    counts = _class_counts(dataset.samples, dataset.class_names)
    used = [name for name, count in counts.items() if count]
    findings = [
        ("unused_class", "these classes have no box", [name for name in counts if name not in used]),
        (
            "rare_class",
            f"these classes have fewer than {FEW_BOXES} boxes, too few to learn or to measure",
            [f"{name} ({counts[name]})" for name in used if counts[name] < FEW_BOXES],
        ),
        (
            "imbalance",
            f"the commonest class has over {IMBALANCE} times as many boxes as",
            [f"{name} ({counts[name]})" for name in used if counts[name] * IMBALANCE < max(counts.values())],
        ),
    ]
    for split in dataset.split_sizes:
        here = _class_counts(dataset.split(split), dataset.class_names)
        findings.append(("absent_class", f"the {split} split has no box of", [name for name in used if not here[name]]))
    for kind, message, names in findings:
        if names:
            yield Problem(kind, "warning", "", f"{message}: {', '.join(names)}")
    if dataset.samples and not any(sample.good for sample in dataset.samples):
        message = "there is no picture of a good part, so false alarms on good parts cannot be measured"
        yield Problem("no_good_parts", "warning", "", message)
    if crowds := sum(len(sample.crowds) for sample in dataset.samples):
        message = f"{crowds} annotations are marked `iscrowd`: they are neither counted, learned nor scored"
        yield Problem("crowd", "warning", "", message)


def _small_defects(dataset: Dataset, size: Canvas) -> Iterator[Problem]:
    labelled = [sample for sample in dataset.samples if len(sample.class_ids)]
    if not labelled:
        return
    boxes = [Letterbox.fit(each.height, each.width, size).to_canvas(each.boxes_xyxy) for each in labelled]
    sides = np.ptp(np.concatenate(boxes).reshape(-1, 2, 2), axis=1)
    zoom_needed = np.maximum(MIN_LENGTH / sides.max(axis=1), MIN_THICKNESS / sides.min(axis=1))
    if not (small := zoom_needed > 1).any():
        return
    class_ids = np.concatenate([sample.class_ids for sample in labelled])
    by_class = Counter(dataset.class_names[class_id] for class_id in class_ids[small])
    smallest = labelled[np.searchsorted(np.cumsum([len(each) for each in boxes]), zoom_needed.argmax(), side="right")]
    side = int(np.ceil(np.percentile(zoom_needed[small], 90) * max(size.height, size.width) / 32) * 32)
    own_side = max(max(sample.width, sample.height) for sample in labelled)
    way_out = f"--size {side} suits nine in ten of them"
    if side > min(own_side + 31, MAX_CANVAS_SIDE):
        way_out = "they are tiny in the pictures too, so check those labels or move the camera closer"
    message = (
        f"{small.sum()} of {len(small)} boxes are too small at size {size}, under {MIN_LENGTH} pixels long or "
        f"{MIN_THICKNESS} thick ({', '.join(f'{count} {name}' for name, count in by_class.most_common())}); "
        f"the smallest is in {_shown(dataset, smallest)}: {way_out}"
    )
    yield Problem("small_defects", "warning", "", message)
