"""Cropping of screen captures, and removal of burned-in marks. Images are H x W grayscale uint8."""

import cv2
import numpy as np

MIN_SIDE = 32
MIN_MARK_INTENSITY = 150


def find_scan_area(image: np.ndarray) -> tuple[int, int, int, int]:
    """Return the box of the scan in the screen capture `image`, as (x0, y0, x1, y1) with exclusive ends.

    It is the whole image when that is already just a scan, or when no scan stands out from the screen.
    """
    height, width = image.shape
    full_box = (0, 0, width, height)
    if min(height, width) < MIN_SIDE:
        return full_box
    contrast, flat = _compute_screen_contrast(image)
    core = _find_large_patches((contrast > 2) & ~flat)
    if not core.any():
        return full_box
    faint, bright = contrast > 1, contrast > 16
    x0, y0, core_width, core_height = cv2.boundingRect(core)
    y0, y1 = _extend_range(faint[:, x0 : x0 + core_width].mean(axis=1) > 0.1, y0, y0 + core_height)
    # Above a shadow, the skin may be a column's only signal. JPEG ringing is faint and patchy.
    x0, x1 = _extend_range((bright[y0:y1].sum(axis=0) >= 4) | (faint[y0:y1].mean(axis=0) > 0.4), x0, x0 + core_width)
    if y0 < 0.02 * height and min(x0, width - x1) < 0.08 * width:
        return full_box
    # Echoes that fade into the black of the screen do not show where the scan ends.
    if (contrast[y0:y1, x0:x1][-10:] > 4).mean() < 0.3:
        y1 = height
    return x0, y0, x1, y1


def _compute_screen_contrast(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the difference from the screen's background, 0 on menu panels, and the mask of flat areas."""
    flat = _dilate(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _make_kernel(5, 5)) <= 1, 5, 5)
    frame = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    contrast = cv2.absdiff(image, np.full_like(image, np.bincount(frame).argmax()))
    return contrast * ~(flat & (contrast > 16)), flat


def _find_large_patches(speckle: np.ndarray) -> np.ndarray:
    """Return the largest solid patch and similar ones, as in a dual view. Text and intensity bars are too thin."""
    step = max(min(speckle.shape) // 64, 4)
    height, width = speckle.shape
    dense = cv2.blur(speckle.view(np.uint8) * np.uint8(255), (step, step))[step // 2 :: step, step // 2 :: step] > 215
    count, labels, stats, _ = cv2.connectedComponentsWithStats(_open(dense, 5, 5).view(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA] * (np.arange(count) > 0)
    large = (areas >= 0.25 * areas.max()) & (areas > 0.04 * dense.size)
    return large[labels.astype(int)].view(np.uint8).repeat(step, axis=0).repeat(step, axis=1)[:height, :width]


def _extend_range(occupied: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Move both ends to the edges of the occupied runs that they lie in."""
    inside = start + np.flatnonzero(occupied[start:stop])
    if not inside.size:
        return start, stop
    gaps = np.r_[-1, np.flatnonzero(~occupied), len(occupied)]
    return int(gaps[gaps < inside[0]][-1]) + 1, int(gaps[gaps > inside[-1]][0])


def remove_marks(image: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with bright text, calipers, measuring lines and box borders inpainted.

    Marks are detected by their sharp edges, so clean an image before resizing it. This does not de-identify an image.
    """
    if min(image.shape) < MIN_SIDE:
        return image.copy()
    marks = _dilate(_find_strokes(image), 3, 3) | _dilate(_find_box_borders(image), 5, 5)
    return cv2.inpaint(image, marks.view(np.uint8), 2, cv2.INPAINT_NS) if marks.any() else image.copy()


def _find_strokes(image: np.ndarray) -> np.ndarray:
    """Find thin bright shapes with one-pixel edges. The beam's width blurs every echo laterally, but no overlay."""
    step = _compute_edge_steps(image, (3, 1))
    local_step = cv2.blur(np.minimum(step, 30), (25, 25))
    top_hat = cv2.morphologyEx(image, cv2.MORPH_TOPHAT, _make_kernel(7, 7))
    thin = (image >= MIN_MARK_INTENSITY) & (top_hat >= 15)
    seeds = thin & (step >= cv2.addWeighted(local_step, 4, local_step, 0, 50)) & (top_hat >= 60)
    # A stroke has two sides. Bright tissue that is cut off by the black edge of the scan has one.
    slope = cv2.Sobel(image, cv2.CV_16S, 1, 0, ksize=1)
    seeds &= _dilate(slope >= 50, 25, 3) & _dilate(slope <= -50, 25, 3)
    if not seeds.any():
        return seeds
    # Marks have one intensity, which identifies their faint parts and separates them from bright tissue.
    mark_intensity = cv2.dilate(image * seeds, _make_kernel(31, 31))
    matches_mark = thin & (mark_intensity > 0) & (cv2.absdiff(image, mark_intensity) <= 22)
    strokes = seeds | (matches_mark & (step >= cv2.addWeighted(local_step, 2, local_step, 0, 20)))
    for _ in range(6):
        strokes |= _dilate(strokes, 3, 3) & matches_mark
    return strokes


def _find_box_borders(image: np.ndarray) -> np.ndarray:
    """Find straight lines. A horizontal one must meet a vertical one, since the skin can be as straight and even."""
    vertical = _find_straight_lines(image, (5, 1), (1, 41))
    if not vertical.any():
        return vertical
    lines = vertical | _find_straight_lines(image, (1, 5), (41, 1))
    count, labels = cv2.connectedComponents(_dilate(lines, 9, 9).view(np.uint8))
    return lines & (np.bincount(labels[vertical], minlength=count) > 0).take(np.asarray(labels, np.int32))


def _find_straight_lines(image: np.ndarray, across: tuple[int, int], along: tuple[int, int]) -> np.ndarray:
    """Find thin straight ridges of constant intensity. The windows are (width, height)."""
    ridge = (cv2.morphologyEx(image, cv2.MORPH_TOPHAT, _make_kernel(*across)) >= 25) & (
        _compute_edge_steps(image, (3, 3)) >= 35
    )
    mostly_ridge = cv2.blur(ridge.view(np.uint8) * np.uint8(255), along) > 190
    even = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _make_kernel(*along)) <= 30
    return _dilate(mostly_ridge & even, *along)


def _compute_edge_steps(image: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    """Return each pixel's difference from its darkest neighbour."""
    return cv2.subtract(image, cv2.erode(image, _make_kernel(*window)))


def _make_kernel(width: int, height: int) -> np.ndarray:
    return np.ones((height, width), np.uint8)


def _dilate(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _make_kernel(width, height)).view(bool)


def _open(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _make_kernel(width, height)).view(bool)
