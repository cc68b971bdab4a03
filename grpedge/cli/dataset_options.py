"""The options of every command that reads a labelled set."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from grpedge.cli.console import say
from grpedge.errors import InputError, UsageError

if TYPE_CHECKING:
    from grpedge.data import Dataset, PartRule
    from grpedge.graph.card import Card

DatasetArgument = Annotated[
    Path, Argument(metavar="DATASET", help="A folder of labelled pictures, or its data.yaml, COCO or CVAT file.")
]
SplitOption = Annotated[str | None, Option("--split", help="train, val, test or all. By default, the held-out one.")]
PartPatternOption = Annotated[
    str | None, Option("--part-pattern", help="A regular expression whose group in a file name names the part.")
]
PartGapOption = Annotated[
    int | None, Option("--part-gap", help="Pictures whose numbers are within this of each other show one part.")
]
PartCsvOption = Annotated[Path | None, Option("--part-csv", help="A table of file names and their parts.")]
PartColumnOption = Annotated[
    str | None, Option("--part-column", help="The table's column of parts. By default, `part`.")
]
ResplitOption = Annotated[
    bool, Option("--resplit", help="Draw a seeded split in place of the set's own, keeping copies and parts together.")
]


def part_rule(
    pattern: str | None, gap: int | None, csv: Path | None, column: str | None, card: Card | None = None
) -> PartRule | None:
    """The rule that the options give, or else the one that the model was trained with."""
    from grpedge.data import PartRule

    if column is not None and csv is None:
        raise UsageError("--part-column names a column of the table that --part-csv gives")
    if (pattern, gap, csv) != (None, None, None):
        return PartRule(pattern, csv, column or "part", gap)
    if card is None or not card.training.get("parts"):
        return None
    try:
        return PartRule.from_json(card.training["parts"])
    except (AttributeError, TypeError) as error:
        raise InputError(f"the model's rule for parts is damaged: {error}") from error


def part_flags(rule: PartRule | None) -> list[str]:
    """The options that give this rule again."""
    if rule is None:
        return []
    column = None if rule.column == "part" else rule.column
    options = {"--part-pattern": rule.pattern, "--part-gap": rule.gap, "--part-csv": rule.csv, "--part-column": column}
    return [text for flag, value in options.items() if value is not None for text in (flag, str(value))]


def open_dataset(
    source: Path, rule: PartRule | None = None, card: Card | None = None, *, resplit: bool = False
) -> Dataset:
    """Read a set, and say what was read and one example of each kind of warning.

    If the model of `card` was trained on a redrawn split of this set, the same one is drawn again.
    """
    from grpedge.data import load_dataset
    from grpedge.data.fingerprints import trained_on

    dataset = load_dataset(source, parts=rule, resplit=resplit)
    if card and card.training.get("resplit") and not dataset.seeded_split and trained_on(card, dataset.samples):
        dataset = load_dataset(source, parts=rule, resplit=True)
    sizes = ", ".join(f"{count} {split}" for split, count in dataset.split_sizes.items())
    drawn = " (a seeded split)" if dataset.seeded_split else ""
    say(f"{source}: {dataset.format} labels, {len(dataset.class_names)} classes, pictures: {sizes}{drawn}")
    for kind, count in Counter(problem.kind for problem in dataset.problems).items():
        first = next(problem for problem in dataset.problems if problem.kind == kind)
        say(f"warning: {first}" + (f" (and {count - 1} more like it: see `grpedge data check`)" if count > 1 else ""))
    return dataset
