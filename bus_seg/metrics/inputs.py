"""Conversion of the metric classes' inputs (label maps, probabilities or logits) to arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy import special

from bus_seg.core.components import box_to_slices
from bus_seg.core.errors import InputError
from bus_seg.core.prediction import Prediction


def to_array(maps: Any) -> np.ndarray:
    """Convert one image's tensor or array to NumPy, without a channel axis of length 1."""
    if isinstance(maps, torch.Tensor):
        maps = (maps.detach().float() if maps.is_floating_point() else maps).cpu()
    array = np.asarray(maps)
    return array[0] if array.ndim == 3 and len(array) == 1 else array


def convert_predictions(preds: Iterable[Any], class_count: int | None, needs_lesions: bool = False) -> list[Any]:
    """Convert a batch of predictions to H x W label maps. A `Prediction` stays as it is.

    As in torchmetrics, floats are logits if any value in the batch lies outside [0, 1], and else probabilities.

    Args:
        preds: For each image, a `Prediction`, a label map, H x W floats for one class, or C x H x W floats with
            background first.
        class_count: The number of classes without background, or None if the metric merges all classes.
        needs_lesions: Whether to return `Prediction`s. A lesion's score is then its mean probability.
    """
    items = [item if isinstance(item, Prediction) else to_array(item) for item in preds]
    float_maps = [item for item in items if isinstance(item, np.ndarray) and item.dtype.kind == "f"]
    if any(np.isnan(maps).any() for maps in float_maps):
        raise InputError("preds must be finite, got NaN. Check the network's weights and inputs.")
    is_logits = any(maps.min() < 0 or maps.max() > 1 for maps in float_maps)
    return [
        item if isinstance(item, Prediction) else _decode_maps(item, class_count, is_logits, needs_lesions)
        for item in items
    ]


def _decode_maps(maps: np.ndarray, class_count: int | None, is_logits: bool, needs_lesions: bool) -> Any:
    if maps.ndim == 3:
        if class_count and len(maps) != class_count + 1:
            raise InputError(
                f"preds must have {class_count + 1} channels (background plus n_classes={class_count}), got shape "
                f"{maps.shape} for one image. Set n_classes, which does not count the background."
            )
        labels: np.ndarray = maps.argmax(axis=0)
    elif maps.dtype.kind == "f" and class_count in (1, None):
        labels = maps > (0 if is_logits else 0.5)
    elif needs_lesions:
        raise InputError(f"preds must be Predictions, probabilities or logits, got {maps.dtype} of shape {maps.shape}.")
    else:
        return maps
    if not needs_lesions:
        return labels
    if is_logits:
        maps = special.softmax(maps, axis=0) if maps.ndim == 3 else special.expit(maps)
    prediction = Prediction.from_labels(labels)
    for lesion in prediction.lesions:
        probabilities = maps[lesion.class_id] if maps.ndim == 3 else maps
        lesion.score = float(probabilities[box_to_slices(lesion.box)][lesion.mask].mean())
    return Prediction.from_candidates(labels.shape, prediction.lesions, 0)
