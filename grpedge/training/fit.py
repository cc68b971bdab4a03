"""The training loop: epochs, validation, early stopping and checkpoints."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import cv2
import torch
from torch import Tensor

from grpedge.data import Dataset
from grpedge.data.classes import class_map
from grpedge.errors import InputError, UsageError
from grpedge.graph.card import Card
from grpedge.graph.model import Model, save_model
from grpedge.nn.fold import fold
from grpedge.nn.network import Network
from grpedge.training.batches import Batch, Batches
from grpedge.training.learner import DivergedError, Learner
from grpedge.training.machine import Machine
from grpedge.training.optimizers import learning_rate
from grpedge.training.pieces import Piece, PieceReader, pieces_of
from grpedge.training.recipe import Recipe
from grpedge.training.run_folder import Checkpoint, Epoch, RunFolder
from grpedge.training.validation import validate

CACHE_BYTES = 512 << 20  # for prepared pictures, over all of one process's loaders
_TRAINED_PER_VALIDATED = 20
_BEST = "best/"


class Watcher:
    """Told how a run goes. Subclass it to show that."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def step(self, work_done: float) -> None:
        """A step has ended, and this share of the run's arithmetic with it."""

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """An epoch has ended, and its checkpoint is written."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """`model` is the averaged network of the `best` epoch."""

    model: Model
    best: Epoch
    history: list[Epoch]


def fit(
    network: Network,
    card: Card,
    dataset: Dataset,
    recipe: Recipe,
    *,
    teacher: Network | None = None,
    seed: int = 0,
    bit_depth: int | None = None,
    machine: Machine | None = None,
    folder: RunFolder | None = None,
    watcher: Watcher | None = None,
) -> Outcome:
    """Train `network` in place on the set's train split, at the card's size, anchors and preprocessing.

    A `teacher` has the same classes and heads. A `folder` gets the model and checkpoints, or resumes from its own.
    """
    machine = machine or Machine.choose()
    if recipe.batch % machine.world:
        raise UsageError(f"batch {recipe.batch}: it must be a multiple of the {machine.world} processes")
    watcher = watcher if watcher is not None and machine.leads else Watcher()
    with machine.joined():
        learner = Learner(network, card, recipe, machine, teacher)
        watcher.note(f"Training on {machine}, with {learner.kernels}")
        return _Run(learner, card, dataset, recipe, seed, bit_depth, machine, folder, watcher).finish()


class _Run:
    def __init__(
        self,
        learner: Learner,
        card: Card,
        dataset: Dataset,
        recipe: Recipe,
        seed: int,
        bit_depth: int | None,
        machine: Machine,
        folder: RunFolder | None,
        watcher: Watcher,
    ) -> None:
        self._learner, self._card, self._recipe, self._machine = learner, card, recipe, machine
        self._bit_depth, self._folder, self._watcher = bit_depth, folder, watcher
        train, self._held_out = _pieces(dataset, "train", card), _pieces(dataset, None, card)
        self._loaders = machine.loaders
        reader = PieceReader(card, bit_depth, CACHE_BYTES // max(self._loaders, 1))
        self._batches = Batches(train, reader, card.size, recipe, seed, machine.rank, machine.world)
        shown = self._batches.per_epoch * recipe.batch
        self._every = recipe.validate_every or -(-_TRAINED_PER_VALIDATED * len(self._held_out) // shown)
        self._digest = _digest([card.to_json(), asdict(recipe), seed], train + self._held_out)
        self._history: list[Epoch] = []
        self._best: dict[str, Tensor] = {}

    def finish(self) -> Outcome:
        self._resume()
        batches = self._loader()
        while len(self._history) < self._batches.epochs and not self._stalled():
            self._run_epoch(batches)
        self._learner.average.network.load_state_dict(self._best)
        model = self._averaged(self._best_epoch())
        if self._folder and self._machine.leads:
            save_model(model, self._folder.model)
            self._folder.write_history(self._history)
        return Outcome(model, self._best_epoch(), self._history)

    def _resume(self) -> None:
        checkpoint = self._machine.from_leader(self._folder.read_checkpoint) if self._folder else None
        if checkpoint is None or self._folder is None:
            return
        if checkpoint.digest != self._digest:
            raise InputError(
                f"{self._folder.path}: the pictures, labels or settings have changed since this run began, so it "
                f"cannot be continued. Restore them, or start a new run with --from {self._folder.model}"
            )
        self._learner.restore(checkpoint.tensors, checkpoint.scaler)
        self._history = checkpoint.history
        self._best = {
            name.removeprefix(_BEST): value for name, value in checkpoint.tensors.items() if name.startswith(_BEST)
        }
        self._watcher.note(f"Resuming after epoch {len(self._history)}")

    def _loader(self) -> Iterator[Batch]:
        steps = range(len(self._history) * self._batches.per_epoch, len(self._batches))
        pinned = self._machine.on_gpu
        yield from torch.utils.data.DataLoader(
            self._batches,
            None,
            sampler=steps,
            num_workers=self._loaders,
            pin_memory=pinned,
            worker_init_fn=_start_loader,
        )

    def _run_epoch(self, batches: Iterator[Batch]) -> None:
        clock, cpu_clock = time.monotonic(), time.process_time()
        number = len(self._history) + 1
        losses = self._learn(number, batches)
        due = number % self._every == 0 or number == self._batches.epochs
        scores = self._machine.from_leader(self._validate) if due else (None, None)
        seconds, cpu_seconds = (
            (self._history[-1].seconds, self._history[-1].cpu_seconds) if self._history else (0.0, 0.0)
        )
        spent = round(seconds + time.monotonic() - clock, 2), round(cpu_seconds + time.process_time() - cpu_clock, 2)
        epoch = Epoch(number, losses[0], losses[1], losses[2], *spent, *scores)
        self._history.append(epoch)
        improved = due and self._best_epoch() is epoch
        if improved:
            self._best = {name: value.clone() for name, value in self._learner.average.network.state_dict().items()}
        if self._folder:
            self._machine.from_leader(partial(self._save, self._folder, improved))
        self._watcher.epoch(epoch, self._batches.epochs)

    def _learn(self, number: int, batches: Iterator[Batch]) -> list[float]:
        per_epoch, steps, losses = self._batches.per_epoch, len(self._batches), []
        for step in range((number - 1) * per_epoch, number * per_epoch):
            try:
                losses.append(self._learner.step(next(batches), step, learning_rate(self._recipe, step, steps)))
            except DivergedError as error:
                kept = (
                    f" The checkpoint of epoch {number - 1} is kept in {self._folder.path}."
                    if self._folder and number > 1
                    else ""
                )
                raise DivergedError(
                    f"{error} in epoch {number}, on {self._machine}, so training has stopped.{kept} "
                    "Resume with --precision fp32, or train again with a lower --learning-rate"
                ) from None
            self._watcher.step(self._batches.work_done(step + 1))
        return [round(loss, 5) for loss in torch.stack(losses).mean(0).tolist()]

    def _validate(self) -> tuple[float | None, float | None]:
        model = fold(self._learner.average.network, self._card)
        score = validate(model, self._held_out, self._bit_depth, self._machine.device.index or 0)
        return round(score.map50, 5), round(score.map50_95, 5)

    def _save(self, folder: RunFolder, improved: bool) -> None:
        tensors, scaler = self._learner.state()
        tensors |= {_BEST + name: value for name, value in self._best.items()}
        folder.write_checkpoint(Checkpoint(self._digest, self._history, tensors, scaler))
        folder.write_history(self._history)
        if improved:
            save_model(self._averaged(self._history[-1]), folder.model)

    def _best_epoch(self) -> Epoch:
        """Of equals, the latest: a model that scores nothing yet is still learning."""
        return max(reversed(self._history), key=lambda epoch: epoch.fitness)

    def _stalled(self) -> bool:
        if not self._best or not self._recipe.patience or self._history[-1].map50 is None:
            return False
        waited = len(self._history) - self._best_epoch().epoch
        if waited >= self._recipe.patience:
            self._watcher.note(f"Stopping early: validation has not improved for {waited} epochs")
        return waited >= self._recipe.patience

    def _averaged(self, epoch: Epoch) -> Model:
        history = [
            {name: value for name, value in asdict(row).items() if "seconds" not in name} for row in self._history
        ]
        facts = {
            **self._card.training,
            "epoch": epoch.epoch,
            "map50": epoch.map50,
            "map50_95": epoch.map50_95,
            "history": history,
        }
        return fold(self._learner.average.network, replace(self._card, training=facts))


def _start_loader(index: int) -> None:
    """The loaders already fill the cores, and OpenCV's own threads do not survive a fork."""
    cv2.setNumThreads(0)


def _pieces(dataset: Dataset, split: str | None, card: Card) -> list[Piece]:
    """A split's pieces, with classes numbered as the card numbers them."""
    samples = dataset.split(split)
    if dataset.class_names != card.class_names:
        ids = class_map(dataset.class_names, card.class_names)
        unknown = {dataset.class_names[i] for sample in samples for i in sample.class_ids if ids[i] < 0}
        if unknown:
            raise UsageError(
                f"{dataset.root} has defects of classes that the model lacks: {', '.join(sorted(unknown))}"
            )
        samples = tuple(replace(sample, class_ids=ids[sample.class_ids]) for sample in samples)
    if not any(len(sample.class_ids) for sample in samples):
        raise InputError(f"{dataset.root}: its {split or dataset.held_out} split has no labelled defect")
    return pieces_of(samples, card)


def _digest(settings: Any, pieces: Sequence[Piece]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for piece in pieces:
        digest.update(piece.sample.boxes_xyxy.tobytes() + piece.sample.class_ids.tobytes() + b"\n")
    return digest.hexdigest()
