"""Picture files: finding, reading and writing them."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from grpedge import MAX_PIXELS
from grpedge.errors import InputError
from grpedge.files import write_whole
from grpedge.frames import Frame

SUFFIXES = frozenset(
    (".bmp", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
)
MAX_FILE_BYTES = 2**31 - 1  # the most that OpenCV decodes from memory
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", 0xDA, b"\xff\xd9"
_EXIF_ORIENTATION = 0x0112


def is_picture(path: Path) -> bool:
    """By name alone. Hidden files, such as macOS's `._` twins, are not pictures."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def find_pictures(sources: Iterable[str | Path]) -> list[Path]:
    """Expand folders (with their subfolders) and wildcards, in order of name.

    A source that stands for no picture is kept as it is, so that reading it reports the error in its place.
    """
    found: list[Path] = []
    for source in map(Path, sources):
        if source.is_dir():
            matches = _walk(source)
        elif source.exists():
            matches = [source]
        else:
            matches = [path for path in map(Path, glob.glob(str(source), recursive=True)) if is_picture(path)]  # noqa: PTH207
        found += sorted(matches, key=str) or [source]
    return found


def _walk(top: Path) -> list[Path]:
    found: list[Path] = []
    unreadable: list[OSError] = []
    seen = set()
    for folder, folders, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            found += filter(is_picture, (Path(folder, name) for name in names))
        seen.add(real)
    return found + [Path(error.filename) for error in unreadable]


def read_picture(path: str | Path, bit_depth: int | None = None) -> Frame:
    """Decode a file at its full depth, turned as its EXIF says. Grey stays grey, and alpha is dropped."""
    path = Path(path)
    try:
        if path.is_dir():
            os.listdir(path)  # noqa: PTH208  (raises if the folder cannot be read)
            raise InputError(f"{path} is a folder with no picture in it")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not 0 < size <= MAX_FILE_BYTES:
                raise InputError(f"{path} is {'larger than a picture file may be (2 GiB)' if size else 'empty'}")
            content = file.read()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    pixels = _decode_jpeg(content, path) if content.startswith(_JPEG_START) else _decode(content, path)
    return Frame.of(pixels, bit_depth, str(path))


def _decode(content: bytes, path: Path) -> np.ndarray:
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(
                f"{path} is too large: the limit is {MAX_PIXELS:,} pixels ({2**30:,} if cv2 was imported before "
                f"grpedge) and {2**20:,} on a side"
            ) from error
        raise InputError(f"{path} cannot be decoded: {error.err}") from error
    if pixels is None:
        raise InputError(f"{path} is not a picture that OpenCV reads, or is damaged or truncated")
    return pixels


def _decode_jpeg(content: bytes, path: Path) -> np.ndarray:
    """libjpeg only warns when the data ends early, and paints the rest mid-grey."""
    position = len(_JPEG_START)
    # Step over the headers, since an EXIF thumbnail has an end marker of its own.
    while position + 4 <= len(content) and content[position] == 0xFF and content[position + 1] != _JPEG_SCAN:
        fill = content[position + 1] == 0xFF
        position += 1 if fill else 2 + int.from_bytes(content[position + 2 : position + 4], "big")
    end = content.find(_JPEG_END, position)
    if end >= 0:
        pixels = _decode(content, path)
        # The data ends in a corner, and which one depends on the EXIF orientation.
        corners = pixels[-4:, -4:], pixels[-4:, :4], pixels[:4, -4:], pixels[:4, :4]
        if all(corner.tobytes().strip(b"\x80") for corner in corners):
            return pixels
        # A camera that loses packets still ends the file properly. More data changes only a picture that lacked some.
        if np.array_equal(pixels, _decode(content[:end] + b"\x55" * 4 + content[end:], path)):
            return pixels
    raise InputError(f"{path} is a truncated JPEG: part of the picture is missing")


def picture_size(path: Path) -> tuple[int, int]:
    """The height and width that `read_picture` would give, from the header alone where Pillow reads it."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            width, height = image.size
            # Pillow has already turned a TIFF's size. Its getexif() would decode a whole PNG that has no EXIF.
            turned = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            return (width, height) if turned else (height, width)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        frame = read_picture(path, bit_depth=16)
        return frame.height, frame.width


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Write grey or BGR pixels whole, in the format that the suffix names."""
    try:
        done, encoded = cv2.imencode(path.suffix, pixels)
    except cv2.error:
        done = False
    if not done:
        raise InputError(f"{path}: a picture of shape {pixels.shape} cannot be written in this format")
    write_whole(path, encoded.tobytes(), durable=False)
