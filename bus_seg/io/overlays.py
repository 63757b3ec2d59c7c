"""Drawing of contours on images, for overlays and galleries."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from bus_seg.core.prediction import Prediction
from bus_seg.io.masks import get_class_colour

GROUND_TRUTH_COLOUR, REJECTED_COLOUR, WHITE = (40, 230, 90), (120, 190, 255), (255, 255, 255)
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_contours(
    image: np.ndarray, predicted: np.ndarray | None = None, ground_truth: np.ndarray | None = None
) -> np.ndarray:
    """Return an H x W x 3 RGB copy of an image with contours.

    Args:
        image: H x W uint8.
        predicted: H x W label map, drawn in the colour of each class.
        ground_truth: H x W label map, drawn in green.
    """
    canvas = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    shapes = [] if ground_truth is None else [(ground_truth > 0, GROUND_TRUTH_COLOUR)]
    if predicted is not None:
        shapes += [(predicted == k, get_class_colour(k)) for k in range(1, int(predicted.max()) + 1)]
    for mask, colour in shapes:
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(canvas, contours, -1, colour, max(1, round(max(image.shape) / 400)), cv2.LINE_AA)
    return canvas


def draw_prediction(image: np.ndarray, prediction: Prediction, classes: Sequence[str], threshold: float) -> np.ndarray:
    """Return an H x W x 3 RGB overlay with each lesion's contour, number and score, and a legend.

    Args:
        image: H x W uint8.
        prediction: Its lesions. If there are none, the best rejected candidate is drawn dashed.
        classes: Class names, for the legend.
        threshold: Score threshold, for the legend.
    """
    canvas, font_scale = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB), max(max(image.shape) / 1200, 0.33)
    thickness = max(1, round(max(image.shape) / 400))
    for number, lesion in enumerate(prediction.lesions or prediction.rejected[:1], 1):
        contours, _ = cv2.findContours(
            lesion.mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE, offset=lesion.box[:2]
        )
        if prediction.lesions:
            colour, label = get_class_colour(lesion.class_id), f"{number}: {lesion.score:.2f}"
            label += "" if math.isnan(lesion.malignancy) else f" M {lesion.malignancy:.2f}"
            cv2.drawContours(canvas, contours, -1, colour, thickness, cv2.LINE_AA)
        else:
            colour, label, dash = REJECTED_COLOUR, f"{lesion.score:.2f}", 4 * thickness
            dashes = [
                contour[start : start + dash]
                for contour in contours
                for start in range(0, len(contour), 2 * dash + thickness)
            ]
            cv2.polylines(canvas, dashes, False, colour, thickness, cv2.LINE_AA)
        left, top, _, _ = lesion.box
        _draw_text(canvas, label, left, top - 2 * thickness, font_scale, colour)
    legend = {classes[k - 1]: get_class_colour(k) for k in sorted({lesion.class_id for lesion in prediction.lesions})}
    if prediction.lesions:
        legend["number: confidence" + ("" if math.isnan(prediction.malignancy) else ", M: malignancy")] = WHITE
    else:
        legend["nothing found" + ("; dashed: rejected" if prediction.rejected else "")] = REJECTED_COLOUR
    legend[f"threshold {threshold:.2f}; research only"] = WHITE
    bottom = len(canvas)
    for text, colour in reversed(legend.items()):
        bottom = _draw_text(canvas, text, 0, bottom, font_scale, colour)
    return canvas


def _draw_text(
    canvas: np.ndarray, text: str, left: int, bottom: int, font_scale: float, colour: tuple[int, int, int]
) -> int:
    """Draw `text` on black, shifted to lie inside the canvas, and return the row of its top."""
    (width, height), baseline = cv2.getTextSize(text, FONT, font_scale, 1)
    left, bottom = max(min(left, canvas.shape[1] - width - 2), 0), max(bottom, height + baseline + 2)
    canvas[bottom - height - baseline - 2 : bottom, left : left + width + 2] = 0
    cv2.putText(canvas, text, (left + 1, bottom - baseline - 1), FONT, font_scale, colour, 1, cv2.LINE_AA)
    return bottom - height - baseline - 2


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an H x W x 3 RGB `image` as JPEG."""
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def make_thumbnail(image: np.ndarray, side: int) -> np.ndarray:
    """Resize an `image` so that its longer side has `side` pixels."""
    scale = side / max(image.shape[:2])
    size = (max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def resize_labels_like(labels: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Resize a label map to the height and width of `image`, by nearest neighbour."""
    return cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
