"""The results as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import mean
from typing import Any

_MEANS = {"mAP50": "map50", "mAP50-95": "map50_95", "P": "precision", "R": "recall", "F": "f_score", "FNR": "miss_rate"}


def study_table(runs: Mapping[str, Any]) -> str:
    """Percentages, as means over the seeds. The interval is the mean of the seeds' own, from resampling parts."""
    rows = defaultdict(list)
    for run in runs.values():
        for split, scores in run["scores"].items():
            rows[run["variant"] + (f", {split}" if len(run["scores"]) > 1 else "")].append(scores)
    return _markdown(
        ["", *_MEANS, "mAP50 of each seed", "95% interval"], [[name, *_cells(seeds)] for name, seeds in rows.items()]
    )


def _cells(seeds: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for key in _MEANS.values():
        values = [scores[key] for scores in seeds if scores[key] is not None]
        yield f"{100 * mean(values):.1f}" if values else "-"
    yield ", ".join(f"{100 * scores['map50']:.1f}" for scores in seeds)
    yield " to ".join(f"{100 * mean(bounds):.0f}" for bounds in zip(*(s["map50_interval"] for s in seeds), strict=True))


def cost_table(costs: Mapping[str, Any]) -> str:
    rows = [[name, *map(str, row.values())] for name, row in costs["rows"].items()]
    return _markdown(["", "MB in float32", "GFLOPs", f"ms ({costs['precision']})"], rows)


def _markdown(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))
