"""Breast anatomy, with normal structures that mimic a lesion in a single slice. Lengths are in mm."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

CELL_MM = 0.5
SKIN_DB, FAT_DB, GLAND_DB, MUSCLE_DB = 8.0, -6.0, 3.0, -3.0
REFERENCE_AREA_MM2 = 72 * 78  # the skin area to which the counts of normal structures refer

Slices = tuple[slice, ...]


@dataclass
class Tissue:
    """Acoustic maps on a slice x depth x lateral grid of `CELL_MM` cells.

    Attributes:
        echo: Backscatter in dB.
        loss: Attenuation in dB per mm of depth. A negative value gives posterior enhancement.
        gland_top: The depth in mm at which the gland begins, slice x lateral.
        gland_bottom: The depth at which it ends.
    """

    echo: np.ndarray
    loss: np.ndarray
    gland_top: np.ndarray
    gland_bottom: np.ndarray

    @property
    def field(self) -> np.ndarray:
        """The size of the volume in mm."""
        return np.array(self.echo.shape) * CELL_MM

    def get_neighborhood(self, centre: np.ndarray, radius: np.ndarray | float) -> tuple[Slices, list[np.ndarray]]:
        """Return the index of the cells within `radius` of `centre`, and their offsets from it along each axis."""
        low, high = (np.clip((centre + side * radius) / CELL_MM + side, 0, self.echo.shape) for side in (-1, 1))
        slices = tuple(slice(int(a), int(b)) for a, b in zip(low, high, strict=True))
        return slices, [((i + 0.5) * CELL_MM - c).astype("f4") for i, c in zip(np.ogrid[slices], centre, strict=True)]

    def paint(self, slices: Slices, weight: np.ndarray, level: np.ndarray | float, loss: float = 0.0) -> None:
        """Blend the cells at `slices` towards the backscatter `level` and attenuation `loss`, by `weight` in [0, 1]."""
        self.echo[slices] += weight * (level - self.echo[slices])
        self.loss[slices] += weight * (loss - self.loss[slices])

    def paint_ellipsoid(self, centre: np.ndarray, radii: np.ndarray, level: float, loss: float = 0.0) -> None:
        """Paint an axis-aligned ellipsoid with a soft edge."""
        slices, offsets = self.get_neighborhood(centre, radii + 1)
        distance = np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True)))
        self.paint(slices, compute_ramp((1 - distance) * radii.min(), 0.8), level, loss)

    def get_gland_point(self, z: float, x: float, depth_fraction: float) -> np.ndarray:
        """Return the point at `z` and `x` whose depth lies `depth_fraction` of the way through the gland."""
        cell = tuple(np.clip(np.array([z, x]) / CELL_MM, 0, np.array(self.gland_top.shape) - 1).astype(int))
        return np.array(
            [z, self.gland_top[cell] + depth_fraction * (self.gland_bottom[cell] - self.gland_top[cell]), x]
        )


def simulate_breast(rng: Generator, field: tuple[float, float, float]) -> Tissue:
    """Simulate skin, fat, gland, muscle, ducts and ribs in a volume of size `field` (slice, depth, lateral)."""
    shape = tuple(round(side / CELL_MM) for side in field)
    depth, plan = (np.arange(shape[1], dtype=np.float32)[:, None] + 0.5) * CELL_MM, (shape[0], 1, shape[2])
    top = rng.uniform(5, 9) + 1.8 * sample_smooth_noise(rng, plan, (9, 1, 7))
    wall = field[1] - rng.uniform(7, 11) + 1.0 * sample_smooth_noise(rng, plan, (30, 1, 30))
    bottom = wall - (2.5 + 1.5 * sample_smooth_noise(rng, plan, (12, 1, 10))).clip(0)
    strands = sample_smooth_noise(rng, shape, (5, 1.5, 4))
    gland = compute_ramp(depth - top, 1.0) * compute_ramp(bottom - depth, 1.0)
    echo = FAT_DB + 7 * compute_ramp(0.12 - np.abs(strands), 0.2) + 0.7 * strands
    echo += gland * (GLAND_DB + rng.uniform(1.8, 3.0) * sample_smooth_noise(rng, shape, (3.5, 1.8, 3)) - echo)
    echo += compute_ramp(depth - wall, 0.6) * (MUSCLE_DB + 2.5 * sample_smooth_noise(rng, shape, (8, 0.7, 12)) - echo)
    echo += compute_ramp(rng.uniform(1.2, 2) - depth, 0.5) * (SKIN_DB - echo)
    tissue = Tissue(echo.astype(np.float32), np.zeros(shape, np.float32), top[:, 0], bottom[:, 0])
    area = field[0] * field[2] / REFERENCE_AREA_MM2
    nipple = rng.uniform(0.2, 0.8, 3) * (field[0], 0, field[2]) + np.array([0, 2, 0])
    for _ in range(round(rng.integers(5, 10) * area)):
        _add_fat_lobule(rng, tissue)
    for _ in range(round(rng.integers(3, 8) * area**0.5)):
        _add_duct(rng, tissue, nipple)
    for _ in range(round(rng.integers(2, 6) * area)):  # Cooper's ligaments cast shadows from the top of the gland
        peak = tissue.get_gland_point(rng.uniform(0, field[0]), rng.uniform(0, field[2]), 0)
        tissue.paint_ellipsoid(peak, rng.uniform((1.5, 0.8, 1.2), (5, 1.2, 3.5)), SKIN_DB, rng.uniform(3, 7))
    tissue.paint_ellipsoid(nipple, rng.uniform((4, 3, 4), (7, 5, 7)), rng.uniform(-13, -7), rng.uniform(0.8, 2))
    _add_ribs(rng, tissue, float(wall.mean()))
    return tissue


def _add_fat_lobule(rng: Generator, tissue: Tissue) -> None:
    """Add a lobule that is isolated in one slice, and joins the fat above or below the gland in others."""
    z, _, x = rng.uniform(0, tissue.field)
    depth_fraction, radius = rng.uniform(0.25, 0.75), rng.uniform(2, 6)
    level, run = FAT_DB + rng.uniform(-4.5, 0), rng.choice((-1, 1)) * rng.uniform(8, 20)
    drift, end = rng.normal(0, 4), rng.choice((-0.1, 1.1), p=(0.7, 0.3))
    for t in np.linspace(0, 1, 9):
        centre = tissue.get_gland_point(z + t * run, x + t * drift, depth_fraction + t**2 * (end - depth_fraction))
        tissue.paint_ellipsoid(centre, radius * (1 - 0.35 * t) * np.array([1.1, 0.6, 1.2]), level)


def _add_duct(rng: Generator, tissue: Tissue, nipple: np.ndarray) -> None:
    """Add a winding hypoechoic tube from the nipple, which looks round in cross-section."""
    angle, radius, level = rng.uniform(0, 2 * np.pi), rng.uniform(0.9, 2.2), rng.uniform(-17, -8)
    z, _, x = nipple
    depth_fraction, phase = rng.uniform(0.25, 0.75), rng.uniform(0, 2 * np.pi)
    for step in range(rng.integers(20, 50)):
        angle += rng.normal(0, 0.08)
        z, x = z + np.cos(angle), x + np.sin(angle)
        width = radius * (1 + 0.3 * np.sin(phase + step / 3))
        tissue.paint_ellipsoid(
            tissue.get_gland_point(z, x, depth_fraction * min(step / 8, 1)), width * np.array([1.1, 0.85, 1.1]), level
        )


def _add_ribs(rng: Generator, tissue: Tissue, wall: float) -> None:
    """Add ribs, which appear in each slice as hypoechoic ovals with a shadow."""
    slices, (z, y, x) = tissue.get_neighborhood(np.array([0, wall + 4.5, 0]), np.array([np.inf, 5, np.inf]))
    angle, pitch = rng.uniform(-0.7, 0.7), rng.uniform(26, 36)
    across = (x * np.cos(angle) + z * np.sin(angle) + rng.uniform(0, pitch)) % pitch - pitch / 2
    distance = np.sqrt((across / rng.uniform(5, 7.5)) ** 2 + (y / 3.5) ** 2)
    tissue.paint(slices, compute_ramp(3.5 * (1 - distance), 0.8), rng.uniform(-15, -9), rng.uniform(0.8, 2))


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], grain: tuple[float, float, float]) -> np.ndarray:
    """Sample smooth noise with a standard deviation near 1 and features about `grain` mm in size."""
    knots = [int(side * CELL_MM / size) + 2 if side > 1 else 1 for side, size in zip(shape, grain, strict=True)]
    coarse = rng.standard_normal(knots, np.float32)
    planes = np.stack([cv2.resize(plane, (shape[2], shape[1]), interpolation=cv2.INTER_CUBIC) for plane in coarse])
    flat = planes.reshape(len(planes), -1)
    return 1.2 * cv2.resize(flat, (flat.shape[1], shape[0]), interpolation=cv2.INTER_CUBIC).reshape(shape)


def compute_ramp(distance: np.ndarray, width: float) -> np.ndarray:
    """Map a signed `distance` to a ramp from 0 to 1 over `width`, with 0.5 at distance 0."""
    return (distance / width + 0.5).clip(0, 1).astype(np.float32, copy=False)
