"""Pairing for the public layouts that name each mask after its image."""

from pathlib import Path

from bus_seg.core.case import Dataset
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.pairing import pair_annotations
from bus_seg.io.annotations.selection import select_ground_truth
from bus_seg.io.annotations.sources import Annotation, BinaryMask
from bus_seg.io.files import is_image, list_files
from bus_seg.io.masks import is_prediction
from bus_seg.io.naming import has_prediction_name, select_mask_names


def pair_masks_by_name(
    dataset: Dataset, options: AnnotationOptions, *directories: Path | None
) -> dict[Path, list[Path]]:
    """Return the ground-truth masks of each image, and add problems and unused files to `dataset`.

    Args:
        dataset: The dataset that is being loaded.
        options: The user's settings, of which `masks` applies.
        directories: Its directories of images and masks. None stands for a missing one.
    """
    root = dataset.root
    files = [
        path
        for directory in filter(None, directories)
        for path in list_files(directory)
        if is_image(path) and path.parent.name != "overlays"
    ]
    masks = select_mask_names(root, files) | {path for path in files if has_prediction_name(root, path, None)}
    annotations = [Annotation(path, path.name, (BinaryMask(path),), is_prediction(path)) for path in sorted(masks)]
    paired, orphans = pair_annotations(annotations, root, {path: () for path in files if path not in masks}, root)
    selection = select_ground_truth(paired, orphans, root, AnnotationOptions(masks=options.masks))
    dataset.excluded_files |= selection.excluded
    dataset.problems += selection.problems
    dataset.notes += selection.notes
    return {image: [annotation.path for annotation in group] for image, group in selection.annotations.items()}
