"""One self-contained HTML page about a record. It has no scripts, and its size does not grow with the record."""

from __future__ import annotations

import base64
import os
import time
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from grpedge.errors import GrpEdgeError
from grpedge.files import write_whole
from grpedge.inspection.results import VERDICTS
from grpedge.inspection.summary import GRID, Summary, moment, summarize
from grpedge.pictures import is_picture, read_picture

_THUMBNAIL_SIDE = 280
_MOST_BARS = 12
_MOST_VIEWS = 8
_MOST_BOXES = 30
_MOST_STEPS = 96
_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


def write_report(
    record: str | os.PathLike[str], path: str | os.PathLike[str], title: str = "", bit_depth: int | None = None
) -> None:
    """The gallery shows the kept pictures, or else the source files, where they still exist."""
    summary = summarize(record)
    counts = np.bincount(np.array(summary.verdicts, np.int64), minlength=len(VERDICTS))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"n": "{:,}".format, "percent": "{:.1%}".format}
    page = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        title=title,
        total=len(summary.times),
        counts=dict(zip(VERDICTS, counts.tolist(), strict=True)),
        timeline=_timeline(summary) if summary.times else None,
        latency=_latency(summary) if summary.times else None,
        defects=_pareto(summary.defects),
        errors=_pareto(summary.errors),
        maps=list(_maps(summary)),
        grid=GRID,
        setups=summary.setups.most_common(10),
        notes=[(_clock(when), note) for when, note in reversed(summary.notes)],
        gallery={verdict: _gallery(summary, verdict, bit_depth) for verdict in summary.rejected},
    )
    # A file name that is not valid text has lone surrogates.
    write_whole(Path(path), page.encode("utf-8", "backslashreplace"))


def _clock(seconds: float, style: str = "%d %b %H:%M:%S") -> str:
    return time.strftime(style, time.localtime(seconds))


def _timeline(summary: Summary) -> dict[str, Any]:
    """Each step's share of every verdict. The axis goes only as low as the worst step needs."""
    times = np.array(summary.times)
    first, last = times.min(), times.max()
    # Steps with only a few parts would show chance, not yield.
    shortest = (last - first) / min(_MOST_STEPS, max(8, len(times) // 10))
    step = next((each for each in _STEPS_S if each >= shortest), 86400 * np.ceil(shortest / 86400))
    start = first // step * step
    places = np.maximum((times - start) // step, 0).astype(np.int64)
    counts = np.zeros((places.max() + 1, len(VERDICTS)), np.int64)
    np.add.at(counts, (places, np.array(summary.verdicts)), 1)
    totals = counts.sum(axis=1)
    lowest = (counts[totals > 0, 0] / totals[totals > 0]).min()
    floor = next(each for each in (0.98, 0.96, 0.92, 0.8, 0.6, 0) if each <= lowest)
    style = "%H:%M:%S" if step < 60 else "%H:%M" if last - first < 86400 else "%d %b %H:%M"

    steps = [
        {
            "place": place,
            "clock": _clock(start + place * step, style),
            "total": sum(row),
            "counts": dict(zip(VERDICTS, row, strict=True)),
        }
        for place, row in enumerate(counts.tolist())
    ]
    span = f"{_clock(first, '%Y-%m-%d %H:%M:%S')} to {_clock(last, '%Y-%m-%d %H:%M:%S %Z')}"
    each = f"{step:g} s" if step < 60 else f"{step / 60:g} min" if step < 3600 else f"{step / 3600:g} h"
    return {"steps": steps, "floor": floor, "span": span, "each": each}


def _latency(summary: Summary) -> dict[str, Any]:
    values = np.array(summary.latencies_ms)
    median, p99, end = np.percentile(values, [50, 99, 99.5])
    end = max(float(f"{1.25 * end:.2g}"), 0.1)
    bars = np.histogram(np.minimum(values, end), 40, (0, end))[0]
    return {"median": median, "p99": p99, "worst": values.max(), "end": end, "bars": bars.tolist()}


def _pareto(counts: Counter[str]) -> list[dict[str, Any]]:
    rows = counts.most_common()
    if len(rows) > _MOST_BARS:
        rest = rows[_MOST_BARS - 1 :]
        rows[_MOST_BARS - 1 :] = [(f"{len(rest)} others", sum(count for _, count in rest))]
    running = np.cumsum([count for _, count in rows])
    return [
        {"name": name, "count": count, "cumulative": so_far / running[-1]}
        for (name, count), so_far in zip(rows, running, strict=True)
    ]


def _maps(summary: Summary) -> Iterator[dict[str, Any]]:
    for number, cells in sorted(summary.places.items())[:_MOST_VIEWS]:
        if cells:
            width, height = summary.shapes[number]
            aspect = min(max(width / height, 0.5), 4)
            yield {"view": number, "aspect": aspect, "cells": sorted(cells.items()), "most": max(cells.values())}


def _gallery(summary: Summary, verdict: str, bit_depth: int | None) -> list[dict[str, Any]]:
    """The latest parts of a verdict. Boxes and labels are drawn by the page, so that any name shows as it is."""
    cards = []
    for line in reversed(summary.rejected[verdict]):
        kept = [(place, 16) for place in line.get("kept", {}).values()][:1]
        pictures = (_thumbnail(Path(place), depth) for place, depth in [*kept, (line["source"], bit_depth)])
        card = {"picture": next(filter(None, pictures), None), "clock": _clock(moment(line))}
        cards.append(line | card | {"detections": line.get("detections", [])[:_MOST_BOXES]})
    return cards


def _thumbnail(path: Path, bit_depth: int | None) -> dict[str, Any] | None:
    try:
        if not (is_picture(path) and path.is_file()):
            return None
        frame = read_picture(path, bit_depth)
    except (GrpEdgeError, OSError):
        return None
    shrink = min(1, _THUMBNAIL_SIDE / max(frame.height, frame.width))
    size = max(1, round(frame.width * shrink)), max(1, round(frame.height * shrink))
    small = cv2.resize(frame.to_8_bits(), size, interpolation=cv2.INTER_AREA)
    encoded = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return {"data": base64.b64encode(encoded.tobytes()).decode(), "width": frame.width, "height": frame.height}
