"""Video files, and USB and network cameras, through OpenCV."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2

from grpedge.inspection.feed import IDLE, TICK_S, Feed
from grpedge.inspection.results import Code, Reason, Shot

_USB_DEPTH = 8
_STREAM_DEPTH = 48  # FFmpeg reads up to 40 frames to learn a stream's rate, and then hands them over all at once
_RETRY_S = (0.25, 4.0)  # the first pause before reconnecting, and the longest
_EXACT_CODECS = ("MJPG", "FFV1", "HFYU", "MPNG", "Y800", "I420")  # these decode equal pictures to equal pixels


def is_camera(source: str) -> bool:
    """A camera's number, a video device, or the address of a stream."""
    return bool(re.match(r"\d+$|/dev/(video\d|v4l/)|[a-z][a-z0-9]+://", source, re.IGNORECASE))


def video(path: str | os.PathLike[str]) -> Iterator[Shot]:
    """Every frame of a file. If it ends before its header says, the last frame, which may be damaged, is a fault."""
    path = Path(path)
    capture = cv2.VideoCapture(str(path.absolute()))
    try:
        promised, rate, lossy = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS), _lossy(capture)
        last, count, reached_s = None, 0, 0.0
        while (pixels := capture.read()[1]) is not None:
            if last:
                yield last
            count, reached_s = count + 1, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            last = Shot(pixels, source=f"{path}#{count}", camera=str(path), lossy=lossy)
    finally:
        capture.release()
    if last is None:
        cause = "is not a video that OpenCV reads, or is damaged" if path.is_file() else "does not exist"
        yield Shot(None, source=str(path), fault=Reason(Code.UNREADABLE, f"{path} {cause}"))
    # Some containers estimate their count from the duration, so the time stamps must be short as well.
    elif count < promised and reached_s * rate + 2.5 < promised:
        text = f"incomplete video: {path} ends after {count} of its {promised:.0f} frames"
        yield replace(last, image=None, fault=Reason(Code.INCOMPLETE, text))
    else:
        yield last


def camera(*addresses: int | str, timeout_s: float = 5.0, depth: int | None = None) -> Feed:
    """A live Feed from USB cameras (by number or device) and RTSP or HTTP streams."""
    depth = depth or sum(_STREAM_DEPTH if "://" in str(address) else _USB_DEPTH for address in addresses)
    return Feed(*(camera_frames(address, timeout_s) for address in addresses), live=True, depth=depth)


def camera_frames(address: int | str, timeout_s: float = 5.0) -> Iterator[Any]:
    """Endless. A camera that is lost, or silent for `timeout_s`, gives a fault for each failed try to connect."""
    address = str(address)
    # The name goes into the record and the report, where a password or a token must not.
    name = re.sub(r"\?.*", "", re.sub(r"://.*@", "://", address)) if "://" in address else f"camera {address}"
    count, pause = 0, _RETRY_S[0]
    while True:
        began = time.monotonic()
        capture = _connect(address, round(timeout_s * 1000))
        backlog_s = time.monotonic() - began if "://" in address else 0
        try:
            yield IDLE
            lossy = "://" in address and _lossy(capture)
            while (pixels := capture.read()[1]) is not None:
                count, pause = count + 1, _RETRY_S[0]
                # A frame that was read while connecting is older than its arrival.
                if backlog_s and not 0 <= (offset_s := capture.get(cv2.CAP_PROP_POS_MSEC) / 1000) < backlog_s:
                    backlog_s = 0
                captured = began + offset_s if backlog_s else time.monotonic()
                yield Shot(pixels, captured=captured, source=f"{name}#{count}", camera=name, lossy=lossy)
        finally:
            capture.release()
        fault = Reason(Code.CAMERA_LOST, f"{name} gives no frames: connecting again")
        yield Shot(None, source=name, camera=name, fault=fault)
        for _ in range(round(pause / TICK_S)):
            time.sleep(TICK_S)
            yield IDLE
        pause = min(2 * pause, _RETRY_S[1])


def _connect(address: str, timeout_ms: int) -> cv2.VideoCapture:
    if "://" not in address:
        return cv2.VideoCapture(int(address) if address.isdecimal() else address)
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms, cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
    return cv2.VideoCapture(address, cv2.CAP_FFMPEG, timeouts)


def _lossy(capture: cv2.VideoCapture) -> bool:
    code = int(capture.get(cv2.CAP_PROP_FOURCC)) & 0xFFFFFFFF
    return code.to_bytes(4, "little").decode("latin-1").upper() not in _EXACT_CODECS
