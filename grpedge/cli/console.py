"""Results go to stdout, and everything else to stderr. Users' text is never read as markup."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _plain(text: object) -> str:
    """A file or class name must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def show(text: object) -> None:
    print(_plain(text))


def say(text: object) -> None:
    print(_plain(text), file=sys.stderr)


def next_step(*arguments: object) -> None:
    """Name the `grpedge` command to run next, ready to paste."""
    say(f"Next: {shlex.join(['grpedge', *map(str, arguments)])}")


def progress() -> Progress:
    """A bar with the time left, shown only on a terminal. Use it as a context manager."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    # Lines printed to a terminal go above the bar. Those for a pipe or a file must stay on stdout.
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=not sys.stderr.isatty()
    )


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table to stdout. Columns of numbers are aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    cells = [[_plain(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        numeric = all(re.fullmatch(r"[-+]?|[-+]?\d.{0,24}", row[index]) for row in cells)
        table.add_column(_plain(header), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    if title:
        print(_plain(title))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))
