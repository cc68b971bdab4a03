"""Every experiment, at a small scale that one processor core runs in minutes, and at the papers' full scale."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from grpedge.data import PartRule
from grpedge.training.job import Job

ABLATION = {"YOLOv5": "yolov5{}", "+G": "yolov5{}+g", "+R": "yolov5{}+r", "+P": "yolov5{}+p", "GRP": "grp-{}"}
STRIDE_4 = {"GRP, stride 4": "grp-{}+p2"}
SIXFOLD = "aluminium-sheet-sixfold"
_TILES = PartRule(r"num_(\d+)", gap=120).to_json()


@dataclass(frozen=True)
class Experiment:
    """`variant` names its row of the study's table. `dataset` is a folder of --data, or SIXFOLD."""

    variant: str
    dataset: str
    job: Job


@dataclass(frozen=True)
class Scale:
    """`coco` is a COCO-trained YOLOv5 model file, where one was given."""

    full: bool
    coco: str | None

    def seeds(self, experiments: list[Experiment], small: int = 2) -> Iterator[Experiment]:
        """Seed by seed, so that a study that is cut short still has every row."""
        for seed in range(3 if self.full else small):
            yield from (replace(each, job=replace(each.job, seed=seed)) for each in experiments)

    def size(self) -> str:
        return "s" if self.full else "n"


def _ablation(scale: Scale) -> Iterator[Experiment]:
    """The bearing paper's table 1. Its recipe learns too slowly for the small scale, which uses the default one."""
    job = Job("bearing-paper") if scale.full else Job(start="none", size="128", epochs=8)

    def rows(names: dict[str, str]) -> list[Experiment]:
        return [
            Experiment(row, "neu-det", replace(job, architecture=name.format(scale.size())))
            for row, name in names.items()
        ]

    yield from scale.seeds(rows(ABLATION))
    yield from scale.seeds(rows(STRIDE_4), small=1)


def _gamma(scale: Scale) -> Iterator[Experiment]:
    job = Job("bearing-paper", parts=_TILES) if scale.full else Job(start="none", size="192", epochs=18, parts=_TILES)
    return scale.seeds([Experiment(gamma, "magnetic-tile", replace(job, gamma=gamma)) for gamma in ("auto", "off")])


def _wheel(scale: Scale) -> Iterator[Experiment]:
    """The paper does not say what it starts from. The small scale is too short to learn from random weights."""
    job = Job("wheel-paper", start=scale.coco)
    if not scale.full:
        job = replace(job, architecture="yolov5n", size="320", epochs=8, batch=16)
    return scale.seeds([Experiment("from COCO" if scale.coco else "from scratch", SIXFOLD, job)], small=1)


def _starts(scale: Scale) -> Iterator[Experiment]:
    """The set's own val pictures are all flips of training pictures, so the split is drawn again."""
    job = Job(architecture="grp-n", resplit=True)
    if not scale.full:
        job = replace(job, size="320", epochs=10)
    starts = {"none": "none", "steel": "steel"} | ({"COCO": scale.coco} if scale.coco else {})
    return scale.seeds([Experiment(row, "aluminium-sheet", replace(job, start=start)) for row, start in starts.items()])


def _recipe(scale: Scale) -> Iterator[Experiment]:
    """The bearing paper's recipe against the default one, on the same network for the same epochs."""
    job = Job(architecture="grp-n", start="none", size="224" if scale.full else "128", epochs=200 if scale.full else 8)
    rows = [Experiment(preset, "neu-det", replace(job, preset=preset)) for preset in ("bearing-paper", "default")]
    return scale.seeds(rows, small=1)


STUDIES: dict[str, Callable[[Scale], Iterator[Experiment]]] = {
    "ablation": _ablation,
    "gamma": _gamma,
    "wheel": _wheel,
    "starts": _starts,
    "recipe": _recipe,
}
