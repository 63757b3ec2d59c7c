"""Benign and malignant masses: their contours, and their effects on the tissue and the beam."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bus_seg.simulate.phantom.anatomy import Tissue, blur, make_coordinate_grid, sample_texture

ANGLES = np.linspace(0, 2 * np.pi, 180, endpoint=False)


@dataclass(frozen=True)
class Lesion:
    """The properties of a lesion, which are the same in every view.

    Attributes:
        width: A fraction of the image width.
        aspect: Height divided by width.
        echo_db: Backscatter relative to fat.
        shadow_db: Attenuation behind the lesion. A negative value gives posterior enhancement.
        radii: The contour's relative radius, about 1, at each of `ANGLES`.
    """

    malignant: bool
    width: float
    aspect: float
    echo_db: float
    shadow_db: float
    radii: np.ndarray


def sample_lesion(rng: Generator, malignant: bool) -> Lesion:
    """Sample a spiculated, shadowing lesion if `malignant`, and otherwise a smooth, enhancing one."""
    width = rng.uniform(0.22, 0.43)
    if malignant:
        radii = sample_radii(rng, 0.075, 8) + _sample_spicules(rng)
        return Lesion(True, 0.85 * width, rng.uniform(0.75, 1.2), rng.uniform(-14, -10), rng.uniform(6, 12), radii)
    return Lesion(
        False, width, rng.uniform(0.45, 0.72), rng.uniform(-22, -10), rng.uniform(-7, -2), sample_radii(rng, 0.04, 5)
    )


def sample_radii(rng: Generator, strength: float, harmonics: int) -> np.ndarray:
    """Sample the radii at `ANGLES` of a unit circle perturbed by `harmonics`, with amplitudes near `strength`."""
    orders = np.arange(2, harmonics + 1)[:, None]
    weights = rng.normal(0, strength, orders.shape) * np.sqrt(2 / orders)
    return 1 + (weights * np.cos(orders * ANGLES + rng.uniform(0, 2 * np.pi, orders.shape))).sum(axis=0)


def _sample_spicules(rng: Generator) -> np.ndarray:
    size = (int(rng.integers(5, 10)), 1)
    distance = np.abs((ANGLES - rng.uniform(0, 2 * np.pi, size) + np.pi) % (2 * np.pi) - np.pi)
    return (rng.uniform(0.15, 0.42, size) * np.clip(1 - distance / 0.24, 0, 1) ** 1.5).max(axis=0)


def compute_contour(centre: np.ndarray, axes: np.ndarray, radii: np.ndarray, tilt: float) -> np.ndarray:
    """Return (x, y) points at `ANGLES` on an ellipse with semi-axes `axes`, scaled by `radii`, rotated by `tilt`."""
    points = (axes[0] * np.cos(ANGLES) + 1j * axes[1] * np.sin(ANGLES)) * radii * np.exp(1j * tilt)
    return centre + np.stack([points.real, points.imag], axis=1)


def fill_polygon(shape: tuple[int, ...], points: np.ndarray) -> np.ndarray:
    """Rasterise the polygon with (x, y) `points` as a boolean mask."""
    canvas = np.zeros(shape, np.uint8)
    cv2.fillPoly(canvas, [np.round(points).astype(np.int32)], 1)
    return canvas > 0


def add_lesions(rng: Generator, tissue: Tissue, lesion: Lesion, count: int) -> np.ndarray:
    """Paint `count` instances of `lesion` side by side into `tissue`, and return their boolean mask."""
    height, width = shape = tissue.echo.shape
    mask = np.zeros(shape, bool)
    strip_width = width / count
    for index in range(count):
        half_width = min(lesion.width * rng.uniform(0.9, 1.1) * width, 0.5 * strip_width) / 2
        axes = np.array([half_width, min(half_width * lesion.aspect, 0.22 * height)])
        extent = 1.5 * axes if lesion.malignant else 1.2 * axes
        x = index * strip_width + rng.uniform(extent[0] + 3, strip_width - extent[0] - 3)
        y = max(rng.uniform(0.28, 0.55) * height, 0.08 * height + extent[1])
        centre = np.array([x, y])
        region = fill_polygon(
            shape, compute_contour(centre, axes, lesion.radii * sample_radii(rng, 0.02, 12), rng.uniform(-0.25, 0.25))
        )
        # Bending the layers now would move the first lesion off its mask.
        if not lesion.malignant and index == 0:
            displace_layers(tissue, centre, axes)
        (_paint_malignant if lesion.malignant else _paint_benign)(rng, tissue, region, lesion)
        mask |= region
    return mask


def displace_layers(tissue: Tissue, centre: np.ndarray, axes: np.ndarray) -> None:
    """Warp the tissue layers around an elliptical mass with this `centre` and semi-axes, in pixels."""
    columns, rows = make_coordinate_grid(tissue.echo.shape)
    (x, y), (half_width, half_height) = centre.tolist(), axes.tolist()
    weight = np.exp(-0.4 * (((columns - x) / half_width) ** 2 + ((rows - y) / half_height) ** 2))
    tissue.echo = cv2.remap(tissue.echo, columns, rows - 0.8 * (rows - y) * weight, cv2.INTER_LINEAR)


def paint_mass(rng: Generator, tissue: Tissue, region: np.ndarray, echo_db: float, softness: float) -> None:
    """Fill `region` with texture around `echo_db`, blurring its edge by `softness` pixels."""
    # The beam smears bright tissue into a dark mass, so the dark area is drawn a little wider than its mask.
    weight = np.clip(1.3 * blur(region, softness), 0, 1)
    tissue.paint(weight, echo_db + 2.6 * sample_texture(rng, region.shape, 11, 4))


def _paint_benign(rng: Generator, tissue: Tissue, region: np.ndarray, lesion: Lesion) -> None:
    """Paint a capsule that is bright where it faces the probe, and edge shadows where the beam is tangent to it."""
    soft = blur(region, 2.0)
    facing, grazing = (np.abs(slope) for slope in np.gradient(soft))
    tissue.paint(np.clip(5 * facing, 0, 0.8), 11.0)
    paint_mass(rng, tissue, region, lesion.echo_db, 1.2)
    tissue.attenuate(soft, lesion.shadow_db)
    tissue.attenuate(grazing**2, rng.uniform(1, 6))


def _paint_malignant(rng: Generator, tissue: Tissue, region: np.ndarray, lesion: Lesion) -> None:
    """Paint an echogenic halo, an indistinct margin and an uneven shadow."""
    tissue.paint(np.clip(1.5 * blur(region, 5.0), 0, 0.6), 9.0)
    paint_mass(rng, tissue, region, lesion.echo_db, 2.4)
    tissue.attenuate(region * (1 + 0.2 * sample_texture(rng, (1, region.shape[1]), 9, 2)), lesion.shadow_db)
