"""Whether one picture is a copy of another: turned by any angle, flipped, resized, brightened or saved again.

A picture is sampled on rings around its centre. Turning it only shifts the phases of each ring's spectrum, so the
magnitudes find candidates and the phases give the angle. The pictures themselves then decide, by their fine detail:
at a fixed camera, different parts look the same in everything else.
"""

from __future__ import annotations

from functools import lru_cache

import cv2
import numpy as np

RINGS, HARMONICS = 12, 16
_FEWEST_PIXELS, _SMALL, _DETAILED = 24, 48, 224
MIN_OUTLINE_MATCH = 0.7
MIN_DETAIL_MATCH = 0.75


def grey(pixels: np.ndarray) -> np.ndarray:
    """A float copy, halved until it is small enough to be quick."""
    while min(pixels.shape[:2]) >= 4 * _DETAILED:
        height, width = pixels.shape[0] // 2, pixels.shape[1] // 2
        pixels = cv2.resize(pixels[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return (cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY) if pixels.ndim == 3 else pixels).astype(np.float32)


def _square(picture: np.ndarray, side: int, stretch: bool) -> np.ndarray:
    """The whole picture stretched to a square, or the square in its middle."""
    if not stretch:
        top, left = ((length - min(picture.shape)) // 2 for length in picture.shape)
        picture = picture[top : picture.shape[0] - top, left : picture.shape[1] - left]
    return cv2.resize(picture, (side, side), interpolation=cv2.INTER_AREA)


@lru_cache(maxsize=16)
def _disc(side: int, margin: int, sigma: float = 0) -> np.ndarray:
    offsets = np.arange(side) - (side - 1) / 2
    disc = np.asarray(np.hypot(offsets, offsets[:, None]) <= side / 2 - margin, np.float32)
    return cv2.GaussianBlur(disc, (0, 0), sigma) + 1e-9 if sigma else disc


@lru_cache(maxsize=16)
def _ring_points(side: int, rings: int, angles: int) -> tuple[np.ndarray, np.ndarray]:
    points = np.arange(1, rings + 1)[:, None] / (rings + 1) * np.exp(2j * np.pi * np.arange(angles) / angles)
    x, y = ((1 + part) * (side - 1) / 2 for part in (points.real, points.imag))
    return x.astype(np.float32), y.astype(np.float32)


def _rings(square: np.ndarray, rings: int, angles: int) -> np.ndarray:
    """Spectra as [ring, harmonic], weighted by each ring's length."""
    polar = cv2.remap(square, *_ring_points(len(square), rings, angles), cv2.INTER_LINEAR)
    weighted = (polar - polar.mean()) * np.sqrt(np.arange(1, rings + 1, dtype=np.float32))[:, None]
    return cv2.dft(weighted, flags=cv2.DFT_ROWS | cv2.DFT_COMPLEX_OUTPUT).view(np.complex64)[:, : angles // 2, 0]


def outline(picture: np.ndarray, stretch: bool) -> np.ndarray:
    """Ring spectra of unit length, with the slow changes that lighting causes damped."""
    # Only the disc counts, since turning a picture changes its corners.
    small = _square(picture, _SMALL, stretch) * _disc(_SMALL, 1)
    fine, coarse = (cv2.GaussianBlur(small, (0, 0), sigma) / _disc(_SMALL, 1, sigma) for sigma in (0.8, 3))
    spectra = _rings(fine - coarse, RINGS, 128)[:, :HARMONICS]
    return np.asarray(spectra / max(float(np.linalg.norm(spectra)), 1e-3), np.complex64)


def _correlations(first: np.ndarray, second: np.ndarray, angles: int) -> np.ndarray:
    """As [..., flipped, angle]."""
    products = np.stack([(first * second.conj()).sum(axis=-2), (first * second).sum(axis=-2)], axis=-2)
    products[..., 0] *= 2  # irfft counts the other harmonics twice
    return np.fft.irfft(products, angles) * (angles / 2)


def outline_match(first: np.ndarray, second: np.ndarray, stretch: bool) -> np.ndarray:
    """For pairs of outlines, their correlation at the best turn and flip.

    Quarter turns keep the whole picture, so the middle squares alone are not asked about them.
    """
    correlations = _correlations(first, second, 256)
    best = correlations.max(axis=(-2, -1))
    return np.asarray(best if stretch else np.where(best > correlations[..., ::64].max(axis=(-2, -1)), best, 0))


def _detail(square: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(square, (5, 5), 0.8) - cv2.GaussianBlur(square, (11, 11), 2)


def detail_match(first: np.ndarray, second: np.ndarray, stretch: bool) -> float:
    """Up to 1, how well the fine detail agrees at the best turn and flip, where it agrees least."""
    if (side := min(_DETAILED, *first.shape, *second.shape)) < _FEWEST_PIXELS:
        return 0.0
    one, other = (_detail(_square(picture, side, stretch)) for picture in (first, second))
    steps = 1440
    correlations = _correlations(_rings(one, side // 4, 360), _rings(other, side // 4, 360), steps)
    flipped, step = np.unravel_index(correlations.argmax(), correlations.shape)
    other = other[::-1] if flipped else other
    quarters = round(step * 4 / steps)
    if abs(step - quarters * steps / 4) <= 1:
        if not stretch:
            return 0.0
        other = np.ascontiguousarray(np.rot90(other, -quarters))
    else:
        centre = (side - 1) / 2
        turn = cv2.getRotationMatrix2D((centre, centre), -float(step) * 360 / steps, 1)
        other = cv2.warpAffine(np.ascontiguousarray(other), turn, (side, side), flags=cv2.INTER_CUBIC)
        # Turning loses or fills the corners.
        one, other = one * _disc(side, 5), other * _disc(side, 5)
    return _agreement(one, other)


def _agreement(one: np.ndarray, other: np.ndarray) -> float:
    """Correlation block by block. Blocks with less detail than is usual are forgiven in proportion."""
    energies = cv2.norm(one, cv2.NORM_L2SQR), cv2.norm(other, cv2.NORM_L2SQR)
    if min(energies) < 1e-3 or np.vdot(one, other) < MIN_DETAIL_MATCH * np.sqrt(energies[0] * energies[1]) * 0.8:
        return 0.0
    other = other * np.float32(np.sqrt(energies[0] / energies[1]))
    blocks = (max(2, len(one) // 16),) * 2
    shared, first, second = (
        cv2.resize(product, blocks, interpolation=cv2.INTER_AREA) for product in (one * other, one * one, other * other)
    )
    energy = (first + second) / 2
    usual = max(float(np.median(energy[energy > 0])), 0.02 * float(energy.mean()))
    typical = np.median((shared / (np.sqrt(first * second) + 1e-9))[energy >= usual * 0.5])
    return float(min(typical, ((shared + 2 * usual) / (energy + 2 * usual)).min()))
