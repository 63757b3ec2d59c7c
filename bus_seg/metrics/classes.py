"""torchmetrics classes. See `SegmentationMetric.update` for their inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from bus_seg.core.case import LESION, Spacing
from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import IGNORE, GroundTruth, to_checked_label_map
from bus_seg.core.prediction import Prediction
from bus_seg.metrics.inputs import convert_predictions, to_array
from bus_seg.metrics.matching import LesionOverlaps, compute_mean_average_precision, rank_matches
from bus_seg.metrics.overlap import (
    average_defined,
    compute_class_dice,
    compute_confusion_matrix,
    compute_lesion_overlap,
    compute_pooled_scores,
)
from bus_seg.metrics.surface import compute_surface_scores

NO_ID = -1
NO_IGNORE_INDEX = 2**31  # a value that no pixel has


class ImageMetric(Metric):
    """Base class of metrics that store a few numbers for each image, and reduce them in `compute`."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    records: Any  # id, length and values of each image, flat so that processes can gather any number

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("records", [], dist_reduce_fx="cat")

    def update(self, preds: Iterable[Any], target: Iterable[Any], ids: Sequence[int] | None = None) -> None:
        """Measure each image of a batch. Images with equal `ids` count once."""
        for index, pair in enumerate(zip(preds, target, strict=True)):
            values = np.ravel(self.measure(*pair))
            record = np.concatenate([[NO_ID if ids is None else int(ids[index]), len(values)], values])
            self.records.append(torch.tensor(record, dtype=torch.float32, device=self.device))

    def compute(self) -> torch.Tensor:
        """Return the metric over all images so far, or NaN if none defines it."""
        flat = dim_zero_cat(self.records).cpu().double().numpy() if len(self.records) else np.zeros(0)
        images: dict[float, np.ndarray] = {}
        start = 0
        while start < len(flat):
            end = start + 2 + int(flat[start + 1])
            images[flat[start] if flat[start] != NO_ID else NO_ID - start] = flat[start + 2 : end]
            start = end
        return torch.tensor(self.reduce(list(images.values())) if images else float("nan"), device=self.device)

    def measure(self, prediction: Any, target: Any) -> Any:
        """Return the numbers to store for one image."""
        raise NotImplementedError

    def reduce(self, images: list[np.ndarray]) -> float:
        """Reduce the stored numbers of all images, by default to their mean."""
        return average_defined(image[0] for image in images)


class SegmentationMetric(ImageMetric):
    """Base class of the metrics that compare masks.

    Args:
        ignore_index: The value of pixels to ignore in `target`. By default it is 255, and a target with only 0 and
            255 is rejected, since mask files also store a lesion that way.
        **kwargs: Further arguments of `torchmetrics.Metric`.
    """

    n_classes: int | None = None  # None merges all classes
    needs_lesions = False

    def __init__(self, ignore_index: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = ignore_index

    def update(self, preds: Iterable[Any], target: Iterable[Any], ids: Sequence[int] | None = None) -> None:
        """Add a batch, as tensors or, if its images differ in size, as lists.

        Args:
            preds: `Prediction`s, label maps, probabilities or logits. Floats are B x H x W or B x 1 x H x W for one
                class, with a threshold at probability 0.5, or else B x C x H x W with background first.
            target: B x H x W or B x 1 x H x W label maps: 0 for background, and the classes from 1.
            ids: An integer for each image, so that one which a distributed sampler repeats counts once.
        """
        super().update(convert_predictions(preds, self.n_classes, self.needs_lesions), target, ids)

    def to_label_maps(self, prediction: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
        """Validate one image's prediction and target, and return them as uint8 label maps."""
        prediction, target = prediction.mask if isinstance(prediction, Prediction) else prediction, to_array(target)
        if prediction.ndim != 2 or prediction.shape != target.shape:
            raise InputError(
                f"preds and target must give each image H x W label maps of one size, got {prediction.shape} and "
                f"{target.shape}. Pass batches, and a target that is not one-hot."
            )
        class_count = self.n_classes or IGNORE - 1
        prediction = to_checked_label_map(prediction, class_count, NO_IGNORE_INDEX)
        return prediction, to_checked_label_map(target, class_count, self.ignore_index)


class ConfusionMetric(SegmentationMetric):
    """Base class of the metrics that follow from each image's confusion matrix.

    Args:
        n_classes: The number of classes without background.
        **kwargs: See `SegmentationMetric`.
    """

    score_name: str
    n_classes: int

    def __init__(self, n_classes: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n_classes = n_classes

    def measure(self, prediction: Any, target: Any) -> np.ndarray:
        """Return one image's confusion matrix."""
        return compute_confusion_matrix(*self.to_label_maps(prediction, target), self.n_classes)

    def reduce(self, images: list[np.ndarray]) -> float:
        """Reduce the flattened confusion matrices of all images."""
        return self.reduce_matrices(np.reshape(images, (len(images), self.n_classes + 1, self.n_classes + 1)))

    def reduce_matrices(self, matrices: np.ndarray) -> float:
        """Return the mean score over lesion images, from N x C x C confusion matrices."""
        return average_defined(compute_lesion_overlap(matrix)[self.score_name] for matrix in matrices)


class Dice(ConfusionMetric):
    """The mean Dice over images with a lesion.

    Args:
        n_classes: The number of classes without background.
        by_class: Whether to average the Dice of each class, in place of lesion against background.
        **kwargs: See `SegmentationMetric`.
    """

    score_name = "dice"

    def __init__(self, n_classes: int = 1, by_class: bool = False, **kwargs: Any) -> None:
        super().__init__(n_classes, **kwargs)
        self.by_class = by_class

    def reduce_matrices(self, matrices: np.ndarray) -> float:
        """Return the mean Dice over lesion images."""
        return (
            average_defined(map(compute_class_dice, matrices)) if self.by_class else super().reduce_matrices(matrices)
        )


class IoU(ConfusionMetric):
    """The mean intersection over union of lesion against background, over images with a lesion."""

    score_name = "iou"


class Precision(ConfusionMetric):
    """The mean pixel precision over images with a lesion. An empty prediction scores 0."""

    score_name = "precision"


class Recall(ConfusionMetric):
    """The mean pixel recall over images with a lesion."""

    score_name = "recall"


class F1(ConfusionMetric):
    """The F1 score of the pooled pixels of all images with a lesion."""

    def reduce_matrices(self, matrices: np.ndarray) -> float:
        """Return the Dice of the summed matrices of lesion images."""
        return compute_lesion_overlap(matrices[matrices[:, 1:].any(axis=(1, 2))].sum(axis=0))["dice"]


class MeanIoU(ConfusionMetric):
    """The mean IoU of all classes and background, from the pooled pixels of all images."""

    score_name = "mean_iou"

    def reduce_matrices(self, matrices: np.ndarray) -> float:
        """Return the score of the summed matrices."""
        return compute_pooled_scores(matrices.sum(axis=0))[self.score_name]


class WeightedIoU(MeanIoU):
    """Like `MeanIoU`, with each class weighted by its fraction of the ground truth's pixels."""

    score_name = "weighted_iou"


class NormalFalsePositiveRate(ConfusionMetric):
    """The fraction of normal images with any predicted lesion pixel."""

    higher_is_better = False

    def reduce_matrices(self, matrices: np.ndarray) -> float:
        """Return the fraction of normal images whose prediction is not empty."""
        return average_defined(matrix[:, 1:].any() for matrix in matrices if not matrix[1:].any())


class SurfaceDice(SegmentationMetric):
    """The mean fraction of boundary pixels within 1 mm, or 2 pixels, of the other mask's boundary.

    Args:
        spacing: The millimetres between rows and between columns, or None to measure in pixels.
        **kwargs: See `SegmentationMetric`.
    """

    score_index = 1

    def __init__(self, spacing: Spacing | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spacing = spacing

    def measure(self, prediction: Any, target: Any) -> float:
        """Return one image's score, or NaN for a normal image."""
        prediction, target = self.to_label_maps(prediction, target)
        is_valid = target != IGNORE
        return compute_surface_scores(is_valid & (prediction > 0), is_valid & (target > 0), self.spacing)[
            self.score_index
        ]


class HD95(SurfaceDice):
    """The mean 95th-percentile Hausdorff distance: in mm with `spacing`, and otherwise in pixels."""

    score_index = 0
    higher_is_better = False


class MaskMAP50(SegmentationMetric):
    """Mask average precision at IoU 0.5, over images with a lesion.

    `preds` must have scores, so it cannot be integer label maps. `target` may also hold `GroundTruth`s.

    Args:
        classes: The class names, in the order of their labels from 1.
        **kwargs: See `SegmentationMetric`.
    """

    needs_lesions = True

    def __init__(self, classes: Sequence[str] = (LESION,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes, self.n_classes = tuple(classes), len(classes)

    def measure(self, prediction: Prediction, target: Any) -> np.ndarray:
        """Return one image's lesion counts, followed by its flattened matches."""
        if not isinstance(target, GroundTruth):
            target = GroundTruth.from_labels(self.to_label_maps(prediction, target)[1], self.classes)
        candidates = [*prediction.lesions, *prediction.rejected] if target.n_lesions else []
        matches, lesion_counts = rank_matches(LesionOverlaps(candidates, target, self.classes), len(self.classes))
        return np.concatenate([lesion_counts, matches.ravel()])

    def reduce(self, images: list[np.ndarray]) -> float:
        """Return the mean average precision of all images' matches."""
        class_count = len(self.classes)
        matches = np.concatenate([image[class_count:] for image in images]).reshape(-1, 3)
        return compute_mean_average_precision(matches, np.sum([image[:class_count] for image in images], axis=0))
