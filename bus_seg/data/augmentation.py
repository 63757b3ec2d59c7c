"""Batched augmentation on any device: mosaics, one affine warp, and intensity effects."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bus_seg.core.case import Shape
from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import IGNORE
from bus_seg.data.batches import AREA, LABEL, Batch, Tile, build_batch, copy_to_device, stack_region_tables
from bus_seg.data.effects import add_calipers, adjust_intensities, blur_images, imitate_scanner

# albumentations otherwise checks online for a newer version when it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

MIN_VISIBLE_FRACTION = 0.7  # of a lesion at the border of a reflected mosaic; smaller remainders are ignored
MOSAIC_TILES = 4


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training images, drawn separately for each image. The defaults change nothing.

    Args:
        scale: The largest relative change of size.
        translate: The largest shift, as a fraction of the image size.
        rotate: The largest rotation, in degrees.
        flip: The probability of a horizontal flip.
        mosaic: The probability of joining four images.
        close_mosaic: The number of final epochs without mosaics.
        transforms: albumentations transforms. They run first, on each source image, in the loader's workers.
        stretch: The largest relative change of width alone.
        scanner: The probability of imitating another scanner's gain, speckle, dynamic range and shadows.
        calipers: The probability of drawing calipers.
        gamma: The probability of a gamma from 0.7 to 1.4.
        jitter: The probability of changing brightness and contrast.
        brightness: The largest offset, as a fraction of the intensity range.
        contrast: The largest relative change of gain.
        blur: The probability of a Gaussian blur with a sigma of 0.3 to 1.2 pixels.
    """

    scale: float = 0.0
    translate: float = 0.0
    rotate: float = 0.0
    flip: float = 0.0
    mosaic: float = 0.0
    close_mosaic: int = 0
    transforms: Sequence[Any] = ()
    stretch: float = 0.0
    scanner: float = 0.0
    calipers: float = 0.0
    gamma: float = 0.0
    jitter: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    blur: float = 0.0

    def draw_tile_count(self, remaining_epochs: float, generator: np.random.Generator) -> int:
        """Return the number of source images in one training image: 1, or 4 for a mosaic."""
        return MOSAIC_TILES if remaining_epochs > self.close_mosaic and generator.random() < self.mosaic else 1

    def apply_transforms(self, tile: Tile, size: int, generator: np.random.Generator) -> Tile:
        """Apply `transforms` to a NumPy `tile`, after padding it to a square of `size` pixels."""
        padding = [((size - side) // 2, (size - side + 1) // 2) for side in tile.image.shape]
        self._pipeline.set_random_state(generator, random.Random(int(generator.integers(2**32))))
        result = self._pipeline(image=np.pad(tile.image, padding), mask=np.pad(tile.ids, padding).view(np.uint16))
        image = result["image"]
        if image.dtype != np.uint8 or image.ndim != 2:
            raise InputError(
                f"augment must return H x W uint8 arrays, got {image.dtype} of shape {tuple(image.shape)}. The module "
                "normalises images itself, so remove Normalize, ToFloat, ToRGB and ToTensorV2."
            )
        return tile.replace_pixels(image, result["mask"])

    def __call__(
        self,
        sources: Sequence[Sequence[Tile]],
        shape: Shape,
        generator: np.random.Generator,
        max_lesions: int,
        reflect: bool = False,
    ) -> Batch:
        """Return an augmented batch on the tiles' device, without a host read.

        Args:
            sources: For each image of the batch, one tile or the four of a mosaic, each at most of `shape`.
            shape: The height and width of the batch.
            generator: The source of all randomness.
            max_lesions: The largest number of lesions in a tile of the dataset, which fixes the lesion slots.
            reflect: Fill the border with mirrored tissue in place of black. Lesions that are mirrored, or that a
                mosaic truncates, are then ignored, since they would train false positives at the border.
        """
        tile_counts = np.array([len(tiles) for tiles in sources])
        matrices, area_scales = self._draw_matrices(tile_counts > 1, generator)
        regions = stack_region_tables([np.concatenate([tile.regions for tile in tiles]) for tiles in sources])
        regions[..., AREA] = (
            regions[..., AREA] * (MIN_VISIBLE_FRACTION * area_scales * (tile_counts > 1) * reflect)[:, None]
        )
        groups = [np.flatnonzero(tile_counts == count).tolist() for count in np.unique(tile_counts)]
        warped = torch.cat(
            [
                _warp(
                    _paste_tiles([sources[index] for index in group], shape),
                    matrices[group],
                    shape,
                    reflect,
                    regions.shape[1],
                )
                for group in groups
            ],
            dim=1,
        )
        if len(groups) > 1:
            warped = warped.index_select(1, copy_to_device(np.argsort(np.concatenate(groups)), warped.device))
        if reflect:  # mirrored pixels index a second copy of the table
            mirrored = np.zeros_like(regions)
            mirrored[..., LABEL] = IGNORE * (regions[..., LABEL] > 0)
            regions = np.concatenate([regions, mirrored], axis=1)
        images = self._apply_effects(warped[0, :, None].round().to(torch.uint8), generator)
        return build_batch(images, warped[1], regions, max(max_lesions, 1) * (MOSAIC_TILES if self.mosaic else 1))

    def _draw_matrices(self, is_mosaic: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return B x 2 x 3 maps from output to canvas coordinates, both from -1 to 1, and their scales of area."""
        count = len(is_mosaic)
        scale, stretch = 1 + generator.uniform(-1, 1, (2, count)) * [[self.scale], [self.stretch]]
        angle = np.deg2rad(generator.uniform(-1, 1, count) * self.rotate)
        forward = np.tile(np.eye(3), (count, 1, 1))
        forward[:, 0, 0] = forward[:, 1, 1] = scale * np.cos(angle)
        forward[:, 0, 1], forward[:, 1, 0] = scale * np.sin(angle), -scale * np.sin(angle)
        forward[:, :2, 2] = 2 * self.translate * generator.uniform(-1, 1, (count, 2))
        forward[:, 0] *= (stretch * np.where(generator.random(count) < self.flip, -1, 1))[:, None]
        inverse = np.linalg.inv(forward)[:, :2]
        # A mosaic's canvas is twice as large, and its tiles meet anywhere in the output.
        inverse[is_mosaic, :, 2] += generator.uniform(-1, 1, (is_mosaic.sum(), 2))
        inverse[is_mosaic] /= 2
        return inverse, scale**2 * stretch

    def _apply_effects(self, images: Tensor, generator: np.random.Generator) -> Tensor:
        if self.scanner:
            images = imitate_scanner(images, generator, self.scanner)
        if self.calipers:
            images = add_calipers(images, generator, self.calipers)
        if self.gamma or self.jitter:
            images = adjust_intensities(images, generator, self.gamma, self.jitter, self.brightness, self.contrast)
        return blur_images(images, generator, self.blur) if self.blur else images

    @cached_property
    def _pipeline(self) -> Any:
        import albumentations

        return albumentations.Compose(list(self.transforms), is_check_shapes=False)


def _paste_tiles(sources: Sequence[Sequence[Tile]], shape: Shape) -> Tensor:
    """Return intensities and ids, 2 x B x height x width, of single centred tiles or of mosaics of twice the size.

    The ids of a mosaic index its tiles' concatenated region tables.
    """
    is_mosaic, (height, width) = len(sources[0]) > 1, shape
    canvas_shape = (2, len(sources), *(side * (1 + is_mosaic) for side in shape))
    canvas = torch.zeros(canvas_shape, device=sources[0][0].image.device)
    for images, ids, tiles in zip(*canvas, sources, strict=True):
        offset = 0
        for corner, tile in enumerate(tiles):
            rows, columns = tile.image.shape
            if is_mosaic:
                top, left = height - rows * (corner < 2), width - columns * (corner % 2 == 0)
            else:
                top, left = (height - rows) // 2, (width - columns) // 2
            area = slice(top, top + rows), slice(left, left + columns)
            images[area] = tile.image
            if len(tile.regions) > 1:
                torch.add(tile.ids, offset, out=ids[area])
            offset += len(tile.regions)
    return canvas


def _warp(canvas: Tensor, matrices: np.ndarray, shape: Shape, reflect: bool, region_count: int) -> Tensor:
    """Resample a `canvas` to 2 x B x `shape`. With `reflect`, the ids of mirrored pixels rise by `region_count`."""
    along_x, along_y, offsets = copy_to_device(matrices, canvas.device, torch.float32)[..., None, None].unbind(2)
    y, x = (torch.linspace(1 / side - 1, 1 - 1 / side, side, device=canvas.device) for side in shape)
    # Broadcast, since the matrix product in `affine_grid` loses half a pixel where a user has enabled TF32.
    grid = along_x * x + (along_y * y[:, None] + offsets)
    images, ids = (
        F.grid_sample(plane[:, None], grid.permute(0, 2, 3, 1), mode, "reflection" if reflect else "zeros", False)[:, 0]
        for plane, mode in zip(canvas, ("bilinear", "nearest"), strict=True)
    )
    if reflect:
        ids = ids.add(grid.abs().amax(dim=1) > 1, alpha=region_count)
    return torch.stack([images, ids])
