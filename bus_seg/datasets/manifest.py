"""Reads a user's table of images. Columns are recognised by name and by content."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.core.case import BENIGN, MALIGNANT, MAX_SPACING_MM, NORMAL, PATHOLOGIES, Case, Spacing
from bus_seg.core.errors import InputError
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.group_keys import parse_group_keys
from bus_seg.datasets.identity import PRIMARY_COLUMNS, apply_identity_columns, find_patient_columns
from bus_seg.io.tables import MAX_TITLE_ROWS, MissingColumnError, Row, normalize_header, parse_rows, read_grids

IMAGE_COLUMNS = ("image_path", "image_file", "image_filename", "image_name", "filename", "file_name", "file", "path")
ALIASES = {
    "image": (*IMAGE_COLUMNS, "img", "image_id"),
    "mask": ("masks", "mask_path", "mask_file", "mask_filename", "mask_name", "segmentation"),
    "label": ("pathology", "classification", "class"),
    "spacing": ("spacing_mm", "pixel_spacing", "pixel_spacing_mm", "pixel_size_mm"),
    "spacing_x": ("spacing_x_mm",),
    "spacing_y": ("spacing_y_mm",),
}
LABELS = {
    **dict.fromkeys((BENIGN, "b", "benigno", "benigne"), BENIGN),
    **dict.fromkeys((MALIGNANT, "m", "malign", "maligno", "maligne"), MALIGNANT),
    **dict.fromkeys((NORMAL, "n", "healthy", "no lesion"), NORMAL),
}

Grid = Sequence[Sequence[str]]


class SpacingError(InputError):
    """A table gives a pixel spacing that cannot be used."""


def read_manifest(path: Path, scans: FileIndex, masks: FileIndex) -> list[Row] | None:
    """Return the rows of a table, with its columns `image`, `mask` and `label` under those names.

    Args:
        path: The table.
        scans: The images that it may list.
        masks: The annotation files that it may list.

    Returns:
        None if the table lists no images.

    Raises:
        MissingColumnError: If it lists images with further values, but has no header row.
    """
    for grid in read_grids(path):
        if (start := _find_header_row(path, grid, scans)) is None:
            continue
        rows = parse_rows(path, normalize_header(grid[start], ALIASES), grid, start)
        if not rows:
            return None
        names = {_find_image_column(path, rows, scans): "image"}
        names |= dict.fromkeys(_find_mask_column(rows, scans, masks), "mask")
        names |= dict.fromkeys(_find_label_column(path, rows), "label")
        # A column that has one of these names but other content is renamed.
        names = {name: f"{name}_given" for name in names.values()} | names
        return [
            replace(row, cells={names.get(column, column): cell for column, cell in row.cells.items()}) for row in rows
        ]
    return None


def apply_manifest_row(case: Case, row: Row) -> Case:
    """Return `case` with the label, spacing, identifiers, subset and further columns of its row."""
    x, y = ("spacing_x", "spacing_y") if row["spacing_x"] or row["spacing_y"] else ("spacing", "spacing")
    primary = [name for name in find_patient_columns(row.cells)[:1] if any(p.fullmatch(name) for p in PRIMARY_COLUMNS)]
    consumed = {*ALIASES, *primary, "group_keys"}
    case = replace(
        case,
        label=parse_label(row) or case.label,
        spacing=read_spacing(row, y, x) or case.spacing,
        extra={**case.extra, **{name: cell for name, cell in row.cells.items() if cell and name not in consumed}},
        identifiers=(*case.identifiers, *parse_group_keys(row)),
    )
    return apply_identity_columns(case, row)


def parse_label(row: Row, column: str = "label") -> str | None:
    """Return the label in `column`, with synonyms such as `M` replaced by benign, malignant or normal."""
    return LABELS.get(row.get_keyword(column), row.get_keyword(column)) or None


def read_spacing(row: Row, y_column: str, x_column: str, mm_per_unit: float = 1) -> Spacing | None:
    """Return the pixel spacing in mm, or None if both cells are empty.

    Args:
        row: A table row.
        y_column: The column with the distance between image rows.
        x_column: The column with the distance between image columns.
        mm_per_unit: The table's unit, in mm.
    """
    try:
        y, x = row.get_number(y_column), row.get_number(x_column)
    except InputError as error:
        raise SpacingError(str(error)) from None
    if y is None and x is None:
        return None
    if y is None or x is None or not all(0 < value * mm_per_unit <= MAX_SPACING_MM for value in (y, x)):
        raise SpacingError(
            f"{row.location}: the spacing must be in millimetres per pixel, in (0, {MAX_SPACING_MM}], "
            f"got {row[x_column]!r} by {row[y_column]!r}."
        )
    return y * mm_per_unit, x * mm_per_unit


def _find_header_row(path: Path, grid: Grid, scans: FileIndex) -> int | None:
    """Return the index of the row that names an image column, or else of the last one above the first image."""
    top = grid[: MAX_TITLE_ROWS + 1]
    for index, line in enumerate(top):
        if "image" in normalize_header(line, ALIASES):
            return index
    lists_image = [len(line) > 1 and any(scans.find_candidates(cell) for cell in line if cell.strip()) for line in top]
    if not any(lists_image):
        return None
    first = lists_image.index(True)
    header = next((index for index in reversed(range(first)) if any(cell.strip() for cell in grid[index])), None)
    if header is None and 2 * sum(lists_image) > sum(any(line) for line in top):
        raise MissingColumnError(
            f"{path}: lists images from row {first + 1}, but has no header row. "
            "Add one that names the columns, such as `image,patient,label`."
        )
    return header


def _find_image_column(path: Path, rows: Sequence[Row], scans: FileIndex) -> str:
    files = {
        column: [tuple(scans.find_candidates(row[column])) if row[column] else () for row in rows]
        for column in rows[0].cells
    }
    counts = {column: len(set(candidates) - {()}) for column, candidates in files.items()}
    if "image" in counts and (counts["image"] or not any(counts.values())):
        return "image"
    best, *tied = (column for column, count in counts.items() if count == max(counts.values()))
    if other := next((column for column in tied if files[column] != files[best]), None):
        raise InputError(f"{path}: both `{best}` and `{other}` could name the images. Call the right one `image`.")
    return best


def _find_mask_column(rows: Sequence[Row], scans: FileIndex, masks: FileIndex) -> list[str]:
    def lists_masks(column: str) -> bool:
        cells = [row[column] for row in rows if row[column]]
        match_count = sum(bool(masks.find_candidates(cell)) and not scans.find_candidates(cell) for cell in cells)
        return 2 * match_count > len(cells)

    columns = list(filter(lists_masks, rows[0].cells))
    # With several such columns, masks are paired by their file names.
    return columns if len(columns) == 1 and "mask" not in rows[0].cells else []


def _find_label_column(path: Path, rows: Sequence[Row]) -> list[str]:
    def is_pathology(words: Collection[str]) -> bool:
        labels = {LABELS[word] for word in words if word in LABELS}
        is_unambiguous = bool(set(words) & set(PATHOLOGIES)) or set(PATHOLOGIES) <= labels
        return is_unambiguous and 2 * sum(word in LABELS for word in words) > len(words)

    cells = {column: [row.get_keyword(column) for row in rows] for column in rows[0].cells}
    columns = [column for column, words in cells.items() if is_pathology([word for word in words if word])]
    if not columns and "n" in (words := set(cells.get("label", ()))) and words & {"y", "p"}:
        raise InputError(
            f"{path}: the label `N` may mean normal or no. Write `normal`, `benign` or `malignant` in that column."
        )
    if "label" in columns or not columns:
        return []
    labels = {column: [LABELS.get(word) for word in cells[column]] for column in columns}
    if other := next((column for column in columns if labels[column] != labels[columns[0]]), None):
        raise InputError(
            f"{path}: both `{columns[0]}` and `{other}` say benign or malignant. Call the right one `label`."
        )
    return columns[:1]
