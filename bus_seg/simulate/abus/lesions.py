"""Simulated lesions from 3 to 40 mm."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from bus_seg.simulate.abus.anatomy import SKIN_DB, Tissue, compute_ramp, sample_smooth_noise

SMALL_LESION_FRACTION = 1 / 3
MAX_HEIGHT_MM = 22


@dataclass(frozen=True)
class Mass:
    """The properties of a lesion, which are the same in every view.

    Attributes:
        radii: The semi-axes in mm: slice, depth, lateral.
        level: Backscatter in dB.
        loss: Attenuation in dB per mm.
        margin: The width in mm of the transition to the tissue.
        roughness: The amplitude of the surface's irregularity, as a fraction of the radius.
    """

    radii: np.ndarray
    level: float
    loss: float
    margin: float
    roughness: float
    malignant: bool
    birads: str


def sample_mass(rng: Generator) -> Mass:
    """Sample a cyst, a solid benign mass or a malignant one."""
    is_small = rng.random() < SMALL_LESION_FRACTION
    size = rng.uniform(3.2, 9.6) if is_small else 10.6 * (37 / 10.6) ** (rng.random() ** 1.6)
    is_malignant = rng.random() < (0.2 if is_small else 0.4)
    z, x = rng.permutation([1.0, rng.uniform(0.7, 1)])
    height = min(size * (rng.uniform(0.65, 1) if is_malignant else rng.uniform(0.5, 0.8)), MAX_HEIGHT_MM)
    radii = np.array([z * size, height, x * size]) / 2
    if is_malignant:
        level, loss, margin, roughness = rng.uniform((-15, 0, 1, 0.08), (-7, 0.9, 2.5, 0.2))
        return Mass(radii, level, loss, margin, roughness, True, "5" if roughness > 0.14 else "4")
    if rng.random() < 0.35:  # a cyst
        return Mass(radii, rng.uniform(-24, -16), -0.4, 0.5, 0.02, False, "2")
    level, loss, margin, roughness = rng.uniform((-13, -0.25, 0.5, 0.02), (-6.5, 0.1, 1.4, 0.1))
    return Mass(radii, level, loss, margin, roughness, False, "4" if roughness > 0.085 else "3")


def add_mass(rng: Generator, tissue: Tissue, mass: Mass, others: list[np.ndarray]) -> np.ndarray | None:
    """Paint `mass` at a random position in the gland where it overlaps no other mass.

    Args:
        others: The signed distance maps of the masses added earlier.

    Returns:
        Its signed distance map in mm, positive inside, or None if 20 positions all overlapped.
    """
    for _ in range(20):
        z, _, x = rng.uniform(mass.radii + 2, np.maximum(tissue.field - mass.radii - 2, mass.radii + 2))
        centre = tissue.get_gland_point(z, x, rng.uniform(0.2, 0.8))
        centre[1] = max(centre[1], mass.radii[1] + 3)
        slices, offsets = tissue.get_neighborhood(centre, 1.3 * mass.radii + 2)
        if not any((other[slices] > 0).any() for other in others):
            break
    else:
        return None
    distance = np.sqrt(sum((offset / radius) ** 2 for offset, radius in zip(offsets, mass.radii, strict=True)))
    lobe = max(mass.radii.max() / 2.5, 1.5)
    bumps = mass.roughness * np.abs(sample_smooth_noise(rng, distance.shape, (lobe, lobe, lobe))).clip(0, 2.5)
    signed_distance = (1 + mass.roughness / 2 - bumps - distance) * mass.radii.min()
    if mass.malignant and rng.random() < 0.5:  # an echogenic halo
        tissue.paint(slices, 0.5 * compute_ramp(signed_distance + 1.2, 1.0), SKIN_DB)
    texture = (1.8 if mass.malignant else 0.7) * sample_smooth_noise(rng, distance.shape, (2, 2, 2))
    tissue.paint(
        slices, compute_ramp(signed_distance, min(mass.margin, mass.radii.min())), mass.level + texture, mass.loss
    )
    distance_map = np.full(tissue.echo.shape, -1, np.float32)
    distance_map[slices] = signed_distance
    return distance_map
