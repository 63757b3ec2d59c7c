"""Training loaders whose batches depend on neither the number of workers nor a resume."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from bus_seg.data.augmentation import Augmentation
from bus_seg.data.batches import Batch, Tile
from bus_seg.data.sources import TileSource
from bus_seg.utils.progress import get_cpu_count

MAX_WORKERS = 8

type TileBatch = tuple[list[list[Tile]], np.random.Generator]


class EpochSampler(DistributedSampler):
    """Shards a dataset between processes, and indexes it by (epoch, index)."""

    def __iter__(self) -> Iterator[Any]:
        return ((self.epoch, index) for index in super().__iter__())


@dataclass(eq=False)
class TileBatchDataset(Dataset):
    """The tiles of each batch, indexed by (epoch, batch index). Each batch has its own random stream.

    Args:
        source: The tiles.
        augment: Decides on mosaics, and holds the albumentations transforms.
        batch_size: The images in each batch. An epoch's last batch is filled with repeats, so shapes never change.
        process_count: The processes among which an epoch's batches are divided.
        seed: Fixes the order and the augmentation.
        epoch_count: The length of training, which may be infinite.
        steps_per_epoch: A fraction spreads steps evenly over the epochs. By default an epoch is one pass.
        device: Where batches are built.
        current_epoch: The epoch whose length `len` returns.
    """

    source: TileSource
    augment: Augmentation
    batch_size: int
    process_count: int
    seed: int
    epoch_count: float
    steps_per_epoch: float | None
    device: torch.device
    current_epoch: int

    def __post_init__(self) -> None:
        if not self.steps_per_epoch:
            self.batch_size = min(self.batch_size, math.ceil(len(self.source) / self.process_count))
        self._order: tuple[int, np.ndarray] = -1, np.zeros(0)

    def __len__(self) -> int:
        step_size = self.batch_size * self.process_count
        return math.ceil(len(self._get_positions(self.current_epoch)) / step_size) * self.process_count

    def __getitem__(self, key: tuple[int, int]) -> TileBatch:
        epoch, index = key
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self._get_positions(epoch))
        order, generator = self._order[1], np.random.default_rng([self.seed, epoch, index + 1])
        positions = order.take(range(index * self.batch_size, (index + 1) * self.batch_size), mode="wrap").tolist()
        sources = []
        # Batch normalisation of a pooled feature needs two images.
        for position in positions * 2 if len(positions) == 1 else positions:
            others = generator.choice(order, self.augment.draw_tile_count(self.epoch_count - epoch, generator) - 1)
            sources.append([self._load_tile(one, generator) for one in (position, *others.tolist())])
        return sources, generator

    def build_batch(self, sources: list[list[Tile]], generator: np.random.Generator) -> Batch:
        """Augment one item of the dataset on the device. It runs in the training process."""
        shape = self.source.size, self.source.size
        if self.augment.transforms:  # they may have cropped or resized the tiles
            shape = tuple(np.max([tile.image.shape for tiles in sources for tile in tiles], axis=0).tolist())
            sources = [[tile.to(self.device) for tile in tiles] for tiles in sources]
        return self.augment(sources, shape, generator, self.source.max_lesions, self.source.reflect)

    def _get_positions(self, epoch: int) -> range:
        if not self.steps_per_epoch:
            return range(epoch * len(self.source), (epoch + 1) * len(self.source))
        step_size = self.batch_size * self.process_count
        start, end = (math.floor(one * self.steps_per_epoch + 1e-6) * step_size for one in (epoch, epoch + 1))
        return range(start, end)

    def _load_tile(self, position: int, generator: np.random.Generator) -> Tile:
        if not self.augment.transforms:
            return self.source.load_tile(position, generator, self.device)
        return self.augment.apply_transforms(
            self.source.load_tile(position, generator, None), self.source.size, generator
        )


class AugmentingLoader(DataLoader):
    """Yields the `Batch`es of a `TileBatchDataset`."""

    dataset: TileBatchDataset

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return (self.dataset.build_batch(*item) for item in super().__iter__())


class ResumableDataModule(LightningDataModule):
    """A DataModule whose training batches derive from the seed and the epoch alone.

    Args:
        batch_size: The images in a batch, on each device.
        seed: Fixes the order and the augmentation.
        workers: Loader processes for work that runs image by image. By default spare cores on a GPU, and 0 on a CPU.
    """

    def __init__(self, batch_size: int, seed: int, workers: int | None) -> None:
        super().__init__()
        self.batch_size, self.seed, self.workers, self.first_epoch = batch_size, seed, workers, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the next epoch, since a resumed loader starts before Lightning has restored it."""
        return {"first_epoch": self.trainer.current_epoch + 1 if self.trainer else 0}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.first_epoch = state_dict["first_epoch"]

    @property
    def epoch_count(self) -> float:
        """The Trainer's `max_epochs`, or infinity."""
        max_epochs = (self.trainer and self.trainer.max_epochs) or 0
        return max_epochs if max_epochs > 0 else math.inf

    @property
    def device(self) -> torch.device:
        """The device of the module that is being trained or evaluated, and otherwise the CPU."""
        module = self.trainer.lightning_module if self.trainer else None
        return module.device if module is not None else torch.device("cpu")

    def build_tile_loader(
        self, source: TileSource, augment: Augmentation, steps_per_epoch: float | None = None
    ) -> DataLoader:
        """Return a loader of augmented batches on the device. See `TileBatchDataset` for the arguments."""
        process_count, epoch = self._get_process_count(), self._get_current_epoch()
        dataset = TileBatchDataset(
            source,
            augment,
            self.batch_size,
            process_count,
            self.seed,
            self.epoch_count,
            steps_per_epoch,
            self.device,
            epoch,
        )
        worker_options = self._get_worker_options() if augment.transforms else {}
        sampler = self._build_sampler(dataset, shuffle=False)
        # Without a generator of its own, a loader draws from the global stream, differently with and without workers.
        return AugmentingLoader(
            dataset, None, sampler=sampler, collate_fn=keep_item, generator=torch.Generator(), **worker_options
        )

    def build_item_loader(self, dataset: Dataset, collate: Callable[..., Any]) -> DataLoader:
        """Return a shuffling loader of a `dataset` that is indexed by (epoch, index), and batched by `collate`."""
        return DataLoader(
            dataset,
            self.batch_size,
            sampler=self._build_sampler(dataset, shuffle=True),
            collate_fn=collate,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),
            **self._get_worker_options(),
        )

    def _get_process_count(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def _get_current_epoch(self) -> int:
        return max(self.first_epoch, self.trainer.current_epoch if self.trainer else 0)

    def _build_sampler(self, dataset: Dataset, shuffle: bool) -> EpochSampler:
        rank = self.trainer.global_rank if self.trainer else 0
        sampler = EpochSampler(dataset, self._get_process_count(), rank, shuffle, self.seed)
        sampler.set_epoch(self._get_current_epoch())
        return sampler

    def _get_worker_options(self) -> dict[str, Any]:
        spare_cores = get_cpu_count() // self._get_process_count() - 1 if self.device.type == "cuda" else 0
        count = min(max(spare_cores, 0), MAX_WORKERS) if self.workers is None else self.workers
        return {
            "num_workers": count,
            "persistent_workers": count > 0,
            "worker_init_fn": _disable_threads,
            # joblib changes the default start method to one that workers cannot use.
            "multiprocessing_context": "fork" if count and sys.platform == "linux" else None,
        }


def keep_item(item: Any) -> Any:
    """Return `item` unchanged: the `collate_fn` of a dataset whose items are whole batches."""
    return item


def _disable_threads(worker_index: int) -> None:
    cv2.setNumThreads(0)
