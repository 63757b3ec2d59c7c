"""Conversion of an image to the network's input. A run stores its settings, so training and prediction agree."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from bus_seg.core.components import box_to_slices
from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Geometry, Resize
from bus_seg.transforms.cleaning import find_scan_area, remove_marks

MIN_SIZE, MAX_SIZE = 32, 4096


@dataclass(frozen=True)
class Preprocess:
    """Cleans and resizes one image.

    Args:
        size: The longer side of the network's input, in pixels.
        clean: Crop a screen capture to its scan, and inpaint text and calipers.
        resize: `square` and `rectangle` keep the aspect ratio and pad, and `stretch` fills the square.
    """

    size: int
    clean: bool = False
    resize: Resize = "square"

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or not MIN_SIZE <= self.size <= MAX_SIZE:
            raise InputError(f"image_size must be an integer from {MIN_SIZE} to {MAX_SIZE}, got {self.size!r}.")
        if self.resize not in get_args(Resize):
            raise InputError(f"resize must be one of {list(get_args(Resize))}, got {self.resize!r}.")

    def __call__(self, image: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """Return the network's input for an H x W uint8 `image`, and the geometry that maps outputs back."""
        height, width = image.shape
        crop = find_scan_area(image) if self.clean else (0, 0, width, height)
        if self.clean:
            image = image.copy()
            image[box_to_slices(crop)] = remove_marks(np.ascontiguousarray(image[box_to_slices(crop)]))
        geometry = Geometry.from_crop((height, width), crop, self.size, self.resize)
        return geometry.transform_image(image), geometry
