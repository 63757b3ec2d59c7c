"""Classification of an image by its pixels: scan, mask, probability map or blank."""

from enum import Enum

import cv2
import numpy as np

MAX_SAMPLED_SIDE = 400  # larger images are subsampled
MAX_FLAT_LEVELS = 8  # an image with no more values is a mask
COARSE_SIDE = 64
MAX_MAP_PEAKS = 9  # at COARSE_SIDE; sampled scans of the four public datasets have 12 or more, even when padded


class ContentType(Enum):
    """What an image shows."""

    SCAN = "scan"
    MASK = "mask"  # flat areas with hard, soft or lossy edges
    PROBABILITIES = "probability map"
    BLANK = "blank image"


def classify_content(values: np.ndarray) -> ContentType:
    """Classify H x W unsigned intensities by their intermediate values, which are speckled only in a scan."""
    step = max(1, max(values.shape) // MAX_SAMPLED_SIDE)
    sample = np.ascontiguousarray(values[::step, ::step])
    maximum = values.max().item()
    if maximum == values.min():
        return ContentType.BLANK
    levels = sample if sample.dtype == np.uint8 else (sample * (255 / maximum)).astype(np.uint8)
    histogram = cv2.calcHist([levels], [0], None, [256], [0, 256]).ravel()
    if np.count_nonzero(histogram) <= MAX_FLAT_LEVELS:
        return ContentType.MASK
    peak = int(levels.max())
    margin = peak // 20 + 1
    is_intermediate = cv2.erode(cv2.inRange(levels, margin, peak - margin), np.ones((5, 5), np.uint8)) > 0
    if is_intermediate.mean() < 0.002:
        return ContentType.MASK
    # A median filter preserves slopes and steps, and only lowers a smooth peak. Speckle deviates in both directions.
    residuals = (levels.astype(np.int16) - cv2.medianBlur(levels, 5))[is_intermediate]
    speckle_count = 2 * min(np.count_nonzero(sign * residuals > max(1, peak // 100)) for sign in (1, -1))
    is_speckled = speckle_count > max(0.1 * len(residuals), 0.01 * levels.size)
    dark_fraction = histogram[:margin].sum() / levels.size
    if not is_speckled and (dark_fraction > 0.4 or histogram.max() > 0.4 * levels.size):
        return ContentType.PROBABILITIES
    return ContentType.PROBABILITIES if dark_fraction > 0.1 and _has_smooth_blobs(levels, margin) else ContentType.SCAN


def _has_smooth_blobs(levels: np.ndarray, dark_limit: int) -> bool:
    """Return whether an image is a few blobs that fade below `dark_limit`, apart from its finest texture.

    Upsampling layers leave a checkerboard in a probability map, which resembles speckle only at the finest scale.
    """
    coarse = cv2.resize(levels.astype(np.float32), (COARSE_SIDE, COARSE_SIDE), interpolation=cv2.INTER_AREA)
    coarse = cv2.GaussianBlur(coarse, (0, 0), 0.7)
    is_peak = (coarse == cv2.dilate(coarse, np.ones((3, 3)))) & (abs(coarse / coarse.max() - 0.5) < 0.4)
    is_bright = (levels >= dark_limit).astype(np.uint8)
    border = levels[is_bright > cv2.erode(is_bright, np.ones((3, 3), np.uint8))]  # cropped tissue ends abruptly
    return bool(is_peak.sum() <= MAX_MAP_PEAKS and np.percentile(border, 75) < 3 * dark_limit)
