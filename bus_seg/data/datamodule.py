"""The DataModule for 2D datasets."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader

from bus_seg.core.case import NORMAL, PATHOLOGIES, Dataset
from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Resize
from bus_seg.data.augmentation import Augmentation
from bus_seg.data.cache import ImageCache
from bus_seg.data.evaluation_batches import EvaluationBatchDataset
from bus_seg.data.loading import ResumableDataModule, keep_item
from bus_seg.data.sources import CachedImageSource
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.layouts import PUBLISHED
from bus_seg.datasets.samples import Sample, check_classes
from bus_seg.datasets.splits import Split
from bus_seg.datasets.subsets import TEST, TRAIN, VAL
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.transforms.preprocess import Preprocess

MAX_SAMPLING_WEIGHT = 100


class LesionDataModule(ResumableDataModule):
    """Checks, groups and splits datasets, and serves them as `Batch`es on the module's device.

    Args:
        datasets: One or several, from `load_dataset`.
        image_size: The longer side of the network's input, in pixels.
        batch_size: The images in a batch, on each device.
        split: By default the datasets' own, or else 70/15/15 by group.
        augment: An `Augmentation`, or an albumentations `Compose`.
        classes: Class names. By default those of the first dataset.
        clean: Crop screen captures, and remove text and calipers.
        seed: Fixes the split, the order and the augmentation.
        fold: The test fold of a k-fold split.
        workers: Loader processes for albumentations transforms. By default spare cores on a GPU, and 0 on a CPU.
        normal_share: The largest fraction of an epoch that normal images take.
        resize: How an image is fitted to `image_size`; see `Preprocess`.
        epoch_steps: The batches in an epoch, whatever the datasets' size. By default an epoch is one pass.
        same_patients: Whether one patient id in two datasets is one person. By default they are joined.
        seen: The training data index of a base model. None of its images is held out.
        steps: The batches of the whole training, spread over the Trainer's `max_epochs`, in place of `epoch_steps`.
        sampling_weights: How often a pass draws each image, from 1 up, by its dataset's name or `normal`.
    """

    def __init__(
        self,
        datasets: Dataset | Sequence[Dataset],
        image_size: int = 256,
        batch_size: int = 16,
        split: Split | None = None,
        augment: Any = None,
        classes: Sequence[str] | None = None,
        clean: bool = False,
        seed: int = 0,
        fold: int = 0,
        workers: int | None = None,
        normal_share: float | None = None,
        resize: Resize = "square",
        epoch_steps: int | None = None,
        same_patients: bool | None = None,
        seen: TrainingIndex | None = None,
        steps: int | None = None,
        sampling_weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(batch_size, seed, workers)
        if normal_share is not None and not 0 < normal_share < 1:
            raise InputError(f"normal_share must be in (0, 1) or null, got {normal_share}.")
        self.datasets = [datasets] if isinstance(datasets, Dataset) else list(datasets)
        names = [NORMAL, *(dataset.name for dataset in self.datasets)]
        for name, weight in (sampling_weights or {}).items():
            # A public dataset may be absent, as when it is the one left out.
            if (name not in names and name not in PUBLISHED) or not 1 <= weight <= MAX_SAMPLING_WEIGHT:
                raise InputError(
                    f"sampling_weights must map names among {names} to numbers from 1 to {MAX_SAMPLING_WEIGHT}, "
                    f"got {name}: {weight}."
                )
        self.sampling_weights = sampling_weights
        self.classes = tuple(classes or self.datasets[0].classes)
        self.preprocess = Preprocess(image_size, clean, resize)
        self.cohort = Cohort.from_datasets(self.datasets, split or Split(), seed, fold, same_patients, seen)
        check_classes(self.cohort.samples, self.classes)
        if not isinstance(augment, Augmentation):
            augment = Augmentation(transforms=[] if augment is None else [augment])
        self.augment, self.normal_share, self.epoch_steps, self.steps = augment, normal_share, epoch_steps, steps
        self._training_source: CachedImageSource | None = None
        self._validation_batches: EvaluationBatchDataset | None = None

    @cached_property
    def cache(self) -> ImageCache:
        """The cohort's images at network size."""
        return ImageCache(self.cohort.samples, self.preprocess)

    @property
    def has_both_pathologies(self) -> bool:
        """Whether the training subset has both benign and malignant lesions."""
        samples = (self.cohort.samples[index] for index in self.cohort.get_indices(TRAIN))
        names = {name for s in samples if s.has_lesion for name in (*s.names[: s.n_lesions], s.pathology)}
        return set(PATHOLOGIES) <= names

    def get_samples(self, subset: str) -> list[Sample]:
        """Return the samples of `subset` (train, val or test), in the order of its evaluation batches."""
        batches = self._build_evaluation_batches(subset).batch_indices
        return [self.cohort.samples[index] for batch in batches for index in batch]

    def setup(self, stage: str) -> None:
        """Make the Trainer ask for each epoch's length, if `steps` does not divide evenly."""
        if stage == "fit" and self.trainer and self.steps and self.steps % self.epoch_count:
            self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def teardown(self, stage: str) -> None:
        """Release the images on the device."""
        self._training_source = self._validation_batches = None

    def train_dataloader(self) -> DataLoader:
        """Return the loader of augmented training batches."""
        if self.steps and not self.epoch_count <= self.steps:
            max_epochs = None if math.isinf(self.epoch_count) else self.epoch_count
            raise InputError(f"steps={self.steps} needs a Trainer with max_epochs from 1 to steps, got {max_epochs}.")
        if self._training_source is None:
            indices = self.cohort.get_indices(TRAIN)
            self._training_source = CachedImageSource(
                self.cache, indices, self.classes, self.seed, self.normal_share, self.sampling_weights
            )
        steps_per_epoch = self.steps / self.epoch_count if self.steps else self.epoch_steps
        return self.build_tile_loader(self._training_source, self.augment, steps_per_epoch)

    def val_dataloader(self) -> DataLoader:
        """Return the loader of the validation subset."""
        if self._validation_batches is None or self._validation_batches.device != self.device:
            self._validation_batches = self._build_evaluation_batches(VAL)
        return DataLoader(self._validation_batches, batch_size=None, collate_fn=keep_item)

    def test_dataloader(self) -> DataLoader:
        """Return the loader of the test subset."""
        return DataLoader(self._build_evaluation_batches(TEST), batch_size=None, collate_fn=keep_item)

    def predict_dataloader(self) -> DataLoader:
        """Return the loader of the test subset."""
        return self.test_dataloader()

    def _build_evaluation_batches(self, subset: str) -> EvaluationBatchDataset:
        indices = self.cohort.get_indices(subset)
        return EvaluationBatchDataset(self.cache, indices, self.classes, self.batch_size, self.device)
