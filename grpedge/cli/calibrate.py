"""`grpedge calibrate`."""

from __future__ import annotations

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from grpedge.cli.console import next_step, print_json, print_table, progress, say
from grpedge.cli.dataset_options import (
    DatasetArgument,
    PartColumnOption,
    PartCsvOption,
    PartGapOption,
    PartPatternOption,
    SplitOption,
    open_dataset,
    part_rule,
)
from grpedge.cli.options import BitDepthOption, JsonOption, OverwriteOption, SizeOption
from grpedge.errors import UsageError
from grpedge.files import refuse_existing, write_whole

if TYPE_CHECKING:
    from grpedge.inspection import Recipe
    from grpedge.inspection.calibration import Calibration


def command(
    dataset: DatasetArgument,
    model: Annotated[
        str | None, Option("--model", "-m", help="The very file that the station will run, or a bundled name.")
    ] = None,
    max_escape: Annotated[float, Option(help="The share of bad parts that may pass.")] = 0.05,
    output: Annotated[Path, Option("--output", "-o", help="The recipe to write.", dir_okay=False)] = Path(
        "recipe.toml"
    ),
    recipe: Annotated[Path | None, Option(help="A recipe whose regions, limits and model to start from.")] = None,
    confidence: Annotated[float, Option(help="How sure the bound is.")] = 0.95,
    views: Annotated[
        Literal["auto", "together", "single"],
        Option(help="Whether the station gets a part's pictures together, or a single one of them."),
    ] = "auto",
    split: SplitOption = None,
    part_pattern: PartPatternOption = None,
    part_gap: PartGapOption = None,
    part_csv: PartCsvOption = None,
    part_column: PartColumnOption = None,
    backend: Annotated[str | None, Option(help="auto, cpu, triton, cuda, tensorrt or torch.")] = None,
    precision: Annotated[str | None, Option(help="auto, fp32, bf16, fp16 or int8. The recipe is bound to it.")] = None,
    size: SizeOption = None,
    bit_depth: BitDepthOption = None,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Choose the scores that reject the fewest good parts while a bounded share of bad parts escapes."""
    from grpedge.inspection import files
    from grpedge.inspection.calibration import calibrate
    from grpedge.inspection.calibration_plot import plot_calibration
    from grpedge.inspection.examiner import open_detector

    if output.suffix.lower() != ".toml":
        raise UsageError(f"-o {output}: a recipe's name ends in .toml")
    plot = output.with_suffix(".png")
    for path in (output, plot):
        refuse_existing(path, overwrite)
    start = _starting_recipe(recipe, model, backend=backend, precision=precision, size=size)
    detector = open_detector(start)
    detector.bit_depth = bit_depth or detector.bit_depth or detector.card.training.get("bit_depth")
    start = replace(start, frames=replace(start.frames, bit_depth=detector.bit_depth))
    say(detector)
    rule = part_rule(part_pattern, part_gap, part_csv, part_column) or files.part_rule(start)
    if rule := rule or part_rule(None, None, None, None, detector.card):
        grouping: dict[str, Any] = rule.to_json() | ({} if rule.csv else {"column": None})
        start = replace(start, part=replace(start.part, **grouping))
    labelled = open_dataset(dataset, rule, detector.card)
    with progress() as bar:
        result = calibrate(
            labelled,
            start,
            max_escape,
            confidence,
            split=split,
            views=views,
            detector=detector,
            progress=lambda parts: bar.track(parts, description="Examining parts"),
        )
    plot_calibration(result, plot)
    write_whole(output, result.recipe.to_toml(output.parent))
    _show(result, as_json)
    say(f"Recipe: {output}\nPlot: {plot}")
    say(f"It is bound to {detector.path.name} in {detector.backend.precision}: calibrate an export anew.")
    pictures = dataset if dataset.resolve() == labelled.root.resolve() else labelled.root
    inspect = ["inspect", str(pictures), "--recipe", str(output), "--report", "report.html"]
    if detector.path.suffix == ".grp":
        say(f"To use it as it is: grpedge {shlex.join(inspect)}")
        export = ["--model", model or start.model_source, "--format", "onnx", "-o", f"{detector.path.stem}.onnx"]
        next_step("export", *export, "--recipe", output, "--pictures", pictures)
    else:
        next_step(*inspect)
    if result.unexamined:
        say(f"error: {result.unexamined} parts could not be examined, and are not in the figures")
        raise Exit(1)


def _starting_recipe(path: Path | None, model: str | None, **changes: Any) -> Recipe:
    from grpedge.graph.model import bundled_names
    from grpedge.inspection import ModelChoice, Recipe

    if path is None and model is None:
        raise UsageError("name the model with --model, or a recipe that has one with --recipe")
    start = Recipe.load(path) if path else Recipe(ModelChoice(""))
    choice = start.model
    if model is not None:
        # What a calibration bound the recipe to belongs to the other file.
        fresh = ModelChoice("", iou=choice.iou, size=choice.size) if start.calibration else replace(choice, sha256=None)
        choice = replace(fresh, path=model if model in bundled_names() else str(Path(model).absolute()))
    return replace(start, model=replace(choice, **{key: value for key, value in changes.items() if value}))


def _show(result: Calibration, as_json: bool) -> None:
    shown, classes = result.recipe.calibration, result.recipe.classes
    assert shown
    outside = "Defect types that the model was never trained on are outside the bound."
    for note in result.notes:
        say(note)
    if as_json:
        scores = {name: {"review": rule.review, "fail": rule.fail} for name, rule in classes.items()}
        print_json(asdict(shown) | {"classes": scores, "notes": [*result.notes, outside]})
        return
    print_table(
        ["class", "review", "fail"], [(name, f"{rule.review:g}", f"{rule.fail:g}") for name, rule in classes.items()]
    )
    print(f"Escapes: {shown.escaped} of {shown.bad_parts} bad parts.", end=" ")
    print(f"At most {shown.escape_bound:.2%} of such parts escape, with {shown.confidence * 100:g}% confidence.")
    if shown.good_parts:
        share = shown.false_rejects / shown.good_parts
        print(f"False rejects: {shown.false_rejects} of {shown.good_parts} good parts ({share:.1%}).")
    else:
        print(
            "False rejects: not known, since there are no good parts. These are the highest scores that keep the bound."
        )
    print(outside)
