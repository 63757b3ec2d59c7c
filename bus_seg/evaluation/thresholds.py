"""Selection of a 2D model's score and malignancy thresholds on its training and validation data."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from bus_seg.core.case import PATHOLOGIES
from bus_seg.core.prediction import Prediction, PredictionRequest
from bus_seg.data.cache import ImageCache
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.data.effects import imitate_scanner
from bus_seg.datasets.samples import Sample
from bus_seg.datasets.subsets import TRAIN, VAL
from bus_seg.decoding.decoder import Decoder
from bus_seg.evaluation.predictions import InputLoader, StreamPredictor, map_predictions
from bus_seg.metrics.evaluator import compute_malignancy_roc, score_case
from bus_seg.metrics.thresholds import ImageCandidates, ThresholdCurve

MARGIN = 1e-4  # Distance of a threshold from any observed score, since runtimes round differently.
# Without this limit, a few lesion-like or mislabelled normal images can cost a third of all lesions.
MAX_DICE_DROP = 0.02
AUGMENTED_IMAGE_COUNT = 200  # Each validation lesion image is repeated until there are about this many.
MAX_REPEATS = 10
AUGMENTATION_BATCH_SIZE = 16
MIN_CASES_PER_PATHOLOGY = 5

log = logging.getLogger(__name__)


def select_thresholds(
    predictor: StreamPredictor,
    data: LesionDataModule,
    *,
    base_decoder: Decoder | None = None,
    min_threshold: float = 0.0,
    missed_target: float | None = None,
    max_threshold: float | None = None,
    normal_fp_target: float | None = None,
) -> tuple[Decoder, dict[str, str | None]]:
    """Return the decoder with its selected thresholds, and the summary fields that name the rules that set them.

    Args:
        predictor: Trained model.
        data: Data that trained it. Its test split is not used.
        base_decoder: Decoder of the base model of a fine-tuned model, whose thresholds are the starting point.
        min_threshold: Lower limit of a selected score threshold.
        missed_target: See `ThresholdSelector.find_threshold_for_fnr`. With None, that rule is not applied.
        max_threshold: Upper limit of the threshold that `missed_target` selects.
        normal_fp_target: See `find_threshold_for_fpr`. With None, that rule is not applied.
    """
    selector = ThresholdSelector(predictor, data.get_samples(VAL), data.cache)
    initial = base_decoder or predictor.card.decoder
    threshold, rule = initial.score_threshold, "parent" if base_decoder else "fixed"
    if missed_target is not None and not base_decoder:
        threshold = min(selector.find_threshold_for_fnr(missed_target), 1 if max_threshold is None else max_threshold)
        threshold, rule = max(threshold, min_threshold), "validation lesions"
    if normal_fp_target is not None:
        # Local datasets have few normal images, so the training ones count too. This biases the threshold downwards.
        training_normals = [sample for sample in data.get_samples(TRAIN) if base_decoder and not sample.has_lesion]
        images = selector.collect_candidates(training_normals)
        if (fpr_threshold := find_threshold_for_fpr(images, normal_fp_target, threshold)) is not None:
            threshold = max(fpr_threshold, min_threshold)
            rule = "local normals" if base_decoder else "validation normals"
    malignancy_threshold, malignancy_rule = None, None
    if predictor.card.has_malignancy:
        malignancy_threshold, malignancy_rule = selector.select_malignancy_threshold()
        malignancy_rule = "parent" if base_decoder and not malignancy_threshold else malignancy_rule
    decoder = replace(
        predictor.card.decoder,
        score_threshold=threshold,
        malignancy_threshold=malignancy_threshold or initial.malignancy_threshold,
    )
    return decoder, {"threshold_rule": rule, "malignancy_threshold_rule": malignancy_rule}


@dataclass(frozen=True)
class ThresholdSelector:
    """Computes the predictions on which thresholds are selected.

    Args:
        predictor: Trained model.
        validation: Validation samples.
        cache: Cache of preprocessed images, which saves reading the files again.
    """

    predictor: StreamPredictor
    validation: Sequence[Sample]
    cache: ImageCache | None = None

    def find_threshold_for_fnr(self, target_rate: float) -> float:
        """Return the highest score threshold that meets an image-level false-negative rate.

        The validation images are augmented to imitate other scanners.

        Args:
            target_rate: Maximum fraction of lesion images without a detection, in [0, 1).
        """
        best_scores = sorted(self.predictor.predict_stream(self._generate_augmented_requests(), lambda item: item))
        return max(best_scores[math.floor(target_rate * len(best_scores))] - MARGIN, 0.0)

    def collect_candidates(self, additional_samples: Sequence[Sample] = ()) -> list[ImageCandidates]:
        """Return the scored candidates of each validation sample and of each of `additional_samples`."""

        def score(sample: Sample, prediction: Prediction) -> ImageCandidates:
            ground_truth = sample.decode_ground_truth()
            return score_case(sample.case, ground_truth, prediction, self.predictor.card.classes).candidates

        return map_predictions(self.predictor, [*self.validation, *additional_samples], score, self.cache)

    def select_malignancy_threshold(self) -> tuple[float | None, str]:
        """Return the threshold that maximizes Youden's index, or None if there is none, and the reason."""
        samples = [sample for sample in self.validation if sample.has_lesion and sample.pathology]
        counts = Counter(sample.pathology for sample in samples)
        if min(counts[name] for name in PATHOLOGIES) < MIN_CASES_PER_PATHOLOGY:
            return None, "too few cases"

        def build_row(sample: Sample, prediction: Prediction) -> dict[str, Any]:
            return {"label": sample.pathology, "true_lesions": sample.n_lesions, "malignancy": prediction.malignancy}

        rows = map_predictions(self.predictor, samples, build_row, self.cache)
        threshold = compute_malignancy_roc(rows).find_best_threshold()
        return (threshold, "validation") if threshold else (None, "no separation")

    def _generate_augmented_requests(self) -> Iterator[PredictionRequest[float]]:
        samples = [sample for sample in self.validation if sample.has_lesion]
        repeat_count = min(max(round(AUGMENTED_IMAGE_COUNT / len(samples)), 1), MAX_REPEATS)
        inputs_by_shape, generator = defaultdict[tuple[int, ...], list](list), np.random.default_rng(0)
        for image, geometry in map(InputLoader(self.predictor.card.preprocess, self.cache), samples):
            inputs_by_shape[image.shape] += [(image, geometry)] * repeat_count
        for inputs in inputs_by_shape.values():
            for batch in batched(inputs, AUGMENTATION_BATCH_SIZE, strict=False):
                images = torch.from_numpy(np.stack([image for image, _ in batch])[:, None]).to(self.predictor.device)
                augmented = imitate_scanner(images, generator)[:, 0].cpu().numpy()
                for image, (_, geometry) in zip(augmented, batch, strict=True):
                    yield PredictionRequest(image, geometry, attrgetter("confidence"))


def find_threshold_for_fpr(
    images: Sequence[ImageCandidates], target_rate: float, current_threshold: float
) -> float | None:
    """Return the score threshold that meets an image-level false-positive rate, or None with too few normal images.

    A threshold that would cost more than `MAX_DICE_DROP` is lowered, but not under `current_threshold`.

    Args:
        images: ImageCandidates of lesion images and normal images.
        target_rate: Maximum probability that a new normal image has a detection, in [0, 1).
        current_threshold: Threshold without this rule.
    """
    normal_scores = [image.scores.max(initial=0) for image in images if not image.true_pixels]
    conformal_threshold = compute_conformal_threshold(normal_scores, target_rate)
    if conformal_threshold is None:
        log.info("  normal_fp_target=%g is not applied: %d normal images are too few.", target_rate, len(normal_scores))
        return None
    dice_limit = ThresholdCurve.from_candidates(images).find_max_threshold_within_dice_drop(MAX_DICE_DROP) - MARGIN
    threshold = min(conformal_threshold + MARGIN, max(dice_limit, current_threshold))
    if threshold <= conformal_threshold:
        log.warning(
            "  The false-positive rate on normal images is %.2f; normal_fp_target=%g would cost over %g Dice.",
            np.mean(np.array(normal_scores) >= threshold),
            target_rate,
            MAX_DICE_DROP,
        )
    return float(threshold)


def compute_conformal_threshold(scores: Sequence[float], target_rate: float) -> float | None:
    """Return the value that a new score exceeds with a probability of at most `target_rate`, or None if none does.

    A new score exceeds the k-th highest of n exchangeable scores with a probability of k / (n + 1).
    """
    rank = math.floor((len(scores) + 1) * target_rate + 1e-9)
    return sorted(scores)[-rank] if rank else None
