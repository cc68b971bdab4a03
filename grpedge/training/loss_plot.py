"""The picture of a run: each loss, and the validation scores, by epoch."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from grpedge.files import staged
from grpedge.training.run_folder import Epoch

_LOSSES = {"box_loss": "Box loss (CIoU)", "object_loss": "Objectness loss", "class_loss": "Class loss"}
_SCORES = {"map50": "mAP50", "map50_95": "mAP50-95"}


def plot_history(history: Sequence[Epoch], path: Path) -> None:
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    *loss_axes, score_axes = figure.subplots(1, len(_LOSSES) + 1, sharex=True)
    for axes, (name, title) in zip(loss_axes, _LOSSES.items(), strict=True):
        axes.plot([epoch.epoch for epoch in history], [getattr(epoch, name) for epoch in history], ".-", markersize=3)
        axes.set_title(title)
    validated = [epoch for epoch in history if epoch.map50 is not None]
    for name, label in _SCORES.items():
        score_axes.plot(
            [epoch.epoch for epoch in validated], [100 * getattr(epoch, name) for epoch in validated], ".-", label=label
        )
    score_axes.set(title="Validation", ylim=(0, 100))
    score_axes.legend(frameon=False)
    for axes in figure.axes:
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    with staged(path, durable=False) as stage:
        figure.savefig(stage, dpi=110)
