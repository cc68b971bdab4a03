"""Charts of a training and of a validation. They need no display, and class names stay plain text."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from grpedge.files import staged
from grpedge.metrics.confusion import confusion
from grpedge.metrics.evaluation import Evaluation, curve
from grpedge.metrics.gallery import DETECTED_RGB, LABELLED_RGB, Case, close_up
from grpedge.metrics.matching import Matches

_MOST_CLASSES = 20  # in one chart: the commonest
_COLUMNS = 4
# Matplotlib's own font has no Chinese, Japanese or Korean. These are used for them, where installed.
_WIDE_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Microsoft YaHei", "Arial Unicode MS")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    fonts = ["DejaVu Sans", *sorted(set(_WIDE_FONTS).intersection(fontManager.get_font_names()))]
    with matplotlib.rc_context({**_STYLE, "font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with staged(path, durable=False) as stage:
            figure.savefig(stage)


def _charted(evaluation: Evaluation) -> list[int]:
    counts = [(scores.boxes, scores.detections) for scores in evaluation.classes.values()]
    commonest = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)[:_MOST_CLASSES]
    return sorted(at for at in commonest if any(counts[at]))


def _label(evaluation: Evaluation, class_id: int) -> str:
    """The name, with the class's number if the fonts may have no letters for it."""
    name = evaluation.matches.class_names[class_id][:32]
    return name if max(map(ord, name)) < 0x530 else f"{class_id}: {name}"


def plot_losses(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """`history` has a row for each epoch: `epoch`, values with `loss` in their name, `map50` and `map50_95`."""
    keys = list(dict.fromkeys(key for row in history for key in row))
    panels = {key.replace("_", " "): {key: key} for key in keys if "loss" in key}
    if scores := {key: label for key, label in (("map50", "mAP50"), ("map50_95", "mAP50-95")) if key in keys}:
        panels["held-out pictures"] = scores
    with _figure(path, 3.2 * max(1, len(panels)), 3.2) as figure:
        for index, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index, title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            for key, label in lines.items():
                points = [(row["epoch"], row[key]) for row in history if row.get(key) is not None]
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "", label=label)
            if lines is scores:
                axes.set_ylim(0, 1)
                axes.legend()


def plot_precision_recall(evaluation: Evaluation, path: Path) -> None:
    """Each class's curve, and beside it what the confidence threshold does to all classes together."""
    matches = evaluation.matches
    with _figure(path, 12, 4.6) as figure:
        left, right = figure.subplots(1, 2)
        lines: list[Line2D] = []
        labels = []
        for class_id in _charted(evaluation):
            scores = evaluation.classes[matches.class_names[class_id]]
            if scores.map50.value is not None:
                _, precision, recall = curve(matches, class_id)
                envelope = np.maximum.accumulate(np.r_[precision, 0][::-1])[::-1]
                steps = np.r_[0, recall, recall.max(initial=0)], np.r_[envelope[0], envelope]
                lines += left.step(*steps, where="pre", linestyle="-" if len(lines) < 10 else "--")
                labels.append(f"{_label(evaluation, class_id)}  {100 * scores.map50.value:.1f}")
        left.legend(lines, labels, title="AP50", loc="upper left", bbox_to_anchor=(1, 1), alignment="left")
        left.set(title="Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision")
        score, precision, recall = curve(matches)
        right.plot(score, precision, label="precision")
        right.plot(score, recall, label="recall")
        right.plot(score, 2 * precision * recall / (precision + recall), label="F-score", color="black")
        right.axvline(matches.conf, color="grey", linestyle=":", label=f"--conf {matches.conf:g}")
        right.set(title="All classes, by threshold", xlabel="confidence threshold")
        right.legend(loc="upper left", bbox_to_anchor=(1, 1))
        for axes in (left, right):
            axes.set(xlim=(0, 1), ylim=(0, 1.02))


def plot_confusion(evaluation: Evaluation, path: Path) -> None:
    table, shown = confusion(evaluation.matches), _charted(evaluation)
    names, end = [_label(evaluation, at) for at in shown], len(table) - 1
    rows = [*zip(shown, names, strict=True), (end - 1, "elsewhere on\ndefective parts"), (end, "good parts")]
    others = [(end - 1, "another class")] if table[:, end - 1].any() else []
    columns = [*zip(shown, names, strict=True), *others, (end, "nothing")]
    cells = table[np.ix_([at for at, _ in rows], [at for at, _ in columns])]
    shares = cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)
    # Right answers are blue and wrong ones red.
    right = np.eye(len(rows), len(columns), dtype=np.bool_) & (np.arange(len(rows)) < len(shown))[:, None]
    right[-1, -1] = True
    with _figure(path, 3.4 + 0.6 * len(columns), 2.2 + 0.5 * len(rows)) as figure:
        axes = figure.add_subplot(xlabel="detected", ylabel="labelled")
        axes.set_title(f"Confidence above {evaluation.matches.conf:g}, IoU 0.5")
        axes.imshow(np.where(right, shares, -shares), cmap="RdBu", vmin=-1.25, vmax=1.25, aspect="auto")
        axes.set_xticks(range(len(columns)), [name for _, name in columns], rotation=35, ha="right")
        axes.set_yticks(range(len(rows)), [name for _, name in rows])
        axes.grid(False)
        axes.axhline(len(shown) - 0.5, color="grey", linewidth=0.8)
        for row, column in zip(*np.nonzero(cells), strict=True):
            text = f"{cells[row, column]}" + ("\nparts" if (row, column) == (len(rows) - 1, len(columns) - 1) else "")
            axes.text(column, row, text, ha="center", va="center", color="white" if shares[row, column] > 0.7 else "k")


def plot_cases(matches: Matches, cases: Sequence[Case], title: str, path: Path, bit_depth: int | None = None) -> None:
    """A sheet of close-ups. The thick box is the case itself."""
    rows = max(1, -(-len(cases) // _COLUMNS))
    with _figure(path, 3 * _COLUMNS, 0.5 + 3.35 * rows) as figure:
        figure.suptitle(title if cases else f"{title}: none", x=0.01, ha="left")
        keys = [Line2D([], [], color=tuple(np.divide(colour, 255))) for colour in (LABELLED_RGB, DETECTED_RGB)]
        figure.legend(keys, ("labelled", "detected"), loc="upper right", ncols=2, borderaxespad=0)
        for index, case in enumerate(cases, 1):
            name = matches.samples[case.picture].path.name.encode(errors="replace").decode()
            lines = [text if len(text) <= 42 else f"{text[:26]}...{text[-13:]}" for text in (case.caption, name)]
            axes = figure.add_subplot(rows, _COLUMNS, index)
            axes.imshow(close_up(matches, case, bit_depth))
            axes.set_title("\n".join(lines), fontsize=9, loc="left")
            axes.axis("off")
