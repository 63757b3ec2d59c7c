"""A user's own dataset: scans, annotations in any supported format, and tables about them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.core.case import BENIGN, LESION, MALIGNANT, NORMAL, PATHOLOGIES, Case, Dataset, MaskSource
from bus_seg.core.errors import InputError
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.identity import identify_cases
from bus_seg.datasets.subsets import parse_subset_names
from bus_seg.datasets.tables import Tables, find_linked_images
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.reader import AnnotationReader
from bus_seg.io.annotations.selection import select_ground_truth
from bus_seg.io.annotations.sources import Annotation, BinaryMask, SlicerSegments
from bus_seg.io.files import make_unique_names
from bus_seg.io.inventory import CLIPS, Inventory
from bus_seg.io.tables import TABLE_SUFFIXES

UNMATCHED = "tables that name no image"


def load(root: Path, options: AnnotationOptions) -> Dataset:
    """Return the dataset in `root`, with its problems listed."""
    inventory = Inventory.from_directory(root)
    linked_images = find_linked_images(inventory.other_files, inventory.scans)
    inventory.scans += linked_images
    reader = AnnotationReader(inventory, options)
    paired, orphans = reader.pair_with_scans()
    dataset = Dataset(root.resolve().name, root, [], reader.classes, excluded_files=inventory.excluded)
    dataset.excluded_files |= dict.fromkeys(inventory.clips, CLIPS)
    tables = Tables.from_files(
        [path for path in inventory.other_files if path not in reader.used_files],
        FileIndex(root, [*inventory.scans, *inventory.clips]),
        FileIndex(root, [*inventory.masks, *inventory.misnamed, *reader.used_files]),
    )
    if tables.masks:
        paired, orphans = _pair_by_table(tables, reader, dataset), []
    dataset.tables = [*tables.used, *reader.used_files]
    selection = select_ground_truth(paired, orphans, root, options, is_listed=bool(tables.masks))
    dataset.problems += [*reader.problems, *tables.problems, *selection.problems]
    dataset.notes += selection.notes
    dataset.excluded_files |= selection.excluded

    cases = []
    for case_id, image in zip(make_unique_names(list(paired)), paired, strict=True):
        try:
            cases.append(_build_case(Case(case_id, image), selection.annotations[image], tables, root))
        except InputError as error:
            dataset.problems.append(str(error))
    cases = identify_cases(cases, root)
    dataset.problems += tables.check_coverage(cases)
    dataset.cases = [replace(case, image=linked_images.get(case.image, case.image)) for case in cases]
    unmatched = [
        path for path in set(inventory.other_files) - set(dataset.tables) if path.suffix.lower() in TABLE_SUFFIXES
    ]
    dataset.excluded_files |= dict.fromkeys(unmatched, UNMATCHED)
    return dataset


def _pair_by_table(tables: Tables, reader: AnnotationReader, dataset: Dataset) -> dict[Path, list[Annotation]]:
    """Return the annotations that a mask column lists. Such a table defines the dataset, so other files are unused."""
    inventory, documents = reader.inventory, {annotation.path: annotation for annotation in reader.documents}
    listed = {*tables.masks, *(path for paths in tables.masks.values() for path in paths)}
    unlisted = {*inventory.scans, *inventory.masks} - listed
    dataset.excluded_files |= dict.fromkeys(unlisted, f"files that are not in {tables.used[0].name}")
    return {
        image: [documents.get(path) or reader.read_mask_file(path) for path in paths]
        for image, paths in tables.masks.items()
        if paths or image not in inventory.clips
    }


def _build_case(case: Case, annotations: Sequence[Annotation], tables: Tables, root: Path) -> Case:
    # A document about several images may be named after their subset, as instances_train.json is.
    documents = [item.path.stem for item in annotations if not item.is_mask_file and item.image != item.path.stem]
    case = tables.describe_case(
        replace(case, is_annotated=bool(annotations), subset=parse_subset_names(documents)), root
    )
    case = replace(case, label=case.label or next(filter(None, (item.label for item in annotations)), None))
    sources = [
        replace(source, name=case.label)
        if isinstance(source, BinaryMask | SlicerSegments) and source.name == LESION and case.label
        else source
        for annotation in annotations
        for source in annotation.sources
    ]
    names = _collect_class_names(sources)
    label = case.label or next((name for name in (MALIGNANT, BENIGN) if name in names), None)
    return replace(case, masks=tuple(sources), label=label, is_annotated=case.is_annotated or label == NORMAL)


def _collect_class_names(sources: Sequence[MaskSource]) -> set[str | None]:
    """Return the class names in `sources`. A file is decoded only if its content may name a pathology."""
    names: set[str | None] = set()
    for source in sources:
        legend = getattr(source, "names", None) or getattr(source, "colours", None)
        if hasattr(source, "name") and not isinstance(source, SlicerSegments):
            names.add(source.name)
        elif legend is None or {name for _, name in legend} & set(PATHOLOGIES):
            names |= {region.name for region in source.draw((1, 1)) if region.mask.any()}
    return names
