"""A benchmark's report as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpedge.cli.console import print_table, say

_LAUNCHES_SHOWN = 5
_MARKS = ("p50_ms", "p99_ms", "worst_ms")


def print_report(report: Mapping[str, Any], kernel: str | None = None) -> None:
    """`kernel` picks the launches to list. Without it, the slowest few are."""
    machine, found = report["machine"], report["detections_per_picture"]
    facts = {
        "model": f"{report['model']} at {report['canvas']}, {report['backend']} back end, {report['precision']}",
        "hardware": f"{report['hardware']}; {machine.get('board', machine['system'])}, {machine['cores']} cores",
        "pictures": f"{report['pictures']} of {report['frame']}, {found:.1f} detections each",
        "checked": report["checked"],
    }
    for name in ("cold_start", "under_load"):
        if report.get(name):
            facts[name.replace("_", " ")] = ", ".join(f"{key} {value}" for key, value in report[name].items())
    print_table(["benchmark", ""], facts.items())

    lines = [("grpedge", report["latency"])]
    for key, name in (("paced", "grpedge"), ("verdict", "grpedge, to a verdict")):
        if row := report.get(key):
            lines.append((name + (f", paced at {row['rate_hz']:g} Hz" if "rate_hz" in row else ""), row))
    lines += [(row["name"], row) for row in report["peers"] if "not_run" not in row]
    print()
    print_table(
        ["one frame", "p50 ms", "p99 ms", "worst ms", "calls", "our speed-up"],
        [
            [
                name,
                *(f"{row[mark]:.3f}" for mark in _MARKS),
                row["calls"],
                f"{row['our_speedup']:.2f}x" if "our_speedup" in row else "",
            ]
            for name, row in lines
        ],
    )
    if not_run := [(row["name"], row["not_run"]) for row in report["peers"] if "not_run" in row]:
        print()
        print_table(["not run", "because"], not_run)
    rates = [
        (name, row["batch"], f"{rate:.1f}")
        for row in report["throughput"]
        for name, rate in {"grpedge": row["pictures_per_s"], **row["peers"]}.items()
    ]
    print()
    print_table(["throughput", "batch", "pictures/s"], rates)
    if "stages" in report:
        _print_breakdown(report, kernel)


def _print_breakdown(report: Mapping[str, Any], kernel: str | None) -> None:
    roofline, launches = report["roofline"], report["launches"]
    peaks = f"{roofline['flops_per_s'] / 1e9:,.0f} GFLOP/s and {roofline['bytes_per_s'] / 1e9:,.0f} GB/s"
    print(f"\nRoofline: {peaks}, {roofline['source']}")
    _print_times("stage", report["stages"])
    if kernel is None:
        _print_times("slowest launches", sorted(launches, key=lambda row: -row["ms"])[:_LAUNCHES_SHOWN])
    elif chosen := [row for row in launches if kernel in ("all", row["kernel"]) or kernel in row["name"]]:
        _print_times("launch", chosen)
    else:
        say(f"warning: no launch is of kernel {kernel}; there are {', '.join(sorted({r['kernel'] for r in launches}))}")


def _print_times(heading: str, rows: Sequence[Mapping[str, Any]]) -> None:
    def cells(row: Mapping[str, Any]) -> list[str]:
        if not row["roofline_ms"] or not row["ms"]:
            return [row["name"], f"{row['ms']:.3f}", "", ""]
        return [row["name"], f"{row['ms']:.3f}", f"{row['roofline_ms']:.3f}", f"{row['roofline_ms'] / row['ms']:.0%}"]

    if rows:
        print()
        print_table([heading, "ms", "roofline ms", "of the roofline"], map(cells, rows))
