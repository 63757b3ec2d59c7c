"""Losses for semantic networks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.image import multiscale_structural_similarity_index_measure

from bus_seg.core.case import MALIGNANT, PATHOLOGIES
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.core.ground_truth import IGNORE

FOCAL_GAMMA = 2
LABEL_NOISE = 0.05  # copies of one image carry both diagnoses in public data
SATURATED_LOGIT = 20.0
SSIM_BETAS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang et al. 2003
SSIM_WINDOW = 11


@dataclass(frozen=True)
class SegmentationLoss:
    """A weighted_target sum of loss terms. Dice and IoU are computed for each image and class, without the background.

    Args:
        cross_entropy: The weight of the cross-entropy.
        dice: The weight of the soft Dice loss.
        focal: The weight of the focal loss.
        iou: The weight of the soft IoU loss.
        ms_ssim: The weight of the multi-scale structural dissimilarity.
        present_only: Exclude an image's absent classes from Dice and IoU, where they reward an empty prediction.
    """

    cross_entropy: float = 1.0
    dice: float = 1.0
    focal: float = 0.0
    iou: float = 0.0
    ms_ssim: float = 0.0
    present_only: bool = False

    def __call__(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Return the loss.

        Args:
            logits: B x outputs x H x W.
            labels: B x H x W or B x 1 x H x W, with `IGNORE` for pixels to ignore.
            class_weights: One for the background, and one for each class.
        """
        labels = labels.reshape(len(logits), *logits.shape[2:])
        log_probabilities = compute_log_probabilities(logits.float())
        is_counted = (labels != IGNORE)[:, None]
        target = (
            labels[:, None] == torch.arange(log_probabilities.shape[1], device=labels.device)[:, None, None]
        ).float()
        weights = log_probabilities.new_ones(log_probabilities.shape[1]) if class_weights is None else class_weights
        weighted_target = target * weights[:, None, None]
        pixel_weights = self.cross_entropy + (
            self.focal * (1 - log_probabilities.exp()) ** FOCAL_GAMMA if self.focal else 0
        )
        loss = -(pixel_weights * log_probabilities * weighted_target).sum() / weighted_target.sum().clamp(min=1e-6)
        predicted, target = log_probabilities[:, 1:].exp() * is_counted, target[:, 1:]
        if self.dice or self.iou:
            intersection, total = (predicted * target).sum(dim=(2, 3)), (predicted + target).sum(dim=(2, 3))
            errors = self.dice * (1 - (2 * intersection + 1) / (total + 1))
            errors = errors + self.iou * (1 - (intersection + 1) / (total - intersection + 1))
            error_weights = (target.amax(dim=(2, 3)) if self.present_only else torch.ones_like(errors)) * weights[1:]
            loss = loss + (errors * error_weights).sum() / error_weights.sum().clamp(min=1e-6)
        if self.ms_ssim:
            loss = loss + self.ms_ssim * (1 - _compute_ms_ssim(predicted, target))
        return loss


class LossAdapter:
    """Passes any `(logits, target)` callable its target in the form that it takes, and masks ignored pixels.

    Args:
        loss: The callable.
        outputs: The channels of the logits.
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], outputs: int) -> None:
        self.loss, self.outputs, errors = loss, outputs, []
        probe_logits = torch.zeros(outputs + 1, outputs, 64, 96)  # sizes that cannot be broadcast into each other
        # Libraries disagree on the form, and only a trial call tells which one a function takes.
        for form in ("channel", "index") if outputs == 1 else ("index", "channel", "one-hot"):
            self.form = form
            try:
                self(probe_logits, torch.zeros_like(probe_logits[:, 0], dtype=torch.uint8))
                return
            except Exception as error:
                errors.append(get_first_line(error))
        raise InputError(
            f"loss must be callable as loss(logits, target) on {outputs} channels, but raised: {errors[0]}"
        )

    def __call__(self, logits: Tensor, labels: Tensor, class_weights: None = None) -> Tensor:
        """Return the loss of B x outputs x H x W `logits` and B x H x W `labels`."""
        is_ignored = labels == IGNORE
        background = torch.arange(self.outputs, device=logits.device) == (0 if self.outputs > 1 else -1)
        logits = torch.where(
            is_ignored[:, None],
            torch.where(background, SATURATED_LOGIT, -SATURATED_LOGIT)[:, None, None],
            logits.float(),
        )
        target = labels.masked_fill(is_ignored, 0).long()
        if self.form == "one-hot":
            target = (target[:, None] == torch.arange(self.outputs, device=target.device)[:, None, None]).float()
        elif self.form == "channel":
            target = target[:, None].float() if self.outputs == 1 else target[:, None]
        with torch.autocast(logits.device.type, enabled=False):
            return self.loss(logits.contiguous(), target).mean()


def compute_malignancy_loss(logits: Tensor, pathology: Tensor) -> Tensor:
    """Return the cross-entropy of the mean logit inside each image's benign lesions, and inside its malignant ones.

    Args:
        logits: B x 1 x h x w, coarser than the image.
        pathology: B x H x W, as in `Batch`.
    """
    pathology_indices = torch.arange(len(PATHOLOGIES), device=logits.device)
    height, width = logits.shape[2:]
    coverage = F.adaptive_avg_pool2d(
        (pathology[:, None] == pathology_indices[:, None, None] + 1).float(), (height, width)
    )
    areas = coverage.sum(dim=(2, 3))
    means = (logits.float() * coverage).sum(dim=(2, 3)) / areas.clamp(min=1e-6)
    targets = torch.where(pathology_indices == PATHOLOGIES.index(MALIGNANT), 1 - LABEL_NOISE, LABEL_NOISE).expand_as(
        means
    )
    losses = F.binary_cross_entropy_with_logits(means, targets, reduction="none")
    return (losses * (areas > 0)).sum() / (areas > 0).sum().clamp(min=1)


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Convert `logits` to log probabilities with the background first. A single channel is the lesion's logit."""
    if logits.shape[1] == 1:
        return F.logsigmoid(torch.cat([-logits, logits], dim=1))
    return logits.log_softmax(dim=1)


def _compute_ms_ssim(predicted: Tensor, target: Tensor) -> Tensor:
    """Use as many of the five scales as torchmetrics allows for this size."""
    scale_count = sum(min(predicted.shape[2:]) >= SSIM_WINDOW * max(2**n, n**2) for n in range(len(SSIM_BETAS)))
    betas = tuple(beta / sum(SSIM_BETAS[:scale_count]) for beta in SSIM_BETAS[:scale_count])
    with torch.autocast(predicted.device.type, enabled=False):  # variances vanish in half precision
        return multiscale_structural_similarity_index_measure(
            predicted, target, data_range=1.0, betas=betas, normalize="simple"
        )
