"""Which pictures show the same physical part."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpedge.data.documents import LabelError, read_text
from grpedge.data.survey import folded, path_parts
from grpedge.errors import InputError, UsageError

_LAST_NUMBER = r"(\d+)\D*$"
_WAY_OUT = " (if each picture is a part of its own, pass --part-pattern '/.*')"


@dataclass(frozen=True)
class PartRule:
    """How to tell a picture's part: by its name, or by a table.

    `pattern` is a regular expression that is searched in the file name (in the whole path if it holds a slash), and
    whose groups name the part. With `gap`, its last group is a number, and numbers within `gap` of their neighbour are
    one part; `gap` alone takes the name's last number. `csv` has a column of file names and a `column` of parts.
    """

    pattern: str | None = None
    csv: Path | None = None
    column: str = "part"
    gap: int | None = None

    def __post_init__(self) -> None:
        if (self.csv is None) == (self.pattern is None and self.gap is None):
            raise UsageError("parts are told either by a pattern (and a gap) or by a CSV file: give one of them")
        if self.gap is not None and self.gap < 0:
            raise UsageError(f"part gap {self.gap}: it cannot be negative")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UsageError(f"part pattern {self.pattern!r} is not a regular expression: {error}") from error

    def to_json(self) -> dict[str, Any]:
        table = None if self.csv is None else str(Path(self.csv).resolve())
        return {"pattern": self.pattern, "csv": table, "column": self.column, "gap": self.gap}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> PartRule:
        table = Path(fields["csv"]) if fields.get("csv") else None
        return cls(fields.get("pattern"), table, fields.get("column", "part"), fields.get("gap"))

    def assign(self, paths: Sequence[Path]) -> list[str]:
        """Each picture's part. A picture that the rule does not cover is an error, since it could leak."""
        if self.csv is not None:
            try:
                return _from_table(Path(self.csv), self.column, paths)
            except (LabelError, csv.Error) as error:
                raise InputError(f"{self.csv}: {error}") from error
        groups = [self._groups(path) for path in paths]
        return ["/".join(each) for each in groups] if self.gap is None else self._runs(groups, paths, self.gap)

    def _groups(self, path: Path) -> tuple[str, ...]:
        pattern = self.pattern or _LAST_NUMBER
        text = path.stem if self.pattern is None else path.as_posix() if "/" in pattern else path.name
        if (match := re.search(pattern, text)) is None:
            raise InputError(f"{path}: the part pattern {pattern} does not match its name{_WAY_OUT}")
        return match.groups("") or (match[0],)

    @staticmethod
    def _runs(groups: list[tuple[str, ...]], paths: Sequence[Path], gap: int) -> list[str]:
        for each, path in zip(groups, paths, strict=True):
            if not each[-1].isdecimal():
                raise InputError(
                    f"{path}: with a part gap, the pattern's last group must be a number, not {each[-1]!r}"
                )
        keys = [(each[:-1], int(each[-1])) for each in groups]
        names, previous, name = {}, None, ""
        for key in sorted(set(keys)):
            if previous is None or key[0] != previous[0] or key[1] - previous[1] > gap:
                name = "/".join((*key[0], str(key[1])))
            names[key], previous = name, key
        return [names[key] for key in keys]


def _from_table(file: Path, column: str, paths: Sequence[Path]) -> list[str]:
    text = read_text(file)
    for delimiter in ",;\t":
        rows = [
            [cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
        ]
        start = next((at for at, row in enumerate(rows) if folded(column) in map(folded, row) and len(row) > 1), None)
        if start is not None:
            break
    else:
        raise LabelError(
            f"it has no column called {column!r} beside a column of file names: name it with --part-column"
        )
    part_at = [folded(cell) for cell in rows[start]].index(folded(column))
    rows = [row for row in rows[start + 1 :] if len(row) > part_at and row[part_at]]
    known = {folded(name) for path in paths for name in (path.name, path.stem)}

    def hits(at: int) -> int:
        return sum(folded(name) in known for row in rows if at < len(row) for name in path_parts(row[at])[-1:])

    name_at = max((at for at in range(max(map(len, rows), default=2)) if at != part_at), key=hits, default=0)
    table: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if name_at < len(row):
            written = path_parts(folded(row[name_at]))
            for first in range(len(written)):
                table["/".join(written[first:])].add(row[part_at])
    return [_look_up(table, path) for path in paths]


def _look_up(table: Mapping[str, set[str]], path: Path) -> str:
    """The row that shares the longest tail with the picture's path."""
    folders = [folded(part) for part in path.parts[:-1]]
    tails = (
        "/".join((*folders[first:], folded(name)))
        for first in range(len(folders) + 1)
        for name in (path.name, path.stem)
    )
    found = next((table[tail] for tail in tails if tail in table), set())
    if len(found) != 1:
        raise LabelError(f"it gives {'several parts' if found else 'no part'} for {path}{_WAY_OUT}")
    return next(iter(found))
