"""A recipe as a TOML file. The keys and their types are those of the dataclasses in recipe.py."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from grpedge.errors import UsageError
from grpedge.graph.model import bundled_names
from grpedge.inspection.recipe import Recipe, unknown

VERSION = 1
MAX_BYTES = 256 << 10
_KINDS = {float: "a number", int: "a whole number", str: "text in quotes", bool: "true or false"}
_SYNTAX = (
    "In TOML, a number is written 0.5, with no unit; true and false are in lower case; text, and a class name with a "
    "space, goes in straight quotes, and in 'single' ones if it has a backslash."
)
_COMMENTS = {
    "classes": "A defect counts from the score `review`, and fails from `fail`. With max_length_mm, max_area_mm2 or\n"
    "max_count, only what exceeds them rejects the part.",
    "frames": "A frame outside these limits gets the verdict `error`.",
    "normal": "Mean and standard deviation over the calibration's parts. Drift away from them is reported.",
    "calibration": "At most `escape_bound` of the bad parts pass, with this confidence, if they are like the\n"
    "calibration's. Defect types that the model was never trained on are outside the bound.",
}


def read_recipe(path: Path) -> Recipe:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"it is larger than a recipe may be ({MAX_BYTES >> 10} KiB)")
        table = _fold_keys(_parse(content.decode("utf-8-sig")))
        if (version := table.pop("version", VERSION)) != VERSION:
            raise UsageError(f"it has version {version!r}, and this release reads version {VERSION}")
        if isinstance(table.get("model"), str):
            table["model"] = {"path": table["model"]}
        recipe: Recipe = replace(_read_table(Recipe, table, ""), folder=path.parent)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except RecursionError as error:
        raise UsageError(f"{path}: its lists or tables are nested too deeply") from error
    except (TOMLKitError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error
    object.__setattr__(recipe, "file_sha256", hashlib.sha256(content).hexdigest())
    return recipe


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomlkit.parse(text).unwrap()
    except ParseError as error:
        line = "".join(text.splitlines()[error.line - 1 : error.line]).strip()
        raise UsageError(f"{error}: {line[:100]!r}. {_SYNTAX}") from error


def _stored(kind: Any) -> dict[str, Field[Any]]:
    return {key.name: key for key in fields(kind) if key.metadata.get("stored", True)}


def _fold_keys(table: dict[str, Any]) -> dict[str, Any]:
    folded = {}
    for key, value in table.items():
        if key.lower() in folded:
            raise UsageError(f"key {key!r} is given twice")
        folded[key.lower()] = value
    return folded


def _read_table(kind: Any, table: dict[str, Any], place: str) -> Any:
    keys, hints, values = _stored(kind), get_type_hints(kind), {}
    where = f"in [{place}], " if place else ""
    for name, value in _fold_keys(table).items():
        if name not in keys and name in _stored(Recipe) and name != "name" and not isinstance(value, dict):
            raise UsageError(f"{where}key {name!r} is misplaced: it goes above the first table")
        if name not in keys:
            raise UsageError(f"{where}{unknown('key', name, keys)}")
        values[name] = _read_value(hints[name], value, f"{place}.{name}" if place else name)
    for name, key in keys.items():
        if name not in values and key.default is MISSING and key.default_factory is MISSING:
            raise UsageError(f"{where}key {name!r} is missing")
    try:
        return kind(**values)
    except UsageError as error:
        raise UsageError(f"{where}{error}") from error


def _read_value(kind: Any, value: Any, place: str) -> Any:
    if get_origin(kind) is UnionType:
        options = [option for option in get_args(kind) if option is not NoneType]
        kind = options[-1] if isinstance(value, list) or options[-1] is type(value) else options[0]
    origin, items = get_origin(kind), get_args(kind)
    if is_dataclass(kind) or origin is Mapping:
        if not isinstance(value, dict):
            raise UsageError(f"{place} must be a table, as in [{place}]")
        if origin is Mapping:
            return {name: _read_value(items[1], each, f"{place}.{name}") for name, each in value.items()}
        return _read_table(kind, value, place)
    if origin is tuple:
        if is_dataclass(items[0]) and isinstance(value, dict):
            value = [value]
        any_length = items[-1] is Ellipsis
        if not isinstance(value, list) or not (any_length or len(value) == len(items)):
            raise UsageError(f"{place} is {value!r}: it must be a list" + ("" if any_length else f" of {len(items)}"))
        return tuple(_read_value(items[0], each, place) for each in value)
    if kind is float and type(value) is int and abs(value) < 1e15:
        value = float(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise UsageError(f"{place} is {value!r}: it must be {_KINDS[kind]}")
    return value


def recipe_text(recipe: Recipe, folder: Path) -> str:
    """TOML whose relative paths are right for a file in `folder`."""
    model, part = recipe.model, recipe.part
    if recipe.model_source not in bundled_names():
        model = replace(model, path=_relative(Path(recipe.model_source), folder))
    if part.csv:
        part = replace(part, csv=_relative(recipe.folder / part.csv, folder))
    table = {"version": VERSION, **_plain(replace(recipe, model=model, part=part))}
    tables = {name: value for name, value in table.items() if isinstance(value, dict) or name in ("inspect", "ignore")}
    sections = [tomlkit.dumps({name: value for name, value in table.items() if name not in tables})]
    for name, value in tables.items():
        comment = "".join(f"# {line}\n" for line in _COMMENTS.get(name, "").splitlines())
        sections.append(comment + tomlkit.dumps({name: value}))
    return "\n".join(sections)


def _relative(path: Path, folder: Path) -> str:
    """Relative if the two are near each other, and so are likely to be moved together."""
    path, folder = path.parent.resolve() / path.name, folder.resolve()
    return Path(os.path.relpath(path, folder) if path.is_relative_to(folder.parent) else path).as_posix()


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = {name: getattr(value, name) for name in _stored(value)}
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items() if each not in (None, "", (), {})}
    return [_plain(each) for each in value] if isinstance(value, tuple | list) else value
