"""`grpedge inspect`."""

from __future__ import annotations

import json
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from grpedge.cli.console import progress, say
from grpedge.cli.options import OverwriteOption
from grpedge.errors import InputError, UsageError
from grpedge.files import refuse_existing

if TYPE_CHECKING:
    from grpedge.inspection import Feed, Inspector


def command(
    recipe: Annotated[Path, Option(help="The product's recipe, as `grpedge calibrate` writes it.")],
    sources: Annotated[
        list[str] | None,
        Argument(help="Pictures, folders and videos; or cameras, by number, device or rtsp:// address."),
    ] = None,
    jsonl: Annotated[
        Path | None, Option(help="Append the verdicts to this record instead of printing them.", dir_okay=False)
    ] = None,
    report: Annotated[
        Path | None, Option(help="At the end, write an HTML page about the whole record.", dir_okay=False)
    ] = None,
    keep: Annotated[
        Path | None, Option(help="Keep the pictures of parts that did not pass here, with labels.", file_okay=False)
    ] = None,
    keep_mb: Annotated[float, Option(help="The oldest kept pictures are deleted beyond this size.", min=0.001)] = 1000,
    watch: Annotated[bool, Option("--watch", help="Go on inspecting pictures as they appear in the folders.")] = False,
    backend: Annotated[str | None, Option(help="Replaces the recipe's back end. Its precision stays.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Give each part a verdict (pass, review, fail or error), as one JSON line. Ctrl-C ends a live run cleanly."""
    from grpedge.inspection import Inspector, Keeper, Recipe, Record
    from grpedge.inspection.sources import open_sources

    jsonl = None if jsonl == Path("-") else jsonl
    if not sources and not (jsonl and report):
        raise UsageError(
            "name a picture, folder, video or camera; or, to report on a record, pass --jsonl and --report"
        )
    _protect(sources or [], recipe, jsonl, report, keep, overwrite)
    settings, failed, record = Recipe.load(recipe), False, jsonl
    with ExitStack() as scratch:
        spare = Path(scratch.enter_context(tempfile.TemporaryDirectory(prefix="grpedge-"))) if report else Path()
        if sources:
            feed, total = open_sources(sources, settings, watching=watch)
            inspector = Inspector(settings, backend)
            say(inspector.detector)
            if not settings.calibration:
                say("This recipe has no escape bound: `grpedge calibrate` gives it one.")
            with ExitStack() as stack:
                stopped = stack.enter_context(_on_stop_signal(feed.stop))
                if record := jsonl or (report and spare / "record.jsonl"):
                    inspector.record = stack.enter_context(Record(record))
                # The gallery reads files where they lie, but has no other way to a frame of a video or a camera.
                if folder := keep or (report and total is None and spare / "kept"):
                    names = inspector.detector.class_names
                    inspector.keeper = stack.enter_context(Keeper(folder, names, keep_mb, wait=not feed.live))
                _run(inspector, feed, total, to_stdout=jsonl is None)
            failed = _sum_up(inspector, feed) > 0
            if stopped.is_set() and not (feed.live or watch):
                failed = True
                say("error: stopped before the end, so the remaining parts have no verdict")
            if keep:
                say(f"The labels in {keep} are the model's own. Correct them, and `grpedge train` can learn from them.")
        if report and record:
            from grpedge.inspection.report import write_report

            write_report(record, report, settings.name or recipe.stem, settings.frames.bit_depth)
            say(f"Report: {report}")
    if failed:
        raise Exit(1)


def _protect(
    sources: list[str], recipe: Path, jsonl: Path | None, report: Path | None, keep: Path | None, overwrite: bool
) -> None:
    places = [Path(source).resolve() for source in sources]
    if report:
        if report.suffix.lower() not in (".html", ".htm") or report.resolve() in (
            recipe.resolve(),
            jsonl and jsonl.resolve(),
        ):
            raise UsageError(f"--report {report}: give the page a name of its own that ends in .html")
        refuse_existing(report, overwrite)
    if keep and any(keep.resolve().is_relative_to(place) or place.is_relative_to(keep.resolve()) for place in places):
        raise UsageError(f"--keep {keep} overlaps a source: keep the pictures somewhere else")


@contextmanager
def _on_stop_signal(stop: Callable[[], None]) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM asks for a clean end. A second one has its usual effect."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    stopped = threading.Event()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        stopped.set()
        stop()
        restore()

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stopped
    finally:
        restore()


def _run(inspector: Inspector, feed: Feed, total: int | None, to_stdout: bool) -> None:
    from grpedge.inspection import Code
    from grpedge.inspection.tiles import TILED_NOTE

    previous, tiled = None, False
    with progress() as bar:
        task = bar.add_task("Inspecting", total=total)
        for result in inspector.run(feed):
            if to_stdout or result.code is Code.NOT_RECORDED:
                sys.stdout.write(json.dumps(inspector.to_json(result)) + "\n")
                sys.stdout.flush()
            if result.code is Code.NOT_RECORDED:
                raise InputError(f"{result.reasons[0].text}. Stopped at part {result.part_id}, whose line is on stdout")
            # A camera's trouble repeats many times a second.
            if result.verdict == "error" and not (feed.live and previous is result.code):
                source = next((view.source for view in result.views if view.fault), "")
                where = f" ({source})" if source and source != result.part_id else ""
                say(f"error: part {result.part_id}{where}: {result.reason}")
            if result.verdict == "error":
                previous = result.code
            if not tiled and (tiled := any(view.tiles > 1 for view in result.views)):
                say(f"note: {TILED_NOTE}")
            for note in result.notes:
                say(f"note: {note}")
            bar.advance(task)


def _sum_up(inspector: Inspector, feed: Feed) -> int:
    counts = inspector.counts
    summary = f"{sum(counts.values())} parts: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    summary += f"; {feed.dropped} frames dropped" if feed.dropped else ""
    if inspector.keeper and inspector.keeper.skipped:
        summary += f"; {inspector.keeper.skipped} pictures could not be kept"
    say(summary + "".join(f"; {measure} is drifting" for measure in sorted(inspector.drifting)))
    return counts["error"]
