"""A U-Net as a researcher would train it: plain Lightning, smp and albumentations."""

import argparse
import csv
import json
import os
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import albumentations as A
import cv2
import pytorch_lightning as pl
import segmentation_models_pytorch as smp
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import BinaryF1Score

MAX_WORKERS = 8


class ImageDataset(Dataset):
    """Reads the image and the mask of each of `rows`, and applies `transform`."""

    def __init__(self, rows: list[dict[str, str]], transform: A.Compose) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = cv2.imread(self.rows[index]["image"]), cv2.imread(self.rows[index]["mask"], cv2.IMREAD_GRAYSCALE)
        result = self.transform(image=image, mask=(mask > 0).astype("uint8"))
        return result["image"], result["mask"][None].float()


class UNetModule(pl.LightningModule):
    """The network and the loss of `model=unet`. It records each epoch's seconds, with validation."""

    def __init__(self) -> None:
        super().__init__()
        self.network = smp.Unet("tu-resnet18", encoder_weights=None)
        self.dice_loss, self.dice = smp.losses.DiceLoss("binary"), BinaryF1Score()
        self.epoch_seconds: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        """Return the loss of `batch`."""
        logits = self.network(batch[0]).float()
        loss = F.binary_cross_entropy_with_logits(logits, batch[1]) + self.dice_loss(logits, batch[1])
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        """Accumulate the Dice of `batch`."""
        self.dice.update(self.network(batch[0]).float().sigmoid(), batch[1].long())
        self.log("val/dice", self.dice)

    def on_train_epoch_start(self) -> None:
        """Record the time."""
        self.epoch_seconds.append(time.perf_counter())

    def on_train_epoch_end(self) -> None:
        """Replace the epoch's start time by its duration."""
        self.epoch_seconds[-1] = time.perf_counter() - self.epoch_seconds[-1]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW."""
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main() -> None:
    """Train, and write each epoch's seconds beside the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns image, mask and split")
    for name in ("size", "batch", "epochs"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    size, is_gpu = arguments.size, arguments.device == "cuda"
    resize = [A.LongestMaxSize(size), A.PadIfNeeded(size, size)]
    augment = [
        A.Affine(scale=(0.7, 1.3), translate_percent=(-0.1, 0.1), rotate=(-10, 10), keep_ratio=True, p=1),
        A.HorizontalFlip(),
        A.RandomGamma((70, 140), p=0.7),
        A.RandomBrightnessContrast(0.1, 0.3, p=0.7),
        A.GaussianBlur(sigma_limit=(0.3, 1.2), p=0.2),
    ]
    rows = list(csv.DictReader(arguments.table.read_text().splitlines()))
    worker_count = min(os.process_cpu_count() - 1, MAX_WORKERS) if is_gpu else 0
    loaders = [
        DataLoader(
            ImageDataset(
                [row for row in rows if row["split"] == subset], A.Compose([*transforms, A.Normalize(), A.ToTensorV2()])
            ),
            arguments.batch,
            shuffle=subset == "train",
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=is_gpu,
        )
        for subset, transforms in (("train", resize + augment), ("val", resize))
    ]
    module = UNetModule()
    trainer = pl.Trainer(
        accelerator=arguments.device,
        devices=1,
        precision="bf16-mixed" if is_gpu else "32-true",
        benchmark=is_gpu,
        max_epochs=arguments.epochs,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=arguments.table.parent,
    )
    trainer.fit(module, *loaders)
    arguments.table.with_name("seconds.json").write_text(json.dumps(module.epoch_seconds))


if __name__ == "__main__":
    main()
