"""How a network is trained, and the named presets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from grpedge.errors import UsageError


@dataclass(frozen=True)
class Augmentation:
    """`mosaic`, `flip` and `turn` are chances per picture. The others are the largest random change, as a share."""

    mosaic: float = 0.5
    flip: float = 0.5  # left to right, and top to bottom, each on its own
    turn: float = 0.0  # a quarter turn
    scale: float = 0.25
    stretch: float = 0.15
    translate: float = 0.1
    light: float = 0.2


@dataclass(frozen=True)
class Recipe:
    """`batch` counts pictures over all processes. Shares of the run are counted in steps, from 0 to 1."""

    epochs: int | None = None  # None: as many as show the network about PICTURES_PER_RUN pictures
    batch: int = 16
    optimizer: Literal["muon", "sgd"] = "muon"
    learning_rate: float = 0.006
    final_rate: float = 0.02  # where the cosine ends, as a share of the learning rate
    momentum: float = 0.9
    weight_decay: float = 0.1
    warmup: float = 0.03
    least_warmup_steps: int = 5
    assignment: Literal["aligned", "anchors"] = "aligned"
    augmentation: Augmentation = Augmentation()
    calm: float = 0.2  # the last share of the run, which has no mosaic
    first_size: float = 0.7  # the canvas starts at this share of its sides, and grows to the whole
    averaged: float = 0.1  # the model is a moving average over about this last share of the steps
    patience: int = 50  # stop after this many epochs without a better validation; 0 never stops
    validate_every: int | None = None  # epochs; None keeps validation near a twentieth of the time

    def epochs_for(self, pictures: int) -> int:
        return self.epochs or min(max(round(PICTURES_PER_RUN / pictures), 30), 300)


@dataclass(frozen=True)
class Preset:
    """A recipe, with the network and the size that go with it. A size of None is chosen from the pictures."""

    recipe: Recipe
    architecture: str
    size: int | None = None


PICTURES_PER_RUN = 72_000

_PAPERS = Recipe(
    optimizer="sgd",
    learning_rate=0.01,
    momentum=0.937,
    weight_decay=0.0005,
    assignment="anchors",
    augmentation=Augmentation(mosaic=1.0, scale=0.5, stretch=0.0, light=0.0),
    calm=0.0,
    first_size=1.0,
    patience=0,
)
_WHEEL_AUGMENTATION = replace(_PAPERS.augmentation, turn=0.5, scale=0.0)

PRESETS = {
    "default": Preset(Recipe(), "grp-n"),
    "bearing-paper": Preset(replace(_PAPERS, epochs=200, batch=16, final_rate=0.2), "grp-s", 640),
    "wheel-paper": Preset(replace(_PAPERS, epochs=100, batch=32, augmentation=_WHEEL_AUGMENTATION), "yolov5s", 960),
}


def preset_named(name: str) -> Preset:
    if name.lower() not in PRESETS:
        raise UsageError(f"preset {name!r}: use {', '.join(PRESETS)}")
    return PRESETS[name.lower()]
