"""The batches of a run. Each is a pure function of the seed and its step, which is what makes a resume exact."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpedge.geometry import STRIDE, Canvas
from grpedge.training.augment import compose
from grpedge.training.pieces import Piece, PieceReader, View
from grpedge.training.recipe import Recipe

_STAGE_STARTS = (0.0, 0.4, 0.8)  # the canvas grows in only a few stages, since each new shape costs a warm-up
_SMALLEST_GROWING_SIDE = 96
_FEWEST_STEPS_TO_GROW = 600  # a shorter run would have too few steps at the size that counts


class Batch(NamedTuple):
    """A tuple, so that torch's loader can pin it."""

    pixels: Tensor  # uint8 [N, H, W, 3] in RGB order, or [N, H, W, 1] where every picture is grey
    pictures: Tensor  # [G]: the picture that each box is in
    boxes_xyxy: Tensor  # [G, 4] in canvas pixels
    class_ids: Tensor  # [G]

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))

    def canvas(self) -> Tensor:
        """The network's input. A grey batch's three channels share their memory."""
        return (self.pixels.permute(0, 3, 1, 2) / 255).expand(-1, 3, -1, -1)


class Batches(torch.utils.data.Dataset[Batch]):
    """Indexed by step. Process `rank` of `world` gets its share of the very batch that a single process would get.

    An epoch shows every piece with a defect, and a fresh draw of at most as many without, so that a line's many good
    parts do not drown its few bad ones.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        reader: PieceReader,
        size: Canvas,
        recipe: Recipe,
        seed: int,
        rank: int = 0,
        world: int = 1,
    ) -> None:
        self._pieces, self._reader, self._recipe, self._seed = pieces, reader, recipe, seed
        self._slots = range(rank, recipe.batch, world)
        spare = np.array([piece.sample.good for piece in pieces])
        self._always, self._spare = np.flatnonzero(~spare), np.flatnonzero(spare)
        self._drawn = min(len(self._spare), len(self._always))
        self._order: tuple[int, np.ndarray] | None = None
        pictures = len(self._always) + self._drawn
        self.epochs = recipe.epochs_for(pictures)
        self.per_epoch = -(-pictures // recipe.batch)
        first = recipe.first_size if len(self) >= _FEWEST_STEPS_TO_GROW else 1
        self._stages = [_shrunk(size, share) for share in np.linspace(first, 1, len(_STAGE_STARTS)).tolist()]

    def __len__(self) -> int:
        return self.epochs * self.per_epoch

    def __getitem__(self, step: int) -> Batch:
        views = [self._picture(step, slot) for slot in self._slots]
        planes = np.broadcast_arrays(*(np.atleast_3d(view.pixels) for view in views))
        return Batch(
            torch.from_numpy(np.stack(planes)),
            torch.from_numpy(np.repeat(np.arange(len(views)), [len(view.class_ids) for view in views])),
            torch.from_numpy(np.concatenate([view.boxes_xyxy for view in views], dtype=np.float32)),
            torch.from_numpy(np.concatenate([view.class_ids for view in views])),
        )

    def _picture(self, step: int, slot: int) -> View:
        recipe, progress = self._recipe, step / len(self)
        epoch, index = divmod(step, self.per_epoch)
        random, order = np.random.default_rng((self._seed, 1, step, slot)), self._epoch_order(epoch)
        chosen = [order[(index * recipe.batch + slot) % len(order)]]
        if progress < 1 - recipe.calm and random.random() < recipe.augmentation.mosaic:
            chosen = random.permutation([*chosen, *random.choice(order, 3)]).tolist()
        views = [self._reader.view(self._pieces[which]) for which in chosen]
        return compose(views, *self._stages[bisect(_STAGE_STARTS, progress) - 1], recipe.augmentation, random)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if self._order is None or self._order[0] != epoch:
            random = np.random.default_rng((self._seed, 0, epoch))
            drawn = random.permutation(self._spare)[: self._drawn]
            self._order = epoch, random.permutation(np.concatenate([self._always, drawn]))
        return self._order[1]

    def work_done(self, steps: int) -> float:
        """The share of the run's pixels that its first `steps` hold."""
        spans = list(zip(self._stages, np.diff([*_STAGE_STARTS, 1]), _STAGE_STARTS, strict=True))

        def pixels(progress: float) -> float:
            return float(sum(zoom**2 * min(max(progress - start, 0), length) for (_, zoom), length, start in spans))

        return pixels(steps / len(self)) / pixels(1)


def _shrunk(size: Canvas, share: float) -> tuple[Canvas, float]:
    """A canvas of about this share of the sides, and its exact zoom."""
    longer = max(size.height, size.width)
    zoom = min(max(round(longer * share / STRIDE) * STRIDE, _SMALLEST_GROWING_SIDE) / longer, 1)
    return Canvas.around(round(size.height * zoom), round(size.width * zoom)), zoom
