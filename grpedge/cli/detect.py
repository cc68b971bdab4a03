"""`grpedge detect`."""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal, TextIO

from typer import Argument, Exit, Option

from grpedge.cli.console import progress, say
from grpedge.cli.options import (
    BackendOption,
    BitDepthOption,
    ConfOption,
    IouOption,
    ModelOption,
    OverwriteOption,
    PrecisionOption,
    SizeOption,
)
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.files import refuse_existing, staged

_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")


def command(
    sources: Annotated[list[str], Argument(help="Picture files, folders or wildcards.")],
    model: ModelOption,
    backend: BackendOption = "auto",
    conf: ConfOption = 0.25,
    iou: IouOption = 0.45,
    size: SizeOption = None,
    pad: Annotated[
        Literal["rect", "square"] | None,
        Option(help="Pad to a multiple of 32 (the default), or to the whole size (the default with --size HxW)."),
    ] = None,
    max_detections: Annotated[int, Option(help="Keep at most this many detections a picture.")] = 300,
    precision: PrecisionOption = "auto",
    bit_depth: BitDepthOption = None,
    jsonl: Annotated[
        Path | None, Option(help="Write the lines to this file instead of stdout.", dir_okay=False)
    ] = None,
    save: Annotated[Path | None, Option(help="Write annotated pictures into this folder.", file_okay=False)] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Find the defects in pictures, and print one JSON line for each."""
    from grpedge.detector import Detector
    from grpedge.drawing import draw
    from grpedge.pictures import find_pictures, write_picture

    paths = find_pictures(sources)
    jsonl = None if jsonl == Path("-") else jsonl
    if save:
        _refuse_earlier_output(sources, paths, save)
    targets = _annotated_paths(paths, save) if save else {}
    _protect(paths, [*targets.values(), *([jsonl] if jsonl else [])], overwrite)
    detector = Detector(
        model,
        backend,
        conf=conf,
        iou=iou,
        max_detections=max_detections,
        size=size,
        pad=pad,
        precision=precision,
        bit_depth=bit_depth,
    )
    say(detector)
    if "synthetic" in detector.card.origin.lower():
        say(detector.card.origin)
    failed = detections = 0
    start = time.perf_counter()
    with ExitStack() as stack:
        bar = stack.enter_context(progress())
        task = bar.add_task("Detecting", total=len(paths))
        lines: TextIO = sys.stdout
        if jsonl:
            lines = stack.enter_context(stack.enter_context(staged(jsonl)).open("w", encoding="utf-8"))
        for path, examined in zip(paths, detector.examine(paths), strict=True):
            found = examined.result
            if isinstance(found, GrpEdgeError):
                failed += 1
                say(f"error: {found}")
                print(json.dumps({"source": str(path), "error": str(found)}), file=lines)
            else:
                detections += len(found)
                print(json.dumps({"source": str(path), **found.to_json()}), file=lines)
                if save and examined.frame:
                    write_picture(targets[path], draw(examined.frame, found))
            bar.advance(task)
    summary = f"{detections} detections in {len(paths) - failed} pictures, {time.perf_counter() - start:.2f} s"
    say(summary + (f"; annotated in {save}" if save else "") + (f"; {failed} could not be examined" if failed else ""))
    if failed:
        raise Exit(1)


def _annotated_paths(paths: list[Path], folder: Path) -> dict[Path, Path]:
    """Each picture keeps its name. Where two share one, all keep the folders that tell them apart."""
    places = {path: Path(os.path.abspath(path)) for path in paths if path.is_file()}  # noqa: PTH100  (keeps links' names)
    distinct = set(places.values())
    flat = len({place.name.casefold() for place in distinct}) == len(distinct)
    root = None if flat else Path(os.path.commonpath([place.parent for place in distinct]))
    targets: dict[Path, Path] = {}
    taken = {folder / place.relative_to(root or place.parent) for place in distinct}
    for path, place in places.items():
        target = folder / place.relative_to(root or place.parent)
        while target.suffix.lower() not in _KEPT_SUFFIXES or (target.name != place.name and target in taken):
            target = target.with_name(f"{target.name}.png")
        targets[path] = target
    return targets


def _refuse_earlier_output(sources: list[str], paths: list[Path], folder: Path) -> None:
    """A second run into a folder within a source would examine the first one's drawings."""
    place = folder.resolve()
    within = place.is_dir() and any(Path(source).resolve() in place.parents for source in sources)
    if within and (example := next((path for path in paths if place in path.resolve().parents), None)):
        raise UsageError(f"--save {folder} lies in a source, so {example} would be examined too: save outside it")


def _protect(inputs: list[Path], outputs: list[Path], overwrite: bool) -> None:
    existing = [output for output in outputs if output.is_file()]
    pictures = {path.resolve() for path in inputs} if existing else set()
    for output in existing:
        if output.resolve() in pictures:
            raise UsageError(f"{output} is one of the input pictures: write the results to another folder")
        refuse_existing(output, overwrite)
