"""A validation split for a set that has none."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from grpedge.data.dataset import Sample
from grpedge.data.groups import Groups


def draw_split(samples: Sequence[Sample], copies: Groups, val_share: float, seed: int) -> list[Sample]:
    """Hold out a share of each class and of the good parts, keeping copies and the pictures of one part together.

    The order is a hash of file names, so moving the set changes nothing and adding a picture moves few others.
    """
    groups = Groups(len(samples))
    groups.join_equal(map(copies.leader, range(len(samples))))
    groups.join_equal(sample.part for sample in samples)
    members = groups.all()
    classes = [{class_id for at in group for class_id in samples[at].class_ids.tolist()} for group in members]
    frequency = Counter(class_id for present in classes for class_id in present)
    strata: dict[int, list[list[int]]] = defaultdict(list)
    for group, present in zip(members, classes, strict=True):
        strata[min(sorted(present), key=frequency.__getitem__, default=-1)].append(group)

    def lot(group: list[int]) -> bytes:
        return hashlib.sha256(ascii((seed, min(samples[at].path.name for at in group))).encode()).digest()

    held_out: set[int] = set()
    for stratum in strata.values():
        wanted, taken = max(1.0, val_share * sum(map(len, stratum))), 0
        # The last group stays, so that every class is trained on.
        for group in sorted(stratum, key=lot)[:-1]:
            if taken + len(group) / 2 <= wanted:
                held_out.update(group)
                taken += len(group)
    if not held_out and len(members) > 1:
        held_out.update(min(members, key=lambda group: (len(group), lot(group))))
    return [replace(sample, split="val" if at in held_out else "train") for at, sample in enumerate(samples)]
