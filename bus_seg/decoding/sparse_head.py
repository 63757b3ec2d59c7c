"""Sparse evaluation of YOLO's box and mask heads, which take nearly half of its time when evaluated densely."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bus_seg.core.components import Box, compute_bounding_box
from bus_seg.decoding.decoder import PROTOTYPE_STRIDE

Stage = Callable[[np.ndarray], Sequence[np.ndarray]]
MinScoreFunction = Callable[[float], float]  # Maps an image's best anchor score to the minimum score to decode.

STRIDES = (8, 16, 32)
# The input name and output names of each stage. Offsets are an anchor's box in cells, relative to its cell centre.
STAGES = {
    "trunk": ("image", [f"{kind}{stride}" for kind in ("maps", "scores") for stride in STRIDES]),
    **{f"boxes{stride}": (f"maps{stride}", [f"offsets{stride}", f"coefficients{stride}"]) for stride in STRIDES},
    "masks": (f"maps{STRIDES[0]}", ["prototypes"]),
}
MARGIN = 3  # Cells; covers the receptive field of two 3 x 3 convolutions and of mask interpolation.
WINDOW_MULTIPLE = 4  # Cells; window sizes are rounded up, since runtimes compile kernels for each new shape.


def run_sparse_head(
    stages: Mapping[str, Stage], image: np.ndarray, get_min_score: MinScoreFunction
) -> list[np.ndarray]:
    """Return the anchors that reach the minimum score, and prototypes that are exact inside their boxes.

    Args:
        stages: One function for each key of `STAGES`.
        image: 1 x 1 x H x W uint8 network input.
        get_min_score: Function from the best anchor score to the minimum score to return.
    """
    outputs = dict(zip(STAGES["trunk"][1], stages["trunk"](image), strict=True))
    score_maps = {stride: outputs[f"scores{stride}"][0].max(axis=0) for stride in STRIDES}
    cutoff = compute_score_cutoff(max(scores.max() for scores in score_maps.values()), get_min_score)
    levels = []
    for stride, scores in score_maps.items():
        if (selected := scores >= cutoff).any():
            rows, columns = _get_window(compute_bounding_box(selected), selected.shape)
            offsets, coefficients = stages[f"boxes{stride}"](outputs[f"maps{stride}"][..., rows, columns])
            y, x = np.nonzero(selected)
            fields = (offsets, outputs[f"scores{stride}"][..., rows, columns], coefficients)
            anchors = np.concatenate([field[0][:, selected[rows, columns]] for field in fields])
            anchors[:2] += [x + 0.5, y + 0.5]
            anchors[:4] *= stride
            levels.append(anchors)
    anchors = np.concatenate(levels, axis=1)
    return [anchors[None], _compute_prototypes(stages["masks"], outputs[f"maps{STRIDES[0]}"], anchors)]


def compute_score_cutoff(best_score: float, get_min_score: MinScoreFunction) -> float:
    """Return a score that the best anchor and all anchors to decode reach, with a margin for rounding."""
    return min(0.99 * get_min_score(best_score), best_score)


def _compute_prototypes(stage: Stage, maps: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    centres, sides = np.split(anchors[:4] / STRIDES[0], 2)
    (x0, y0), (x1, y1) = np.floor(centres - sides / 2).min(axis=1), np.ceil(centres + sides / 2).max(axis=1)
    rows, columns = _get_window((int(x0), int(y0), int(x1), int(y1)), maps.shape[2:])
    (window,), scale = stage(maps[..., rows, columns]), STRIDES[0] // PROTOTYPE_STRIDE
    prototypes = np.zeros((*window.shape[:2], *(scale * side for side in maps.shape[2:])), np.float32)
    prototypes[..., scale * rows.start : scale * rows.stop, scale * columns.start : scale * columns.stop] = window
    return prototypes


def _get_window(box: Box, shape: Sequence[int]) -> tuple[slice, slice]:
    (x0, y0, x1, y1), (height, width) = box, shape
    return _expand_range(y0, y1, height), _expand_range(x0, x1, width)


def _expand_range(start: int, end: int, limit: int) -> slice:
    length = min(math.ceil((end - start + 2 * MARGIN) / WINDOW_MULTIPLE) * WINDOW_MULTIPLE, limit)
    start = min(max(start - MARGIN, 0), limit - length)
    return slice(start, start + length)
