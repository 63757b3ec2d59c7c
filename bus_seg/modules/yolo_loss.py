"""YOLO's loss with fixed shapes and no host read. It equals Ultralytics' in value and gradient.

Boxes are B x 4 x N corners. A is the number of anchors, L that of lesion slots, and P that of positive anchor slots.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bus_seg.core.ground_truth import IGNORE
from bus_seg.data.batches import Batch
from bus_seg.decoding.decoder import PROTOTYPE_STRIDE
from bus_seg.decoding.sparse_head import STRIDES
from bus_seg.modules.tensors import compute_box_interiors, count_used_slots, gather_slots, pad_to_stride
from bus_seg.modules.yolo_boxes import build_anchor_grid, decode_distances

# Ultralytics' defaults
BOX_GAIN, CLASS_GAIN, DISTANCE_GAIN = 7.5, 0.5, 1.5
ANCHORS_PER_LESION, ONE_TO_ONE_CANDIDATES = 10, 7
MASK_CANDIDATE_FACTOR = 3
SCORE_EXPONENT, IOU_EXPONENT = 0.5, 6.0
MIN_ASSIGNMENT_SIDE = 16  # pixels; a smaller box could contain no anchor


def compute_yolo_loss(
    outputs: dict[str, Any], batch: Batch, class_weights: Tensor | None, one_to_many_weight: Tensor
) -> Tensor:
    """Return the loss, summed over the images of `batch`.

    Args:
        outputs: The raw outputs of a `YoloNetwork` on `batch`.
        batch: The ground truth.
        class_weights: One for each class, in the classification term.
        one_to_many_weight: For YOLO26, the weight of its one-to-many head. Its one-to-one head has the remainder.
    """
    if "one2one" not in outputs:
        return _compute_head_loss(outputs, batch, class_weights, is_yolo26=False, one_to_one=False)
    many, one = (
        _compute_head_loss(outputs[name], batch, class_weights, True, name == "one2one")
        for name in ("one2many", "one2one")
    )
    return one_to_many_weight * many + (1 - one_to_many_weight) * one


def _compute_head_loss(
    head: dict[str, Any], batch: Batch, class_weights: Tensor | None, is_yolo26: bool, one_to_one: bool
) -> Tensor:
    labels = pad_to_stride(batch["mask"])
    is_ignored = labels == IGNORE
    # The loss has no notion of ignored pixels, so the outputs there are cut off from the gradient.
    is_anchor_ignored = torch.cat([_sample_cells(is_ignored, stride).flatten(1) for stride in STRIDES], dim=1)
    logits = head["scores"].float()
    logits = torch.where(is_anchor_ignored[:, None], logits.detach(), logits)
    maps: Any = head.get("proto")
    prototypes, semantic_logits = maps if isinstance(maps, tuple) else (maps, None)
    instances = _sample_cells(pad_to_stride(batch["instances"]), PROTOTYPE_STRIDE)
    centres, strides = build_anchor_grid(head["feats"])
    slot_count = count_used_slots(batch["valid"], batch["valid"].shape[1])
    true_boxes, true_classes = batch["boxes"][:, :slot_count].mT, (batch["classes"][:, :slot_count] - 1).clamp(min=0)

    with torch.no_grad():
        boxes = _to_corners(decode_distances(head["boxes"]), centres) * strides
        scores = logits.sigmoid().gather(1, true_classes[..., None].expand(-1, -1, logits.shape[2]))
        is_inside = _find_anchors_inside(true_boxes, centres * strides) & batch["valid"][:, :slot_count, None]
        overlaps = (
            _compute_complete_iou(true_boxes[..., None], boxes[:, :, None]).clamp(min=0).masked_fill(~is_inside, 0)
        )
        candidate_count = ONE_TO_ONE_CANDIDATES if one_to_one else ANCHORS_PER_LESION
        if is_yolo26 and "proto" in head:  # its overlap is the mean of box and mask IoU
            ranks = (_compute_alignments(scores, overlaps) + 1e-9) * is_inside
            candidates = ranks.topk(min(MASK_CANDIDATE_FACTOR * candidate_count, ranks.shape[2]), dim=2).indices
            mask_overlaps = _compute_mask_iou(prototypes, head["mask_coefficient"], boxes, candidates, instances)
            overlaps = overlaps.scatter_add(2, candidates, mask_overlaps) * is_inside / 2
        is_positive, lesions, weights = _assign_anchors(scores, overlaps, is_inside, candidate_count, one_to_one)
        total_weight = weights.sum().clamp(min=1)
        targets = torch.zeros_like(logits).scatter_(1, true_classes.gather(1, lesions)[:, None], weights[:, None])
        limit = min(slot_count * (1 if one_to_one else ANCHORS_PER_LESION), logits.shape[2])
        is_used, anchors = is_positive.float().topk(count_used_slots(is_positive, limit), dim=1)
        lesions, weights = lesions.gather(1, anchors), weights.gather(1, anchors) / total_weight
        target_boxes = gather_slots(true_boxes, lesions)

    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    loss = CLASS_GAIN * (errors if class_weights is None else errors * class_weights[:, None]).sum() / total_weight
    grid = gather_slots(torch.cat([centres, strides[None]]).expand(len(anchors), -1, -1), anchors)
    box_errors = _compute_box_errors(gather_slots(head["boxes"], anchors), target_boxes, grid, labels.shape[1:])
    loss = loss + (box_errors * weights).sum()
    if "proto" in head:
        coefficients = gather_slots(head["mask_coefficient"], anchors)
        mask_errors = _compute_mask_errors(
            _mask_ignored(prototypes, is_ignored), coefficients, instances, lesions, target_boxes
        )
        loss = loss + BOX_GAIN * (mask_errors * is_used).sum() / is_used.sum().clamp(min=1)
        if semantic_logits is not None:
            lesion_labels = _sample_cells(labels, PROTOTYPE_STRIDE) * (instances > 0)
            semantic_loss = _compute_semantic_loss(_mask_ignored(semantic_logits, is_ignored), lesion_labels)
            loss = loss + BOX_GAIN * semantic_loss * is_used.amax()
    return loss * len(logits)


def _find_anchors_inside(true_boxes: Tensor, centres: Tensor) -> Tensor:
    starts, ends = true_boxes[..., None].chunk(2, dim=1)
    radii = (ends - starts).clamp(min=MIN_ASSIGNMENT_SIDE) / 2
    return ((centres[:, None] - (starts + ends) / 2).abs() < radii).all(dim=1)


def _compute_alignments(scores: Tensor, overlaps: Tensor) -> Tensor:
    return scores**SCORE_EXPONENT * overlaps**IOU_EXPONENT


def _compute_mask_iou(
    prototypes: Tensor, coefficients: Tensor, boxes: Tensor, anchors: Tensor, instances: Tensor
) -> Tensor:
    """Return the IoU of each lesion with the predicted masks of its B x L x K `anchors`."""
    (height, width), flat_anchors = prototypes.shape[2:], anchors.flatten(1)
    interiors = compute_box_interiors(gather_slots(boxes, flat_anchors) / PROTOTYPE_STRIDE, height, width)
    masks = (gather_slots(coefficients, flat_anchors).mT @ prototypes.flatten(2) > 0) & interiors.flatten(2)
    masks = masks.unflatten(1, anchors.shape[1:])
    numbers = torch.arange(anchors.shape[1], device=anchors.device) + 1
    targets = instances.flatten(1)[:, None, None] == numbers[:, None, None]
    return (masks & targets).sum(dim=3, dtype=torch.int32) / (masks | targets).sum(dim=3, dtype=torch.int32).clamp(
        min=1
    )


def _assign_anchors(
    scores: Tensor, overlaps: Tensor, is_inside: Tensor, candidate_count: int, one_to_one: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Task-aligned assignment (Feng et al. 2021), from B x L x A tensors.

    Returns three B x A tensors: whether each anchor is positive, its lesion slot, and its target score.
    """
    alignments = _compute_alignments(scores, overlaps)
    is_assigned = _select_top(alignments, candidate_count) & is_inside
    # An anchor of several lesions goes to the one that its box overlaps most.
    is_best = torch.zeros_like(is_assigned).scatter_(1, overlaps.max(dim=1, keepdim=True).indices, True)
    is_assigned = torch.where(is_assigned.sum(dim=1, keepdim=True) > 1, is_best, is_assigned)
    if one_to_one:
        is_assigned &= _select_top(alignments * is_assigned, 1)
    alignments, best_overlaps = alignments * is_assigned, (overlaps * is_assigned).amax(dim=2, keepdim=True)
    weights = alignments * best_overlaps / (alignments.amax(dim=2, keepdim=True) + 1e-9)
    is_positive, lesions = is_assigned.to(torch.uint8).max(dim=1)
    return is_positive > 0, lesions, weights.amax(dim=1)


def _compute_box_errors(raw_boxes: Tensor, target_boxes: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
    """Return B x P: the complete IoU loss plus the distance loss. `grid` holds each anchor's centre and stride."""
    centres, strides = grid[:, :2], grid[:, 2:]
    distances, targets = decode_distances(raw_boxes), target_boxes / strides
    iou_errors = 1 - _compute_complete_iou(_to_corners(distances, centres), targets)
    target_distances = torch.cat([centres - targets[:, :2], targets[:, 2:] - centres], dim=1)
    if (bin_count := raw_boxes.shape[1] // 4) == 1:
        differences = (distances - target_distances).abs() * strides
        distance_errors = (differences[:, ::2] / shape[1] + differences[:, 1::2] / shape[0]).sum(dim=1) / 4
    else:  # distribution focal loss (Li et al. 2020): the two nearest bins share the target
        bins = torch.arange(bin_count, device=raw_boxes.device)[:, None]
        bin_weights = (1 - (target_distances.clamp(0, bin_count - 1.01)[:, :, None] - bins).abs()).clamp(min=0)
        log_probabilities = raw_boxes.float().unflatten(1, (4, bin_count)).log_softmax(dim=2)
        distance_errors = -(log_probabilities * bin_weights).sum(dim=(1, 2)) / 4
    return BOX_GAIN * iou_errors + DISTANCE_GAIN * distance_errors


def _compute_mask_errors(
    prototypes: Tensor, coefficients: Tensor, instances: Tensor, lesions: Tensor, target_boxes: Tensor
) -> Tensor:
    """Return B x P: each positive anchor's cross-entropy, summed inside its true box and divided by that box's area."""
    height, width = prototypes.shape[2:]
    logits = (coefficients.mT @ prototypes.flatten(2)).unflatten(2, (height, width)).float()
    targets = instances[:, None] == lesions[..., None, None].to(instances.dtype) + 1
    errors = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
    boxes = target_boxes / PROTOTYPE_STRIDE
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return torch.where(compute_box_interiors(boxes, height, width), errors, 0).sum(dim=(2, 3)) / areas.clamp(min=1e-6)


def _compute_semantic_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of cross-entropy and Dice loss of YOLO26's auxiliary class map."""
    logits, classes = logits.float(), torch.arange(logits.shape[1], device=logits.device) + 1
    targets = F.interpolate((labels[:, None] == classes[:, None, None]).float(), logits.shape[2:])
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * targets).sum(dim=(2, 3)) + 1) / ((probabilities + targets).sum(dim=(2, 3)) + 1)
    return (F.binary_cross_entropy_with_logits(logits, targets) + 1 - dice.mean()) / 2


def _compute_complete_iou(first: Tensor, second: Tensor, eps: float = 1e-7) -> Tensor:
    """Return the complete IoU (Zheng et al. 2020) of boxes whose corners lie along axis 1. They broadcast."""
    (starts1, ends1), (starts2, ends2) = first.chunk(2, dim=1), second.chunk(2, dim=1)
    (width1, height1), (width2, height2) = (ends1 - starts1).unbind(1), (ends2 - starts2).unbind(1)
    height1, height2 = height1 + eps, height2 + eps
    shared_width, shared_height = (ends1.minimum(ends2) - starts1.maximum(starts2)).clamp(min=0).unbind(1)
    intersection = shared_width * shared_height
    iou = intersection / (width1 * height1 + width2 * height2 - intersection + eps)
    diagonal = (ends1.maximum(ends2) - starts1.minimum(starts2)).square().sum(dim=1) + eps
    distance = (starts1 + ends1 - starts2 - ends2).square().sum(dim=1) / 4
    aspect = (2 / math.pi * ((width1 / height1).atan() - (width2 / height2).atan())).square()
    return iou - distance / diagonal - aspect * (aspect / (1 - iou + aspect + eps)).detach()


def _to_corners(distances: Tensor, centres: Tensor) -> Tensor:
    return torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], dim=1)


def _select_top(values: Tensor, count: int) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(2, values.topk(count, dim=2).indices, True)


def _mask_ignored(maps: Tensor, is_ignored: Tensor) -> Tensor:
    return maps * ~_sample_cells(is_ignored, is_ignored.shape[-1] // maps.shape[-1])[:, None]


def _sample_cells(maps: Tensor, stride: int) -> Tensor:
    """Return the value at each cell's centre. That lies between pixels, so sides alternate and no mask shifts."""
    cells = (torch.arange(side // stride, device=maps.device) for side in maps.shape[1:])
    rows, columns = (cell * stride + stride // 2 - cell % 2 for cell in cells)
    return maps[:, rows[:, None], columns]
