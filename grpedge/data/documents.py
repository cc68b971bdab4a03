"""Text, JSON, XML and YAML files, read within limits. Nothing in them is run, fetched or expanded."""

import json
import reprlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from grpedge.errors import InputError

MAX_BYTES = {"text": 64 << 20, "JSON": 1 << 30, "XML": 256 << 20, "YAML": 256 << 10}
MAX_JSON_VALUES = 100_000_000
MAX_JSON_CONTAINERS = 10_000_000
MAX_XML_TAGS = 4_000_000
MAX_XML_DEPTH = 64


class LabelError(InputError):
    """What is wrong with one file. Whoever catches it knows which."""


def brief(value: Any) -> str:
    """A value for a message. YAML's aliases can make a short file hold an endless one."""
    printer = reprlib.Repr()
    printer.maxlevel, printer.maxstring = 2, 120
    return printer.repr(value)


def read_text(path: Path, kind: str = "text", limit: int | None = None) -> str:
    """Bytes that are not UTF-8 become U+FFFD: harmless in a comment or a stale path, and refused in a class name."""
    limit = limit or MAX_BYTES[kind]
    try:
        if (size := path.stat().st_size) > limit:
            raise LabelError(f"it holds {size:,} bytes, and the limit for such a file is {limit:,}")
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise LabelError(f"it cannot be read: {error.strerror}") from error
    if "\0" in text:
        raise LabelError("it is damaged, or in UTF-16: save it as UTF-8")
    return text


def read_lines(path: Path) -> list[str]:
    """The lines that hold something, without the spaces around them."""
    return [text for line in read_text(path).splitlines() if (text := line.strip())]


def read_json(path: Path) -> Any:
    text = read_text(path, "JSON")
    if len(text) > MAX_JSON_CONTAINERS and (
        text.count("{") + text.count("[") > MAX_JSON_CONTAINERS or text.count(",") > MAX_JSON_VALUES
    ):
        raise LabelError(
            f"it is past the limit of {MAX_JSON_CONTAINERS:,} lists and objects or {MAX_JSON_VALUES:,} values"
        )
    try:
        return json.loads(text)
    except RecursionError as error:
        raise LabelError("its JSON is nested too deeply") from error
    except ValueError as error:
        raise LabelError(f"it is not valid JSON: {error}") from error


def read_xml(path: Path) -> ElementTree.Element:
    """The root element, with every tag in lower case and without its namespace."""
    content = read_text(path, "XML")
    if "<!ENTITY" in content:
        raise LabelError("it declares XML entities, which are not expanded: remove its DOCTYPE")
    if content.count("<") > MAX_XML_TAGS:
        raise LabelError(f"it is past the limit of {MAX_XML_TAGS:,} XML tags")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        raise LabelError(f"it is not valid XML: {error}") from error
    level = [root]
    for _ in range(MAX_XML_DEPTH):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            return root
    raise LabelError(f"its XML is nested more than {MAX_XML_DEPTH} deep")


def read_yaml(path: Path) -> Any:
    """Every scalar stays the text that was typed, so a class called `no` or `007` keeps its name."""
    try:
        return yaml.load(read_text(path, "YAML"), yaml.BaseLoader)
    except RecursionError as error:
        raise LabelError("its YAML is nested too deeply") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise LabelError(f"it is not valid YAML: {cause}") from error
