"""Reads a manifest of volumes: a row for each lesion or mask, and one for each lesion-free volume."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.abus.volumes import Annotation, MaskAlignment, Volume, make_volume_ids
from bus_seg.core.case import NORMAL, Case
from bus_seg.core.errors import InputError
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.identity import apply_identity_columns, find_patient_columns, identify_cases
from bus_seg.datasets.manifest import parse_label
from bus_seg.io.box_tables import BOX_ALIASES, read_box
from bus_seg.io.tables import Row, read_table

ALIASES = {
    "volume": ("volume_path", "public_id", "image", "path", "file", "filename", "id", "case_id"),
    "mask": ("mask_path", "mask_file", "masks", "segmentation"),
    "pathology": ("label", "classification", "class"),
    **BOX_ALIASES,
}
VOLUME_COLUMNS = ("split", "view", "site", "axes", "simulated", "spacing_i", "spacing_j", "spacing_k")
NORMAL_LABELS = (NORMAL, "negative", "none", "lesion-free")


def read_manifest(table: Path, dataset_name: str = "", files: Iterable[Path] = ()) -> list[Volume]:
    """Return the volumes that a manifest lists, with their patients identified.

    Args:
        table: The manifest.
        dataset_name: The `dataset` of each case.
        files: The dataset's files, among which a path that does not exist as written is looked up.
    """
    index, rows_by_path = FileIndex(table.parent, files), defaultdict(list)
    for row in read_table(table, ["volume"], ALIASES):
        if row["probability"] and row["found"]:
            raise InputError(
                f"{table}: has the columns `probability` and `found` of detections, so it is not ground truth. "
                "If you have corrected it into ground truth, remove those columns."
            )
        rows_by_path[_resolve_path(index, row.get_required("volume"))].append(row)
    volumes = [
        _parse_volume(Case(volume_id, path, dataset=dataset_name), rows_by_path[path], index)
        for volume_id, path in zip(make_volume_ids(list(rows_by_path)), rows_by_path, strict=True)
    ]
    unlabelled = [volume.case for volume in volumes if not volume.annotations and not volume.case.label]
    if unlabelled and any(volume.case.label for volume in volumes):
        raise InputError(
            f"{rows_by_path[unlabelled[0].image][0].location}: has no mask and no box, and unlike other rows does not "
            f"say `{NORMAL}`, so it is lesion-free or unannotated. Set its `pathology` to {NORMAL}, or annotate it."
        )
    return identify_volumes(volumes, table.parent)


def identify_volumes(volumes: Sequence[Volume], root: Path) -> list[Volume]:
    """Add the identifiers and subsets that the volumes' DICOM headers and their paths below `root` give."""
    cases = identify_cases([volume.case for volume in volumes], root)
    return [replace(volume, case=case) for volume, case in zip(volumes, cases, strict=True)]


def _resolve_path(index: FileIndex, cell: str) -> Path:
    path = index.root / Path(cell.replace("\\", "/")).expanduser()
    return path if path.exists() or not index.find_candidates(cell) else index.find_file(cell)


def _parse_volume(case: Case, rows: Sequence[Row], index: FileIndex) -> Volume:
    name, location, extra = case.image.name, rows[-1].location, {}
    # The rows of one volume may differ in a lesion's id, but not in the patient's.
    patient_columns = [
        column for column in find_patient_columns(rows[0].cells)[:1] if not re.search("lesion|mass", column)
    ]
    for column in (*patient_columns, *VOLUME_COLUMNS):
        values = sorted({row[column] for row in rows} - {""})
        if len(values) > 1:
            raise InputError(f"{location}: `{column}` must be equal in all rows of {name}, got {values}. Keep one.")
        if values and column in VOLUME_COLUMNS:
            extra[column] = values[0]
    annotations = [annotation for row in rows if (annotation := _parse_annotation(row, index))]
    if len({(item.mask, item.mask_value, item.edges) for item in annotations}) < len(annotations):
        raise InputError(f"{location}: lists a lesion of {name} twice. Give each its own box, mask or `mask_value`.")
    is_normal = not annotations and any(parse_label(row, "pathology") for row in rows)
    case = replace(case, extra=extra, label=NORMAL if is_normal else None)
    return Volume(apply_identity_columns(case, *rows), tuple(annotations))


def _parse_annotation(row: Row, index: FileIndex) -> Annotation | None:
    box, pathology = read_box(row), parse_label(row, "pathology") or ""
    if box is None and not row["mask"]:
        if pathology not in NORMAL_LABELS and (pathology or re.match(r"\D*[03-6]", row.get_keyword("birads"))):
            column = "pathology" if pathology else "birads"
            raise InputError(
                f"{row.location}: has {column}={row[column]!r} but no mask and no box, so it is lesion-free or "
                f"unannotated. Set its `pathology` to {NORMAL}, or give it a `mask` or the box `i0` to `k1`."
            )
        return None
    if (alignment := row.get_keyword("mask_alignment")) not in MaskAlignment:
        raise InputError(f"{row.location}: `mask_alignment` must be index, direction or empty, got {alignment!r}.")
    return Annotation(
        box,
        _resolve_path(index, row["mask"]) if row["mask"] else None,
        row.location,
        {"pathology": pathology, "birads": row["birads"]},
        mask_value=row.get_number("mask_value"),
        mask_alignment=MaskAlignment(alignment),
    )
