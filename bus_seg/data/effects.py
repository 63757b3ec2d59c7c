"""Batched intensity augmentation, including the imitation of other scanners and operators.

Each function maps B x 1 x H x W uint8 images to the same, on their device and without a host read. It draws separate
parameters for each image from `generator`, and changes an image with the given `probability`.
"""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from bus_seg.data.batches import copy_to_device

BLUR_RADIUS = 3  # pixels, 2.5 times the largest sigma
GAMMA_RANGE = (0.7, 1.4)


def imitate_scanner(images: Tensor, generator: np.random.Generator, probability: float = 1.0) -> Tensor:
    """Change sharpness, speckle, gain by depth and dynamic range, and add acoustic shadows. Black padding stays black.

    Args:
        images: B x 1 x H x W, uint8.
        generator: The source of all randomness.
        probability: The chance that an image is changed.
    """
    (count, _, height, width), device = images.shape, images.device
    parameters = [
        generator.uniform(-1, 1, count) * (generator.random(count) < 0.5),
        generator.uniform(0, 0.15, count) * (generator.random(count) < 0.5),
        np.exp(generator.uniform(-0.45, 0.45, count)),
        generator.uniform(-0.1, 0.08, count),
        generator.random(count) < probability,
    ]
    sharpening, speckle, gamma, floor, is_selected = _to_scalars(np.stack(parameters), device)
    echo = images / 255
    echo = echo.addcmul(sharpening, echo - _blur(echo, generator.uniform(0.5, 1.2, count)))
    noise_generator = torch.Generator(device).manual_seed(int(generator.integers(2**63)))
    noise_shape = (count, 1, height, int(width / generator.uniform(1, 3)))  # speckle is wider than it is tall
    noise = torch.randn(noise_shape, generator=noise_generator, device=device)
    echo *= 1 + speckle * F.interpolate(noise, (height, width), mode="bilinear")
    gains = np.exp(generator.normal(0, 0.2, (count, 1, 4, 1)) + generator.normal(0, 0.07, (count, 1, 1, 3)))
    echo *= F.interpolate(copy_to_device(gains, device, torch.float32), (height, width), mode="bilinear")
    echo *= _draw_shadows(images, generator)
    # Faster on a CPU than `pow` with a tensor exponent.
    echo = echo.clamp_(1e-6, 1).log_().mul_(gamma).exp_()
    changed = echo.mul_(255 * (1 - floor)).add_(255 * floor).clamp_(0, 255).to(torch.uint8)
    return torch.where((is_selected > 0) & (images > 0), changed, images)


def add_calipers(images: Tensor, generator: np.random.Generator, probability: float = 1.0) -> Tensor:
    """Draw measurement calipers at random positions, so that they do not indicate a lesion.

    Args:
        images: B x 1 x H x W, uint8.
        generator: The source of all randomness.
        probability: The chance that an image is changed.
    """
    count, _, height, width = images.shape
    indices, opacities = [], []
    for index in np.flatnonzero(generator.random(count) < probability):
        strokes = _draw_calipers(height, width, generator).ravel()
        pixels = np.flatnonzero(strokes > 0)
        indices.append(index * height * width + pixels)
        # A stroke is thinner than a pixel of the network's input, so it only partly covers the tissue.
        opacities.append(strokes[pixels] * (generator.uniform(0.3, 0.8) / 255))
    if not indices:
        return images
    flat, covered = images.flatten(), copy_to_device(np.concatenate(indices), images.device)
    opacity = copy_to_device(np.concatenate(opacities), images.device, torch.float32)
    tissue = flat[covered].float()
    return flat.scatter(0, covered, _to_uint8(tissue + (255 - tissue) * opacity)).view_as(images)


def adjust_intensities(
    images: Tensor, generator: np.random.Generator, gamma: float, jitter: float, brightness: float, contrast: float
) -> Tensor:
    """Apply a random gamma curve, and then a random contrast and brightness, through one lookup table for each image.

    Args:
        images: B x 1 x H x W, uint8.
        generator: The source of all randomness.
        gamma: The probability of a gamma in `GAMMA_RANGE`.
        jitter: The probability of a change of brightness and contrast.
        brightness: The largest offset, as a fraction of the intensity range.
        contrast: The largest relative change of gain.
    """
    shape = (len(images), 1)
    exponents = np.where(generator.random(shape) < gamma, generator.uniform(*GAMMA_RANGE, shape), 1)
    gains, offsets = generator.uniform(-1, 1, (2, *shape)) * (generator.random(shape) < jitter)
    tables = np.linspace(0, 1, 256) ** exponents * (1 + contrast * gains) + brightness * offsets
    lookup = copy_to_device((255 * tables.clip(0, 1)).round().astype(np.uint8), images.device)
    return lookup.gather(1, images.flatten(1).long()).view_as(images)


def blur_images(images: Tensor, generator: np.random.Generator, probability: float = 1.0) -> Tensor:
    """Apply a Gaussian blur with a sigma of 0.3 to 1.2 pixels.

    Args:
        images: B x 1 x H x W, uint8.
        generator: The source of all randomness.
        probability: The chance that an image is changed.
    """
    is_selected = generator.random(len(images)) < probability
    return _to_uint8(_blur(images.float(), np.where(is_selected, generator.uniform(0.3, 1.2, len(images)), 0.01)))


def _blur(images: Tensor, sigmas: np.ndarray) -> Tensor:
    weights = np.exp(-0.5 * (np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) / sigmas[:, None]) ** 2)
    kernels = copy_to_device(weights / weights.sum(axis=1, keepdims=True), images.device, torch.float32)
    # The images become the channels of one depthwise convolution, so that each has its own kernel.
    channels = F.pad(images.transpose(0, 1), (BLUR_RADIUS,) * 4, mode="reflect")
    for kernel in (kernels[:, None, None, :], kernels[:, None, :, None]):
        channels = F.conv2d(channels, kernel, groups=len(images))
    return channels.transpose(0, 1)


def _draw_shadows(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Return gains with a dark band below some depth, as behind a ligament or a rib, in a quarter of the images."""
    count, _, height, width = images.shape
    centre, spread, top, strength = generator.uniform((0, 0.02, 0.1, 0.3), (1, 0.12, 0.7, 0.8), (count, 1, 4)).T.mT
    by_row = (8 * (np.linspace(0, 1, height) - top)).clip(0, 1) * strength * (generator.random((count, 1)) < 0.25)
    by_column = np.exp(-(((np.linspace(0, 1, width) - centre) / spread) ** 2).clip(max=30))
    rows, columns = (copy_to_device(profile, images.device, torch.float32) for profile in (by_row, by_column))
    return 1 - rows[:, None, :, None] * columns[:, None, None, :]


def _draw_calipers(height: int, width: int, generator: np.random.Generator) -> np.ndarray:
    """Return the opacity, from 0 to 255, of markers at the ends of one or two perpendicular diameters."""
    strokes, size = np.zeros((height, width), np.uint8), max(height, width)
    centre, angle = generator.uniform((0.25, 0.25), (0.75, 0.6)) * (width, height), generator.normal(0, 0.3)
    arm_length = max(round(size * generator.uniform(0.008, 0.018)), 1)
    for index in range(generator.integers(1, 3)):
        direction = np.array([np.cos(angle + index * np.pi / 2), np.sin(angle + index * np.pi / 2)])
        radius = direction * size * generator.uniform(0.04, 0.2)
        ends = [(centre + sign * radius).astype(int).tolist() for sign in (-1, 1)]
        if generator.random() < 0.4:
            cv2.line(strokes, ends[0], ends[1], 70, lineType=cv2.LINE_AA)
        for end in ends:
            cv2.drawMarker(strokes, end, 255, (cv2.MARKER_CROSS, cv2.MARKER_TILTED_CROSS)[index], 2 * arm_length)
    return strokes


def _to_scalars(parameters: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
    """Split N x B `parameters` into N tensors that broadcast over a batch, with one transfer."""
    return copy_to_device(parameters, device, torch.float32)[..., None, None, None].unbind()


def _to_uint8(images: Tensor) -> Tensor:
    return images.round().to(torch.uint8)
