"""Crops around 3D candidates, and the training data of the false-positive classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, default_collate

from bus_seg.abus.cache import CachedVolume
from bus_seg.abus.grid import resize_volume
from bus_seg.core.boxes import Box3D
from bus_seg.data.loading import ResumableDataModule

CROP_VOXELS = 32
CONTEXT_FACTOR = 2.0  # a cube's side, in longest sides of its candidate
CROP_MM = (20.0, 64.0)
LESION_IOU, FALSE_POSITIVE_IOU = 0.2, 0.05  # candidates in between are not trained on
JITTER = 0.16  # of each side; a detector often includes tissue beside a lesion
RANDOM_BOX_COUNT = 20  # for each volume
RANDOM_SCORE = 0.002

Example = tuple[CachedVolume, Box3D]


def crop_candidate(voxels: np.ndarray, box: Box3D, spacing: Sequence[float]) -> tuple[np.ndarray, ...]:
    """Return the inputs of a `CandidateNetwork`: a cube, and the box's sides as fractions of it and in mm.

    Args:
        voxels: The uint8 volume. The cube is black outside it.
        box: The candidate, in voxels.
        spacing: The voxel size along each axis, in mm.
    """
    sizes = np.maximum(box.sides, 1) * spacing
    side = np.clip(CONTEXT_FACTOR * sizes.max(), *CROP_MM)
    shape = np.maximum(np.round(side / np.array(spacing)), 1).astype(int)
    low = np.round(box.centre - shape / 2).astype(int)
    start, end = low.clip(0, voxels.shape), (low + shape).clip(0, voxels.shape)
    cube = np.zeros(shape, np.uint8)
    cube[tuple(map(slice, start - low, end - low, strict=True))] = voxels[tuple(map(slice, start, end, strict=True))]
    return resize_volume(cube, (CROP_VOXELS,) * 3).astype(np.uint8), (sizes / side).astype("f4"), sizes.astype("f4")


class CandidateDataset(Dataset):
    """Alternating lesions and false positives, indexed by (epoch, index). High scores are sampled more often.

    Args:
        volumes: The annotated volumes.
        mined: Each volume's candidates. Random boxes are added, so a volume without any still has negatives.
        per_lesion: The positive examples of each lesion in candidate epoch.
        seed: Fixes the sampling and the augmentation.
    """

    def __init__(self, volumes: Sequence[CachedVolume], mined: Sequence[Box3D], per_lesion: int, seed: int) -> None:
        self.seed, self.length = seed, 2 * per_lesion * sum(len(volume.lesions) for volume in volumes)
        self.lesions: list[list[Example]] = []  # each one's true box, and the candidates that hit it
        self.false_positives: list[Example] = []
        generator = np.random.default_rng(seed)
        for volume, candidates in zip(volumes, mined, strict=True):
            candidates = Box3D.concatenate([candidates, _sample_random_boxes(volume, generator)])
            overlaps = candidates.compute_iou(volume.boxes)
            for box, overlap in zip(volume.boxes, overlaps.T, strict=True):
                self.lesions.append([(volume, candidate) for candidate in (box, *candidates[overlap >= LESION_IOU])])
            self.false_positives += [
                (volume, candidate) for candidate in candidates[overlaps.max(axis=1, initial=0) < FALSE_POSITIVE_IOU]
            ]
        self.cumulative_weights = np.cumsum([np.sqrt(candidate.score) for _, candidate in self.false_positives])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, key: tuple[int, int]) -> tuple[Any, ...]:
        generator = np.random.default_rng([self.seed, *key])
        is_lesion = key[1] % 2 == 0 or not self.false_positives
        if is_lesion:
            examples = self.lesions[key[1] // 2 % len(self.lesions)]
            volume, box = examples[generator.integers(len(examples))]
        else:
            volume, box = self.false_positives[
                np.searchsorted(self.cumulative_weights, generator.uniform(0, self.cumulative_weights[-1]))
            ]
        jittered = Box3D(*(edge + box.sides * generator.normal(0, JITTER, 3) for edge in (box.low, box.high)))
        cube, extents, sizes = crop_candidate(volume.voxels, jittered, volume.grid.spacing)
        return _augment_crop(cube, generator), extents, sizes, is_lesion

    def get_validation_examples(self) -> list[tuple[Example, bool]]:
        """Return each lesion once and five times as many of the highest-scoring false positives, with their labels."""
        highest = np.argsort([-box.score for _, box in self.false_positives], kind="stable")[: 5 * len(self.lesions)]
        lesions = [next(iter(hits), true_box) for true_box, *hits in self.lesions]
        return [(candidate, True) for candidate in lesions] + [
            (self.false_positives[index], False) for index in highest
        ]


class CandidateDataModule(ResumableDataModule):
    """Serves `training` and `validation` candidates, with the `loader_options` of `ResumableDataModule`."""

    def __init__(self, training: CandidateDataset, validation: CandidateDataset, **loader_options: Any) -> None:
        super().__init__(**loader_options)
        self.training, self.validation = training, validation

    def train_dataloader(self) -> DataLoader:
        """Return the loader of augmented training crops."""
        return self.build_item_loader(self.training, default_collate)

    def val_dataloader(self) -> DataLoader:
        """Return the loader of validation crops."""
        items: Any = [
            (*crop_candidate(volume.voxels, box, volume.grid.spacing), label)
            for (volume, box), label in self.validation.get_validation_examples()
        ]
        return DataLoader(items, self.batch_size)


def _sample_random_boxes(volume: CachedVolume, generator: np.random.Generator) -> Box3D:
    centres = generator.uniform(0, volume.grid.shape, (RANDOM_BOX_COUNT, 3))
    sizes = np.exp(generator.uniform(1.2, 3.2, (RANDOM_BOX_COUNT, 1))) * generator.uniform(
        0.6, 1, (RANDOM_BOX_COUNT, 3)
    )
    radii = sizes / volume.grid.spacing / 2
    return Box3D(centres - radii, centres + radii, np.array(RANDOM_SCORE))


def _augment_crop(cube: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Flip laterally, never in depth, and change the contrast, the gain by depth and the noise."""
    cube = np.flip(cube, tuple(axis for axis in (0, 2) if generator.random() < 0.5))
    gain = generator.normal(0, 10) + generator.normal(0, 8) * np.linspace(-1, 1, CROP_VOXELS, dtype="f4")[:, None]
    noise = generator.uniform(0, 10) * generator.standard_normal(cube.shape, np.float32)
    intensities = (cube - np.float32(120)) * generator.uniform(0.75, 1.3) + 120 + gain + noise
    return intensities.clip(1, 255).astype(np.uint8) * (cube > 0)
