"""Image formation: random scatterers, a point-spread function, envelope detection and log compression."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bus_seg.simulate.phantom.anatomy import Tissue, blur

NOISE_FLOOR_DB = -25.0


@dataclass(frozen=True)
class Scanner:
    """The imaging parameters of one scanner.

    Attributes:
        widths: The range of image widths in pixels, with an exclusive end.
        heights: The range of image heights, likewise.
        field_mm: The width of the probe.
        beam: The lateral and axial standard deviation of the point-spread function at the focus, in pixels.
        smoothing: The standard deviation of the speckle filter, in pixels.
        white_db: The echo level that maps to white.
        range_db: The dynamic range.
        fade_db: The attenuation from top to bottom that remains after time-gain compensation.
    """

    widths: tuple[int, int]
    heights: tuple[int, int]
    field_mm: float
    beam: tuple[float, float]
    smoothing: float
    white_db: float
    range_db: float
    fade_db: float

    def sample_image_shape(self, rng: Generator) -> tuple[int, int]:
        """Sample an image's height and width."""
        return int(rng.integers(*self.heights)), int(rng.integers(*self.widths))

    def scan(self, rng: Generator, tissue: Tissue) -> np.ndarray:
        """Return one uint8 B-mode frame of `tissue`, with new speckle."""
        depth = np.linspace(0, 1, len(tissue.echo), dtype=np.float32)[:, None]
        level = tissue.echo - blur(np.cumsum(tissue.loss, axis=0), 2.0, 0.5) - self.fade_db * depth**2
        power = self._compute_echo_power(rng, np.exp(level * np.float32(np.log(10) / 20)), depth)
        power += 10 ** (NOISE_FLOOR_DB / 10) * blur(rng.standard_exponential(power.shape, dtype=np.float32), 0.8, 0.5)
        decibels = 10 * np.log10(blur(power, 1.4 * self.smoothing, self.smoothing))
        intensities = np.clip(1 + (decibels - self.white_db + rng.uniform(-1.5, 1.5)) / self.range_db, 0, 1)
        return (255 * intensities**1.6).astype(np.uint8)

    def _compute_echo_power(self, rng: Generator, amplitude: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Return the squared envelope. The scatterers' two channels are their real and imaginary parts."""
        scatterers = rng.standard_normal((*amplitude.shape, 2), dtype=np.float32) * amplitude[..., None]
        lateral, axial = self.beam
        focused, spread = (_compute_beam_power(scatterers, lateral * factor, axial) for factor in (1.0, 1.8))
        return focused + np.clip(1.6 * depth - 0.5, 0, 1) * (spread - focused)


def _compute_beam_power(scatterers: np.ndarray, lateral: float, axial: float) -> np.ndarray:
    real, imaginary = cv2.split(blur(scatterers, lateral, axial))
    # This factor undoes the variance lost to the blur, so that 0 dB is fat at any beam width.
    return (real**2 + imaginary**2) * (2 * np.pi * lateral * axial)


SCANNERS = {
    "a": Scanner(
        widths=(216, 281), heights=(160, 211), field_mm=38, beam=(1.1, 0.5), smoothing=0.55,
        white_db=22, range_db=48, fade_db=7,
    ),
    "b": Scanner(
        widths=(168, 211), heights=(216, 261), field_mm=44, beam=(1.6, 0.8), smoothing=0.9,
        white_db=21, range_db=60, fade_db=13,
    ),
}  # fmt: skip
