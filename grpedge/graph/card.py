"""The card: what a user of a model needs to know besides its layers. Every export carries it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from grpedge.geometry import Canvas
from grpedge.preprocess import Preprocessing


@dataclass(frozen=True)
class Head:
    """One output level. Its channels are, for each anchor, the logits of x, y, w, h, objectness and each class.

    With s = sigmoid: centre = (2 s(xy) - 0.5 + cell) * stride, size = (2 s(wh))^2 * anchor, and
    score = s(objectness) * s(best class).
    """

    stride: int
    anchors_wh: tuple[tuple[float, float], ...]  # in canvas pixels


@dataclass(frozen=True)
class Card:
    """`origin` and `licence` credit the weights. `training` holds what the trainer leaves for later steps."""

    class_names: tuple[str, ...]
    heads: tuple[Head, ...]
    size: Canvas
    preprocessing: Preprocessing
    origin: str = ""
    licence: str = ""
    training: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Card:
        """Raises KeyError, TypeError or ValueError if the fields are not a card's."""
        heads = tuple(
            Head(int(head["stride"]), tuple((float(w), float(h)) for w, h in head["anchors_wh"]))
            for head in fields["heads"]
        )
        settings = Preprocessing(**fields["preprocessing"])
        if settings.resize not in ("area", "bilinear") or not (settings.gamma == "auto" or 0 < settings.gamma < 100):
            raise ValueError(f"unknown preprocessing {fields['preprocessing']}")
        if not fields["class_names"] or not all(0 < side < np.inf for h in heads for wh in h.anchors_wh for side in wh):
            raise ValueError("it needs classes, and anchors of positive size")
        names = tuple(map(str, fields["class_names"]))
        origin, licence = str(fields["origin"]), str(fields["licence"])
        return cls(names, heads, Canvas(**fields["size"]), settings, origin, licence, dict(fields["training"]))


def default_heads(strides: tuple[int, ...]) -> tuple[Head, ...]:
    """A square, a wide and a tall anchor of about four cells on each level, until training fits them to the labels."""
    return tuple(Head(s, ((4.0 * s, 4.0 * s), (6.0 * s, 2.5 * s), (2.5 * s, 6.0 * s))) for s in strides)
