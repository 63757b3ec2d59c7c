"""The scanners of two sites: random scatterers, a beam that spans neighbouring slices, and log compression."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bus_seg.simulate.abus.anatomy import CELL_MM, Tissue

NOISE_FLOOR_DB = -24.0


@dataclass(frozen=True)
class Scanner:
    """The imaging parameters of one site.

    Attributes:
        spacing: The voxel size in mm: slice, depth, lateral.
        beam: The standard deviations of the point-spread function in mm, in that order.
        white_db: The echo level that maps to white.
        range_db: The dynamic range.
        fade_db: The attenuation from top to bottom that remains after time-gain compensation.
        gamma: The exponent of the intensity curve.
    """

    spacing: tuple[float, float, float]
    beam: tuple[float, float, float]
    white_db: float
    range_db: float
    fade_db: float
    gamma: float

    def get_volume_shape(self, tissue: Tissue) -> tuple[int, ...]:
        """Return the shape of this scanner's volume of `tissue`."""
        return tuple(round(side / step) for side, step in zip(tissue.field, self.spacing, strict=True))

    def resample_slices(self, values: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Resample a map on the tissue's grid to `shape`, and yield it slice by slice."""
        for position in ((np.arange(shape[0]) + 0.5) * len(values) / shape[0] - 0.5).clip(0, len(values) - 1):
            index, weight = min(int(position), len(values) - 2), position - min(int(position), len(values) - 2)
            yield cv2.resize(cv2.addWeighted(values[index], 1 - weight, values[index + 1], weight, 0), shape[:0:-1])

    def scan(self, rng: Generator, tissue: Tissue) -> np.ndarray:
        """Return a uint8 volume of `tissue`, with new speckle."""
        shape = self.get_volume_shape(tissue)
        fade = self.fade_db * rng.uniform(0.6, 1.4) * np.linspace(0, 1, tissue.echo.shape[1], dtype="f4")[:, None] ** 2
        level = tissue.echo - CELL_MM * np.cumsum(tissue.loss, axis=1).clip(-12, 40) - fade
        volume, gain = np.empty(shape, np.uint8), rng.uniform(-2, 2)
        echoes, speckles = self.resample_slices(level, shape), self._generate_speckle(rng, shape)
        for plane, echo, speckle in zip(volume, echoes, speckles, strict=False):
            power = self._blur(np.exp(echo * np.float32(np.log(10) / 10))) + np.float32(10 ** (NOISE_FLOOR_DB / 10))
            decibels = 10 * np.log10(cv2.GaussianBlur(power * speckle, (3, 3), 0.5))
            plane[:] = 255 * (1 + (decibels + gain - self.white_db) / self.range_db).clip(0, 1) ** self.gamma
        return volume

    def _generate_speckle(self, rng: Generator, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yield, for each slice, the squared envelope of complex scatterers, with a mean of 1."""
        weights = np.exp(-0.5 * (np.arange(-1, 2) * self.spacing[0] / self.beam[0]) ** 2).tolist()
        planes: deque[np.ndarray] = deque(maxlen=len(weights))
        while True:
            planes.append(self._blur(rng.standard_normal((*shape[1:], 2), np.float32)))
            if len(planes) == len(weights):
                real, imaginary = cv2.split(np.add.reduce([w * p for w, p in zip(weights, planes, strict=True)]))
                power = real**2 + imaginary**2 + 1e-12
                yield power / power.mean()

    def _blur(self, plane: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(plane, (0, 0), self.beam[2] / self.spacing[2], sigmaY=self.beam[1] / self.spacing[1])


SITES = {
    "a": Scanner((0.5, 0.25, 0.33), beam=(0.45, 0.16, 0.33), white_db=18, range_db=46, fade_db=5, gamma=1.4),
    "b": Scanner((0.6, 0.2, 0.4), beam=(0.7, 0.24, 0.52), white_db=17, range_db=58, fade_db=10, gamma=1.8),
}
