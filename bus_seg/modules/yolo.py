"""The LightningModule for Ultralytics' networks, trained from raster masks with Ultralytics' loss and recipe."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bus_seg.core.case import LESION
from bus_seg.core.errors import InputError
from bus_seg.data.batches import Batch
from bus_seg.data.user_batches import to_grayscale
from bus_seg.decoding.decoder import Decoder, find_malignant_class
from bus_seg.modules.base import LesionModule, build_class_weights
from bus_seg.modules.ema import OptimizerFactory, Scheduler, build_parameter_groups
from bus_seg.modules.stages import YoloStages
from bus_seg.modules.tensors import to_network_input
from bus_seg.modules.ultralytics import YoloNetwork, import_ultralytics
from bus_seg.modules.yolo_labels import decode_yolo_labels
from bus_seg.modules.yolo_loss import compute_yolo_loss

# Ultralytics' defaults
DEFAULT_EPOCHS = 100
WEIGHT_DECAY = 5e-4
FINAL_LR_FRACTION = 0.01
WARMUP_MOMENTUM, MOMENTUM = 0.8, 0.937
MAX_GRADIENT_NORM = 10.0
MIN_MUON_STEPS = 10_000
MUON_CLASS_LR_MULTIPLIER = 3
FIRST_ONE_TO_MANY_WEIGHT, LAST_ONE_TO_MANY_WEIGHT = 0.8, 0.1


class YoloModule(LesionModule):
    """Trains a `YoloNetwork`.

    Args:
        network: Has as many classes as `classes`.
        classes: Class names in the order of their labels from 1.
        optimizer: See `EmaModule`. By default Ultralytics' choice.
        class_weights: By class name.
        confidence: The score threshold under which a lesion is rejected.
        nominal_batch: Gradients accumulate up to this many images, unless the Trainer accumulates them.
        warmup_epochs: The epochs over which the learning rate, the momentum and the accumulation rise.
        ema_decay: See `EmaModule`.
        ema_warmup: See `EmaModule`.
        scheduler: See `EmaModule`. By default Ultralytics' linear decay.
        ignore_index: The value of pixels to ignore in your own masks.
    """

    network: YoloNetwork
    one_to_many_weight: Tensor

    def __init__(
        self,
        network: YoloNetwork,
        classes: Sequence[str] = (LESION,),
        optimizer: OptimizerFactory | None = None,
        class_weights: Mapping[str, float] | None = None,
        confidence: float = 0.25,
        nominal_batch: int = 64,
        warmup_epochs: float = 3.0,
        ema_decay: float = 0.9999,
        ema_warmup: float = 2000,
        scheduler: Scheduler | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(
            network,
            optimizer,
            scheduler,
            Decoder("instance", confidence, malignant_class=find_malignant_class(classes)),
            classes=classes,
            class_weights=class_weights,
            nominal_batch=nominal_batch,
            warmup_epochs=warmup_epochs,
            ema_decay=ema_decay,
            ema_warmup=ema_warmup,
            ignore_index=ignore_index,
        )
        if self.network.n_classes != len(classes):
            raise InputError(
                f"The network's n_classes must be {len(classes)} for classes={list(classes)}, "
                f"got {self.network.n_classes}."
            )
        self.nominal_batch, self.warmup_epochs = nominal_batch, warmup_epochs
        self.register_buffer("class_weights", build_class_weights(class_weights, classes), False)
        # A tensor, so that a compiled step follows its changes.
        self.register_buffer("one_to_many_weight", torch.tensor(FIRST_ONE_TO_MANY_WEIGHT), False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return anchors, B x (4 + classes + 32) x N, and mask prototypes, B x 32 x H/4 x W/4."""
        return self._decode_head(self.inference_network(to_network_input(to_grayscale(images).float() / 255)))

    def build_stages(self) -> YoloStages | None:
        """Return the network in stages, or None for YOLO26, whose prototypes depend on all levels."""
        return None if self.network.variant.startswith("yolo26") else YoloStages(self.inference_network).eval()

    def compute_step(self, batch: Batch) -> Tensor:
        """Return the loss, summed over the images of `batch`."""
        outputs = self.network(to_network_input(batch["image"] / 255))
        return compute_yolo_loss(outputs, batch, self.class_weights, self.one_to_many_weight)

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        """Return the loss of `batch`."""
        batch = self.convert_batch(batch, "train")
        loss = self.run_step(batch)
        self.log_loss(loss.detach() / len(batch["image"]), len(batch["image"]))
        # Lightning averages over processes and accumulated batches, and this loss is a sum.
        return loss * (self.trainer.world_size * self.trainer.accumulate_grad_batches)

    def evaluate(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor]:
        """Return the outputs of `forward` on `batch`, and the mean loss of the same pass."""
        outputs = self.inference_network(to_network_input(batch["image"] / 255))
        loss = compute_yolo_loss(outputs, batch, self.class_weights, self.one_to_many_weight)
        return self._decode_head(outputs), loss / len(batch["image"])

    def decode_labels(self, outputs: Sequence[Tensor]) -> Tensor:
        """Convert anchors and prototypes to labels; see `decode_yolo_labels`."""
        return decode_yolo_labels(
            outputs[0], outputs[1], self.decoder.score_threshold, bool(self.decoder.malignant_class)
        )

    def get_prediction_spec(self) -> dict[str, Any]:
        """Return the spec that, with `classes`, rebuilds the module for prediction alone."""
        return {"_target_": "bus_seg.modules.YoloModule", "network": self.hparams["network"], "ema_decay": 0.0}

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Fix the gradient accumulation, and return the optimiser, with the weight decay that goes with it."""
        trainer = self.trainer
        trainer.fit_loop.setup_data()
        if math.isinf(trainer.num_training_batches):
            raise InputError("YOLO's schedule needs a finite epoch. Set the Trainer's limit_train_batches.")
        loader: Any = trainer.train_dataloader
        sizes = (getattr(owner, "batch_size", None) for owner in (loader, loader.batch_sampler, trainer.datamodule))  # type: ignore[attr-defined]
        batch_size = next(filter(None, sizes), 1) * trainer.world_size
        self.trainer_accumulation = trainer.accumulate_grad_batches
        nominal_accumulation = max(round(self.nominal_batch / batch_size), 1)
        self.accumulation = self.trainer_accumulation if self.trainer_accumulation > 1 else nominal_accumulation
        decay = WEIGHT_DECAY * batch_size * self.accumulation / self.nominal_batch
        step_count = math.ceil(trainer.num_training_batches / self.accumulation) * self._epoch_count
        if self.optimizer is None and step_count > MIN_MUON_STEPS:
            multipliers = dict.fromkeys(self.network.get_class_parameters(), MUON_CLASS_LR_MULTIPLIER)
            groups = build_parameter_groups(self.network, multipliers, weight_decay=decay, use_muon=True)
            return import_ultralytics().MuSGD(groups, lr=0.01, momentum=0.9, nesterov=True, muon=0.2, sgd=1.0)
        factory = self.optimizer or partial(torch.optim.AdamW, lr=round(0.01 / (4 + len(self.classes)), 6))
        return self.build_fused_optimizer(factory, build_parameter_groups(self.network, {}, weight_decay=decay))

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip gradients, by default to `MAX_GRADIENT_NORM`."""
        super().configure_gradient_clipping(optimizer, gradient_clip_val or MAX_GRADIENT_NORM, gradient_clip_algorithm)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Advance the learning rate, the momentum, the accumulation and the weights of YOLO26's two heads."""
        super().on_train_batch_start(batch, batch_idx)
        if batch_idx == 0:  # Lightning skips `on_train_epoch_start` in the first epoch after a resume
            progress = min(self.current_epoch / max(self._epoch_count - 1, 1), 1)
            self.one_to_many_weight.fill_(
                (1 - progress) * FIRST_ONE_TO_MANY_WEIGHT + progress * LAST_ONE_TO_MANY_WEIGHT
            )
        warmup = self._compute_warmup_progress(batch_idx)
        if self.trainer_accumulation == 1:
            self.trainer.accumulate_grad_batches = round(1 + (self.accumulation - 1) * warmup)
        for group in self.trainer.optimizers[0].param_groups:
            if "momentum" in group and self.optimizer is None:
                group["momentum"] = WARMUP_MOMENTUM + (MOMENTUM - WARMUP_MOMENTUM) * warmup

    def on_train_end(self) -> None:
        """Restore the Trainer's own accumulation."""
        super().on_train_end()
        self.trainer.accumulate_grad_batches = self.trainer_accumulation

    def compute_lr_factor(self, batch_idx: int) -> float:
        """Return the fraction of the peak learning rate for the batch `batch_idx` of the current epoch."""
        if self.scheduler:
            return super().compute_lr_factor(batch_idx)
        progress = min(self.current_epoch / self._epoch_count, 1)
        return self._compute_warmup_progress(batch_idx) * (1 - (1 - FINAL_LR_FRACTION) * progress)

    @property
    def _epoch_count(self) -> int:
        trainer = self.trainer
        if trainer.max_epochs and trainer.max_epochs > 0:
            return trainer.max_epochs
        steps_per_epoch = math.ceil(trainer.num_training_batches / self.accumulation)
        return math.ceil(trainer.max_steps / steps_per_epoch) if trainer.max_steps > 0 else DEFAULT_EPOCHS

    def _compute_warmup_progress(self, batch_idx: int) -> float:
        batch_count = self.trainer.num_training_batches
        warmup_steps = round(min(self.warmup_epochs, self._epoch_count - 1) * batch_count)
        return min((self.current_epoch * batch_count + batch_idx) / warmup_steps, 1) if warmup_steps else 1

    def _decode_head(self, outputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        prototypes = outputs.get("one2many", outputs)["proto"]
        return self.network.decode_anchors(outputs), prototypes[0] if isinstance(prototypes, tuple) else prototypes
