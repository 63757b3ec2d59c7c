"""Ensembling of the seeds or folds of one recipe."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from bus_seg.core.components import box_to_slices, compute_bounding_box
from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import Lesion, Prediction
from bus_seg.decoding.decoder import Decoder
from bus_seg.inference.card import ModelCard

SAME_LESION_IOU = 0.3
VOTING_THRESHOLD_FACTOR = 0.1  # A member's instance votes if it reaches this fraction of the score threshold.


def merge_cards(cards: Sequence[ModelCard]) -> ModelCard:
    """Return the card of an ensemble, whose thresholds are the means of its members' thresholds."""
    if len(cards) == 1:
        return cards[0]
    decoder = replace(
        cards[0].decoder,
        score_threshold=fmean(card.decoder.score_threshold for card in cards),
        malignancy_threshold=fmean(card.decoder.malignancy_threshold for card in cards),
    )
    origin = cards[0].origin | {"model": f"{cards[0].origin['model']} x{len(cards)}", "fold": 0, "members": len(cards)}
    return replace(cards[0], decoder=decoder, origin=origin)


def get_voting_decoder(decoder: Decoder) -> Decoder:
    """Return the decoder for the instances of one ensemble member, which has a lower score threshold."""
    return replace(decoder, score_threshold=decoder.score_threshold * VOTING_THRESHOLD_FACTOR)


def decode_ensemble(
    card: ModelCard, outputs: Sequence[Sequence[np.ndarray]], geometry: Geometry, max_rejected: int = 0
) -> Prediction:
    """Decode one image. Semantic probabilities are averaged, and instances are clustered and merged by voting.

    Args:
        card: Card of the ensemble or of a single model.
        outputs: Network outputs of each member, without a batch axis.
        geometry: Transform from the original image to the network input.
        max_rejected: See `Decoder.__call__`. It applies to a single model only.
    """
    decoder = card.decoder
    if len(outputs) == 1:
        return decoder(outputs[0], geometry, max_rejected)
    if decoder.kind == "semantic":
        return decoder([np.mean(maps, axis=0) for maps in zip(*outputs, strict=False)], geometry)
    votes = [
        (member, lesion)
        for member, member_outputs in enumerate(outputs)
        for lesion in get_voting_decoder(decoder).decode_instances(member_outputs, geometry)
    ]
    clusters: list[dict[int, Lesion]] = []
    for member, lesion in sorted(votes, key=lambda vote: -vote[1].score):
        for cluster in clusters:
            if _is_same_lesion(next(iter(cluster.values())), lesion, ignore_class=bool(decoder.malignant_class)):
                cluster.setdefault(member, lesion)
                break
        else:
            clusters.append({member: lesion})
    merged = [_merge_lesions(list(cluster.values()), len(outputs), geometry) for cluster in clusters]
    return decoder.combine_instances(merged, geometry)


def _is_same_lesion(first: Lesion, second: Lesion, ignore_class: bool) -> bool:
    (x0, y0), (x1, y1) = np.maximum(first.box[:2], second.box[:2]), np.minimum(first.box[2:], second.box[2:])
    if x1 <= x0 or y1 <= y0 or not (ignore_class or first.class_id == second.class_id):
        return False
    first_crop, second_crop = (
        lesion.mask[y0 - lesion.box[1] : y1 - lesion.box[1], x0 - lesion.box[0] : x1 - lesion.box[0]]
        for lesion in (first, second)
    )
    intersection = np.count_nonzero(first_crop & second_crop)
    union = np.count_nonzero(first.mask) + np.count_nonzero(second.mask) - intersection
    return bool(intersection >= SAME_LESION_IOU * union)


def _merge_lesions(lesions: Sequence[Lesion], member_count: int, geometry: Geometry) -> Lesion:
    """Keep the pixels with half of the score-weighted votes. A member without the lesion contributes a score of 0."""
    votes, scores = np.zeros(geometry.shape, np.float32), [lesion.score for lesion in lesions]
    for lesion in lesions:
        votes[box_to_slices(lesion.box)] += lesion.score * lesion.mask
    mask = votes >= min(sum(scores) / 2, float(votes.max()))
    box = compute_bounding_box(mask)
    malignancy = float(np.average([lesion.malignancy for lesion in lesions], weights=scores))
    return Lesion(box, mask[box_to_slices(box)], lesions[0].class_id, sum(scores) / member_count, malignancy)
