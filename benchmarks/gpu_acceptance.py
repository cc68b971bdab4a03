"""Everything that needs a GPU, in one command: `python benchmarks/gpu_acceptance.py`.

It checks every kernel and the whole Program against torch, runs compute-sanitizer, times us beside PyTorch, and writes
the results to a JSON file after each one. Without a GPU it runs the same logic on a tiny model, in the interpreter.
The exit status is 1 if a check failed.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # A borrowed GPU has the checkout, not an installation.

from acceptance.results import Result, Setup  # noqa: E402

from grpedge.devices import find_gpus  # noqa: E402
from grpedge.files import write_whole  # noqa: E402

FORMAT_VERSION = 1
# What matters most comes first. Each has the seconds that it may take at least, however slow the earlier ones were.
SECTIONS = {
    "kernels": 30,
    "programs": 60,
    "sanitizer": 45,
    "speed": 90,
    "runtime": 75,
    "training_ops": 45,
    "peers": 120,
    "tensorrt_engine": 5,
}


def make_setup(folder: Path, on_gpu: bool, model: str | None) -> Setup:
    from grpedge.frames import Frame
    from grpedge.graph.architecture import Architecture
    from grpedge.graph.model import load_model, save_model
    from grpedge.nn.untrained import untrained_model
    from grpedge.texture import texture

    def frames_of(height: int, width: int) -> list[Frame]:
        return [Frame(texture(height, width, seed)) for seed in range(4)]

    if model:
        loaded = load_model(model)
        frames = frames_of(loaded.card.size.height, loaded.card.size.width)
    else:
        side = 640 if on_gpu else 64
        frames = frames_of(side, side)
        architecture = "grp-s" if on_gpu else Architecture((8, 16, 16, 16, 32), (1, 1, 1, 1), 1)
        loaded = untrained_model(architecture, size=side, frames=frames[:2])
    save_model(loaded, folder / "model.grp")
    return Setup(on_gpu, folder / "model.grp", loaded.card.size, frames, folder)


def results_of(section: str, setup: Setup) -> Iterator[Result]:
    try:
        yield from import_module(f"acceptance.{section}").run(setup)
    except Exception:
        yield Result("the section's own code", False, traceback.format_exc())


def _send_results(section: str, setup: Setup, pipe: Connection) -> None:
    os.setpgrp()
    for result in results_of(section, setup):
        pipe.send(result)


def results_apart(section: str, setup: Setup, seconds: float) -> Iterator[Result]:
    """From a process of its own, because a kernel that faults takes the CUDA context with it."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(section, setup, theirs))
    process.start()
    theirs.close()
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            yield ours.recv()
        yield Result("the rest", None, f"its {seconds:.0f} s ran out: run it alone with --section {section}")
    except EOFError:
        process.join(30)
        if process.exitcode:
            yield Result("the section's process", False, f"it ended with status {process.exitcode}")
    finally:
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.join()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OUT", "out"), "gpu_acceptance.json")
    parser.add_argument("--output", "-o", type=Path, default=default, help=f"default: {default}")
    parser.add_argument("--section", action="append", choices=SECTIONS, help="run only this; may be repeated")
    parser.add_argument("--model", help="a model file or bundled name; default: an untrained grp-s at 640")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for everything, on a GPU")
    options = parser.parse_args(arguments)

    gpus, start, rows = find_gpus(), time.monotonic(), []
    report = {
        "format_version": FORMAT_VERSION,
        "hardware": gpus[0].name if gpus else "no GPU: Triton's interpreter, whose times mean nothing",
        "versions": {name: import_module(name).__version__ for name in ("torch", "triton")},
        "results": rows,
    }
    print(report["hardware"], file=sys.stderr)
    sections = options.section or list(SECTIONS)
    with TemporaryDirectory() as folder:
        setup = make_setup(Path(folder), bool(gpus), options.model)
        for index, section in enumerate(sections):
            left = 60 * options.minutes - (time.monotonic() - start) - sum(SECTIONS[s] for s in sections[index + 1 :])
            own = replace(setup, folder=Path(folder, section))
            own.folder.mkdir(exist_ok=True)
            for result in (
                results_apart(section, own, max(left, SECTIONS[section])) if gpus else results_of(section, own)
            ):
                passed = None if result.passed is None else bool(result.passed)
                figures = {name: float(value) for name, value in result.figures.items()}
                rows.append({"section": section, **asdict(result), "passed": passed, "figures": figures})
                write_whole(options.output, json.dumps(report, indent=1))
                shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
                verdict = {True: "ok", False: "FAILED", None: "not run"}[passed]
                print(f"{verdict:7} {section}: {result.name}  {shown}  {result.detail}".rstrip(), flush=True)
    counts = [sum(row["passed"] is each for row in rows) for each in (True, False, None)]
    print("{} passed, {} failed, {} not run: see {}".format(*counts, options.output), file=sys.stderr)
    return int(counts[1] > 0)


if __name__ == "__main__":
    sys.exit(main())
