"""Overlap scores from confusion counts that accumulate on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from bus_seg.core.ground_truth import IGNORE
from bus_seg.data.batches import copy_to_device
from bus_seg.metrics.overlap import average_defined, compute_class_overlaps, compute_pooled_scores


def count_confusion(predicted: Tensor, target: Tensor, class_count: int) -> Tensor:
    """Return a confusion matrix for each image, B x (1 + classes) x (1 + classes), with the ground truth in rows.

    Args:
        predicted: B x H x W labels.
        target: B x H x W labels. Pixels that equal `IGNORE` are not counted.
        class_count: The number of classes, without the background.
    """
    size = class_count + 1
    cells = (target.long() * size + predicted).masked_fill(target == IGNORE, size**2).flatten(1)
    ones = cells.new_ones((), dtype=torch.int32).expand_as(cells)
    return ones.new_zeros(len(cells), size**2 + 1).scatter_add_(1, cells, ones)[:, :-1].unflatten(1, (size, size))


class OverlapScores(Metric):
    """Dice and IoU as means over lesion images and their classes, and mean and weighted IoU over all pixels."""

    full_state_update = False
    matrices: Any
    image_ids: Any

    def __init__(self) -> None:
        super().__init__()
        self.add_state("matrices", [], dist_reduce_fx="cat")
        self.add_state("image_ids", [], dist_reduce_fx="cat")

    def update(self, matrices: Tensor, image_ids: Sequence[int] | None = None) -> None:
        """Add the `matrices` of `count_confusion`. With `image_ids`, an image that a sampler repeats counts once."""
        self.matrices.append(matrices.clone())  # a CUDA graph reuses its output
        if image_ids is not None:
            self.image_ids.append(copy_to_device(image_ids, matrices.device))

    def compute(self) -> dict[str, float]:
        """Return the four scores by name. This is the only host read."""
        matrices = dim_zero_cat(self.matrices).cpu().numpy().astype(np.int64)
        if len(self.image_ids):
            matrices = matrices[np.unique(dim_zero_cat(self.image_ids).cpu().numpy(), return_index=True)[1]]
        overlaps, pooled = list(map(compute_class_overlaps, matrices)), compute_pooled_scores(matrices.sum(axis=0))
        by_image = {
            name: average_defined(average_defined(scores[name] for scores in image) for image in overlaps)
            for name in ("dice", "iou")
        }
        return by_image | {name: pooled[name] for name in ("mean_iou", "weighted_iou")}
