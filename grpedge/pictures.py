"""Picture files: finding, reading and writing them."""

import glob
import io
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from grpedge import MAX_PIXELS
from grpedge.errors import InputError, UsageError
from grpedge.files import write_whole
from grpedge.frames import Frame

SUFFIXES = frozenset(
    (".bmp", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
)
# OpenCV may not read these. Such a source gets an error, where passing it over would hide a part.
_RARE_SUFFIXES = frozenset((".avif", ".dib", ".gif", ".heic", ".heif", ".jxl", ".pbm"))
VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
MAX_FILE_BYTES = 2**31 - 1  # the most that OpenCV decodes from memory
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", 0xDA, b"\xff\xd9"
_EXIF_ORIENTATION = 0x0112


def is_picture(path: Path) -> bool:
    """By name alone. Hidden files, such as macOS's `._` twins, are not pictures."""
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_pictures(sources: Iterable[str | Path], *, videos: bool = False) -> list[Path]:
    """Expand folders (with their subfolders) and wildcards, in order of name.

    A source that stands for no picture is kept as it is, so that reading it reports the error in its place.
    """

    def wanted(path: Path) -> bool:
        other = path.suffix.lower() in _RARE_SUFFIXES or (videos and is_video(path))
        return is_picture(path) or (other and not path.name.startswith("."))

    found: list[Path] = []
    for name in sources:
        if name == "":
            raise UsageError("a source's name is empty: for the current folder, write .")
        source = Path(name)
        if source.is_dir():
            matches = _walk(source, wanted)
        elif source.exists():
            matches = [source]
        else:
            named = list(map(Path, glob.glob(str(source), recursive=True)))  # noqa: PTH207
            matches = [path for path in named if wanted(path)]
            matches += [path for folder in named if folder.is_dir() for path in _walk(folder, wanted)]
        found += sorted(set(matches), key=str) or [source]
    return found


def _walk(top: Path, wanted: Callable[[Path], bool]) -> list[Path]:
    found: list[Path] = []
    unreadable: list[OSError] = []
    seen = set()
    for folder, folders, names in os.walk(top, onerror=unreadable.append, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            found += filter(wanted, (Path(folder, name) for name in names))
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
            if is_video(path):
                raise InputError(f"{path} is a video, not a picture: `grpedge inspect` reads videos")
            size = os.fstat(file.fileno()).st_size
            if not 0 < size <= MAX_FILE_BYTES:
                raise InputError(f"{path} is {'larger than a picture file may be (2 GiB)' if size else 'empty'}")
            content = file.read()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except MemoryError as error:
        raise InputError(f"{path} cannot be read: it does not fit in memory") from error
    pixels = _decode_jpeg(content, path) if content.startswith(_JPEG_START) else _decode(content, path)
    if _may_have_pages(content) and _has_further_page(content):
        raise InputError(f"{path} holds several pictures, of which only one would be examined: save each in a file")
    return Frame.of(pixels, bit_depth, str(path))


def _may_have_pages(content: bytes) -> bool:
    """A TIFF or a GIF, or a PNG or WebP that announces an animation."""
    return content.startswith((b"II", b"MM", b"GIF")) or b"acTL" in content[:64] or content[30:34] == b"ANIM"


def _has_further_page(content: bytes) -> bool:
    """A thumbnail, or a level of a pyramid, is smaller than the first page and shows nothing new."""
    from PIL import Image, ImageSequence

    try:
        with Image.open(io.BytesIO(content)) as image:
            first = image.width * image.height
            pages = islice(ImageSequence.Iterator(image), 1, None)
            return any(page.width * page.height > first / 2 for page in pages)
    except (OSError, ValueError, SyntaxError, TypeError, Image.DecompressionBombError):
        return False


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
