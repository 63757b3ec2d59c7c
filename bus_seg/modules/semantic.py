"""The LightningModule for networks that output a map of logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.core.case import LESION
from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import IGNORE
from bus_seg.data.batches import Batch
from bus_seg.data.user_batches import to_grayscale
from bus_seg.decoding.decoder import MIN_SCORE, Decoder, find_malignant_class
from bus_seg.modules.base import LesionModule, build_class_weights
from bus_seg.modules.confusion import count_confusion
from bus_seg.modules.ema import OptimizerFactory, Scheduler, build_parameter_groups
from bus_seg.modules.losses import LossAdapter, SegmentationLoss, compute_log_probabilities, compute_malignancy_loss
from bus_seg.modules.serialization import UnsavedArgument, deserialize_argument, serialize_argument
from bus_seg.modules.tensors import to_network_input
from bus_seg.networks.encoders import get_normalization_statistics
from bus_seg.networks.heads import NetworkOutput, normalize_output

MALIGNANCY_WEIGHT = 0.3


class SemanticModule(LesionModule):
    """Trains a semantic segmentation network. The loss is averaged over its prediction and its auxiliary outputs.

    Args:
        network: Maps B x 3 x H x W to logits, in any form that `normalize_output` takes. They have one channel for
            one class, and otherwise one for the background and one for each class.
        classes: Class names in the order of their labels from 1.
        loss: A `SegmentationLoss`, or any `(logits, target)` callable.
        optimizer: See `EmaModule`.
        class_weights: By class name, for a `SegmentationLoss`.
        confidence: The score threshold under which a lesion is rejected.
        standardise: Normalise each image by its own mean and standard deviation, and not by the encoder's.
            `with_padding` includes the padding in them, as runs of format 1 do.
        scheduler: See `EmaModule`.
        ema_decay: See `EmaModule`.
        ema_warmup: See `EmaModule`.
        slow_encoder: Apply the network's `get_lr_multipliers()`, which preserves pretrained weights.
        ignore_index: The value of pixels to ignore in your own masks.
        relative: See `Decoder`.
        statistics: The mean and standard deviation to normalise by, from 0 to 1, in place of the encoder's.
        diagnoses: Train and output each lesion's malignancy. It needs a network with such a head, and a
            `LesionDataModule` with benign and malignant lesions.
    """

    def __init__(
        self,
        network: nn.Module,
        classes: Sequence[str] = (LESION,),
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        optimizer: OptimizerFactory | None = None,
        class_weights: Mapping[str, float] | None = None,
        confidence: float = 0.0,
        standardise: bool | Literal["with_padding"] = False,
        scheduler: Scheduler | None = None,
        ema_decay: float = 0.0,
        ema_warmup: float = 200,
        slow_encoder: bool = True,
        ignore_index: int | None = None,
        relative: bool = False,
        statistics: Sequence[float] | None = None,
        diagnoses: bool = False,
    ) -> None:
        loss = deserialize_argument(loss, "loss") or SegmentationLoss()
        super().__init__(
            network,
            optimizer,
            scheduler,
            Decoder("semantic", confidence, relative, find_malignant_class(classes)),
            classes=classes,
            loss=serialize_argument(loss),
            class_weights=class_weights,
            standardise=standardise,
            ema_decay=ema_decay,
            ema_warmup=ema_warmup,
            slow_encoder=bool(slow_encoder),
            ignore_index=ignore_index,
            relative=relative,
            statistics=statistics and list(statistics),
            diagnoses=bool(diagnoses),
        )
        needs_adapter = not isinstance(loss, SegmentationLoss | UnsavedArgument)
        if needs_adapter and class_weights:
            raise InputError(
                f"class_weights needs a SegmentationLoss, got loss={type(loss).__name__}. Pass the weights to it."
            )
        self.loss: Any = LossAdapter(loss, count_output_channels(classes)) if needs_adapter else loss
        self.standardise, self.statistics = standardise, statistics or get_normalization_statistics(self.network)
        self.malignancy_weight = MALIGNANCY_WEIGHT if diagnoses else 0.0
        self.register_buffer("class_weights", build_class_weights(class_weights, ["background", *classes]), False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return probabilities, B x (1 + classes) x H x W, and with `diagnoses` a map of malignancy logits."""
        return self._to_probabilities(self._run_network(self.inference_network, to_grayscale(images)))

    def compute_step(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss of `batch`, and each image's confusion matrix."""
        output = self._run_network(self.network, batch["image"])
        logits = output.logits[0].detach()
        predicted = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.max(dim=1).indices
        return self._compute_loss(output, batch), count_confusion(predicted, batch["mask"], len(self.classes))

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Return the loss of `batch`."""
        batch = self.convert_batch(batch, "train")
        loss, matrices = self.run_step(batch)
        self.log_loss(loss, len(batch["image"]))
        self.training_scores.update(matrices)
        return loss

    def evaluate(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor | None]:
        """Return the outputs of `forward` on `batch`, and the loss of the same pass if the module has one."""
        output = self._run_network(self.inference_network, batch["image"])
        loss = None if isinstance(self.loss, UnsavedArgument) else self._compute_loss(output, batch)
        return self._to_probabilities(output), loss

    def decode_labels(self, outputs: Sequence[Tensor]) -> Tensor:
        """Label each pixel by the decoder's rule, without its filters on connected components."""
        background, classes = outputs[0][:, 0], outputs[0][:, 1:]
        foreground, labels = classes.max(dim=1)
        if self.decoder.malignant_class:
            foreground = classes.sum(dim=1)
        if self.decoder.relative:
            background = (foreground.amax(dim=(1, 2), keepdim=True) / 2).clamp(min=MIN_SCORE)
        return (labels + 1) * (foreground > background)

    def on_fit_start(self) -> None:
        """Move a user's loss to the device. It is no submodule, so that checkpoints load without it."""
        if isinstance(getattr(self.loss, "loss", None), nn.Module):
            self.loss.loss.to(self.device)

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimiser, with the network's learning rate multipliers if `slow_encoder` is set."""
        get_multipliers = getattr(self.network, "get_lr_multipliers", dict) if self.hparams["slow_encoder"] else dict
        return self.build_fused_optimizer(self.optimizer, build_parameter_groups(self.network, get_multipliers()))

    def get_prediction_spec(self) -> dict[str, Any]:
        """Return the spec that, with `classes`, rebuilds the module for prediction alone."""
        settings = {name: self.hparams[name] for name in ("network", "standardise", "diagnoses")}
        return {"_target_": "bus_seg.modules.SemanticModule", **settings, "statistics": list(self.statistics)}

    def _compute_loss(self, output: NetworkOutput, batch: Batch) -> Tensor:
        mask = batch["mask"]
        loss = torch.stack([self.loss(logits, mask, self.class_weights) for logits in output.logits]).mean()
        if output.presence is not None:
            has_lesion = ((mask > 0) & (mask != IGNORE)).flatten(1).any(dim=1)
            loss = loss + F.binary_cross_entropy_with_logits(output.presence.float(), has_lesion.float())
        # Also at a weight of 0, since DDP needs a gradient for every parameter.
        for logits in output.malignancy:
            weight = self.malignancy_weight / len(output.logits)
            loss = loss + weight * compute_malignancy_loss(logits, batch["pathology"])
        if (teacher := batch.get("teacher_probabilities")) is not None:
            log_probabilities = compute_log_probabilities(output.logits[0][: len(teacher)].float())
            loss = loss - (teacher * log_probabilities).sum(dim=1).mean()
        return loss

    def _normalize_images(self, images: Tensor) -> Tensor:
        if not self.standardise:
            mean, deviation = self.statistics
            return (images - mean * 255) / (deviation * 255)
        if self.standardise == "with_padding":
            return (images - images.mean(dim=(2, 3), keepdim=True)) / images.std(dim=(2, 3), keepdim=True).clamp(min=1)
        is_content = (images.amax(dim=2, keepdim=True) > 0) & (images.amax(dim=3, keepdim=True) > 0)
        pixel_count = is_content.sum(dim=(2, 3), keepdim=True).clamp(min=1)
        centred = images - images.sum(dim=(2, 3), keepdim=True) / pixel_count
        variance = (centred.square() * is_content).sum(dim=(2, 3), keepdim=True) / pixel_count
        return centred / variance.sqrt().clamp(min=1)

    def _run_network(self, network: nn.Module, images: Tensor) -> NetworkOutput:
        inputs = to_network_input(self._normalize_images(images.float()))
        output = normalize_output(network(inputs), inputs.shape[2:], count_output_channels(self.classes))
        cropped = [logits[..., : images.shape[2], : images.shape[3]] for logits in output.logits]
        return NetworkOutput(cropped, output.presence, output.malignancy)

    def _to_probabilities(self, output: NetworkOutput) -> tuple[Tensor, ...]:
        lesions = compute_log_probabilities(output.logits[0].float())[:, 1:].exp()
        if output.presence is not None:
            lesions = lesions * (output.presence > 0)[:, None, None, None]
        probabilities = torch.cat([1 - lesions.sum(dim=1, keepdim=True), lesions], dim=1)
        if not (output.malignancy and self.hparams["diagnoses"]):
            return (probabilities,)
        maps = [F.interpolate(coarse.float(), lesions.shape[2:], mode="bilinear") for coarse in output.malignancy]
        return probabilities, torch.stack(maps).mean(dim=0)


def count_output_channels(classes: Sequence[str]) -> int:
    """Return the channels of a network's logits: 1 for one of `classes`, and otherwise one more than their number."""
    return len(classes) + (len(classes) > 1)
