"""`grpedge data check` and `grpedge data synth`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from grpedge.cli.console import next_step, print_json, print_table, progress, say, show
from grpedge.cli.dataset_options import (
    DatasetArgument,
    PartColumnOption,
    PartCsvOption,
    PartGapOption,
    PartPatternOption,
    ResplitOption,
    part_flags,
    part_rule,
)
from grpedge.cli.options import BitDepthOption, JsonOption, SizeOption

if TYPE_CHECKING:
    from grpedge.data.check import Report

app = Typer(help="Check a labelled set, or render a synthetic one.", no_args_is_help=True, rich_markup_mode=None)
_SHOWN_OF_A_KIND = {"error": 30, "warning": 3}


@app.command()
def check(
    source: DatasetArgument,
    size: SizeOption = None,
    part_pattern: PartPatternOption = None,
    part_gap: PartGapOption = None,
    part_csv: PartCsvOption = None,
    part_column: PartColumnOption = None,
    resplit: ResplitOption = False,
    bit_depth: BitDepthOption = None,
    json: JsonOption = False,
) -> None:
    """Count pictures and boxes, and report bad labels, small defects, rare classes and duplicates."""
    from grpedge.data import load_dataset
    from grpedge.data.check import check_dataset
    from grpedge.geometry import Canvas

    rule = part_rule(part_pattern, part_gap, part_csv, part_column)
    canvas = None if size is None else Canvas.parse(size)
    with progress() as bar:
        task = bar.add_task("Reading labels", total=None)
        dataset = load_dataset(source, parts=rule, resplit=resplit, strict=False)
        report = check_dataset(
            dataset,
            canvas,
            bit_depth,
            lambda step, done, total: bar.update(task, description=step, completed=done, total=total),
        )
    if json:
        print_json(report.to_json())
    else:
        _print_report(report)
    if not report.usable:
        say("error: the set cannot be used until its errors are mended")
        raise Exit(1)
    flags = [*part_flags(rule), *(["--resplit"] if resplit or report.leaked else [])]
    for flag, value in (("--size", size), ("--bit-depth", bit_depth)):
        flags += [flag, str(value)] if value else []
    next_step("train", source, *flags)


def _print_report(report: Report) -> None:
    counts = report.to_json()
    columns: dict[str, dict[str, Any]] = {**counts["splits"], "all": counts}
    totals = {"pictures": "images", "good pictures": "good_images", "parts": "parts", "boxes": "boxes"}
    if counts["parts"] == counts["images"]:
        del totals["parts"]
    rows = [[label, *(column[key] for column in columns.values())] for label, key in totals.items()]
    rows += [[f"  {name}", *(column["classes"][name] for column in columns.values())] for name in counts["classes"]]
    drawn = ", in a seeded split" if report.dataset.seeded_split else ""
    print_table(["", *columns], rows, f"{report.dataset.root}: {report.dataset.format} labels{drawn}")
    kinds = Counter((problem.severity, problem.kind) for problem in report.problems)
    show("" if kinds else "\nNo problems found.")
    for (severity, kind), count in kinds.items():
        alike = [problem for problem in report.problems if (problem.severity, problem.kind) == (severity, kind)]
        shown = alike[: _SHOWN_OF_A_KIND[severity]]
        for problem in shown:
            show(f"{severity}: {problem}")
        if count > len(shown):
            show(f"  ... and {count - len(shown)} more like it, which --json lists")


@app.command()
def synth(
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    count: Annotated[int, Option(help="How many pictures.")] = 200,
    size: Annotated[int, Option(help="Their side, in pixels.")] = 320,
    good_share: Annotated[float, Option(help="The share of good parts.")] = 0.25,
    seed: Annotated[int, Option(help="Another seed gives other rings. bearing-demo was trained on seed 0.")] = 1,
) -> None:
    """Render a labelled set of synthetic bearing rings. Accuracy on it is evidence of nothing."""
    from grpedge.data.synthetic import write_bearings

    with progress() as bar:
        task = bar.add_task("Rendering", total=count)
        write_bearings(folder, count, size=size, good_share=good_share, seed=seed, on_picture=lambda: bar.advance(task))
    say(f"{count} synthetic pictures with YOLO labels are in {folder}")
    next_step("data", "check", folder)
