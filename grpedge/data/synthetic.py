"""Rendered bearing rings with grooves, abrasions and scratches. They are synthetic: accuracy on them proves nothing.

The picture shows a ring's ground end face from above. Each defect changes the surface's height and finish, and the
light is applied afterwards, so that a defect glints or darkens as it would on steel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from grpedge.errors import UsageError
from grpedge.files import staged

CLASS_NAMES = ("groove", "abrasion", "scratch")
MIN_SIZE, MAX_SIZE = 64, 4096
_DESIGN_SIZE = 320  # Lengths below are pixels at this size.


@dataclass(frozen=True, eq=False)
class Bearing:
    pixels: np.ndarray  # BGR uint8
    boxes_xyxy: np.ndarray
    class_ids: np.ndarray


class _Ring:
    """One ring's geometry, and the maps that defects write into: `height`, `tint` (albedo) and `matte`."""

    def __init__(self, rng: np.random.Generator, size: int) -> None:
        self.rng, self.size, self.zoom = rng, size, size / _DESIGN_SIZE
        self.outer = size * rng.uniform(0.42, 0.475)
        self.inner = self.outer * rng.uniform(0.5, 0.62)
        self.chamfer = self.outer * rng.uniform(0.028, 0.042)
        self.centre = size / 2 + rng.uniform(-1, 1, 2) * (size * 0.49 - self.outer)
        self.y, self.x = np.mgrid[:size, :size].astype(np.float32) - self.centre[::-1, None, None].astype(np.float32)
        self.radius, self.angle = np.hypot(self.x, self.y), np.arctan2(self.y, self.x)
        self.depth_in = np.minimum(self.radius - self.inner, self.outer - self.radius)  # from the nearer edge
        self.face = np.clip(self.depth_in - self.chamfer + 0.5, 0, 1)
        self.height, self.tint, self.matte = np.zeros((3, size, size), np.float32)

    def noise(self, cells: float) -> np.ndarray:
        """Smooth noise of about unit spread, with `cells` features across the picture."""
        coarse = self.rng.standard_normal((max(2, round(cells)),) * 2, np.float32)
        return cv2.resize(coarse, (self.size, self.size), interpolation=cv2.INTER_CUBIC)

    def grinding_marks(self) -> np.ndarray:
        """Noise that is fine across the radius and long around the ring."""
        polar = self.rng.standard_normal((400, 14), np.float32) + self.rng.standard_normal((400, 1), np.float32) * 0.6
        around = (self.angle / (2 * np.pi) + 0.5) * polar.shape[1]
        across = self.radius / max(1, self.zoom) * 0.9
        return cv2.remap(polar, around, across, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)

    def point(self, angle: float, share: float) -> np.ndarray:
        """The point at an angle, a `share` of the way across the face."""
        radius = self.inner + self.chamfer + share * (self.outer - self.inner - 2 * self.chamfer)
        return np.asarray(self.centre + radius * np.array((np.cos(angle), np.sin(angle))))

    def stroke(self, middle: np.ndarray, heading: float, length: float, bend: float) -> np.ndarray:
        along = np.linspace(-0.5, 0.5, 12)[:, None] * length * self.zoom
        ahead, aside = np.array((np.cos(heading), np.sin(heading))), np.array((-np.sin(heading), np.cos(heading)))
        return np.asarray(middle + along * ahead + along**2 * bend / self.zoom * aside)

    def ink(self, strokes: list[np.ndarray], width: float = 1) -> np.ndarray:
        canvas = np.zeros((self.size, self.size), np.uint8)
        thickness = max(1, round(width * self.zoom))
        for points in strokes:
            strength = int(self.rng.uniform(170, 255))
            cv2.polylines(canvas, [(points * 16).astype(np.int32)], False, strength, thickness, cv2.LINE_AA, 4)
        return np.asarray(canvas.astype(np.float32) / 255 * self.face)

    def blur(self, layer: np.ndarray, sigma: float) -> np.ndarray:
        return cv2.GaussianBlur(layer, (0, 0), max(0.3, sigma * self.zoom))


def _groove(ring: _Ring, angle: float) -> np.ndarray:
    """A short, deep gouge with a dark floor and a raised lip."""
    rng = ring.rng
    path = ring.stroke(ring.point(angle, rng.uniform(0.25, 0.75)), rng.uniform(0, np.pi), rng.uniform(8, 24), 0.01)
    path += rng.normal(0, 0.35 * ring.zoom, path.shape)
    cut = ring.ink([path], rng.uniform(3, 5.5))
    cut = np.clip(ring.blur(cut, 0.7) * (1.25 + 0.2 * ring.noise(110)), 0, 1)
    ring.height += ring.zoom * (0.9 * ring.blur(cut, 2.2) - 2.0 * ring.blur(cut, 0.8))
    ring.tint -= rng.uniform(0.55, 0.8) * cut
    return ring.blur(cut, 1.0) > 0.15


def _abrasion(ring: _Ring, angle: float) -> np.ndarray:
    """A rubbed, dull patch of many short marks that run one way."""
    rng = ring.rng
    middle, heading = ring.point(angle, rng.uniform(0.3, 0.7)), angle + np.pi / 2 + rng.normal(0, 0.5)
    spread = np.array((rng.uniform(8, 16), rng.uniform(4.5, 9))) * ring.zoom
    turn = np.array(((np.cos(heading), np.sin(heading)), (-np.sin(heading), np.cos(heading))))
    bearings, reach = rng.uniform(0, 2 * np.pi, 70), np.sqrt(rng.random((70, 1)))
    spots = middle + (np.stack((np.cos(bearings), np.sin(bearings)), axis=1) * reach * spread) @ turn
    marks = [ring.stroke(spot, heading + rng.normal(0, 0.12), rng.uniform(3, 11), 0) for spot in spots]
    light, dark = ring.ink(marks[:25]), ring.ink(marks[25:])
    patch = np.clip(ring.blur(np.maximum(light, dark), 2) * 1.8, 0, 1) * ring.face
    ring.matte += patch
    ring.tint += 0.3 * light - 0.3 * dark - rng.uniform(0.12, 0.28) * patch
    ring.height += ring.zoom * 0.25 * patch * ring.noise(200)
    return np.asarray(patch > 0.25)


def _scratch(ring: _Ring, angle: float) -> np.ndarray:
    """A hairline across the grinding marks, which catches the light or stays dark."""
    rng = ring.rng
    heading = angle + np.pi / 2 + rng.choice((-1, 1)) * rng.uniform(0.3, 1.4)
    path = ring.stroke(ring.point(angle, rng.uniform(0.3, 0.7)), heading, rng.uniform(28, 70), rng.normal(0, 0.005))
    line = ring.ink([path])
    cut = line * np.clip(0.85 + 0.15 * ring.noise(40), 0.5, 1)
    ring.tint += cut * (rng.uniform(0.6, 1.0) if rng.random() < 0.55 else -rng.uniform(0.45, 0.65))
    ring.matte += cut
    ring.height -= ring.zoom * 0.45 * cut
    return ring.blur(line, 0.8) > 0.04


_DEFECTS: tuple[Callable[[_Ring, float], np.ndarray], ...] = (_groove, _abrasion, _scratch)


def _steel(ring: _Ring, lamp: float) -> np.ndarray:
    """Brightness under a lamp at the angle `lamp`. Circular grinding spreads the glare along one diameter."""
    rng, marks = ring.rng, ring.grinding_marks()
    off_lamp = np.abs(np.cos(ring.angle - lamp))
    glare = rng.uniform(0.25, 1.0) * off_lamp ** rng.uniform(14, 50) * (0.8 + 0.2 * np.cos(ring.angle - lamp))
    sheen = (0.16 * off_lamp**3 + glare) * (1 + 0.16 * marks) * (1 - 0.75 * np.clip(ring.matte, 0, 1))
    stains = 0.035 * ring.noise(7) + 0.02 * ring.noise(28)
    body = rng.uniform(0.22, 0.36) * (1 + 0.075 * marks + stains) + 0.12 * np.clip(ring.matte, 0, 1) * glare
    slope_y, slope_x = np.gradient(ring.height)
    relief = slope_x * np.cos(lamp) + slope_y * np.sin(lamp)
    face = (body + sheen) * np.clip(1 + ring.tint, 0.05, None) * np.clip(1 - 0.9 * relief, 0.2, None)
    face += 0.5 * np.clip(-relief - 0.15, 0, 1)
    # A rounded chamfer is dark, but for a thin highlight on the side that faces the lamp.
    rise = np.clip(ring.depth_in / ring.chamfer, 0, 1)
    facing = np.cos(ring.angle - lamp) * np.where(ring.radius > (ring.inner + ring.outer) / 2, 1, -1).astype(np.float32)
    highlight = (
        np.exp(-(((rise - 0.55) / 0.2) ** 2)) * (0.14 + 1.2 * np.clip(facing, 0, 1) ** 4) * (1 + 0.1 * ring.noise(50))
    )
    return np.asarray(ring.face * face + (1 - ring.face) * (0.03 + 0.06 * rise + highlight))


def _scene(ring: _Ring) -> np.ndarray:
    """The ring on a rubber belt, with its own shadow and one that something above casts, as a camera sees it."""
    rng = ring.rng
    lamp = rng.uniform(0, 2 * np.pi)
    cover = np.clip(ring.depth_in + 0.5, 0, 1)
    fall = rng.uniform(6, 13) * ring.zoom
    shift = np.array(((1, 0, -fall * np.cos(lamp)), (0, 1, -fall * np.sin(lamp))))
    own_shadow = ring.blur(cv2.warpAffine(cover, shift, cover.shape), 4)
    belt = rng.uniform(0.02, 0.11) * (1 + 0.09 * ring.noise(170) + 0.07 * ring.noise(9)) * (1 - 0.8 * own_shadow)
    steel_colour, belt_colour = 1 + np.array((0.04, 0, -0.04)) * rng.uniform(-0.6, 1.4), rng.uniform(0.92, 1.08, 3)
    light = (cover * _steel(ring, lamp))[..., None] * steel_colour.astype(np.float32)
    light += ((1 - cover) * belt)[..., None] * belt_colour.astype(np.float32)
    heading = rng.uniform(0, 2 * np.pi)
    beyond = (ring.x * np.cos(heading) + ring.y * np.sin(heading)) / ring.size - rng.uniform(0, 0.4)
    shadow = 1 - rng.uniform(0.1, 0.7) * (0.5 + 0.5 * np.tanh(beyond / rng.uniform(0.02, 0.12)))
    exposure = np.exp(rng.uniform(-0.75, 0.35)) * shadow * (1 - 0.5 * (ring.radius / ring.size) ** 2)
    light = ring.blur(light * exposure.astype(np.float32)[..., None], rng.uniform(0.4, 0.65))
    light += 0.35 * ring.blur(np.clip(light - 0.7, 0, None), 5)
    grain = rng.standard_normal((ring.size, ring.size, 1), np.float32) * rng.uniform(1, 2.5)
    return np.asarray(np.clip(np.clip(light, 0, 1) ** 0.62 * 255 + grain, 0, 255).astype(np.uint8))


def render_bearing(seed: int, size: int = 320, defects: int | None = None) -> Bearing:
    """One ring, the same for the same arguments. It has `defects` defects (0 to 6), by default one to three."""
    if not MIN_SIZE <= size <= MAX_SIZE or not 0 <= (defects or 0) <= 6 or seed < 0:
        raise UsageError(f"a bearing is {MIN_SIZE} to {MAX_SIZE} pixels wide, with 0 to 6 defects and a seed from 0")
    rng = np.random.default_rng(seed)
    # Below the design size a hairline would be thinner than a pixel, so the picture is shrunk as a lens would.
    ring = _Ring(rng, max(size, _DESIGN_SIZE))
    count = int(rng.integers(1, 4)) if defects is None else defects
    class_ids = rng.integers(0, len(CLASS_NAMES), count)
    angles = rng.uniform(0, 2 * np.pi) + (rng.permutation(6)[:count] + rng.uniform(-0.2, 0.2, count)) * np.pi / 3
    boxes = np.empty((count, 4))
    for index, (class_id, angle) in enumerate(zip(class_ids, angles, strict=True)):
        x, y, width, height = cv2.boundingRect(_DEFECTS[class_id](ring, angle).astype(np.uint8))
        boxes[index] = x, y, x + width, y + height
    pixels = cv2.resize(_scene(ring), (size, size), interpolation=cv2.INTER_AREA)
    return Bearing(pixels, boxes * size / ring.size, class_ids)


def write_bearings(
    folder: str | Path,
    count: int = 200,
    *,
    size: int = 320,
    good_share: float = 0.25,
    seed: int = 0,
    on_picture: Callable[[], None] = lambda: None,
) -> Path:
    """Write a YOLO set into a new or empty folder, with a fifth of it in `val`. Returns its data.yaml."""
    folder = Path(folder).resolve()
    if count < 2 or not 0 <= good_share <= 1:
        raise UsageError("a synthetic set needs at least 2 pictures, and a share of good parts from 0 to 1")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not empty: choose another name")
    held_out = max(1, round(count / 5))
    with staged(folder) as stage:
        for index in range(count):
            split = stage / ("val" if index >= count - held_out else "train")
            good = int((index + 1) * good_share) > int(index * good_share)
            bearing = render_bearing(seed << 32 | index, size, 0 if good else None)
            for kind in ("images", "labels"):
                (split / kind).mkdir(parents=True, exist_ok=True)
            encoded = cv2.imencode(".jpg", bearing.pixels, (cv2.IMWRITE_JPEG_QUALITY, 95))[1]
            (split / "images" / f"bearing_{index:05}.jpg").write_bytes(encoded.tobytes())
            (split / "labels" / f"bearing_{index:05}.txt").write_text(_yolo_lines(bearing, size))
            on_picture()
        (stage / "data.yaml").write_text(
            "# Synthetic pictures from `grpedge data synth`. Accuracy on them is evidence of nothing.\n"
            f"train: train/images\nval: val/images\nnames: [{', '.join(CLASS_NAMES)}]\n"
        )
    return folder / "data.yaml"


def _yolo_lines(bearing: Bearing, size: int) -> str:
    return "".join(
        f"{class_id} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
        for class_id, (x1, y1, x2, y2) in zip(bearing.class_ids, bearing.boxes_xyxy / size, strict=True)
    )
