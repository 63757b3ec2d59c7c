"""Conversion of YOLO's outputs to label maps on the device, for validation."""

import torch
from torch import Tensor
from torch.nn import functional as F

from bus_seg.decoding.decoder import NMS_IOU, PROTOTYPE_STRIDE
from bus_seg.modules.tensors import compute_box_interiors, count_used_slots, gather_slots

MAX_CANDIDATES, MAX_DETECTIONS = 256, 16  # for each image, before and after non-maximum suppression
NMS_ITERATIONS = 4  # each resolves one more link in a chain of overlapping boxes


def decode_yolo_labels(anchors: Tensor, prototypes: Tensor, threshold: float, class_agnostic: bool) -> Tensor:
    """Return B x H x W labels, with fixed shapes and no host read. The highest score labels a pixel.

    Args:
        anchors: B x (4 + classes + 32) x A, from `YoloModule.forward`.
        prototypes: B x 32 x H/4 x W/4.
        threshold: The lowest score of a detection.
        class_agnostic: Let boxes of different classes suppress each other.
    """
    scores, classes = anchors[:, 4 : -prototypes.shape[1]].max(dim=1)
    scores, order = scores.topk(count_used_slots(scores >= threshold, min(MAX_CANDIDATES, scores.shape[1])), dim=1)
    anchors, classes = gather_slots(anchors, order), classes.gather(1, order)
    boxes = torch.cat([anchors[:, :2] - anchors[:, 2:4] / 2, anchors[:, :2] + anchors[:, 2:4] / 2], dim=1)
    suppresses = (_compute_pairwise_iou(boxes) > NMS_IOU) & ((classes[..., None] == classes[:, None]) | class_agnostic)
    suppresses, is_kept = suppresses.triu(1), scores >= threshold
    for _ in range(NMS_ITERATIONS):
        is_kept = (scores >= threshold) & ~(suppresses & is_kept[..., None]).any(dim=1)
    _, order = torch.where(is_kept, scores, -1).topk(
        count_used_slots(is_kept, min(MAX_DETECTIONS, scores.shape[1])), dim=1
    )
    coefficients = gather_slots(anchors[:, -prototypes.shape[1] :], order)
    logits = (coefficients.mT @ prototypes.float().flatten(2)).unflatten(2, prototypes.shape[2:])
    masks = F.interpolate(logits, scale_factor=PROTOTYPE_STRIDE, mode="bilinear") > 0
    masks &= compute_box_interiors(
        gather_slots(boxes, order) * is_kept.gather(1, order)[:, None], *masks.shape[2:], offset=0.5
    )
    # The rank fills the high bits, so one maximum finds the first detection and its label.
    codes = (256 * torch.arange(order.shape[1], 0, -1, device=order.device) + classes.gather(1, order) + 1).short()
    return (masks * codes[..., None, None]).amax(dim=1) & 255


def _compute_pairwise_iou(boxes: Tensor) -> Tensor:
    rows, columns = boxes[..., None], boxes[:, :, None]
    sides = (rows[:, 2:].minimum(columns[:, 2:]) - rows[:, :2].maximum(columns[:, :2])).clamp(min=0)
    intersections, areas = sides[:, 0] * sides[:, 1], (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return intersections / (areas[..., None] + areas[:, None] - intersections)
