import io
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from grpedge.cli.main import main

CHECKOUT = Path(__file__).resolve().parents[1]
os.environ.setdefault("GRPEDGE_CACHE", str(CHECKOUT / ".cache" / "grpedge"))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of outside pictures, labels and checkpoints beside the checkout."""
    folder = CHECKOUT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the outside data in ../shared")
    return folder


@dataclass(frozen=True)
class Run:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def cli():
    """Runs a `grpedge` command in this process."""

    def run(*arguments):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:  # noqa: SIM117
            with pytest.raises(SystemExit) as stop:
                main([str(argument) for argument in arguments])
        return Run(stop.value.code or 0, out.getvalue(), err.getvalue())

    return run
