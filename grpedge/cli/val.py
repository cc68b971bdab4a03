"""`grpedge val`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from grpedge.cli.console import next_step, print_json, print_table, progress, say
from grpedge.cli.dataset_options import (
    DatasetArgument,
    PartColumnOption,
    PartCsvOption,
    PartGapOption,
    PartPatternOption,
    ResplitOption,
    SplitOption,
    open_dataset,
    part_flags,
    part_rule,
)
from grpedge.cli.options import BackendOption, BitDepthOption, JsonOption, OverwriteOption, PrecisionOption, SizeOption
from grpedge.errors import InputError, UsageError
from grpedge.files import refuse_existing, staged, write_whole

if TYPE_CHECKING:
    from grpedge.data import Sample
    from grpedge.detector import Detector, Examined
    from grpedge.metrics.evaluation import Estimate, Evaluation


def command(
    source: DatasetArgument,
    model: Annotated[str | None, Option("--model", "-m", help="A model file, an export, or a bundled name.")] = None,
    predictions: Annotated[Path | None, Option(help="Score this COCO results file instead of a model.")] = None,
    split: SplitOption = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    size: SizeOption = None,
    conf: Annotated[float, Option(min=0, max=1, help="The threshold for all figures but mAP.")] = 0.25,
    iou: Annotated[float, Option(help="The IoU of non-maximum suppression.")] = 0.6,
    resamples: Annotated[int | None, Option(min=0, max=100_000, help="Bootstrap resamples; 0 for none.")] = None,
    part_pattern: PartPatternOption = None,
    part_gap: PartGapOption = None,
    part_csv: PartCsvOption = None,
    part_column: PartColumnOption = None,
    resplit: ResplitOption = False,
    bit_depth: BitDepthOption = None,
    save: Annotated[
        Path | None, Option(help="Write charts, the worst mistakes and COCO files into this folder.", file_okay=False)
    ] = None,
    save_predictions: Annotated[Path | None, Option(help="Write the COCO results here.", dir_okay=False)] = None,
    overwrite: OverwriteOption = False,
    json: JsonOption = False,
) -> None:
    """Score a model on labelled pictures: mAP, precision, recall, misses, and false alarms on good parts."""
    from grpedge.detector import Detector
    from grpedge.metrics import validation
    from grpedge.metrics.coco_json import CocoIds, Predictions, recorded
    from grpedge.metrics.evaluation import evaluate
    from grpedge.metrics.matching import match

    if (model is None) == (predictions is None):
        raise UsageError("give either --model or --predictions")
    results = [path for path in (save_predictions, save and save / "predictions.json") if path]
    for output in [*results, *(save / name for name in validation.REPORT_FILES if save)]:
        if output.resolve() in (source.resolve(), predictions and predictions.resolve()):
            raise UsageError(f"{output} is an input: write the results elsewhere")
        refuse_existing(output, overwrite)

    scored: Detector | Predictions
    if predictions:
        scored, card = Predictions(predictions), None
    else:
        lowest = min(conf, validation.LOWEST_CONF)
        scored = Detector(
            model or "", backend, conf=lowest, iou=iou, size=size, precision=precision, bit_depth=bit_depth
        )
        card = scored.card
        scored.bit_depth = bit_depth or card.training.get("bit_depth")
        say(scored)
    rule = part_rule(part_pattern, part_gap, part_csv, part_column, card)
    dataset = open_dataset(source, rule, card, resplit=resplit)
    if split is None and not resplit:
        split = validation.default_split(dataset, scored.card if isinstance(scored, Detector) else scored)
    ids = CocoIds(dataset, dataset.split(split))

    with ExitStack() as stack:
        if isinstance(scored, Detector):
            examination = validation.Examination(scored, dataset, ids.samples)
            examined = examination.run(_in_tiles(scored, ids.samples) if scored.card.training.get("tiled") else None)
        else:
            examination, examined = None, scored.examined(ids)
        for path in results:
            examined = recorded(examined, ids, stack.enter_context(stack.enter_context(staged(path)).open("w")))
        bar = stack.enter_context(progress())
        matches = match(bar.track(examined, len(ids.samples), description="Scoring"), dataset.class_names, conf)
        errors = [str(error) for error in examination.errors] if examination else []
        if not matches.samples:
            raise InputError(f"no picture could be examined: {errors[0]}")

    evaluation = evaluate(matches, resamples)
    warnings = [*(examination.cautions() if examination else ()), *validation.cautions(evaluation)]
    split = split or dataset.held_out
    result = evaluation.to_json() | {"split": split, "warnings": warnings, "errors": errors}
    if save:
        validation.save_report(
            evaluation, ids, card, save, scored.bit_depth if isinstance(scored, Detector) else bit_depth
        )
        write_whole(save / "metrics.json", dumps(result, indent=2))
    if json:
        print_json(result)
    else:
        _print_evaluation(evaluation, split)
    for line in [*(f"warning: {text}" for text in warnings), *(f"error: {text}" for text in errors)]:
        say(line)
    say(f"Charts and the worst mistakes are in {save}" if save else "--save FOLDER writes charts and the mistakes")
    if errors:
        say(f"error: {len(errors)} pictures could not be examined, and are not in the figures")
        raise Exit(1)
    if isinstance(scored, Detector) and scored.path.suffix == ".grp":
        next_step("compress", source, "--model", model, *(("--bit-depth", bit_depth) if bit_depth else ()))
    elif isinstance(scored, Detector):
        next_step("calibrate", source, "--model", model, *part_flags(rule))


def _in_tiles(detector: Detector, samples: Sequence[Sample]) -> Iterator[Examined]:
    """A model that was trained on tiles is scored on whole frames, cut and joined as `inspect` does it."""
    from grpedge.detector import Examined
    from grpedge.inspection.recipe import TileSettings
    from grpedge.inspection.tiles import detect_in_tiles, tiling_for

    for sample in samples:
        try:
            frame = detector.frame(sample.path)
            tiling = tiling_for(detector, TileSettings(), frame.height, frame.width)
            windows = tiling.windows(frame.height, frame.width) if tiling else None
            yield Examined(frame, detector(frame) if windows is None else detect_in_tiles(detector, frame, windows))
        except InputError as error:
            yield Examined(None, error)


def _shown(estimate: Estimate, scale: int = 100, digits: int = 1, *, interval: bool = True) -> str:
    if estimate.value is None:
        return "-"
    value = f"{scale * estimate.value:.{digits}f}"
    if not interval or estimate.low is None or estimate.high is None:
        return value
    return f"{value} ({scale * estimate.low:.{digits}f}-{scale * estimate.high:.{digits}f})"


def _print_evaluation(evaluation: Evaluation, split: str) -> None:
    overall, parts, conf = evaluation.overall, evaluation.parts, evaluation.matches.conf
    rows = [
        [
            name,
            each.boxes,
            *(_shown(figure, interval=False) for figure in (each.precision, each.recall, each.f_score, each.miss_rate)),
            _shown(each.map50),
            _shown(each.map50_95, interval=False),
        ]
        for name, each in evaluation.classes.items()
        if each.boxes or each.detections
    ]
    count = parts.good_parts + parts.defective_parts
    title = f"{split}: {len(evaluation.matches.samples)} pictures of {count} parts, {parts.good_parts} of them good"
    print_table(["class", "boxes", "P", "R", "F", "missed", "AP50", "AP50-95"], rows, title)
    figures = {
        "mAP50, %": _shown(overall.map50),
        "mAP50-95, %": _shown(overall.map50_95),
        "precision, %": _shown(overall.precision),
        "recall, %": _shown(overall.recall),
        "F-score, %": _shown(overall.f_score),
        "miss rate (FNR), %": _shown(overall.miss_rate),
        "false alarms per good part": _shown(parts.false_alarms_per_good_part, 1, 3),
        "good parts with an alarm, %": _shown(parts.false_reject_rate),
        "defective parts with none, %": _shown(parts.escape_rate),
    }
    print()
    print_table([f"all classes, --conf {conf:g}", "value (95% interval)"], figures.items())
    if evaluation.best_conf is not None and evaluation.best_f_score is not None:
        print(f"\nThe F-score is highest, {100 * evaluation.best_f_score:.1f}, at --conf {evaluation.best_conf:g}.")
