"""Measurements as pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grpedge.errors import UsageError
from grpedge.files import staged

_OURS, _OTHERS = "#1f6fb2", "#b8bec6"
_LAUNCHES_SHOWN = 12


def check_plot_path(path: Path | None) -> None:
    """Call before the slow work that the plot is to show."""
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"{path}: a plot's name ends in .png, .svg or .pdf")


def plot_trade_off(candidates: Sequence[Mapping[str, Any]], budget_ms: float | None, path: Path) -> None:
    """The accuracy of each of compression's candidates against its latency."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for row in candidates:
        axes.scatter(row["ms"], row["map50"], 60, _OURS if row["chosen"] else _OTHERS)
        label = f"{row['name']}, {row['precision']}, {row['size']}"
        axes.annotate(label, (row["ms"], row["map50"]), (6, 6), textcoords="offset points", fontsize=8)
    if budget_ms:
        axes.axvline(budget_ms, color=_OTHERS, linestyle="--")
    axes.margins(0.2)
    axes.set(xlabel="ms a picture", ylabel="mAP50", xlim=(0, None))
    with staged(path) as stage:
        figure.savefig(stage, dpi=110)


def plot_report(report: Mapping[str, Any], path: Path) -> None:
    """Latency beside the peers, throughput by batch, and the slowest launches beside their rooflines."""
    from matplotlib.figure import Figure

    launches = sorted(report.get("launches", ()), key=lambda row: row["ms"])[-_LAUNCHES_SHOWN:]
    figure = Figure(figsize=(16 if launches else 11, 4.5), layout="constrained")
    title = (
        f"{report['model']} at {report['canvas']}, {report['backend']}, {report['precision']}, on {report['hardware']}"
    )
    figure.suptitle(title, parse_math=False)
    latency, throughput, *layers = figure.subplots(1, 3 if launches else 2)

    rows = [*reversed([row for row in report["peers"] if "p50_ms" in row]), {"name": "grpedge", **report["latency"]}]
    tails = [[0] * len(rows), [row["p99_ms"] - row["p50_ms"] for row in rows]]
    colours = [*[_OTHERS] * (len(rows) - 1), _OURS]
    latency.barh([row["name"] for row in rows], [row["p50_ms"] for row in rows], xerr=tails, color=colours)
    latency.set_xlabel("ms a frame: p50, and a line to p99")

    batches = report["throughput"]
    throughput.bar([str(row["batch"]) for row in batches], [row["pictures_per_s"] for row in batches], color=_OURS)
    throughput.set(xlabel="batch", ylabel="pictures a second")

    for axes in layers:
        axes.barh(range(len(launches)), [row["ms"] for row in launches], color=_OURS, label="measured")
        axes.barh(range(len(launches)), [row["roofline_ms"] for row in launches], 0.4, color=_OTHERS, label="roofline")
        axes.set_yticks(range(len(launches)), [row["name"] for row in launches], parse_math=False)
        axes.set_xlabel("ms, the slowest launches")
        axes.legend(loc="lower right")
    with staged(path) as stage:
        figure.savefig(stage, dpi=110)
