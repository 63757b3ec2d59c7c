"""The base of the semantic and the YOLO module: batch conversion, evaluation, prediction and hyperparameters."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Geometry
from bus_seg.core.ground_truth import IGNORE
from bus_seg.core.prediction import Prediction
from bus_seg.data.batches import Batch, copy_to_device
from bus_seg.data.user_batches import to_batch
from bus_seg.decoding.decoder import Decoder
from bus_seg.metrics.overlap import compute_confusion_matrix
from bus_seg.modules.confusion import OverlapScores, count_confusion
from bus_seg.modules.ema import EmaModule
from bus_seg.modules.serialization import deserialize_argument, serialize_argument
from bus_seg.modules.tensors import compute_box_interiors
from bus_seg.storage.migrations import migrate_checkpoint


class LesionModule(EmaModule):
    """A module whose `forward` maps images of any size to the outputs that its `decoder` reads.

    Validation counts pixels at network size, on the device. Testing decodes each image at its original size.

    Args:
        network: The network, or its spec from a checkpoint.
        optimizer: As in `EmaModule`, or its spec.
        scheduler: As in `EmaModule`, or its spec.
        decoder: Converts outputs to a `Prediction`.
        **settings: The subclass's plain arguments. They and the specs become `hparams`.
    """

    class_weights: Tensor | None

    def __init__(self, network: Any, optimizer: Any, scheduler: Any, decoder: Decoder, **settings: Any) -> None:
        arguments = {"network": network, "optimizer": optimizer, "scheduler": scheduler}
        objects = {name: deserialize_argument(value, name) for name, value in arguments.items()}
        super().__init__(**objects, ema_decay=settings["ema_decay"], ema_warmup=settings["ema_warmup"])
        self.classes = tuple(settings["classes"])
        self.ignore_index = settings["ignore_index"]
        self.decoder = decoder
        weights = {name: float(weight) for name, weight in (settings["class_weights"] or {}).items()}
        settings |= {"classes": list(self.classes), "class_weights": weights, "confidence": decoder.score_threshold}
        self.save_hyperparameters({**{name: serialize_argument(value) for name, value in objects.items()}, **settings})
        self.training_scores, self.evaluation_scores = OverlapScores(), OverlapScores()

    def evaluate(self, batch: Batch) -> tuple[Sequence[Tensor], Tensor | None]:
        """Return the outputs of `forward` on `batch`, and the loss of the same pass."""
        raise NotImplementedError

    def decode_labels(self, outputs: Sequence[Tensor]) -> Tensor:
        """Convert the `outputs` of `forward` to B x H x W labels, on their device and without a host read."""
        raise NotImplementedError

    def get_prediction_spec(self) -> dict[str, Any]:
        """Return the spec that, with `classes`, rebuilds the module for prediction alone."""
        raise NotImplementedError

    def build_stages(self) -> nn.Module | None:
        """Return the network in stages, if `run_sparse_head` applies to it."""
        return None

    def setup(self, stage: str) -> None:
        """Check that the DataModule has the module's classes."""
        # Both are intended: the hook also serves a DataModule, and the moving average never trains.
        warnings.filterwarnings("ignore", "You have overridden `on_before_batch_transfer` in `LightningModule`")
        if self.ema_network is not None and all(layer.training for layer in self.network.modules()):
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
        data_classes = tuple(getattr(getattr(self.trainer, "datamodule", None), "classes", self.classes))
        if data_classes != self.classes:
            raise InputError(f"classes must be equal, got {data_classes} in the data and {self.classes} in the module.")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Migrate a `checkpoint` of an earlier release in place."""
        migrate_checkpoint(checkpoint)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        """Convert a user's `batch` while it is on the CPU, where checking its values stalls no GPU."""
        stage = "train" if self.trainer.training else "predict" if self.trainer.predicting else "test"
        return self.convert_batch(batch, stage)

    def convert_batch(self, batch: Any, stage: str) -> Batch:
        """Convert `batch` for `stage`; see `to_batch`."""
        return to_batch(batch, self.classes, self.ignore_index, stage)

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        """Accumulate the loss and the confusion counts of `batch`."""
        batch = self.convert_batch(batch, "test")
        target = batch["mask"]
        height, width = target.shape[1:]
        predicted = self.decode_labels(self._evaluate_and_log(batch, "val"))[:, :height, :width]
        if "geometry" in batch:  # padding is no part of an image
            contents = copy_to_device([geometry.content for geometry in batch["geometry"]], target.device)
            target = torch.where(compute_box_interiors(contents[..., None], height, width)[:, 0], target, IGNORE)
        self.evaluation_scores.update(count_confusion(predicted, target, len(self.classes)), batch.get("index"))

    def test_step(self, batch: Any, batch_idx: int = 0) -> None:
        """Accumulate the loss of `batch`, and the confusion counts of its decoded predictions."""
        batch = self.convert_batch(batch, "test")
        predictions = self._decode(self._evaluate_and_log(batch, "test"), batch)
        targets = [sample.mask(self.classes) for sample in batch.get("samples", ())] or batch["mask"].cpu().numpy()
        matrices = [
            compute_confusion_matrix(prediction.mask, target, len(self.classes))
            for prediction, target in zip(predictions, targets, strict=True)
        ]
        self.evaluation_scores.update(copy_to_device(np.stack(matrices), self.device), batch.get("index"))

    @torch.no_grad()
    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[Prediction]:
        """Return a `Prediction` for each image of `batch`."""
        batch = self.convert_batch(batch, "predict")
        return self._decode(self(batch["image"]), batch)

    def on_train_epoch_end(self) -> None:
        """Log the learning rate, and the scores of the training batches if the subclass counts them."""
        super().on_train_epoch_end()
        self._log_scores(self.training_scores, "train")

    def on_validation_epoch_end(self) -> None:
        """Log the validation scores."""
        self._log_scores(self.evaluation_scores, "val")

    def on_test_epoch_end(self) -> None:
        """Log the test scores."""
        self._log_scores(self.evaluation_scores, "test")

    def _evaluate_and_log(self, batch: Batch, stage: str) -> Sequence[Tensor]:
        outputs, loss = self.evaluate(batch)
        if loss is not None:
            self.log_loss(loss, len(batch["image"]), stage)
        return outputs

    def _log_scores(self, scores: OverlapScores, stage: str) -> None:
        if scores.update_called:
            for name, value in scores.compute().items():
                self.log(f"{stage}/{name}", value, prog_bar=(stage, name) == ("val", "dice"), sync_dist=True)
            scores.reset()

    def _decode(self, outputs: Sequence[Tensor], batch: Batch) -> list[Prediction]:
        arrays = [output.float().cpu().numpy() for output in outputs]
        geometries = list(batch.get("geometry", ())) or [
            Geometry.create_identity(*image.shape[1:]) for image in batch["image"]
        ]
        return self.decoder.decode_batch(arrays, geometries)


def build_class_weights(weights: Mapping[str, float] | None, names: Sequence[str]) -> Tensor | None:
    """Return the `weights` of the classes `names` as a tensor, with 1 for those not listed, or None without any."""
    if unknown := sorted(set(weights or ()) - set(names)):
        raise InputError(f"class_weights must name classes among {list(names)}, got {unknown}.")
    return torch.tensor([float(weights.get(name, 1)) for name in names]) if weights else None
