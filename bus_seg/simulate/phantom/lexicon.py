"""Masses that show features of the BI-RADS lexicon, with a label map of those features."""

from enum import IntEnum

import cv2
import numpy as np
from numpy.random import Generator

from bus_seg.simulate.phantom.anatomy import Tissue, blur, make_coordinate_grid, sample_texture
from bus_seg.simulate.phantom.lesions import ANGLES, compute_contour, fill_polygon, paint_mass, sample_radii


class Feature(IntEnum):
    """A feature of the lexicon. The value is its label in the masks."""

    MASS = 1
    SHADOWING = 2
    ANGULAR = 3
    MICROLOBULATION = 4
    TALLER = 5
    DUCT = 6
    CALCIFICATION = 7


NAMES = {
    Feature.MASS: "hypoechoic mass",
    Feature.SHADOWING: "shadowing",
    Feature.ANGULAR: "angular margin",
    Feature.MICROLOBULATION: "microlobulation",
    Feature.TALLER: "taller-than-wide",
    Feature.DUCT: "duct extension",
    Feature.CALCIFICATION: "calcification",
}


def sample_features(rng: Generator, malignant: bool) -> set[Feature]:
    """Sample at most one suspicious feature for a benign mass, and at least two for a malignant one."""
    count = rng.integers(2, 6) if malignant else rng.integers(0, 2)
    return {Feature(value) for value in rng.choice(list(Feature)[1:], count, replace=False)}


def add_features(rng: Generator, tissue: Tissue, features: set[Feature]) -> np.ndarray:
    """Paint one mass into the tissue and return its uint8 label map.

    The body of the mass is TALLER when it is taller than wide and MASS otherwise. Other features lie on or beside it.
    """
    height, width = shape = tissue.echo.shape
    taller = Feature.TALLER in features
    axes = height * rng.uniform(0.85, 1.15) * np.array([0.125, 0.2] if taller else [0.23, 0.14])
    centre = np.array([rng.uniform(0.36, 0.64) * width, rng.uniform(0.39, 0.48) * height])
    contour = compute_contour(centre, axes, sample_radii(rng, 0.025, 7), rng.uniform(-0.15, 0.15))
    body = fill_polygon(shape, contour)
    labels = np.zeros(shape, np.uint8)
    # Each margin feature has its own arc of the contour: the duct one side, the others the top and the far side.
    side = int(rng.choice([0, 180]))
    corner, lobes = rng.permutation([270, 180 - side])
    if Feature.DUCT in features:
        labels[_draw_duct(rng, shape, centre, contour[_get_contour_index(side)])] = Feature.DUCT
    if Feature.ANGULAR in features:
        labels[_draw_angular_margin(rng, shape, centre, contour, corner)] = Feature.ANGULAR
    labels[body] = Feature.TALLER if taller else Feature.MASS
    if Feature.MICROLOBULATION in features:
        labels[_draw_lobules(rng, shape, contour, lobes)] = Feature.MICROLOBULATION
    # The halo keeps fine margins visible where they reach into dark fat.
    tissue.paint(np.clip(2.5 * blur(labels > 0, 5.0), 0, 0.7), 8.0)
    paint_mass(rng, tissue, labels > 0, rng.uniform(-17, -12), 1.0)
    if Feature.CALCIFICATION in features:
        spots = _draw_calcifications(rng, shape, centre, axes)
        tissue.paint(blur(spots, 0.7), 20.0)
        labels[spots] = Feature.CALCIFICATION
    if Feature.SHADOWING in features:
        labels[_cast_shadow(rng, tissue, body, centre, axes) & (labels == 0)] = Feature.SHADOWING
    return labels


def _get_contour_index(degrees: float) -> int:
    """Return the contour index of a direction, measured clockwise on the screen from the right."""
    return round(degrees / 360 * len(ANGLES)) % len(ANGLES)


def _draw_duct(rng: Generator, shape: tuple[int, ...], centre: np.ndarray, origin: np.ndarray) -> np.ndarray:
    along = np.linspace(-0.15, 1, 16)
    x = origin[0] + np.sign(origin[0] - centre[0]) * rng.uniform(0.17, 0.27) * shape[1] * along
    y = origin[1] + rng.uniform(-18, 4) * along + rng.uniform(-4, 4) * np.sin(2 * np.pi * along)
    half = rng.uniform(4, 5.5) * np.sqrt(1.1 - along**4)
    return fill_polygon(shape, np.concatenate([np.c_[x, y - half], np.c_[x, y + half][::-1]]))


def _draw_angular_margin(
    rng: Generator, shape: tuple[int, ...], centre: np.ndarray, contour: np.ndarray, degrees: float
) -> np.ndarray:
    degrees += rng.uniform(-12, 12)
    outward = contour[_get_contour_index(degrees)] - centre
    tip = contour[_get_contour_index(degrees)] + outward / np.linalg.norm(outward) * rng.uniform(0.11, 0.15) * shape[0]
    return fill_polygon(
        shape, np.array([contour[_get_contour_index(degrees - 32)], tip, contour[_get_contour_index(degrees + 32)]])
    )


def _draw_lobules(rng: Generator, shape: tuple[int, ...], contour: np.ndarray, degrees: float) -> np.ndarray:
    """Draw a row of small, adjacent discs along the contour."""
    canvas = np.zeros(shape, np.uint8)
    arc = contour[[_get_contour_index(degrees + offset) for offset in range(-52, 53, 2)]]
    length = np.r_[0, np.cumsum(np.linalg.norm(np.diff(arc, axis=0), axis=1))]
    for x, y in arc[np.searchsorted(length, np.arange(0, length[-1], 13))]:
        cv2.circle(canvas, (round(x), round(y)), int(rng.integers(5, 7)), 1, cv2.FILLED)
    return canvas > 0


def _draw_calcifications(rng: Generator, shape: tuple[int, ...], centre: np.ndarray, axes: np.ndarray) -> np.ndarray:
    canvas = np.zeros(shape, np.uint8)
    for _ in range(rng.integers(3, 7)):
        x, y = centre + axes * rng.uniform(-0.5, 0.5, 2)
        radii = (int(rng.integers(3, 5)), int(rng.integers(2, 4)))
        cv2.ellipse(canvas, (round(x), round(y)), radii, rng.uniform(-30, 30), 0, 360, 1, cv2.FILLED)
    return canvas > 0


def _cast_shadow(rng: Generator, tissue: Tissue, body: np.ndarray, centre: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Attenuate the beam in the deep half of the mass, and return where at least half of that loss applies."""
    columns, rows = make_coordinate_grid(body.shape)
    absorber = body & (rows > centre[1]) & (np.abs(columns - centre[0]) < rng.uniform(0.7, 0.85) * axes[0])
    loss_fraction = absorber / np.maximum(absorber.sum(axis=0), 1).astype(np.float32)
    tissue.attenuate(loss_fraction * (1 + 0.1 * sample_texture(rng, (1, body.shape[1]), 9, 2)), rng.uniform(13, 17))
    return np.cumsum(loss_fraction, axis=0) > 0.5
