"""The breast as acoustic maps: skin, fat, gland and muscle. Maps are float32, H x W, with depth along the rows."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator


@dataclass
class Tissue:
    """The acoustic maps of one view.

    Attributes:
        echo: Backscatter in dB relative to fat.
        loss: Attenuation in dB per pixel of depth, beyond that of ordinary tissue. It is negative in fluid.
    """

    echo: np.ndarray
    loss: np.ndarray

    def paint(self, weight: np.ndarray, echo: np.ndarray | float) -> None:
        """Blend the backscatter towards `echo`, by `weight` in [0, 1]."""
        self.echo += weight * (echo - self.echo)

    def attenuate(self, region: np.ndarray, decibels: float) -> None:
        """Add attenuation that totals `decibels` along the thickest column of `region`."""
        self.loss += region * (decibels / max(float(region.sum(axis=0).max()), 1.0))


def blur(image: np.ndarray, lateral: float, axial: float | None = None) -> np.ndarray:
    """Apply a Gaussian blur with these standard deviations in pixels. `axial` defaults to `lateral`."""
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigmaX=lateral, sigmaY=axial or lateral)


def sample_texture(rng: Generator, shape: tuple[int, ...], lateral: float, axial: float) -> np.ndarray:
    """Sample smooth noise of about unit variance, whose features measure `lateral` by `axial` pixels."""
    height, width = shape
    coarse = rng.standard_normal((int(height / axial) + 2, int(width / lateral) + 2), dtype=np.float32)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def make_coordinate_grid(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the column and the row of every pixel."""
    rows, columns = np.indices(shape, dtype=np.float32)
    return columns, rows


def simulate_breast(rng: Generator, shape: tuple[int, int]) -> Tissue:
    """Simulate flat tissue layers and warp them, so that streaks run parallel to the fasciae as in a real scan."""
    height, width = shape
    columns, rows = make_coordinate_grid(shape)
    skin = rng.uniform(0.04, 0.06) * height
    gland = height * (rng.uniform(0.2, 0.34) + 0.035 * sample_texture(rng, (1, width), 35, 2))
    muscle = height * (rng.uniform(0.72, 0.88) + 0.015 * sample_texture(rng, (1, width), 90, 2))
    streaks, patches = sample_texture(rng, shape, 22, 3.5), sample_texture(rng, shape, 30, 11)
    tissue = Tissue(1.9 * streaks + 0.8 * patches, np.zeros(shape, np.float32))
    tissue.paint(_draw_ligaments(rng, shape, skin, float(gland.mean())), 13.0)
    tissue.paint(_weigh_below(rows + 4 * patches, gland, 7), rng.uniform(6, 9) + 2.8 * streaks + 2.9 * patches)
    tissue.paint(_weigh_below(rows, muscle, 3), 1 + 3.2 * sample_texture(rng, shape, 45, 2.5))
    tissue.paint(_weigh_sheet(rows, muscle, 1.8), 12 + 2 * patches)
    tissue.paint(_weigh_sheet(rows, muscle + 0.14 * height, 2.2), 12 + 3 * patches)
    tissue.paint(1 - _weigh_below(rows, skin, 2), 7 + streaks)
    tissue.paint(_weigh_sheet(rows, 1.5, 1.5) + _weigh_sheet(rows, skin, 1.3), 12 + patches)
    sag = 7 * sample_texture(rng, shape, 130, 120) + rng.uniform(-0.12, 0.12) * (columns - width / 2)
    # The probe presses the skin flat, so the bending grows with depth.
    bent = rows + (sag + 1.4 * sample_texture(rng, shape, 24, 24)) * np.clip(rows / (0.45 * height), 0, 1)
    tissue.echo = cv2.remap(tissue.echo, columns, bent, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return tissue


def _weigh_below(rows: np.ndarray, depth: np.ndarray | float, softness: float) -> np.ndarray:
    return np.clip((rows - depth) / softness + 0.5, 0, 1)


def _weigh_sheet(rows: np.ndarray, depth: np.ndarray | float, thickness: float) -> np.ndarray:
    return np.clip(1.2 - np.abs(rows - depth) / (1.5 * thickness), 0, 1)


def _draw_ligaments(rng: Generator, shape: tuple[int, int], top: float, bottom: float) -> np.ndarray:
    """Draw Cooper's ligaments: thin arcs over the fat lobules."""
    canvas = np.zeros(shape, np.uint8)
    for _ in range(rng.integers(4, 8)):
        centre = (int(rng.uniform(0, shape[1])), int(bottom))
        axes = (int(rng.uniform(25, 70)), int(rng.uniform(0.3, 0.9) * (bottom - top)))
        start = rng.uniform(180, 260)
        cv2.ellipse(canvas, centre, axes, 0, start, start + 100, int(rng.uniform(130, 255)), 1, cv2.LINE_AA)
    return blur(canvas, 0.8) / 170
