"""python -m benchmarks.papers STUDY... --data FOLDER [--full]"""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.papers import costs, tables
from benchmarks.papers.runs import run
from benchmarks.papers.studies import STUDIES, Scale
from grpedge.cli.console import say
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.files import write_whole

FORMAT_VERSION = 1


def main(
    studies: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(STUDIES)} and costs.")],
    data: Annotated[Path, typer.Option(help="Holds neu-det, magnetic-tile and aluminium-sheet.")] = Path("data"),
    full: Annotated[
        bool, typer.Option("--full", help="The papers' networks, sizes and epochs, with three seeds.")
    ] = False,
    coco: Annotated[
        str | None, typer.Option(help="An imported COCO model: YOLOv5n, or for a full `wheel` YOLOv5s.")
    ] = None,
    results: Annotated[Path, typer.Option(help="A run that is recorded here is not repeated.")] = Path(__file__).parent
    / "results",
    work: Annotated[Path, typer.Option(help="For models and checkpoints.")] = Path("runs/papers"),
) -> None:
    """Run what each study still lacks, record each run as it ends, and print the study's table."""
    if unknown := set(studies) - {*STUDIES, "costs"}:
        raise UsageError(f"no study is called {', '.join(sorted(unknown))}: use {', '.join(STUDIES)} or costs")
    scale = "full" if full else "small"
    for study in studies:
        if study == "costs":
            measured = costs.measure(work)
            _record(results / "costs.json", measured)
            print(tables.cost_table(measured))
            continue
        file = results / f"{study}-{scale}.json"
        runs = json.loads(file.read_bytes())["runs"] if file.exists() else {}
        for experiment in STUDIES[study](Scale(full, coco)):
            name = f"{re.sub('[ ,]+', '-', experiment.variant)}-seed{experiment.job.seed}"
            if name not in runs:
                say(f"{study}: {name}")
                runs[name] = run(experiment, data, work / scale, f"{study}-{name}")
                _record(file, {"runs": runs})
        print(f"{study}, {scale} scale\n\n{tables.study_table(runs)}\n")


def _record(file: Path, content: dict[str, Any]) -> None:
    write_whole(file, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    try:
        app()
    except GrpEdgeError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
