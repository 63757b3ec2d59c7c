"""Decoding of one image's network outputs to a `Prediction`, without torch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal

import cv2
import numpy as np

from bus_seg.core.case import MALIGNANT, PATHOLOGIES
from bus_seg.core.components import Box, box_to_slices, compute_bounding_box, find_lesion_components
from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import Lesion, Prediction

MIN_SCORE = 0.001
MAX_DETECTIONS = 100  # As in COCO's evaluation.
NMS_IOU = 0.7
PROTOTYPE_STRIDE = 4
INTERPOLATION_MARGIN = 2  # Prototype cells around a box that bilinear sampling can read.


@dataclass(frozen=True)
class Decoder:
    """Converts network outputs to scored lesions at the original image size.

    Args:
        kind: `semantic` outputs are (1 + classes) x H x W probabilities, background first, optionally followed by
            1 x H x W malignancy logits. `instance` outputs are YOLO's anchors and mask prototypes.
        score_threshold: Minimum score of a kept lesion.
        relative: Whether to binarize at half of the image's highest probability instead of at 0.5, so that
            low-contrast lesions are candidates too.
        malignant_class: Number of the malignant class, if the classes are benign and malignant. Each connected
            component is then assigned only one of them.
        malignancy_threshold: Minimum malignancy of a lesion that is classified as malignant.
    """

    kind: Literal["semantic", "instance"]
    score_threshold: float
    relative: bool = False
    malignant_class: int | None = None
    malignancy_threshold: float = 0.5

    def __call__(self, outputs: Sequence[np.ndarray], geometry: Geometry, max_rejected: int = 0) -> Prediction:
        """Decode the outputs for one image.

        Args:
            outputs: Network outputs without a batch axis.
            geometry: Transform from the original image to the network input.
            max_rejected: Number of YOLO candidates to decode between `MIN_SCORE` and the threshold, which average
                precision needs. With 0, only the best anchor is decoded under the threshold.
        """
        if self.kind == "semantic":
            return self._decode_semantic(outputs, geometry)
        instances, candidates = self.decode_instances(outputs, geometry, max_rejected > 0), []
        for lesion in instances:
            candidates.append(lesion)
            if lesion.score < self.score_threshold:
                candidates += islice(instances, max_rejected - 1 if max_rejected else None)
                break
        return self.combine_instances(candidates, geometry)

    def decode_batch(self, outputs: Sequence[np.ndarray], geometries: Sequence[Geometry]) -> list[Prediction]:
        """Decode outputs whose first axis is the batch axis, given one geometry for each image."""
        return [self([output[index] for output in outputs], geometry) for index, geometry in enumerate(geometries)]

    def decode_instances(
        self, outputs: Sequence[np.ndarray], geometry: Geometry, rejected: bool = False
    ) -> Iterator[Lesion]:
        """Yield YOLO's candidates after non-maximum suppression, in descending order of score.

        Args:
            outputs: Anchors, (centre x, centre y, width, height, class scores, K mask coefficients) x N, and
                prototypes, K x H/4 x W/4.
            geometry: Transform from the original image to the network input.
            rejected: See `get_min_score`.
        """
        anchors, prototypes = outputs
        all_scores = anchors[4 : -len(prototypes)].max(axis=0)
        selected = all_scores >= self.get_min_score(all_scores.max(initial=0), rejected)
        if not selected.any():
            return
        boxes, class_scores, coefficients = np.split(anchors.T[selected], [4, -len(prototypes)], axis=1)
        rectangles = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]).tolist()
        scores, class_indices = all_scores[selected].tolist(), class_scores.argmax(axis=1).tolist()
        nms_groups = [0] * len(scores) if self.malignant_class else class_indices
        cells, logits = np.moveaxis(prototypes, 0, -1), np.zeros(prototypes.shape[1:], np.float32)
        for index in cv2.dnn.NMSBoxesBatched(rectangles, scores, nms_groups, 0.0, NMS_IOU)[:MAX_DETECTIONS]:
            x, y, width, height = rectangles[index]
            box = geometry.restore_box((x, y, x + width, y + height))
            if _is_empty(box):
                continue
            window = _to_cell_slice(y, y + height), _to_cell_slice(x, x + width)
            logits[window] = cells[window] @ coefficients[index]
            mask = geometry.restore_map(logits, box, PROTOTYPE_STRIDE) > 0
            if not _is_empty(mask_box := compute_bounding_box(mask)):
                yield Lesion(
                    _translate_box(mask_box, box),
                    mask[box_to_slices(mask_box)],
                    class_indices[index] + 1,
                    scores[index],
                    self._compute_malignant_fraction(class_scores[index]),
                )

    def get_min_score(self, best_score: float, rejected: bool = False) -> float:
        """Return the minimum score of the YOLO anchors to decode.

        Args:
            best_score: Highest anchor score in the image. That anchor is decoded if it reaches `MIN_SCORE`.
            rejected: Whether all anchors down to `MIN_SCORE` are needed.
        """
        return min(self.score_threshold, MIN_SCORE if rejected else max(best_score, MIN_SCORE))

    def combine_instances(self, candidates: list[Lesion], geometry: Geometry) -> Prediction:
        """Apply the thresholds to the instance `candidates` of one image and return its prediction."""
        if self.malignant_class:
            kept = [lesion for lesion in candidates if lesion.score >= self.score_threshold]
            rejected = [lesion for lesion in candidates if lesion.score < self.score_threshold]
            candidates = [*map(self._assign_pathology, _unify_malignancy(kept, geometry) + rejected)]
        prediction = Prediction.from_candidates(geometry.shape, candidates, self.score_threshold)
        # Each additional instance competes with the best one, and lowers the certainty by its weighted area.
        weights = np.array([np.count_nonzero(lesion.mask) * lesion.score for lesion in prediction.lesions])
        certainty = prediction.confidence * weights[0] / weights.sum() if weights.any() else 0.0
        return self._add_image_scores(prediction, certainty, bool(self.malignant_class))

    def _decode_semantic(self, outputs: Sequence[np.ndarray], geometry: Geometry) -> Prediction:
        probabilities, *malignancy = outputs
        candidates = list(self._find_components(outputs, geometry, self.relative))
        prediction = Prediction.from_candidates(geometry.shape, candidates, self.score_threshold)
        if not candidates and not self.relative:  # An empty prediction still reports its best score.
            weak_candidates = sorted(self._find_components(outputs, geometry, True), key=lambda lesion: -lesion.score)
            prediction.rejected = tuple(weak_candidates[:1])
        prediction.render_probability = partial(_render_probability_map, probabilities, geometry)
        # The certainty is the expected Dice if the probabilities were calibrated.
        areas = np.array([np.count_nonzero(lesion.mask) for lesion in prediction.lesions]) * math.prod(geometry.scale)
        expected_area = (1 - probabilities[0][box_to_slices(geometry.content)]).sum()
        expected_intersection = areas @ [lesion.score for lesion in prediction.lesions]
        certainty = 2 * expected_intersection / max(areas.sum() + expected_area, 1e-9)
        return self._add_image_scores(prediction, certainty, bool(malignancy or self.malignant_class))

    def _find_components(self, outputs: Sequence[np.ndarray], geometry: Geometry, relative: bool) -> Iterator[Lesion]:
        """Yield the connected components of each class, scored by their mean probability."""
        probabilities, *malignancy = outputs
        classes = probabilities[1:].sum(axis=0, keepdims=True) if self.malignant_class else probabilities[1:]
        foreground = classes[0] if len(classes) == 1 else classes.max(axis=0)
        background = probabilities[0]
        if relative:
            background = np.float32(max(foreground[box_to_slices(geometry.content)].max() / 2, MIN_SCORE))
        x0, y0, x1, y1 = compute_bounding_box(foreground > background)
        # Interpolation extends the foreground by at most one cell.
        box = geometry.restore_box((x0 - 1, y0 - 1, x1 + 1, y1 + 1))
        if x0 == x1 or _is_empty(box):
            return
        planes = [geometry.restore_map(plane, box) for plane in classes]
        background = background if relative else geometry.restore_map(background, box)
        is_single_class = len(planes) == 1
        labels = planes[0] > background if is_single_class else np.argmax(np.broadcast_arrays(background, *planes), 0)
        for class_id, plane in enumerate(planes, 1):
            for component in find_lesion_components(labels if is_single_class else labels == class_id):
                score = _compute_masked_mean(plane[box_to_slices(component.box)], component.mask)
                lesion = Lesion(_translate_box(component.box, box), component.mask, class_id, score)
                if malignancy:
                    ((logits,),) = malignancy
                    lesion.malignancy = (1 + math.tanh(_average_inside(lesion, logits, geometry) / 2)) / 2  # sigmoid
                elif self.malignant_class:
                    class_scores = [_average_inside(lesion, values, geometry) for values in probabilities[1:]]
                    lesion.malignancy = self._compute_malignant_fraction(np.array(class_scores))
                yield self._assign_pathology(lesion)

    def _compute_malignant_fraction(self, class_scores: np.ndarray) -> float:
        return float(class_scores[self.malignant_class - 1] / class_scores.sum()) if self.malignant_class else math.nan

    def _assign_pathology(self, lesion: Lesion) -> Lesion:
        if not self.malignant_class:
            return lesion
        benign_class = 3 - self.malignant_class  # The class numbers are 1 and 2.
        is_malignant = lesion.malignancy >= self.malignancy_threshold
        return replace(lesion, class_id=self.malignant_class if is_malignant else benign_class)

    def _add_image_scores(self, prediction: Prediction, certainty: float, has_malignancy: bool) -> Prediction:
        """Set the uncertainty and malignancy. An empty prediction's uncertainty grows with its best score."""
        required_score = max(self.score_threshold, 0.5 if self.kind == "semantic" and not self.relative else MIN_SCORE)
        uncertainty = 1 - certainty if prediction.lesions else prediction.confidence / required_score
        prediction.doubt = float(min(max(uncertainty, 0), 1))
        if has_malignancy:
            prediction.malignancy = prediction.lesions[0].malignancy if prediction.lesions else 0.0
        return prediction


def find_malignant_class(classes: Sequence[str]) -> int | None:
    """Return the number of the malignant class if `classes` are benign and malignant, and otherwise None."""
    return list(classes).index(MALIGNANT) + 1 if sorted(classes) == sorted(PATHOLOGIES) else None


def _unify_malignancy(lesions: Sequence[Lesion], geometry: Geometry) -> list[Lesion]:
    """Give instances that touch or overlap the malignancy of the highest-scoring one among them."""
    if len(lesions) < 2:
        return list(lesions)
    _, component_ids = cv2.connectedComponents(Prediction.from_candidates(geometry.shape, lesions, 0).mask)
    component_malignancies: dict[int, float] = {}
    unified = []
    for lesion in sorted(lesions, key=lambda lesion: -lesion.score):
        touched_ids = np.unique(component_ids[box_to_slices(lesion.box)][lesion.mask]).tolist()
        assigned = (component_malignancies[key] for key in touched_ids if key in component_malignancies)
        malignancy = next(assigned, lesion.malignancy)
        component_malignancies = dict.fromkeys(touched_ids, malignancy) | component_malignancies
        unified.append(replace(lesion, malignancy=malignancy))
    return unified


def _to_cell_slice(start: float, end: float) -> slice:
    """Return the prototype cells that are needed to sample a range of network pixels."""
    first, last = math.floor(start / PROTOTYPE_STRIDE), math.ceil(end / PROTOTYPE_STRIDE)
    return slice(max(first - INTERPOLATION_MARGIN, 0), last + INTERPOLATION_MARGIN)


def _average_inside(lesion: Lesion, values: np.ndarray, geometry: Geometry) -> float:
    return _compute_masked_mean(geometry.restore_map(values, lesion.box), lesion.mask)


def _compute_masked_mean(values: np.ndarray, mask: np.ndarray) -> float:
    return cv2.mean(values, mask.view(np.uint8))[0]


def _render_probability_map(probabilities: np.ndarray, geometry: Geometry) -> np.ndarray:
    probability_map = np.zeros(geometry.shape, np.float32)
    probability_map[box_to_slices(geometry.crop)] = geometry.restore_map(1 - probabilities[0], geometry.crop)
    return probability_map.clip(0, 1)


def _is_empty(box: Box) -> bool:
    return box[2] <= box[0] or box[3] <= box[1]


def _translate_box(box: Box, parent_box: Box) -> Box:
    left, top = parent_box[:2]
    return box[0] + left, box[1] + top, box[2] + left, box[3] + top
