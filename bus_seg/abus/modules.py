"""LightningModules for the trained stages. Each validates by average precision, as `val/ap`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.abus.networks import to_slice_boxes
from bus_seg.data.batches import Batch
from bus_seg.metrics.classes import ImageMetric
from bus_seg.metrics.froc import match_boxes
from bus_seg.metrics.matching import compute_mean_average_precision
from bus_seg.modules.ema import EmaModule
from bus_seg.modules.yolo import YoloModule

VALIDATION_IOU = 0.3


class AveragePrecision(ImageMetric):
    """The average precision of scored hits, pooled over images."""

    def measure(self, prediction: np.ndarray, target: int) -> np.ndarray:
        """Return one image's record, from its N x 2 scores and hits in `prediction` and its lesion count `target`."""
        return np.append(target, prediction)

    def reduce(self, images: list[np.ndarray]) -> float:
        """Return the average precision of the records of all `images`."""
        ranked = np.concatenate([image[1:] for image in images]).reshape(-1, 2)
        lesion_counts = np.array([sum(image[0] for image in images)])
        return compute_mean_average_precision(np.insert(ranked, 0, 1, axis=1), lesion_counts)


class YoloSliceModule(YoloModule):
    """Trains `network`, a `YoloDetector`, with the `options` of `YoloModule`."""

    monitor = "val/ap"

    def __init__(self, network: Any, **options: Any) -> None:
        super().__init__(network, **options)
        self.ap = AveragePrecision()

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        """Match the detections on `batch` to its lesions."""
        _validate_boxes(self, batch)


class TorchvisionSliceModule(EmaModule):
    """Trains `network`, a `TorchvisionDetector`, with the `options` of `EmaModule`."""

    monitor = "val/ap"

    def __init__(self, network: nn.Module, **options: Any) -> None:
        super().__init__(network, **options)
        self.ap = AveragePrecision()

    def compute_step(self, batch: Batch) -> Tensor:
        """Return the loss of `batch`. torchvision's detectors take lists of boxes, so its shapes are not fixed."""
        return self.network(batch["image"], _get_ground_truth_boxes(batch))

    def training_step(self, batch: Batch) -> Tensor:
        """Return and log the loss of `batch`."""
        loss = self.run_step(batch)
        self.log_loss(loss, len(batch["image"]))
        return loss

    def validation_step(self, batch: Batch) -> None:
        """Match the detections on `batch` to its lesions."""
        _validate_boxes(self, batch)


class CandidateModule(EmaModule):
    """Trains `network`, a `CandidateNetwork`, with the `options` of `EmaModule`.

    A batch holds the network's inputs, and then whether each candidate is a lesion.
    """

    monitor = "val/ap"

    def __init__(self, network: nn.Module, **options: Any) -> None:
        super().__init__(network, **options)
        self.ap = AveragePrecision()

    def compute_step(self, batch: list[Tensor]) -> Tensor:
        """Return the loss of `batch`."""
        *inputs, is_lesion = batch
        return F.binary_cross_entropy_with_logits(self.network(*inputs).float(), is_lesion.float())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """Return and log the loss of `batch`."""
        loss = self.run_step(batch)
        self.log_loss(loss, len(batch[0]))
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        """Score the candidates of `batch`."""
        *inputs, is_lesion = batch
        ranked = torch.stack([self.inference_network(*inputs).float(), is_lesion], dim=1)
        self.ap.update([ranked.cpu().numpy()], [int(is_lesion.sum())])
        self.log("val/ap", self.ap, batch_size=len(is_lesion))


def _get_ground_truth_boxes(batch: Batch) -> list[Tensor]:
    return [boxes[is_valid] for boxes, is_valid in zip(batch["boxes"], batch["valid"], strict=True)]


def _validate_boxes(module: YoloSliceModule | TorchvisionSliceModule, batch: Batch) -> None:
    for detections, true_boxes in zip(
        module.inference_network.detect_boxes(batch["image"]), _get_ground_truth_boxes(batch), strict=True
    ):
        hits = (
            match_boxes(
                detections, to_slice_boxes(true_boxes, true_boxes.new_ones(len(true_boxes))), "iou", VALIDATION_IOU
            )
            >= 0
        )
        module.ap.update([np.column_stack([detections.score, hits])], [len(true_boxes)])
    module.log("val/ap", module.ap, batch_size=len(batch["image"]))
