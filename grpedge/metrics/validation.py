"""Score a detector, or another detector's predictions, on a labelled set; and save the account of it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from grpedge.data.classes import class_map
from grpedge.data.dataset import Dataset, Sample
from grpedge.data.fingerprints import fingerprint_of, trained_on
from grpedge.detections import Detections
from grpedge.detector import Detector, Examined
from grpedge.errors import GrpEdgeError, InputError
from grpedge.files import write_whole
from grpedge.graph.card import Card
from grpedge.metrics.coco_json import CocoIds, Predictions
from grpedge.metrics.confusion import confusion
from grpedge.metrics.evaluation import Evaluation
from grpedge.metrics.gallery import worst_false_alarms, worst_misses
from grpedge.metrics.matching import MAX_PER_CLASS

LOWEST_CONF = 0.001
REPORT_FILES = (
    *("metrics.json", "predictions.json", "labels.json"),
    *("precision_recall.png", "confusion.png", "losses.png", "misses.png", "false_alarms.png"),
)
# Lists of fingerprints in a card's training facts, gravest first.
_SEEN_BEFORE = {
    "fingerprints": "the model was trained on {}, so these scores are too high",
    "leaked": "the model was trained on copies of {}, so these scores are too high",
    "val_fingerprints": "{} chose the model's best epoch, so expect a little less on new parts",
}


def default_split(dataset: Dataset, scored: Card | Predictions) -> str:
    """The held-out split. Where that was drawn by us and nothing was trained on the rest, the whole set."""
    if not dataset.seeded_split:
        return dataset.held_out
    if isinstance(scored, Card):
        drawn = trained_on(scored, dataset.samples)
    else:
        pictures = list(scored.pictures(CocoIds(dataset, dataset.samples)).values())
        drawn = len(pictures) >= 5 and all(sample and sample.split == "val" for sample in pictures)
    return "val" if drawn else "all"


class Examination:
    """A detector's pass over samples. It notes the pictures that failed and those that the model has seen before."""

    def __init__(self, detector: Detector, dataset: Dataset, samples: Sequence[Sample]) -> None:
        self.detector, self.samples = detector, samples
        self.errors: list[GrpEdgeError] = []
        self._seen: Counter[str] = Counter()
        mapping = class_map(detector.class_names, dataset.class_names)
        labelled = {class_id for sample in samples for class_id in sample.class_ids.tolist()}
        if labelled and (mapping < 0).all():
            raise InputError(
                f"the model finds {_listed(detector.class_names)}, but {dataset.root} labels "
                f"{_listed(dataset.class_names)}: classes correspond by name, and none does"
            )
        self._unknown = [dataset.class_names[class_id] for class_id in sorted(labelled - set(mapping.tolist()))]
        self._unlabelled = [name for name, at in zip(detector.class_names, mapping, strict=True) if at < 0]

    def run(self, results: Iterable[Examined] | None = None) -> Iterator[tuple[Detections, Sample]]:
        """`results` stand in for the detector's own, for a model that examines its pictures in tiles."""
        facts = self.detector.card.training
        known = {mark: key for key in reversed(_SEEN_BEFORE) for mark in facts.get(key, ())}
        results = results or self.detector.examine([sample.path for sample in self.samples])
        for sample, examined in zip(self.samples, results, strict=True):
            if isinstance(examined.result, GrpEdgeError):
                self.errors.append(examined.result)
                continue
            if known and examined.frame:
                self._seen[known.get(fingerprint_of(examined.frame.pixels), "")] += 1
            yield examined.result, sample

    def cautions(self) -> Iterator[str]:
        for key, message in _SEEN_BEFORE.items():
            if self._seen[key]:
                yield message.format(f"{self._seen[key]} of the {len(self.samples)} pictures")
        if self._unknown:
            yield f"the model does not know {_listed(self._unknown)}: those boxes count as missed"
        if self._unlabelled:
            yield f"the set has no class {_listed(self._unlabelled)}: such detections count as false alarms"
        if "synthetic" in self.detector.card.origin.partition("Started from")[0].lower():
            yield "the model was trained on synthetic pictures, and its accuracy is evidence of nothing"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def cautions(evaluation: Evaluation) -> Iterator[str]:
    """Signs that the figures do not mean what they seem to."""
    matches, classes = evaluation.matches, len(evaluation.classes)
    among_classes = confusion(matches)[:classes, :classes]
    if among_classes.sum() >= 5 and np.trace(among_classes) < 0.2 * among_classes.sum():
        yield "most defects are found under another class: the classes are probably numbered or named differently"
    if any(np.bincount(each.class_ids).max() > MAX_PER_CLASS for each in matches.samples if len(each.class_ids)):
        yield f"a picture has over {MAX_PER_CLASS} boxes of one class, and COCO scores only that many detections"


def save_report(
    evaluation: Evaluation, ids: CocoIds, card: Card | None, folder: Path, bit_depth: int | None = None
) -> None:
    """Write the labels, the charts and the sheets of REPORT_FILES."""
    from grpedge.metrics.plots import plot_cases, plot_confusion, plot_losses, plot_precision_recall

    matches = evaluation.matches
    write_whole(folder / "labels.json", json.dumps(ids.ground_truth()))
    plot_precision_recall(evaluation, folder / "precision_recall.png")
    plot_confusion(evaluation, folder / "confusion.png")
    if card and (history := card.training.get("history")):
        plot_losses(history, folder / "losses.png")
    plot_cases(matches, worst_misses(matches), "Worst misses", folder / "misses.png", bit_depth)
    plot_cases(matches, worst_false_alarms(matches), "Worst false alarms", folder / "false_alarms.png", bit_depth)
