"""The smaller networks and input sizes that compression chooses among."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from grpedge.geometry import STRIDE, Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card, Head

# A block splits its width in two, so this keeps every half a whole number of 16-channel vectors and tensor-core tiles.
CHANNEL_GROUP = 32
_SIZE_SHARES = (1, 0.85, 0.7, 0.55, 0.4)
_LEAST_SIDE = 64


def ladder(original: Architecture) -> list[Architecture]:
    """From the original to the least that is worth training, each step faster than the one before.

    Narrow Res2 blocks and PConvs are many small layers, whose time is all overhead, so they go before the widths do.
    """
    shallow = replace(original, depths=(1,) * len(original.depths), neck_depth=1)
    plain = replace(shallow, res2=False, pconv=False)
    steps = [original]
    if not original.pruned:  # widths that were set one by one need not leave a PConv the same channels
        steps += [_narrowed(each, 0.75, least=2 * CHANNEL_GROUP) for each in (original, shallow)]
    # A layer of few channels has none to spare, so the wide ones give way first.
    steps += [_narrowed(plain, share, least=2 * CHANNEL_GROUP) for share in (0.75, 0.5, 0.375, 0.25)]
    steps += [_narrowed(plain, share) for share in (0.25, 0.125)]
    return [step for index, step in enumerate(steps) if step not in steps[:index]]


def _narrowed(architecture: Architecture, share: float, least: int = 0) -> Architecture:
    def narrow(width: int, group: int = CHANNEL_GROUP) -> int:
        return min(width, max(group, least if group == CHANNEL_GROUP else 0, group * round(width * share / group)))

    stem, *others = architecture.widths
    pruned = {path: narrow(width, CHANNEL_GROUP // 2) for path, width in architecture.pruned.items()}
    return replace(architecture, widths=(narrow(stem, CHANNEL_GROUP // 2), *map(narrow, others)), pruned=pruned)


def with_longer_side(canvas: Canvas, side: int) -> Canvas:
    return Canvas(side, side).trimmed_to(canvas.height, canvas.width)


def sizes(original: Canvas) -> Iterator[Canvas]:
    """The original's, and then ever smaller ones of its shape."""
    longer, last = max(original.height, original.width), None
    for share in _SIZE_SHARES:
        canvas = with_longer_side(original, min(longer, max(_LEAST_SIDE, STRIDE * round(longer * share / STRIDE))))
        if canvas != last:
            yield (last := canvas)


def resized(card: Card, canvas: Canvas) -> Card:
    """The card for another canvas, on which a picture and its anchors shrink alike. Tiles cover what they covered."""
    zoom = max(canvas.height, canvas.width) / max(card.size.height, card.size.width)
    heads = tuple(Head(head.stride, tuple((w * zoom, h * zoom) for w, h in head.anchors_wh)) for head in card.heads)
    scales = {key: round(card.training[key] * zoom, 5) for key in ("scale", "min_scale") if key in card.training}
    return replace(card, size=canvas, heads=heads, training={**card.training, **scales})


def first_that_fits(count: int, fits: Callable[[int], bool]) -> int | None:
    """By halving, since each trial compiles a network."""
    index = bisect_left(range(count), True, key=fits)
    return index if index < count else None
