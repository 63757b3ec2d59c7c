"""Geometric verification: whether two images show the same speckle across the middle of their overlap."""

import numpy as np

from bus_seg.core.case import Shape
from bus_seg.duplicates.signatures import (
    GRID_MARGIN,
    GRID_SIDE,
    ORIENTATIONS,
    WORKING_SIDE,
    Keypoints,
    read_keypoints,
    reorient_keypoints,
    to_sign_vectors,
)

MIN_MATCHES = 7
MIN_COVERAGE = 0.4
MIN_SIMILARITY = 44  # of 128; unrelated descriptors seldom reach it
_MEDIAN_SIMILARITY_FRACTION = 0.6
_TOLERANCE = 4.0  # working pixels, since tissue deforms a little between frames
_MAX_SCALE = 3.0
_BEST_MATCHES = 100
_SEED_MATCHES = 32


def is_same_scan(first: Keypoints, second: Keypoints) -> bool:
    """Return whether one image is an edited copy or a neighbouring frame of the other."""
    return compute_coverage(first, second) >= MIN_COVERAGE


def matches_compact(compact: Keypoints, other: Keypoints) -> bool:
    """Return whether `other` shows the scan of a compact signature, which has one keypoint per grid cell."""
    match = _match_keypoints(compact, other)
    return match is not None and len(np.unique(match[1])) >= MIN_MATCHES


def compute_coverage(first: Keypoints, second: Keypoints) -> float:
    """Return the fraction of grid cells over the aligned images that hold a match, or 0 if they do not align.

    Cells are counted, not matches, since a shared logo or caption gives many matches in few cells.
    """
    if len(first.size) and len(second.size) and first.size.mean() > second.size.mean():
        first, second = second, first
    if (match := _match_keypoints(first, second)) is None:
        return 0.0
    warped, matched = match
    return _compute_matched_cell_fraction(warped[matched], warped, second.xy)


def estimate_alignment(
    first: np.ndarray, first_shape: Shape, second: np.ndarray, second_shape: Shape
) -> np.ndarray | None:
    """Return the 2 x 3 affine map from the first image's pixels to the second's, if two signatures show one scan."""
    upright, b = read_keypoints(first), read_keypoints(second)
    if not (
        orientation := next(
            (orientation for orientation in ORIENTATIONS if is_same_scan(reorient_keypoints(upright, orientation), b)),
            None,
        )
    ):
        return None
    a = reorient_keypoints(upright, orientation)
    rows, columns = _find_mutual_matches(to_sign_vectors(a.bits) @ to_sign_vectors(b.bits).T)
    warp = _fit_warp(a.xy[rows], b.xy[columns])
    if warp is None:
        return None
    in_working_pixels = np.vstack([np.column_stack([warp[:2].T @ orientation.matrix, warp[2]]), [0, 0, 1]])
    return (
        np.linalg.inv(_build_working_transform(second_shape))
        @ in_working_pixels
        @ _build_working_transform(first_shape)
    )[:2]


def _match_keypoints(first: Keypoints, second: Keypoints) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the positions of `first` in the frame of `second` and the indices of those that match, if they align."""
    if min(len(first.size), len(second.size)) < MIN_MATCHES:
        return None
    similarity = to_sign_vectors(first.bits) @ to_sign_vectors(second.bits).T
    rows, columns = _find_mutual_matches(similarity)
    warp = _fit_warp(first.xy[rows], second.xy[columns])
    if warp is None:
        return None
    warped = first.xy @ warp[:2] + warp[2]
    # Graphics match exactly and make the tissue beside them similar too, so exact matches raise the threshold.
    median = np.median(similarity[rows, columns][_is_within_tolerance(warped[rows], second.xy[columns])])
    is_similar = similarity >= max(MIN_SIMILARITY, _MEDIAN_SIMILARITY_FRACTION * median)
    rows, columns = np.divmod(np.flatnonzero(is_similar), len(second.xy))
    return warped, rows[_is_within_tolerance(warped[rows], second.xy[columns])]


def _build_working_transform(shape: Shape) -> np.ndarray:
    scale = WORKING_SIDE / (shape[0] * shape[1]) ** 0.5
    x, y = (scale * (1 - side) / 2 - 0.5 for side in shape[::-1])
    return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])


def _find_mutual_matches(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of mutual nearest neighbours, best first."""
    columns = similarity.argmax(axis=1)
    best = similarity[np.arange(len(columns)), columns]
    rows = np.flatnonzero(best == similarity.max(axis=0)[columns])
    rows = rows[np.argsort(-best[rows], kind="stable")[:_BEST_MATCHES]]
    return rows, columns[rows]


def _fit_warp(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the 3 x 2 affine map with enough inliers, if there is one."""
    inliers = _find_largest_consensus(source, target)
    design = np.column_stack([source, np.ones(len(source))])
    for _ in range(3):
        if inliers.sum() < 4:
            return None
        warp = np.linalg.lstsq(design[inliers], target[inliers], rcond=None)[0]
        inliers = _is_within_tolerance(design @ warp, target)
    plausible = _is_plausible_scale(np.linalg.svd(warp[:2], compute_uv=False))
    return warp if plausible and inliers.sum() >= MIN_MATCHES else None


def _find_largest_consensus(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the inlier mask of the best axis-aligned scaling and shift through any two of the leading matches."""
    a, b = np.triu_indices(min(len(source), _SEED_MATCHES), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = (target[a] - target[b]) / (source[a] - source[b])
    usable = _is_plausible_scale(scale)
    if not usable.any():
        return np.zeros(len(source), bool)
    a, scale = a[usable, None], scale[usable, None]
    inliers = _is_within_tolerance((source - source[a]) * scale + target[a], target)
    return inliers[inliers.sum(axis=1).argmax()]


def _is_plausible_scale(scale: np.ndarray) -> np.ndarray:
    return np.asarray(((scale > 1 / _MAX_SCALE) & (scale < _MAX_SCALE)).all(axis=-1))


def _is_within_tolerance(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    offset = points - others
    return offset[..., 0] ** 2 + offset[..., 1] ** 2 < _TOLERANCE**2


def _compute_matched_cell_fraction(matched: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return the fraction of cells with a match, excluding the margins of the overlap.

    The inner cells must also pass alone, or a wide frame of text could outweigh the tissue inside it. Inner cells
    without keypoints are ignored, since a cyst has none.
    """
    low, high = np.maximum(first.min(axis=0), second.min(axis=0)), np.minimum(first.max(axis=0), second.max(axis=0))
    margin = (high - low) * GRID_MARGIN
    low, high = low + margin, high - margin
    if (high - low).min() < GRID_SIDE * _TOLERANCE:
        return 0.0
    edges = list(np.linspace(low, high, GRID_SIDE + 1).T)
    filled, in_first, in_second = (np.histogramdd(points, edges)[0] > 0 for points in (matched, first, second))
    inner = filled[1:-1, 1:-1][(in_first & in_second)[1:-1, 1:-1]]
    return float(min(filled.mean(), inner.mean() if inner.size else 1))
