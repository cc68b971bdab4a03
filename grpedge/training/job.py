"""From a labelled set and a few choices to a trained model: what `grpedge train` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.data import Dataset, PartRule, Sample
from grpedge.data.classes import class_map
from grpedge.errors import InputError, UsageError
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card
from grpedge.graph.model import Model, load_model
from grpedge.nn.fold import rebuild
from grpedge.nn.network import Network
from grpedge.preprocess import Gamma, Preprocessing
from grpedge.training import layout
from grpedge.training.fit import Outcome, Watcher, fit
from grpedge.training.machine import Machine
from grpedge.training.pieces import Piece, pieces_of
from grpedge.training.provenance import with_provenance
from grpedge.training.recipe import Recipe, preset_named
from grpedge.training.run_folder import RunFolder
from grpedge.training.start import carry_over, fresh_network

DEFAULT_START = "steel"
_ANCHORS_PER_LEVEL = 3
_TOO_SMALL_PIXELS = 6
_LEAST_CARRIED = 0.05
_GENTLE_WARMUP_STEPS = 100  # a short fine-tune then never reaches the peak rate, and keeps what the start knew
_GAMMA_LIMITS = (0.05, 20.0)


@dataclass(frozen=True)
class Job:
    """What a user chooses. A field that is None is left to the preset, the starting model or the pictures."""

    preset: str = "default"
    architecture: str | None = None
    start: str | None = None  # a model file, a bundled name, or "none"
    teacher: str | None = None
    size: str | None = None
    tile: bool = False
    gamma: str | None = None  # "auto", "off" or a number
    epochs: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    patience: int | None = None
    seed: int = 0
    bit_depth: int | None = None
    parts: Mapping[str, Any] | None = None  # PartRule.to_json()
    resplit: bool = False
    credit: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch", 1), ("patience", 0), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not least <= value < 2**31:
                raise UsageError(f"{name} {value}: it must be from {least} to {2**31 - 1}")
        if self.learning_rate is not None and not 0 < self.learning_rate < np.inf:
            raise UsageError(f"learning rate {self.learning_rate}: it must be above 0")

    def recipe(self) -> Recipe:
        chosen = {name: getattr(self, name) for name in ("epochs", "batch", "learning_rate", "patience")}
        return replace(preset_named(self.preset).recipe, **{k: v for k, v in chosen.items() if v is not None})

    def located(self) -> Job:
        """The same job with absolute paths, so that it can be resumed from any folder."""
        files = {
            name: value for name in ("start", "teacher") if (value := getattr(self, name)) and Path(value).is_file()
        }
        return replace(self, **{name: str(Path(value).resolve()) for name, value in files.items()})  # type: ignore[arg-type]

    def part_rule(self) -> PartRule | None:
        return PartRule.from_json(self.parts) if self.parts else None


@dataclass(frozen=True, eq=False)
class Training:
    """A job with every choice made and every input checked. `notes` tell the user what was chosen."""

    network: Network
    card: Card
    dataset: Dataset
    recipe: Recipe
    teacher: Network | None
    job: Job
    notes: tuple[str, ...]

    def run(
        self, folder: RunFolder | None = None, machine: Machine | None = None, watcher: Watcher | None = None
    ) -> Outcome:
        """Train, or continue the run whose checkpoint is in `folder`."""
        return fit(
            self.network,
            self.card,
            self.dataset,
            self.recipe,
            teacher=self.teacher,
            seed=self.job.seed,
            bit_depth=self.job.bit_depth,
            machine=machine,
            folder=folder,
            watcher=watcher,
        )


def prepare(dataset: Dataset, job: Job, recipe: Recipe | None = None) -> Training:
    """Choose the network, its first weights, the size and the anchors. A `recipe` replaces the job's."""
    recipe = recipe or job.recipe()
    start_name = _start_name(job)
    start = None if start_name is None else load_model(start_name)
    teacher = None if job.teacher is None else load_model(job.teacher)
    if _knows_classes(start, dataset):
        recipe = replace(recipe, least_warmup_steps=_GENTLE_WARMUP_STEPS)
    architecture = _architecture(job, start)
    card = _card(dataset, job, recipe, architecture, start, teacher)
    choices = {
        "preset": job.preset.lower(),
        "recipe": asdict(recipe),
        "seed": job.seed,
        "parts": job.parts,
        "resplit": job.resplit,
    }
    card = replace(card, training={**card.training, **choices})
    card = with_provenance(card, dataset, start, teacher, job.credit, job.bit_depth)
    network = fresh_network(architecture, card, job.seed)
    if start is None:
        beginning = "Starting from random weights"
    elif (share := carry_over(start, network, card)) >= _LEAST_CARRIED:
        beginning = f"Starting from {start_name}, which fills {share:.0%} of the weights (--from none starts afresh)"
    else:
        raise UsageError(
            f"the layers of {start_name} do not fit {job.architecture}: choose the same size, or --from none"
        )
    taught = None if teacher is None else rebuild(teacher)
    return Training(network, card, dataset, recipe, taught, job, (beginning, *_notes(card, dataset)))


def _start_name(job: Job) -> str | None:
    """The papers train from scratch, and the bundled start is of no use to a network of another width."""
    if job.start is not None:
        return None if job.start.lower() == "none" else job.start
    if job.preset.lower() != "default":
        return None
    fits = job.architecture is None or Architecture.named(job.architecture).widths == Architecture.named("grp-n").widths
    return DEFAULT_START if fits else None


def _knows_classes(start: Model | None, dataset: Dataset) -> bool:
    return start is not None and bool((class_map(start.card.class_names, dataset.class_names) >= 0).any())


def _architecture(job: Job, start: Model | None) -> Architecture:
    if job.architecture is None and start is not None:
        architecture = start.architecture
    else:
        architecture = Architecture.named(job.architecture or preset_named(job.preset).architecture)
    return architecture if job.gamma is None else replace(architecture, gamma=_gamma(job.gamma) != 1)


def _gamma(text: str) -> Gamma:
    if text.lower() in ("auto", "off"):
        return "auto" if text.lower() == "auto" else 1.0
    try:
        if _GAMMA_LIMITS[0] <= float(text) <= _GAMMA_LIMITS[1]:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"gamma {text!r}: use auto, off, or a number from {_GAMMA_LIMITS[0]} to {_GAMMA_LIMITS[1]:.0f}")


def _card(
    dataset: Dataset, job: Job, recipe: Recipe, architecture: Architecture, start: Model | None, teacher: Model | None
) -> Card:
    """The classes, size, scale, preprocessing and anchors."""
    samples = dataset.split("train")
    if not any(len(sample.class_ids) for sample in samples):
        raise InputError(f"{dataset.root}: its train split has no labelled defect; see `grpedge data check`")
    if teacher is not None:
        return _teachers_card(teacher, dataset, job, architecture)
    # A start that knows some of these classes knows them at its own size and through its own anchors.
    kin = start if _knows_classes(start, dataset) else None
    size = job.size or preset_named(job.preset).size or _chosen_side(samples, job.tile, kin)
    canvas = Canvas.parse(size)
    if not job.tile and "x" not in str(size).lower():
        canvas = layout.trim(canvas, samples)
    scales = [layout.needed_scale(samples)] if job.tile else [Piece(sample).scale_on(canvas) for sample in samples]
    facts = {"tiled": job.tile, "scale": round(float(np.median(scales)), 5), "min_scale": round(min(scales), 5)}
    gamma: Gamma = "auto" if architecture.gamma else 1.0
    if job.gamma is not None:
        gamma = _gamma(job.gamma)
    elif start is not None and job.architecture is None:
        gamma = start.card.preprocessing.gamma
    card = Card(dataset.class_names, (), canvas, Preprocessing(gamma=gamma), training=facts)
    pieces = pieces_of(samples, card)
    if kin and kin.architecture.strides == architecture.strides and layout.reaches(kin.card.heads, pieces, canvas):
        return replace(card, heads=kin.card.heads)
    turns = recipe.augmentation.turn > 0
    return replace(
        card,
        heads=layout.fit_anchors(pieces, canvas, architecture.strides, _ANCHORS_PER_LEVEL, turns),
    )


def _chosen_side(samples: Sequence[Sample], tile: bool, kin: Model | None) -> int:
    if kin and bool(kin.card.training.get("tiled")) == tile:
        side = max(kin.card.size.height, kin.card.size.width)
        if tile or layout.small_defect_on(Canvas(side, side), samples) >= _TOO_SMALL_PIXELS:
            return side
    return layout.TILE_SIDE if tile else layout.choose_side(samples)


def _teachers_card(teacher: Model, dataset: Dataset, job: Job, architecture: Architecture) -> Card:
    """A pupil must see what its teacher sees, and answer in the same terms."""
    if job.size or job.tile or job.gamma:
        raise UsageError("the teacher decides the size, the tiles and gamma: leave out --size, --tile and --gamma")
    if (
        set(teacher.card.class_names) != set(dataset.class_names)
        or teacher.architecture.strides != architecture.strides
    ):
        raise UsageError(f"teacher {job.teacher}: it must have the data set's classes and the same levels as its pupil")
    facts = {name: value for name, value in teacher.card.training.items() if name in ("tiled", "scale", "min_scale")}
    return replace(teacher.card, training=facts)


def _notes(card: Card, dataset: Dataset) -> Iterator[str]:
    facts = card.training
    if facts.get("tiled"):
        yield (f"Tiles of {card.size}, at {facts['scale']:.2f} of the pictures' resolution")
    else:
        small = layout.small_defect_on(card.size, dataset.split("train"))
        yield (f"Input size {card.size}, where the smallest twentieth of the defects are under {small:.0f} pixels")
        if small < _TOO_SMALL_PIXELS and facts.get("min_scale", 1) < 1:
            yield ("warning: defects that small are easily lost: train with --tile, or a larger --size")
    if facts["leaked"]:
        yield "warning: held-out pictures have copies in train, so scores are too high: use --resplit"
    elif seen := len(set(facts["val_fingerprints"]) & set(facts["fingerprints"])):
        yield f"warning: the start or the teacher was trained on {seen} held-out pictures, so scores are too high"
    if card.licence:
        yield (f"Licence: {card.licence}")
