"""`grpedge train`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from grpedge.cli.console import next_step, print_json, say
from grpedge.cli.dataset_options import (
    PartColumnOption,
    PartCsvOption,
    PartGapOption,
    PartPatternOption,
    ResplitOption,
    open_dataset,
    part_rule,
)
from grpedge.cli.options import BitDepthOption, JsonOption, OverwriteOption
from grpedge.errors import InputError, UsageError, require

if TYPE_CHECKING:
    from grpedge.training.fit import Outcome
    from grpedge.training.job import Job, Training
    from grpedge.training.run_folder import RunFolder

_START_HELP = "A model file or bundled name to fine-tune, or none. Default: steel, with the default preset."
_SIZE_HELP = "The longer side (640) or the canvas (480x640). Default: from the pictures and their smallest defects."


def command(
    dataset: Annotated[
        Path | None,
        Argument(metavar="DATASET", help="A folder of labelled pictures, or its data.yaml, COCO or CVAT file."),
    ] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="The run's folder. Default: a new one under runs/.")] = None,
    resume: Annotated[Path | None, Option(help="Continue the run in this folder, with its own settings.")] = None,
    preset: Annotated[str, Option(help="default, bearing-paper or wheel-paper.")] = "default",
    arch: Annotated[
        str | None, Option(help="grp-n, -s, -m, -l or yolov5n, s, m, l, with any of +g, +r, +p, +p2.")
    ] = None,
    start: Annotated[str | None, Option("--from", help=_START_HELP)] = None,
    teacher: Annotated[str | None, Option(help="A larger model of the same classes to learn from too.")] = None,
    size: Annotated[str | None, Option(help=_SIZE_HELP)] = None,
    tile: Annotated[
        bool, Option("--tile", help="Cut large frames into tiles of --size (640), and keep their detail.")
    ] = False,
    gamma: Annotated[str | None, Option(help="auto, off, or a fixed exponent.")] = None,
    epochs: Annotated[int | None, Option(help="Default: 30 to 300, more for a smaller set.")] = None,
    batch: Annotated[int | None, Option(help="Pictures a step, over all processes.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak. Default: the preset's.")] = None,
    patience: Annotated[int | None, Option(help="Stop after this many epochs without a gain. 0 never stops.")] = None,
    seed: Annotated[int, Option(help="For the first weights and the augmentation; the split does not change.")] = 0,
    credit: Annotated[str | None, Option(help="A sentence about the data, kept in the model file.")] = None,
    device: Annotated[str, Option(help="auto, cpu or a GPU's index.")] = "auto",
    precision: Annotated[str, Option(help="auto, bf16, fp16 or fp32. Used or refused.")] = "auto",
    bit_depth: BitDepthOption = None,
    part_pattern: PartPatternOption = None,
    part_gap: PartGapOption = None,
    part_csv: PartCsvOption = None,
    part_column: PartColumnOption = None,
    resplit: ResplitOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a model on labelled pictures. For several GPUs: torchrun --nproc-per-node N -m grpedge train ..."""
    require("train", "training")
    from grpedge.cli.train_progress import showing_progress
    from grpedge.data import load_dataset
    from grpedge.training.job import Job, prepare
    from grpedge.training.machine import Machine
    from grpedge.training.run_folder import RunFolder

    rule = part_rule(part_pattern, part_gap, part_csv, part_column)
    job = Job(
        preset=preset,
        architecture=arch,
        start=start,
        teacher=teacher,
        size=size,
        tile=tile,
        gamma=gamma,
        epochs=epochs,
        batch=batch,
        learning_rate=learning_rate,
        patience=patience,
        seed=seed,
        bit_depth=bit_depth,
        parts=None if rule is None else rule.to_json(),
        resplit=resplit,
        credit=credit,
    )
    if resume is not None:
        if job != Job() or out is not None or overwrite:
            raise UsageError("--resume keeps the run's own settings: only DATASET, --device and --precision go with it")
        stored, job = _stored_run(RunFolder(resume))
        dataset = dataset or stored
    if dataset is None:
        raise UsageError("name the DATASET to train on, or a run to continue with --resume FOLDER")
    if out is not None and (out.suffix.lower() == ".grp" or out.is_file()):
        raise UsageError(f"--out {out}: name a folder for the run; the model will be model.grp inside it")
    machine = Machine.choose(device, precision)
    with machine.joined():
        if out is not None and not overwrite:
            machine.from_leader(RunFolder(out).refuse_used)
        if machine.leads:
            training = prepare(open_dataset(dataset, job.part_rule(), resplit=job.resplit), job)
        else:
            training = prepare(load_dataset(dataset, parts=job.part_rule(), resplit=job.resplit), job)
        folder = RunFolder(resume) if resume else machine.from_leader(partial(_new_run, dataset, training, out))
        if not machine.leads:
            training.run(folder, machine)
            return
        for note in training.notes:
            say(note)
        say(f"To continue after an interruption: grpedge train --resume {shlex.quote(str(folder.path))}")
        with showing_progress() as watcher:
            outcome = training.run(folder, machine, watcher)
    _conclude(outcome, folder, as_json)
    next_step("val", dataset, "--model", folder.model, *(("--bit-depth", job.bit_depth) if job.bit_depth else ()))


def _new_run(dataset: Path, training: Training, out: Path | None) -> RunFolder:
    from grpedge.training.run_folder import RunFolder

    folder = RunFolder(out) if out else RunFolder.numbered(Path("runs") / (training.card.training["dataset"] or "run"))
    folder.begin({"dataset": str(dataset.resolve()), "job": asdict(training.job.located())})
    return folder


def _stored_run(folder: RunFolder) -> tuple[Path, Job]:
    from grpedge.training.job import Job

    settings = folder.read_settings()
    try:
        return Path(settings["dataset"]), Job(**settings["job"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder.settings} is damaged: {error}") from error


def _conclude(outcome: Outcome, folder: RunFolder, as_json: bool) -> None:
    from grpedge.metrics.plots import plot_losses

    plot_losses([asdict(epoch) for epoch in outcome.history], folder.plot)
    best, last = outcome.best, outcome.history[-1]
    if as_json:
        scores = {"map50": best.map50, "map50_95": best.map50_95}
        print_json(
            {"model": str(folder.model), "epoch": best.epoch, "epochs": last.epoch, "seconds": last.seconds, **scores}
        )
    else:
        scores_text = f"mAP50 {100 * (best.map50 or 0):.1f}, mAP50-95 {100 * (best.map50_95 or 0):.1f}"
        print(f"{folder.model}: {scores_text} (epoch {best.epoch} of {last.epoch}, on the split that chose it)")
