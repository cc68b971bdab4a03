"""Quantizes a model and, where that misses a latency budget, prunes it and distils from the original."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from grpedge.errors import GrpEdgeError, UsageError, require
from grpedge.export.calibration import calibrate
from grpedge.geometry import Canvas
from grpedge.graph.model import Model
from grpedge.training.compress_int8 import Measured, Yardstick
from grpedge.training.compress_search import first_that_fits, ladder, resized, sizes
from grpedge.training.recipe import Recipe

_TRIALS = 3
_BRIEF_SHARE = 0.15  # of the epochs
_SEARCH_SECONDS = 0.3
_FINAL_SECONDS = 1.0
_MARGIN = 0.95  # a trained network gives NMS more to do, and no two timings are alike
_CLOSE = 1.5
_CLEARLY_FASTER = 0.7  # so that other load on the machine does not decide a model's precision
_STALE_FACTS = ("history", "epoch", "map50", "map50_95")


@dataclass(frozen=True)
class Goal:
    """`max_loss` is the points of mAP50 that INT8 may cost. Without `size`, the input size is searched."""

    budget_ms: float | None = None
    max_loss: float = 1.0
    size: Canvas | None = None
    epochs: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.budget_ms is not None and not self.budget_ms > 0:
            raise UsageError(f"budget {self.budget_ms} ms: it must be above 0")
        if not self.max_loss >= 0:
            raise UsageError(f"max loss {self.max_loss}: it must be 0 or more")
        for name, value, least in (("epochs", self.epochs, 1), ("seed", self.seed, 0)):
            if value is not None and not least <= value < 2**31:
                raise UsageError(f"{name} {value}: it must be from {least} to {2**31 - 1}")


@dataclass(frozen=True)
class Compression:
    """`tried` starts with the original in float, and holds `chosen`. All were timed side by side."""

    tried: list[Measured]
    chosen: Measured
    notes: list[str]


class Compressor:
    """`watching` gives each training its Watcher."""

    def __init__(
        self,
        model: Model,
        yardstick: Yardstick,
        goal: Goal,
        say: Callable[[str], None] = lambda _: None,
        watching: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._original, self._yardstick, self._goal = replace(model, int8={}), yardstick, goal
        self._say, self._watching = say, watching
        self._in_int8 = yardstick.backend == "cpu"  # our GPU kernels run in half precision
        self._tried: list[Measured] = []
        self._notes: list[str] = []

    def run(self) -> Compression:
        budget, same_size = self._goal.budget_ms, self._goal.size in (None, self._original.card.size)
        chosen = self._finished("original", self._original)
        if not same_size or (budget and self._yardstick.milliseconds([chosen.model], _FINAL_SECONDS)[0] > budget):
            require("train", "pruning to a budget or another size")
            chosen = self._finished("pruned", self._distilled(self._best_start()))
        self._say("Timing them side by side")
        times = self._yardstick.milliseconds([each.model for each in self._tried], _FINAL_SECONDS)
        timed = {each: replace(each, ms=ms) for each, ms in zip(self._tried, times, strict=True)}
        in_float = next(each for each in timed.values() if each.name == chosen.name)
        if in_float.ms < _CLEARLY_FASTER * timed[chosen].ms:
            self._notes.append("INT8 is slower than float on this processor, so the model stays in float")
            return Compression(list(timed.values()), in_float, self._notes)
        return Compression(list(timed.values()), timed[chosen], self._notes)

    def _finished(self, name: str, model: Model) -> Measured:
        """The model in INT8 if that keeps its accuracy, and otherwise as it is."""
        self._say(f"Scoring the {name} model")
        self._tried.append(in_float := self._yardstick.scored(name, model))
        if not self._in_int8:
            return in_float
        self._say("Calibrating INT8, and scoring that")
        self._tried.append(in_int8 := self._yardstick.scored(name, self._yardstick.quantized(model)))
        if (loss := in_float.map50 - in_int8.map50) <= self._goal.max_loss:
            return in_int8
        self._notes.append(
            f"INT8 costs the {name} model {loss:.1f} points of mAP50, so it stays in float: "
            f"--max-loss {np.ceil(10 * loss) / 10:g} would accept that"
        )
        return in_float

    def _recipe(self, brief: bool = False) -> Recipe:
        recipe = Recipe(epochs=self._goal.epochs, first_size=1.0)
        epochs = recipe.epochs_for(len(self._yardstick.dataset.split("train")))
        if brief:
            epochs = max(1, round(_BRIEF_SHARE * epochs))
            return replace(recipe, epochs=epochs, validate_every=epochs)
        return replace(recipe, epochs=epochs)

    def _distilled(self, start: Model) -> Model:
        """A teacher is wrong about defects of a size that it never saw, so it first gets used to the pupil's canvas."""
        from grpedge.training.compress_pruning import prune

        teacher = self._original
        if start.card.size != teacher.card.size:
            resized_teacher = replace(teacher, card=start.card)
            if start.architecture == teacher.architecture:
                return self._trained(resized_teacher, self._recipe(), "at the new size")
            teacher = self._trained(resized_teacher, self._recipe(brief=True), "as the teacher")
            start = replace(prune(teacher, start.architecture), card=start.card)
        return self._trained(start, self._recipe(), "taught by the original", teacher)

    def _best_start(self) -> Model:
        """A larger input needs a smaller network. Which serves these defects best shows only in a short training."""
        starts = list(islice(self._starts(), _TRIALS))
        if not starts:
            raise GrpEdgeError(
                f"even the smallest network takes {self._least_ms:.2f} ms here, over the budget of "
                f"{self._goal.budget_ms:g} ms: raise --budget-ms, or give a smaller --size"
            )
        if len(starts) == 1:
            return starts[0]
        scores = []
        for start in starts:
            trial = self._trained(start, self._recipe(brief=True), "as a trial")
            self._tried.append(self._yardstick.scored("short trial", self._as_timed(trial)))
            scores.append(self._tried[-1].map50 + self._tried[-1].map50_95)
        return starts[int(np.argmax(scores))]

    def _starts(self) -> Iterator[Model]:
        """For each size, the largest network within the budget, if it is larger than at the size before."""
        from grpedge.training.compress_pruning import prune

        steps, budget = ladder(self._original.architecture), self._goal.budget_ms
        pruned = cache(lambda index: prune(self._original, steps[index]))
        unbeaten, self._least_ms = len(steps), np.inf
        for canvas in [self._goal.size] if self._goal.size else sizes(self._original.card.size):
            card = resized(self._original.card, canvas)

            def fits(index: int, card: Any = card) -> bool:
                if budget is None:
                    return True
                timed = [self._as_timed(replace(pruned(index), card=card))]
                (ms,) = self._yardstick.milliseconds(timed, _SEARCH_SECONDS)
                if _MARGIN * budget < ms < _CLOSE * budget:
                    # A moment of other load must not rule out a network, and with it all the larger ones.
                    ms = min(ms, *self._yardstick.milliseconds(timed, _FINAL_SECONDS))
                self._say(f"{_described(replace(pruned(index), card=card))}: {ms:.2f} ms")
                self._least_ms = min(self._least_ms, ms / _MARGIN)
                return ms <= _MARGIN * budget

            if (index := first_that_fits(unbeaten, fits)) is not None:
                unbeaten = index
                yield replace(pruned(index), card=card)

    def _as_timed(self, model: Model) -> Model:
        """With a rough calibration, which does for timing and for ranking."""
        return calibrate(model, self._yardstick.frames(model.card)) if self._in_int8 else model

    def _trained(self, start: Model, recipe: Recipe, purpose: str, teacher: Model | None = None) -> Model:
        from grpedge.nn.fold import rebuild
        from grpedge.training.fit import fit
        from grpedge.training.provenance import with_provenance

        self._say(f"Training {_described(start)} for {recipe.epochs} epochs, {purpose}")
        dataset, depth, original = self._yardstick.dataset, self._yardstick.bit_depth, self._original
        facts = {key: value for key, value in start.card.training.items() if key not in _STALE_FACTS}
        card = replace(start.card, training=facts | {"recipe": asdict(recipe), "seed": self._goal.seed})
        card = with_provenance(card, dataset, original, None, "Compressed.", depth)
        with self._watching() as watcher:
            options: dict[str, Any] = {
                "teacher": teacher and rebuild(teacher),
                "seed": self._goal.seed,
                "bit_depth": depth,
                "watcher": watcher,
            }
            trained = fit(rebuild(start), card, dataset, recipe, **options).model
        # Rounded as the file will hold it, so that what is scored is what is written.
        return replace(trained, state={k: v.astype(np.float16) if v.ndim == 4 else v for k, v in trained.state.items()})


def _described(model: Model) -> str:
    shape = model.architecture
    blocks = f"{sum(shape.depths)} {'Res2' if shape.res2 else 'plain'} blocks"
    return f"widths {'-'.join(map(str, shape.widths))} and {blocks} at {model.card.size}"
