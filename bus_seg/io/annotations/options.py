"""User settings that resolve ambiguous annotation files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AnnotationOptions:
    """Settings that determine which annotations are ground truth.

    Args:
        values: Class name of each pixel value, for label maps without a legend file.
        accept_predictions: Whether unedited predictions are ground truth.
        empty_is_normal: Whether an image that an export lists without a shape is normal. By default it is unannotated.
        lesions: Class names that denote lesions. Shapes of other classes are ignored.
        masks: Glob pattern of the ground-truth files or of their directory, such as `*_mask.png` or `reader1`.
    """

    values: Mapping[int, str] | None = None
    accept_predictions: bool = False
    empty_is_normal: bool = False
    lesions: Sequence[str] | None = None
    masks: str | None = None
