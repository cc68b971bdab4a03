"""Trains the bundled models: python -m benchmarks.bundled_models steel --data FOLDER"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from grpedge.cli.train_progress import showing_progress
from grpedge.data import Dataset, load_dataset
from grpedge.data.synthetic import write_bearings
from grpedge.graph.model import Model, save_model
from grpedge.training.job import Job, prepare
from grpedge.training.recipe import Augmentation, Recipe
from grpedge.training.run_folder import RunFolder

_CREDITS = {
    "steel": (
        "Trained on neu-det. NEU surface defect database: Kechen Song and Yunhui Yan, Northeastern University.",
        "The weights of steel are under Apache-2.0; the NEU database that they were trained on states no licence.",
    ),
    "bearing-demo": (
        "Trained on bearings. They are synthetic pictures from grpedge's own renderer, so its accuracy is evidence of "
        "nothing.",
        "The weights of bearing-demo are under Apache-2.0.",
    ),
}


def _train(dataset: Dataset, job: Job, recipe: Recipe, folder: Path) -> Model:
    with showing_progress() as watcher:
        return prepare(dataset, job, recipe).run(RunFolder(folder), watcher=watcher).model


def _steel(data: Path, work: Path) -> Model:
    """The default preset from scratch, then a longer run from its result."""
    dataset = load_dataset(data / "neu-det")
    _train(dataset, Job(start="none"), Recipe(), work / "steel-first")
    longer = Recipe(
        epochs=110,
        learning_rate=0.005,
        augmentation=Augmentation(mosaic=0.6, scale=0.3),
        calm=0.15,
        first_size=0.87,
        patience=0,
        validate_every=5,
    )
    return _train(dataset, Job(start=str(RunFolder(work / "steel-first").model), seed=1), longer, work / "steel")


def _bearing_demo(work: Path) -> Model:
    if not (work / "bearings").exists():
        write_bearings(work / "bearings", 1000, good_share=0.1)
    recipe = Recipe(epochs=24, augmentation=Augmentation(turn=0.5), first_size=0.85)
    return _train(load_dataset(work / "bearings"), Job(start="none", size="256"), recipe, work / "bearing-demo")


def main(
    name: Annotated[str, typer.Argument(help="steel or bearing-demo.")],
    data: Annotated[Path, typer.Option(help="Holds neu-det.")] = Path("data"),
    work: Annotated[Path, typer.Option(help="For checkpoints, and the finished NAME.grp.")] = Path("runs/bundled"),
) -> None:
    """Train one, or continue its training. Copy the result to grpedge/models/ to bundle it."""
    if name not in _CREDITS:
        raise typer.BadParameter(f"use {' or '.join(_CREDITS)}")
    model = _steel(data, work) if name == "steel" else _bearing_demo(work)
    origin, licence = _CREDITS[name]
    save_model(replace(model, card=replace(model.card, origin=origin, licence=licence)), work / f"{name}.grp")
    print(work / f"{name}.grp")


if __name__ == "__main__":
    typer.run(main)
