"""`grpedge compress`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from grpedge.cli.console import next_step, print_json, print_table, say
from grpedge.cli.dataset_options import DatasetArgument, open_dataset, part_rule
from grpedge.cli.options import BitDepthOption, JsonOption, OverwriteOption
from grpedge.errors import UsageError
from grpedge.files import refuse_existing

if TYPE_CHECKING:
    from grpedge.training.compress import Compression

_COLUMNS = {"name": "model", "precision": "precision", "size": "size", "parameters": "parameters", "gflops": "GFLOPs"}
_COLUMNS |= {"map50": "mAP50", "map50_95": "mAP50-95", "ms": "ms"}


def command(
    dataset: DatasetArgument,
    model: Annotated[str, Option("--model", "-m", help="A .grp file, or a bundled name such as steel.")],
    budget_ms: Annotated[
        float | None, Option(help="The median time a picture may take here. Without it, only INT8 is tried.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default, MODEL-compressed.grp.", dir_okay=False)
    ] = None,
    max_loss: Annotated[float, Option(help="The points of mAP50 that INT8 may cost.")] = 1.0,
    size: Annotated[str | None, Option(help="Use this input size instead of searching for one.")] = None,
    epochs: Annotated[int | None, Option(help="How long to train the pruned network.")] = None,
    seed: int = 0,
    backend: Annotated[str, Option(help="Where the budget is to be met: cpu, or triton on a GPU.")] = "cpu",
    plot: Annotated[Path | None, Option(help="Draw accuracy against latency into this .png.", dir_okay=False)] = None,
    bit_depth: BitDepthOption = None,
    as_json: JsonOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Make a model faster: quantize it and, to meet a latency budget, prune it and distil from the original."""
    from grpedge.bench.plot import check_plot_path, plot_trade_off
    from grpedge.geometry import Canvas, is_whole_canvas
    from grpedge.graph.model import BUNDLED, load_model, locate, save_model
    from grpedge.training.compress import Compressor, Goal
    from grpedge.training.compress_int8 import Yardstick
    from grpedge.training.compress_search import with_longer_side

    source, original = locate(model), load_model(model)
    canvas = None if size is None else Canvas.parse(size)
    if canvas and not is_whole_canvas(size):
        canvas = with_longer_side(original.card.size, canvas.height)
    goal = Goal(budget_ms, max_loss, canvas, epochs, seed)
    if backend not in ("cpu", "triton"):
        raise UsageError(f"back end {backend!r}: a budget is met on cpu or triton")
    output = output or (Path() if source.parent == BUNDLED else source.parent) / f"{source.stem}-compressed.grp"
    if output.suffix.lower() != ".grp":
        raise UsageError(f"{output}: a model file's name ends in .grp")
    check_plot_path(plot)
    for path in filter(None, (output, plot)):
        refuse_existing(path, overwrite)
    labelled = open_dataset(dataset, part_rule(None, None, None, None, original.card), original.card)
    yardstick = Yardstick(labelled, original.card, bit_depth, backend)
    result = Compressor(original, yardstick, goal, say, _watching).run()
    save_model(result.chosen.model, output, half=any(v.itemsize == 2 for v in result.chosen.model.state.values()))

    met = budget_ms is None or result.chosen.ms <= budget_ms
    rows = [each.to_json() | {"chosen": each is result.chosen} for each in result.tried]
    if plot:
        plot_trade_off(rows, budget_ms, plot)
    if as_json:
        print_json(
            {"output": str(output), "budget_ms": budget_ms, "met": met, "candidates": rows, "notes": result.notes}
        )
    else:
        cells = [[*(row[key] for key in _COLUMNS), "written" if row["chosen"] else ""] for row in rows]
        print_table(
            [*_COLUMNS.values(), ""], cells, f"On the {labelled.held_out} split, timed on the {backend} back end"
        )
    _conclude(result, output)
    if not met:
        say(f"error: it takes {result.chosen.ms:.2f} ms, over the budget of {budget_ms:g} ms")
        raise Exit(1)
    next_step("calibrate", dataset, "--model", output)


def _watching() -> AbstractContextManager[Any]:
    from grpedge.cli.train_progress import showing_progress

    return showing_progress()


def _conclude(result: "Compression", output: Path) -> None:
    for note in result.notes:
        say(f"warning: {note}")
    original, chosen = result.tried[0], result.chosen
    change = f"mAP50 {chosen.map50:.1f} against {original.map50:.1f}"
    say(f"Wrote {output}: {chosen.precision}, {original.ms / chosen.ms:.1f} times the original's speed, {change}")
