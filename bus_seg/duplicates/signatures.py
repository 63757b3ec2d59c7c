"""A fixed-length signature of an image's speckle, from which near-duplicates are found.

A signature is a list of keypoints, each a position, a size and a coarse summary of the gradients around it. It holds no
pixels, no brightness and no keypoints on sharp text.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

SIGNATURE_VERSION = 1
MAX_KEYPOINTS = 720
DESCRIPTOR_BITS = 128
_RECORD = np.dtype([("xy", "<i2", 2), ("size", "<u2"), ("bits", "u1", DESCRIPTOR_BITS // 8)])
SIGNATURE_BYTES = MAX_KEYPOINTS * _RECORD.itemsize
GRID_SIDE = 5  # cells along each side of the grid over the middle of an image
GRID_MARGIN = 0.15  # fraction of each side outside that grid, where scanners draw their graphics

WORKING_SIDE = 224  # every image is scaled to the area of this square; all lengths are in its pixels
_STEPS_PER_PIXEL = 16
_MAX_ASPECT = 16
_CLEARANCE = 1.5  # keypoint sizes between a keypoint and any graphics
_SHARP_STEP = 80  # intensity levels
_SHARP_RATIO = 3  # times the median step, so that fine raw speckle is not taken for text


class Keypoints(NamedTuple):
    """K keypoints: `xy` (K x 2, from the image's centre), `size` (K) and packed descriptor `bits` (K x 16)."""

    xy: np.ndarray
    size: np.ndarray
    bits: np.ndarray


class Orientation(NamedTuple):
    """One of the eight orientations of an image: optionally transposed, then optionally flipped along each axis."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @property
    def matrix(self) -> np.ndarray:
        """The 2 x 2 matrix that maps a column vector (x, y) to this orientation."""
        signs = np.diag(np.where([self.flip_x, self.flip_y], -1, 1)).astype(np.float32)
        return signs[:, ::-1] if self.transpose else signs


ORIENTATIONS = tuple(Orientation(*choice) for choice in product((False, True), repeat=3))  # upright first


def compute_signature(image: np.ndarray) -> np.ndarray:
    """Return SIGNATURE_BYTES of uint8 for an H x W uint8 image. A blank image gives zeros, which match nothing."""
    records = np.zeros(MAX_KEYPOINTS, _RECORD)
    if max(image.shape) < _MAX_ASPECT * min(image.shape):
        keypoints = _detect_keypoints(image)
        filled = records[: len(keypoints.size)]
        filled["xy"] = np.rint(keypoints.xy * _STEPS_PER_PIXEL)
        filled["size"] = np.rint(keypoints.size * _STEPS_PER_PIXEL)
        filled["bits"] = keypoints.bits
    return records.view(np.uint8)


def compact_signature(packed: np.ndarray) -> np.ndarray:
    """Return the signature with only the strongest keypoint of each grid cell. The rest is zeros, which compress."""
    records = np.ascontiguousarray(packed).view(_RECORD)
    records, compact = records[records["size"] > 0], np.zeros(MAX_KEYPOINTS, _RECORD)
    if len(records):
        xy = records["xy"].astype(float)
        position = (xy - xy.min(axis=0)) / np.maximum(np.ptp(xy, axis=0), 1)
        cells = np.floor((position - GRID_MARGIN) / (1 - 2 * GRID_MARGIN) * GRID_SIDE)
        is_inside = ((cells >= 0) & (cells < GRID_SIDE)).all(axis=1)
        # Records are sorted by strength, so the first of a cell is its strongest.
        selected = records[is_inside][np.sort(np.unique(cells[is_inside], axis=0, return_index=True)[1])]
        selected["xy"] = np.rint(selected["xy"] / _STEPS_PER_PIXEL) * _STEPS_PER_PIXEL
        compact[: len(selected)] = selected
    return compact.view(np.uint8)


def is_compact_signature(packed: np.ndarray) -> bool:
    """Return whether a signature has at most one keypoint for each grid cell."""
    return not packed[GRID_SIDE**2 * _RECORD.itemsize :].any()


def read_keypoints(packed: np.ndarray) -> Keypoints:
    """Return the keypoints in one signature."""
    records = np.ascontiguousarray(packed).view(_RECORD)
    records = records[records["size"] > 0]
    step = np.float32(1 / _STEPS_PER_PIXEL)
    return Keypoints(records["xy"] * step, records["size"] * step, records["bits"])


def reorient_keypoints(keypoints: Keypoints, orientation: Orientation) -> Keypoints:
    """Return the keypoints of the reoriented image, whose descriptors are permutations of the original ones."""
    xy = keypoints.xy @ orientation.matrix.T
    return Keypoints(
        xy, keypoints.size, np.packbits(np.unpackbits(keypoints.bits, axis=1)[:, _get_bit_order(orientation)], axis=1)
    )


@cache
def _get_bit_order(orientation: Orientation) -> np.ndarray:
    """Return the permutation of SIFT's bins: 4 rows by 4 columns by 8 directions, anticlockwise from the x axis."""
    bins, directions = np.arange(DESCRIPTOR_BITS).reshape(4, 4, 8), np.arange(8)
    if orientation.transpose:
        bins = bins.swapaxes(0, 1)[..., (6 - directions) % 8]
    if orientation.flip_x:
        bins = bins[:, ::-1, (4 - directions) % 8]
    if orientation.flip_y:
        bins = bins[::-1, :, -directions % 8]
    return bins.ravel()


def to_sign_vectors(bits: np.ndarray) -> np.ndarray:
    """Return packed bits as float32 vectors of +1 and -1, whose products are exact in any order of summation."""
    return (np.unpackbits(bits, axis=1).view(np.int8) * 2 - 1).astype(np.float32)


def _detect_keypoints(image: np.ndarray) -> Keypoints:
    height, width = (round(side * WORKING_SIDE / image.size**0.5) for side in image.shape)
    fine = _resize(image, 2 * width, 2 * height)
    texture = _normalize_contrast(_resize(fine, width, height))
    sift = cv2.SIFT.create(contrastThreshold=0.02)
    blobs = np.array([(*k.pt, k.size, k.response) for k in sift.detect(texture, None)], np.float32).reshape(-1, 4)
    blobs = np.unique(blobs, axis=0)
    blobs = blobs[_measure_clearance(fine, blobs[:, :2] * 2) / 2 > _CLEARANCE * blobs[:, 2]]
    blobs = blobs[np.argsort(-blobs[:, 2] * blobs[:, 3], kind="stable")[:MAX_KEYPOINTS]]
    # Scans are always shown skin side up, and upright descriptors distinguish speckle better than rotated ones.
    upright = [cv2.KeyPoint(x, y, size, 0) for x, y, size, _ in blobs.tolist()]
    histograms = sift.compute(texture, upright)[1] if upright else np.zeros((0, DESCRIPTOR_BITS))
    return Keypoints(blobs[:, :2] - (width / 2, height / 2), blobs[:, 2], _binarize_descriptors(histograms))


def _resize(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(
        image, (width, height), interpolation=cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_CUBIC
    )


def _normalize_contrast(image: np.ndarray) -> np.ndarray:
    """Divide out local brightness and contrast, so that gain does not matter and keypoints spread over the tissue."""
    intensities = image.astype(np.float32)
    detail = intensities - cv2.GaussianBlur(intensities, (0, 0), 6)
    contrast = cv2.GaussianBlur(np.abs(detail), (0, 0), 6) + 1
    return np.clip(128 + 32 * detail / contrast, 0, 255).astype(np.uint8)


def _measure_clearance(image: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return each point's distance to the nearest graphics: flat areas, and edges far sharper than the tissue's."""
    square = np.ones((3, 3), np.uint8)
    step = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, square)
    flat = cv2.dilate(step, square) <= 1
    if flat.all():
        return np.zeros(len(xy))
    sharp = step > max(_SHARP_STEP, _SHARP_RATIO * np.median(step[~flat]))
    distance = cv2.distanceTransform((~(flat | sharp)).astype(np.uint8), cv2.DIST_L2, 3)
    return distance[xy[:, 1].astype(int), xy[:, 0].astype(int)]


def _binarize_descriptors(histograms: np.ndarray) -> np.ndarray:
    """Return one bit per bin: whether it exceeds the median of its direction over the keypoint's 16 cells.

    Comparing within a direction removes what all layered tissue shares: mostly vertical gradients.
    """
    cells = histograms.reshape(-1, 16, 8)
    return np.packbits((cells > np.median(cells, axis=1, keepdims=True)).reshape(-1, DESCRIPTOR_BITS), axis=1)
