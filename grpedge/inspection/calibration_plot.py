"""A calibration's trade between escapes and false rejects, as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from grpedge.files import staged
from grpedge.inspection.bound import LOWEST_SCORE, caught, rejected, upper_bound
from grpedge.inspection.calibration import Calibration

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#666666"


def plot_calibration(calibration: Calibration, path: Path) -> None:
    """Both rates against the review score and, where there are good parts, against each other."""
    bad, good, choice, shown = calibration.bad, calibration.good, calibration.choice, calibration.recipe.calibration
    assert shown
    chosen = choice.reviews.max()
    levels = np.unique([*np.geomspace(LOWEST_SCORE, 1, 150), *np.linspace(0.1, 1, 150), chosen])
    counts = [int((~caught(bad, level * choice.weights)).sum()) for level in levels]
    bounds = {count: upper_bound(len(bad), shown.confidence, count) for count in set(counts)}
    escapes = np.array(counts) / len(bad)

    figure = Figure(figsize=(11 if len(good) else 6.5, 4.6), layout="constrained")
    title = f"{shown.escaped} of {shown.bad_parts} bad parts pass"
    title += f", {shown.false_rejects} of {shown.good_parts} good parts are rejected" if len(good) else ""
    figure.suptitle(
        f"{title}\nEscape rate at most {shown.escape_bound:.1%}, with {shown.confidence * 100:g}% confidence"
    )
    scores, *trade = figure.subplots(1, 2 if len(good) else 1, squeeze=False)[0]
    limit = f"accepted: {shown.max_escape * 100:g}% escapes"
    scores.plot(levels, escapes, color=_BLUE, label="bad parts that pass")
    scores.fill_between(
        levels, escapes, [bounds[n] for n in counts], color=_BLUE, alpha=0.15, lw=0, label="upper bound"
    )
    scores.axhline(shown.max_escape, color=_GREY, linestyle="--", linewidth=1, label=limit)
    scores.axvline(chosen, color="black", linewidth=1, label=f"chosen: {chosen:g}")
    shared = choice.weights.min() == 1
    scores.set(
        xscale="log",
        xlim=(max(LOWEST_SCORE, chosen / 10), 1),
        xlabel="review score" + ("" if shared else " (the highest class's)"),
    )
    scores.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    scores.xaxis.set_major_formatter("{x:g}")
    scores.xaxis.set_minor_formatter(NullFormatter())
    for axes in trade:
        false_rejects = [rejected(good, level * choice.weights).mean() for level in levels]
        scores.plot(levels, false_rejects, color=_ORANGE, label="good parts rejected")
        axes.plot(escapes, false_rejects, color=_BLUE)
        axes.plot(shown.escaped / len(bad), shown.false_rejects / len(good), "o", color="black", clip_on=False)
        axes.axvline(shown.max_escape, color=_GREY, linestyle="--", linewidth=1, label=limit)
        axes.set(xlabel="bad parts that pass", ylabel="good parts rejected", xlim=(-0.01, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (scores, *trade):
        axes.set_ylim(-0.01, 1.01)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.legend(
        *scores.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=5 if trade else 4,
        frameon=False,
        fontsize="small",
    )
    with staged(path) as stage:
        figure.savefig(stage, dpi=120)
