"""A checked camera frame: what every back end takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from grpedge import MAX_PIXELS
from grpedge.errors import InputError, UsageError

_DLPACK_CUDA = 2


def _on_device(pixels: Any) -> bool:
    if isinstance(pixels, np.ndarray):
        return False
    if hasattr(pixels, "__dlpack_device__"):
        return bool(pixels.__dlpack_device__()[0] == _DLPACK_CUDA)
    return hasattr(pixels, "__cuda_array_interface__")


@dataclass(frozen=True, eq=False)
class Frame:
    """uint8 or uint16 pixels, H x W (grey) or H x W x 3 (BGR), whose full scale is `2**bit_depth - 1`.

    Host pixels are a numpy array, possibly a strided view. Device pixels are the caller's own object, and may have a
    third axis of 1, 3 or 4. A tile carries in `mean` the mean of the frame that it was cut from, on [0, 1].
    """

    pixels: Any
    bit_depth: int = 8
    mean: float | None = None

    @property
    def height(self) -> int:
        return int(self.pixels.shape[0])

    @property
    def width(self) -> int:
        return int(self.pixels.shape[1])

    @property
    def grey(self) -> bool:
        return len(self.pixels.shape) == 2 or self.pixels.shape[2] == 1

    @property
    def full_scale(self) -> int:
        return (1 << self.bit_depth) - 1

    @property
    def on_device(self) -> bool:
        return _on_device(self.pixels)

    @classmethod
    def of(cls, pixels: Any, bit_depth: int | None = None, name: str = "the array") -> Frame:
        """Check an array as OpenCV gives it (grey, BGR or BGRA), on the host or on a GPU."""
        on_device = _on_device(pixels)
        if not on_device:
            pixels = _host_array(pixels, name)
        shape, dtype = tuple(pixels.shape), str(pixels.dtype).rpartition(".")[2]
        if len(shape) not in (2, 3) or 0 in shape or shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(f"{name} has shape {shape}: a picture is H x W, or H x W x 1, 3 or 4")
        if shape[0] * shape[1] > MAX_PIXELS:
            raise InputError(f"{name} has {shape[0]} x {shape[1]} pixels, and the limit is {MAX_PIXELS:,}")
        if dtype not in ("uint8", "uint16"):
            raise InputError(f"{name} holds {dtype}, whose range is ambiguous: convert it to uint8 or uint16")
        cls.check_bit_depth(bit_depth)
        if not on_device and len(shape) == 3:
            pixels = pixels[:, :, 0] if shape[2] == 1 else pixels[:, :, :3]
        if dtype == "uint8":
            return cls(pixels)
        if not on_device:
            _check_depth(int(pixels.max()), bit_depth, name)
        elif bit_depth is None:
            raise InputError(f"{name} holds 16-bit words on a GPU, where their depth is not checked: state bit_depth")
        return cls(pixels, bit_depth or 16)

    @staticmethod
    def check_bit_depth(bit_depth: int | None) -> int | None:
        if bit_depth is not None and not 8 <= bit_depth <= 16:
            raise UsageError(f"bit depth {bit_depth}: it must be from 8 to 16")
        return bit_depth

    def to_8_bits(self) -> np.ndarray:
        """The pixels of a host frame, for showing."""
        if self.bit_depth == 8 and self.pixels.dtype == np.uint8:
            return np.asarray(self.pixels)
        return cv2.convertScaleAbs(self.pixels, alpha=255 / self.full_scale)


def _host_array(pixels: Any, name: str) -> np.ndarray:
    if hasattr(pixels, "getbands"):
        # A Pillow image is RGB or a palette, and would be misread as BGR or grey.
        raise InputError(f'{name} is a Pillow image: pass numpy.asarray(image.convert("RGB"))[:, :, ::-1], or its path')
    if pixels is None:
        raise InputError(f"{name} is None: the camera or cv2.imread returned no picture")
    array = np.asarray(pixels)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _check_depth(brightest: int, bit_depth: int | None, name: str) -> None:
    if bit_depth is None and 0 < brightest < 1 << 14:
        likely = max(8, brightest.bit_length() + brightest.bit_length() % 2)
        raise InputError(
            f"{name} is nearly black as a 16-bit picture (its brightest value is {brightest}), so it probably holds "
            f"{likely} bits: state the depth with --bit-depth {likely} (frames.bit_depth in a recipe, bit_depth= in "
            "Python), or 16 if it is that dark"
        )
    if bit_depth is not None and brightest >> bit_depth:
        raise InputError(f"{name} holds the value {brightest}, which does not fit the stated bit depth of {bit_depth}")
