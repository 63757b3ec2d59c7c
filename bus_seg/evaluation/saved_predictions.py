"""Pairing of another tool's masks, annotations or probability maps with the cases to score."""

import logging
from collections.abc import Sequence
from pathlib import Path

from bus_seg.core.case import Case, Dataset, MaskSource
from bus_seg.core.errors import InputError, raise_first
from bus_seg.datasets.mask_checks import check_mask_shape, is_inverted
from bus_seg.evaluation.ground_truth import get_placeholder_path
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.pairing import pair_annotations
from bus_seg.io.annotations.reader import AnnotationReader
from bus_seg.io.annotations.selection import select_predictions
from bus_seg.io.annotations.sources import Annotation, BinaryMask, ProbabilityMap
from bus_seg.io.files import summarize_reasons
from bus_seg.io.inventory import Inventory, describe_unused_file
from bus_seg.io.masks import MAX_DISCRETE_LEVELS, extract_foreground, list_levels, open_mask, to_intensities
from bus_seg.utils.progress import map_in_threads

MIN_PEAK_FRACTION = 0.6  # Of the full scale. Maps that all stay under it may have another scale.

log = logging.getLogger(__name__)


def find_prediction_sources(
    directory: Path, dataset: Dataset, test_cases: Sequence[Case], has_images: bool, options: AnnotationOptions
) -> dict[str, list[MaskSource]]:
    """Return the mask sources of each test case by its id, and raise `InputError` if one has no prediction.

    Args:
        directory: Directory of the predictions. With several classes, a mask holds class numbers or has a legend.
        dataset: Ground truth.
        test_cases: The cases of `dataset` to score.
        has_images: Whether the cases have image files.
        options: Settings of the ground truth, of which `lesions` applies to the predictions too.
    """
    inventory = Inventory.from_directory(directory)
    inventory.reclassify_files(inventory.scans, include_blank=True)
    values = dict(enumerate(dataset.classes, 1)) if len(dataset.classes) > 1 else None
    reader = AnnotationReader(inventory, AnnotationOptions(values))
    raise_first(reader.problems)
    # One annotation file may hold many cases, so its path cannot stand for a missing image.
    cases = [*dataset.cases, *dataset.unannotated_cases]
    images = {case.id: case.image if has_images else get_placeholder_path(dataset.root, case.id) for case in cases}
    names = {images[case.id]: (case.id, case.alias or case.id) for case in cases}
    paired, orphans = pair_annotations(reader.list_annotations(), directory, names, dataset.root)
    selected = {case.id: select_predictions(paired[images[case.id]], options) for case in test_cases}
    if missing := [case_id for case_id, annotations in selected.items() if not annotations]:
        scans = [Annotation(path, path.name, ()) for path in inventory.scans]
        paired_scans = pair_annotations(scans, directory, names, dataset.root)[0]
        raise_first([_describe_missing(directory, case_id, paired_scans[images[case_id]]) for case_id in missing])
    excluded = dict.fromkeys(inventory.scans + inventory.clips, "scans")
    excluded |= {annotation.path: "predictions without ground truth" for annotation in orphans}
    excluded |= {path: describe_unused_file(path) for path in inventory.other_files if path not in reader.used_files}
    if excluded := excluded | inventory.excluded:
        log.info("%s: %d files are not scored (%s).", directory, len(excluded), summarize_reasons(excluded))
    return _apply_common_threshold(selected, directory)


def _describe_missing(directory: Path, case_id: str, scans: Sequence[Annotation]) -> str:
    if scans:
        return f"{scans[0].path}: is no mask: it shows tissue, as a scan or an overlay does. Give the masks."
    return (
        f"{directory}: has no prediction for {case_id!r}. "
        "Add a mask (empty if nothing was detected), or select the cases with --split."
    )


def _apply_common_threshold(selected: dict[str, list[Annotation]], directory: Path) -> dict[str, list[MaskSource]]:
    """Return the sources of each case, with plain image files read as probability maps if that is what they are."""
    masks = [
        source
        for annotations in selected.values()
        for annotation in annotations
        for source in annotation.sources
        if isinstance(source, BinaryMask) and not annotation.is_prediction
    ]
    maps: dict[MaskSource, MaskSource] = {}
    if masks and (threshold := _find_common_threshold([mask.path for mask in masks], directory)):
        maps = {mask: ProbabilityMap(mask.path, mask.name, threshold) for mask in masks}
    return {
        case_id: [maps.get(source, source) for annotation in annotations for source in annotation.sources]
        for case_id, annotations in selected.items()
    }


def _find_common_threshold(paths: Sequence[Path], directory: Path) -> float | None:
    """Return half of the full scale for probability maps, and None for masks.

    A mask is binarized at half of its own peak, which would find a lesion in even the faintest map.
    """

    def inspect(path: Path) -> tuple[int, int, bool]:
        values = to_intensities(open_mask(path)[0])
        levels = list_levels(values)
        return int(levels[-1]), len(levels), is_inverted(values > levels[-1] / 2)

    peaks, level_counts, inverted = zip(*map_in_threads(inspect, paths), strict=True)
    if all(inverted):
        check_mask_shape(extract_foreground(open_mask(paths[0])[0], paths[0]), paths[0])
    if max(level_counts) <= MAX_DISCRETE_LEVELS and len(set(peaks) - {0, 1, 255}) < 3:
        return None
    full_scale = 255 if max(peaks) <= 255 else 65535
    if max(peaks) < MIN_PEAK_FRACTION * full_scale:
        raise InputError(
            f"{directory}: holds probability maps whose highest value is {max(peaks)}, so their scale is unclear. "
            f"Save masks, or probabilities from 0 to {full_scale}."
        )
    log.info("%s: holds probability maps, which are all binarized at half of %d.", directory, full_scale)
    return full_scale / 2
