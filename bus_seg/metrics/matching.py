"""One-to-one matching of candidates to ground-truth lesions, and average precision from the matches."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from bus_seg.core.components import Component, box_to_slices, compute_bounding_box
from bus_seg.core.ground_truth import IGNORE, GroundTruth
from bus_seg.core.prediction import Lesion
from bus_seg.metrics.overlap import average_defined

MAP_IOU = 0.5
DETECTION_IOU = 0.1
UNMATCHED = -1


def match_greedily(affinities: np.ndarray) -> np.ndarray:
    """Assign each candidate in turn to the unmatched lesion with the highest affinity, as COCO does.

    Args:
        affinities: Candidates x lesions, in descending order of score; 0 where a pair must not match.

    Returns:
        For each candidate, the index of its lesion or `UNMATCHED`.
    """
    assignments, is_free = np.full(len(affinities), UNMATCHED), np.ones(affinities.shape[1], bool)
    for index in np.flatnonzero(affinities.any(axis=1)):
        if (available := affinities[index] * is_free).any():
            assignments[index], is_free[available.argmax()] = available.argmax(), False
            if not is_free.any():
                break
    return assignments


class LesionOverlaps:
    """The overlap of each candidate with each ground-truth lesion. Ignored pixels count for neither.

    Pixels are compared only where two boxes intersect, so the cost follows the lesions' size and not the image's.

    Args:
        candidates: Predicted lesions in descending order of score.
        ground_truth: The image's annotation.
        classes: The class names, in the order of their labels from 1.

    Attributes:
        candidates: Those with a pixel that is not ignored. The other attributes follow their order.
        iou: Candidates x lesions.
        foreground_areas: The number of each candidate's pixels that have a class in the ground truth.
        true_classes: The label of each lesion.
        regions: By id, the box and mask of each region of the ground truth.
        region_labels: The label of each region id.
    """

    def __init__(self, candidates: Sequence[Lesion], ground_truth: GroundTruth, classes: Sequence[str]) -> None:
        self.region_labels = labels = ground_truth.build_label_table(classes)
        self.regions = _crop_regions(ground_truth.regions)
        lesion_ids = np.flatnonzero(labels[1 : ground_truth.n_lesions + 1] != IGNORE) + 1
        region_areas = np.zeros(len(labels), int)
        region_areas[list(self.regions)] = [np.count_nonzero(region.mask) for region in self.regions.values()]
        intersections = np.zeros((len(candidates), len(labels)), int)
        intersections[:, list(self.regions)] = _count_intersections(candidates, list(self.regions.values()))
        areas = np.array([np.count_nonzero(candidate.mask) for candidate in candidates], int)
        areas -= intersections[:, labels == IGNORE].sum(axis=1)
        self.candidates = [candidate for candidate, area in zip(candidates, areas.tolist(), strict=True) if area]
        intersections, areas = intersections[areas > 0], areas[areas > 0]
        self.foreground_areas = intersections[:, labels != IGNORE].sum(axis=1)
        self.true_classes = labels[lesion_ids]
        intersections = intersections[:, lesion_ids]
        self.iou = intersections / (areas[:, None] + region_areas[lesion_ids] - intersections)

    def match_candidates(self, min_iou: float, by_class: bool) -> np.ndarray:
        """Return each candidate's lesion index or `UNMATCHED`. With `by_class`, their classes must agree."""
        affinities = self.iou * (self.iou >= min_iou)
        if by_class:
            affinities *= np.array([c.class_id for c in self.candidates], int)[:, None] == self.true_classes
        return match_greedily(affinities)

    def draw_label_map(self, shape: Sequence[int]) -> np.ndarray:
        """Return the ground truth's label map, which is quicker to draw by region than to look up by pixel."""
        label_map = np.zeros(shape, np.uint8)
        for region_id, region in self.regions.items():
            label_map[box_to_slices(region.box)] |= region.mask * self.region_labels[region_id]
        return label_map


def rank_matches(overlaps: LesionOverlaps, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of class, score and hit at `MAP_IOU` for the candidates, and the lesion count of each class."""
    hits = (overlaps.match_candidates(MAP_IOU, by_class=True) != UNMATCHED).tolist()
    matches = [(c.class_id, c.score, hit) for c, hit in zip(overlaps.candidates, hits, strict=True)]
    return np.array(matches, float).reshape(-1, 3), np.bincount(overlaps.true_classes, minlength=class_count + 1)[1:]


def compute_mean_average_precision(matches: np.ndarray, lesion_counts: np.ndarray) -> float:
    """Return COCO's 101-point average precision, averaged over the classes that have lesions.

    Args:
        matches: A row of class, score and hit for each candidate. A NaN score makes the result NaN.
        lesion_counts: The number of ground-truth lesions of each class from 1.
    """
    if np.isnan(matches[:, 1]).any():
        return float("nan")
    labels, _, hits = matches[np.argsort(-matches[:, 1], kind="stable")].T
    counts = enumerate(lesion_counts, 1)
    return average_defined(_compute_average_precision(hits[labels == label], count) for label, count in counts if count)


def _compute_average_precision(hits: np.ndarray, lesion_count: int) -> float:
    true_positives = np.cumsum(hits)
    precision = np.append(true_positives / np.arange(1, len(hits) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(true_positives / lesion_count, np.linspace(0, 1, 101))].mean())


def _crop_regions(id_map: np.ndarray) -> dict[int, Component]:
    left, top, right, _ = box = compute_bounding_box(id_map > 0)
    if left == right:
        return {}
    crop = id_map[box_to_slices(box)]
    if crop.max() == 1:  # the usual case, in which find_objects would be most of the cost
        return {1: Component(box, crop == 1)}
    regions = {}
    for region_id, slices in enumerate(ndimage.find_objects(crop), 1):
        if slices:
            rows, columns = slices
            region_box = (left + columns.start, top + rows.start, left + columns.stop, top + rows.stop)
            regions[region_id] = Component(region_box, crop[slices] == region_id)
    return regions


def _count_intersections(candidates: Sequence[Lesion], regions: Sequence[Component]) -> np.ndarray:
    candidate_boxes = np.array([candidate.box for candidate in candidates], int).reshape(-1, 1, 4)
    region_boxes = np.array([region.box for region in regions], int).reshape(1, -1, 4)
    starts = np.maximum(candidate_boxes[..., :2], region_boxes[..., :2])
    ends = np.minimum(candidate_boxes[..., 2:], region_boxes[..., 2:])
    intersects = (starts < ends).all(axis=2)
    pairs = np.column_stack([*np.nonzero(intersects), starts[intersects], ends[intersects]])
    counts = np.zeros(intersects.shape, int)
    for row, column, *box in pairs.tolist():
        counts[row, column] = np.count_nonzero(_crop_mask(candidates[row], *box) & _crop_mask(regions[column], *box))
    return counts


def _crop_mask(item: Lesion | Component, x0: int, y0: int, x1: int, y1: int) -> np.ndarray:
    left, top, _, _ = item.box
    return item.mask[y0 - top : y1 - top, x0 - left : x1 - left]
