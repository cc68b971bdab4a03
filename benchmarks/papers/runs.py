"""Runs one experiment, and scores its last epoch."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.papers.sixfold import sixfold
from benchmarks.papers.studies import SIXFOLD, Experiment
from grpedge import Detector
from grpedge.cli.train_progress import showing_progress
from grpedge.data import Dataset, load_dataset
from grpedge.metrics.evaluation import evaluate
from grpedge.metrics.matching import match
from grpedge.training.job import prepare
from grpedge.training.machine import Machine
from grpedge.training.run_folder import RunFolder

_KEPT = (
    "images",
    "parts",
    "precision",
    "recall",
    "f_score",
    "miss_rate",
    "map50",
    "map50_95",
    "false_reject_rate",
    "escape_rate",
)


def run(experiment: Experiment, data: Path, work: Path, name: str) -> dict[str, Any]:
    """Continues from the checkpoint in `work / name`, if there is one."""
    job, folder, machine = experiment.job, RunFolder(work / name), Machine.choose()
    if experiment.dataset == SIXFOLD:
        dataset = sixfold(data / "aluminium-sheet", work / SIXFOLD)
    else:
        dataset = load_dataset(data / experiment.dataset, parts=job.part_rule(), resplit=job.resplit)
    # Validating only at the end keeps the held-out pictures from choosing the epoch that they then score.
    training = prepare(dataset, job, replace(job.recipe(), validate_every=2**31))
    with showing_progress() as watcher:
        last = training.run(folder, machine, watcher).history[-1]
    settings = asdict(replace(job, start=job.start and Path(job.start).name))
    return {
        "variant": experiment.variant,
        "dataset": experiment.dataset,
        "job": {key: value for key, value in settings.items() if value not in (None, False) or key == "seed"},
        "size": str(training.card.size),
        "trained_on": str(machine),
        "cpu_seconds": last.cpu_seconds,
        "scores": {split: _scores(folder.model, dataset, split) for split in dataset.split_sizes if split != "train"},
    }


def _scores(model: Path, dataset: Dataset, split: str) -> dict[str, Any]:
    samples, detector = dataset.split(split), Detector(model, "torch", conf=0.001, iou=0.6)
    examined = ((detector(sample.path), sample) for sample in samples)
    figures = evaluate(match(examined, dataset.class_names, conf=0.25)).to_json()
    scores = {key: None if figures[key] is None else round(figures[key], 4) for key in _KEPT}
    return scores | {"map50_interval": [round(bound, 4) for bound in figures["intervals"].get("map50", ())]}
