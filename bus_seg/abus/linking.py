"""Combines 2D detections, each a box one slice thick, into 3D candidates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bus_seg.core.boxes import Box3D

SLICE, DEPTH, LATERAL = range(3)
ONE_SLICE = np.array([1, 0, 0])
FUSION_IOU = 0.5
LINK_IOU = 0.25
MAX_GAP = 1  # consecutive slices without a detection that a chain may bridge
CORE_SCORE_FRACTION = 0.3  # of the seed's score, which a box needs to count towards its candidate's extent
SCORED_SLICES = 3  # a candidate's score is the mean of this many highest scores, padded with zeros
NMS_OVERLAP_FRACTION = 0.3
MAX_DETECTIONS = 100


def fuse_boxes(detections: Sequence[Box3D], weighted: bool = True) -> Box3D:
    """Merge several detectors' boxes by weighted boxes fusion (Solovyev et al. 2021), or by NMS if not `weighted`."""
    if len(detections) == 1:
        return detections[0]
    fused = []
    for boxes in _group_by_slice(Box3D.concatenate(detections)).values():
        clusters: list[list[int]] = []
        means = Box3D(np.zeros_like(boxes.low), np.zeros_like(boxes.high))  # at most one cluster for each box
        for index, box in enumerate(boxes):
            overlaps = box.compute_iou(means)
            cluster = int(overlaps.argmax()) if overlaps.max() > FUSION_IOU else len(clusters)
            if cluster == len(clusters):
                clusters.append([index])
            elif weighted:
                clusters[cluster].append(index)
            members = boxes[clusters[cluster]]
            weights = members.score / members.score.sum()
            means.low[cluster], means.high[cluster] = weights @ members.low, weights @ members.high
        votes = [boxes.score[c].sum() / (max(len(c), len(detections)) if weighted else 1) for c in clusters]
        fused.append(replace(means[: len(clusters)], score=np.array(votes)))
    return Box3D.concatenate(fused)


def link_boxes(boxes: Box3D) -> Box3D:
    """Chain overlapping boxes across slices. The unused box with the highest score seeds each candidate."""
    slices = _group_by_slice(boxes)
    is_free = {index: np.ones(len(slice_boxes), bool) for index, slice_boxes in slices.items()}
    seeds = sorted(
        (-score, index, n) for index, slice_boxes in slices.items() for n, score in enumerate(slice_boxes.score)
    )
    candidates = []
    for _, start, number in seeds:
        if is_free[start][number]:
            is_free[start][number] = False
            seed = slices[start][number]
            members = Box3D.concatenate(
                [seed, *_extend_chain(seed, -1, slices, is_free), *_extend_chain(seed, 1, slices, is_free)]
            )
            core = members[members.score >= CORE_SCORE_FRACTION * seed.score]
            score = np.sort(members.score)[-SCORED_SLICES:].sum() / SCORED_SLICES
            candidates.append(Box3D(core.low.min(axis=0), core.high.max(axis=0), score))
    return Box3D.concatenate(candidates)


def extrude_boxes(boxes: Box3D, spacing: Sequence[float]) -> Box3D:
    """Make each 2D box a candidate as thick in mm as it is wide, in place of linking."""
    thickness = boxes.sides[:, LATERAL] * spacing[LATERAL] / spacing[SLICE]
    growth = np.outer((thickness - 1) / 2, ONE_SLICE)
    return replace(boxes, low=boxes.low - growth, high=boxes.high + growth)


def apply_nms(candidates: Box3D, suppress: bool = True, max_count: int = MAX_DETECTIONS) -> Box3D:
    """Return the candidates with the highest scores, in descending order.

    Args:
        candidates: 3D boxes with scores.
        suppress: Whether to drop a box that overlaps a higher-scoring one by over `NMS_OVERLAP_FRACTION`.
        max_count: The maximum number to return.
    """
    remaining, kept = candidates.sort_by_score(), list[Box3D]()
    while len(remaining) and len(kept) < max_count:
        kept.append(remaining[0])
        remaining = remaining[1:]
        if suppress:
            remaining = remaining[kept[-1].compute_iou(remaining, over_smaller_volume=True) <= NMS_OVERLAP_FRACTION]
    return Box3D.concatenate(kept)


def _group_by_slice(boxes: Box3D) -> dict[int, Box3D]:
    """Return each slice's boxes in descending order of score."""
    ranked = boxes.sort_by_score()
    slices = ranked.low[:, SLICE].round().astype(int)
    return {index: ranked[slices == index] for index in dict.fromkeys(slices.tolist())}


def _extend_chain(seed: Box3D, step: int, slices: dict[int, Box3D], is_free: dict[int, np.ndarray]) -> list[Box3D]:
    chain, last = [seed], round(seed.low[SLICE])
    index = last + step
    while abs(index - last) <= MAX_GAP + 1:
        if index in slices:
            overlaps = chain[-1].translate((index - last) * ONE_SLICE).compute_iou(slices[index]) * is_free[index]
            if overlaps.max() >= LINK_IOU:
                best = int((slices[index].score * overlaps * (overlaps >= LINK_IOU)).argmax())
                is_free[index][best], last = False, index
                chain.append(slices[index][best])
        index += step
    return chain[1:]
