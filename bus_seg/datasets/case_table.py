"""The table beside exported annotations that keeps their patients, spacing and labels, so they load as a dataset."""

from dataclasses import replace
from typing import Any

from bus_seg.core.case import Case, Spacing
from bus_seg.datasets.group_keys import compute_group_keys, format_group_keys, parse_group_keys
from bus_seg.datasets.manifest import parse_label, read_spacing
from bus_seg.datasets.subsets import parse_subset_column
from bus_seg.io.tables import Row

CASE_TABLE = "bus_seg_manifest.csv"
CASE_TABLE_COLUMNS = ("id", "image", "patient", "label", "split", "spacing_x", "spacing_y", "group_keys")
# Results keep only these columns of a manifest by default, since any other may identify the patient.
CLINICAL_COLUMNS = """
    age birads birads_category calcifications combined density device diagnosis doppler echogenicity halo histology
    interpretation laterality margin marks posterior_features probe quadrant scanner shape side signs simulated site
    skin_thickening symptoms tissue_composition vendor verification view
""".split()  # noqa: SIM905 (easier to read)


def build_case_row(
    case: Case, name: str, image: str, spacing: Spacing | None, is_frame: bool = False
) -> dict[str, Any]:
    """Return the row for one exported image. It holds identifiers only as keyed hashes.

    Args:
        case: The source of the image.
        name: The stem of the exported files.
        image: Path of the exported image, relative to the table, or else the absolute path of the source.
        spacing: Pixel spacing in mm, between rows and between columns.
        is_frame: Whether the image is a frame of the clip `case.image`, whose path then does not stand for it.
    """
    spacing_y, spacing_x = spacing or (None, None)
    return {
        "id": name,
        "image": None if is_frame and image == str(case.image) else image,
        "patient": compute_group_keys(case)[0].token if case.patient else None,
        "label": case.label,
        "split": case.subset,
        "spacing_x": spacing_x,
        "spacing_y": spacing_y,
        "group_keys": format_group_keys(case),
    } | {column: value for column, value in case.extra.items() if column in CLINICAL_COLUMNS}


def apply_case_row(case: Case, row: Row) -> Case:
    """Return `case` with the values of a row from `build_case_row`. Its own label and subset take precedence."""
    return replace(
        case,
        label=case.label or parse_label(row),
        patient=row["patient"] or None,
        spacing=read_spacing(row, "spacing_y", "spacing_x"),
        extra={column: value for column, value in row.cells.items() if value and column not in CASE_TABLE_COLUMNS},
        subset=case.subset or parse_subset_column(row),
        identifiers=parse_group_keys(row),
    )
