"""The coordinate transform between an original image and the network input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from bus_seg.core.case import Shape
from bus_seg.core.components import Box, box_to_slices

STRIDE = 32  # The height and width of a network input are multiples of this value.

Resize = Literal["square", "rectangle", "stretch"]


@dataclass(frozen=True)
class Geometry:
    """Records how an image was cropped, resized and zero-padded, so that predictions can be mapped back.

    Args:
        shape: Height and width of the original image.
        crop: Box of the original image that the network receives.
        content: Box of the network input that the resized crop fills.
        canvas: Height and width of the network input.
    """

    shape: Shape
    crop: Box
    content: Box
    canvas: Shape

    @classmethod
    def from_crop(cls, shape: Shape, crop: Box, size: int, resize: Resize = "square") -> Geometry:
        """Return the geometry that fits a crop into the network input.

        Args:
            shape: Height and width of the original image.
            crop: Box of the original image to keep.
            size: Longer side of the network input, in pixels.
            resize: `stretch` fills a square. `square` and `rectangle` keep the aspect ratio, and pad to a square or
                to a multiple of `STRIDE`.
        """
        if resize == "stretch":
            return cls(shape, crop, (0, 0, size, size), (size, size))
        x0, y0, x1, y1 = crop
        height, width = (max(1, round(side * (size / max(x1 - x0, y1 - y0)))) for side in (y1 - y0, x1 - x0))
        rows, columns = (size if resize == "square" else min(size, side + -side % STRIDE) for side in (height, width))
        left, top = (columns - width) // 2, (rows - height) // 2
        return cls(shape, crop, (left, top, left + width, top + height), (rows, columns))

    @classmethod
    def create_identity(cls, height: int, width: int) -> Geometry:
        """Return the geometry of an image that is passed to the network unchanged."""
        return cls((height, width), (0, 0, width, height), (0, 0, width, height), (height, width))

    @property
    def content_shape(self) -> Shape:
        """The height and width of the resized crop, without padding."""
        x0, y0, x1, y1 = self.content
        return y1 - y0, x1 - x0

    @property
    def scale(self) -> tuple[float, float]:
        """The number of network pixels per image pixel, along x and y."""
        (x0, y0, x1, y1), (height, width) = self.crop, self.content_shape
        return width / (x1 - x0), height / (y1 - y0)

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        """Crop, resize and pad an H x W image to `canvas`."""
        return self._resize_and_pad(image, cv2.INTER_AREA if min(self.scale) < 1 else cv2.INTER_LINEAR)

    def transform_id_map(self, ids: np.ndarray) -> np.ndarray:
        """Crop, resize and pad an H x W map of integer ids to `canvas`, with nearest-neighbour interpolation."""
        return self._resize_and_pad(ids, cv2.INTER_NEAREST_EXACT)

    def pad_to_canvas(self, content: np.ndarray) -> np.ndarray:
        """Zero-pad an array of `content_shape` to `canvas`."""
        canvas = np.zeros(self.canvas, content.dtype)
        canvas[box_to_slices(self.content)] = content
        return canvas

    def _resize_and_pad(self, array: np.ndarray, interpolation: int) -> np.ndarray:
        cropped = array[box_to_slices(self.crop)]
        return self.pad_to_canvas(cv2.resize(cropped, self.content_shape[::-1], interpolation=interpolation))

    def restore_box(self, box: Sequence[float]) -> Box:
        """Return the box, possibly empty, of the original pixels whose centres lie in a box of the network input."""
        content, crop, scale = self.content, self.crop, self.scale

        def restore_edge(value: float, axis: int) -> int:
            position = math.ceil((value - content[axis]) / scale[axis] + crop[axis] - 0.5)
            return min(max(position, crop[axis]), crop[axis + 2])

        return restore_edge(box[0], 0), restore_edge(box[1], 1), restore_edge(box[2], 0), restore_edge(box[3], 1)

    def restore_map(self, values: np.ndarray, box: Box, stride: int = 1) -> np.ndarray:
        """Sample a network output bilinearly at the pixels of the original image.

        Args:
            values: Two-dimensional float32 output map.
            box: Box of the original image to sample. The result has its shape.
            stride: Number of network input pixels per cell of `values`.
        """
        content, scale = self.content, self.scale
        x, y = (((box[axis] - self.crop[axis] + 0.5) * scale[axis] + content[axis]) / stride - 0.5 for axis in (0, 1))
        matrix = np.array([[scale[0] / stride, 0, x], [0, scale[1] / stride, y]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = (box[2] - box[0], box[3] - box[1])
        return cv2.warpAffine(values, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
