"""The prediction record that every model returns, at the original image size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from bus_seg.core.case import Shape
from bus_seg.core.components import Box, box_to_slices, find_lesion_components
from bus_seg.core.geometry import Geometry


# These records are not frozen, since Lightning assigns to the fields of the result of `predict_step`.
@dataclass(eq=False)
class Lesion:
    """Holds one predicted lesion.

    Args:
        box: Bounding box as x0, y0, x1, y1 in pixels of the original image, with exclusive ends.
        mask: Boolean array with the shape of `box`.
        class_id: Class number, counted from 1 as in the label map.
        score: Detection score in [0, 1], or NaN for a mask that was read without scores.
        malignancy: Probability of malignancy, for research only, or NaN if the model gives none.
    """

    box: Box
    mask: np.ndarray
    class_id: int
    score: float
    malignancy: float = math.nan


@dataclass(eq=False)
class Prediction:
    """Holds the prediction for one image.

    Args:
        mask: H x W uint8 label map of `lesions`, in which 0 is background.
        lesions: Candidates that reach the score threshold, in descending order of score.
        rejected: Decoded candidates under the threshold. An empty prediction always has its best candidate here.
        doubt: Uncertainty in [0, 1], which ranks images for manual review.
        malignancy: Malignancy of the highest-scoring lesion, 0 without a lesion, or NaN if the model gives none.
        render_probability: Function that computes `probability` on demand.
    """

    mask: np.ndarray
    lesions: tuple[Lesion, ...]
    rejected: tuple[Lesion, ...] = ()
    doubt: float = math.nan
    malignancy: float = math.nan
    render_probability: Callable[[], np.ndarray] | None = field(default=None, repr=False)

    @property
    def confidence(self) -> float:
        """The score of the best candidate, whether it was kept or rejected."""
        return next((lesion.score for lesion in (*self.lesions, *self.rejected)), 0.0)

    @property
    def probability(self) -> np.ndarray | None:
        """The H x W float32 map of lesion probabilities of a semantic model, or None for other models."""
        return self.render_probability() if self.render_probability else None

    @classmethod
    def from_candidates(cls, shape: Shape, candidates: Iterable[Lesion], score_threshold: float) -> Prediction:
        """Return the prediction that keeps the `candidates` whose score is at least `score_threshold`."""
        ranked = sorted(candidates, key=lambda lesion: -lesion.score)
        kept = [lesion for lesion in ranked if lesion.score >= score_threshold]
        mask = np.zeros(shape, np.uint8)
        for lesion in reversed(kept):
            mask[box_to_slices(lesion.box)][lesion.mask] = lesion.class_id
        return cls(mask, tuple(kept), tuple(ranked[len(kept) :]))

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Prediction:
        """Return a prediction with one unscored lesion for each connected component of an H x W label map."""
        lesions = [
            Lesion(component.box, component.mask, class_id, math.nan)
            for class_id in range(1, int(labels.max()) + 1)
            for component in find_lesion_components(labels == class_id)
        ]
        return cls(labels.astype(np.uint8), tuple(lesions))


@dataclass(frozen=True, eq=False)
class PredictionRequest[Result]:
    """Describes one image to predict in a stream.

    Args:
        image: Preprocessed uint8 image with the shape `geometry.canvas`.
        geometry: Transform from the original image to `image`.
        postprocess: Function that a worker thread applies to the prediction.
        max_rejected: See `Decoder.__call__`.
    """

    image: np.ndarray
    geometry: Geometry
    postprocess: Callable[[Prediction], Result]
    max_rejected: int = 0
