"""The `grpedge` program. Only the command that was asked for is imported."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from grpedge import __version__
from grpedge.cli.console import say
from grpedge.errors import GrpEdgeError

COMMANDS = (
    *("detect", "data", "train", "val", "compress", "calibrate", "export", "bench", "inspect"),
    *("explain", "import", "plan", "doctor"),
)


def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Find surface defects on manufactured parts. Exit status: 0 done, 1 some input failed, 2 wrong usage."""
    if version:
        print(f"grpedge {__version__}")
        raise typer.Exit


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        module = import_module(f"grpedge.cli.{'import_' if name == 'import' else name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and end with SystemExit."""
    arguments = sys.argv[1:] if arguments is None else arguments
    app = build_app(arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS)
    try:
        app(arguments, prog_name="grpedge")
    except GrpEdgeError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        if error.errno is None:
            raise
        say(f"error: {error.filename or 'the system refused'}: {os.strerror(error.errno)}")
        sys.exit(1)
    except MemoryError:
        say("error: out of memory: use a smaller size or batch")
        sys.exit(1)
