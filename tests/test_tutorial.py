"""The tutorial's own commands, at a small size, in a process whose every network call is recorded."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
STEPS = re.findall(r"^```sh\ngrpedge (.*)\n```", (CHECKOUT / "docs/tutorial.md").read_text(), re.MULTILINE)
SMALL = {"train": "--from bearing-demo --epochs 1 --size 160", "bench": "--seconds 0.2"}
OTHERS = [
    "doctor",
    "detect my-pictures/val --model steel --save out",
    "explain my-pictures/val/images/FIRST --model steel",
    "export --model steel-fast --format openvino",
]
DRIVER = """
import contextlib, io, json, pathlib, shlex, sys
from grpedge.cli.main import main

runs = {}
for line in sys.argv[1:]:
    first = next((path.name for path in pathlib.Path("my-pictures/val/images").glob("*")), "")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            main(shlex.split(line.replace("FIRST", first)))
        except SystemExit as stop:
            runs[line] = {"status": stop.code or 0, "out": out.getvalue(), "err": err.getvalue()}
pathlib.Path("runs.json").write_text(json.dumps(runs))
"""


def traced(folder, *arguments):
    """Runs Python as a user would, with none of the variables that silence usage reports. Returns the socket calls."""
    quiet = ("CI", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY")
    environment = {name: value for name, value in os.environ.items() if name not in quiet}
    environment |= {"HOME": str(folder), "PYTHONPATH": str(CHECKOUT)}
    trace = folder / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=socket", "-e", "signal=none", "-o", trace]
    command = [*(strace if shutil.which("strace") else ()), sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=1500)
    return trace.read_text() if trace.exists() else None


@pytest.fixture(scope="module")
def journey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("journey")
    steps = [f"{step} {SMALL.get(step.split()[0], '')}" for step in STEPS]
    trace = traced(folder, "-c", DRIVER, "data synth my-pictures --count 110 --size 256", *steps, *OTHERS)
    runs = json.loads((folder / "runs.json").read_text())
    return folder, runs, [runs[step] for step in steps], trace


def test_every_step_works_and_the_journey_ends_in_verdicts(journey):
    folder, runs, steps, _ = journey
    assert {line: run["err"] for line, run in runs.items() if run["status"]} == {}
    verdicts = [json.loads(line)["verdict"] for line in steps[-1]["out"].splitlines()]
    assert len(steps) == 8 and len(verdicts) == 110 and {"pass", "fail"} <= set(verdicts)
    assert (folder / "report.html").exists()


def test_each_step_names_the_next(journey):
    for (run, _), (_, following) in pairwise(zip(journey[2], STEPS, strict=True)):
        named = shlex.split(run["err"].splitlines()[-1].removeprefix("Next: grpedge "))
        assert named == shlex.split(following.removesuffix(" --max-escape 0.2"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_command_opens_a_network_socket(journey, tmp_path):
    assert "AF_INET" in traced(tmp_path, "-c", "import socket; socket.socket()")
    assert "AF_INET" not in journey[3]
