"""Finds the tables and lists that describe a directory's images, and joins their rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bus_seg.core.case import NORMAL, PATHOLOGIES, Case, Identifier
from bus_seg.core.errors import InputError
from bus_seg.datasets.case_table import CASE_TABLE, apply_case_row
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.identity import find_patient_columns, read_row_identifiers
from bus_seg.datasets.manifest import apply_manifest_row, read_manifest
from bus_seg.datasets.subsets import parse_subset_names
from bus_seg.io.files import get_stem
from bus_seg.io.tables import (
    MAX_TITLE_ROWS,
    TABLE_SUFFIXES,
    MissingColumnError,
    Row,
    normalize_header,
    read_grids,
    read_list,
    read_table,
)
from bus_seg.storage.names import normalize_name

DIRECTORY_LABELS = {*PATHOLOGIES, NORMAL}
SPLIT_TABLE_COLUMNS = {"image", "split", "group", "dataset", "leaked"}
PREDICTION_COLUMNS = {"id", "frame", "confidence"}  # of the result tables of `predict`


@dataclass
class Tables:
    """The joined content of a directory's tables.

    Attributes:
        used: The tables that list images.
        rows: The joined row of each image.
        masks: The mask files of each image, if a table has a mask column.
        identifiers: Further identifiers of each image, from the tables beside a manifest.
        case_rows: The row of each image in a `CASE_TABLE`.
        unmatched_case_rows: Rows of a `CASE_TABLE` whose image was not found.
        unmatched_patient_tables: Tables that have a patient column but list no image.
        problems: Error messages.
        complete_table: A table that gives more than the split, so that each annotated image needs a row.
    """

    used: list[Path] = field(default_factory=list)
    rows: dict[Path, Row] = field(default_factory=dict)
    masks: dict[Path, list[Path]] = field(default_factory=dict)
    identifiers: dict[Path, list[Identifier]] = field(default_factory=lambda: defaultdict(list))
    case_rows: dict[Path, Row] = field(default_factory=dict)
    unmatched_case_rows: list[Row] = field(default_factory=list)
    unmatched_patient_tables: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    complete_table: Path | None = None

    @classmethod
    def from_files(cls, files: Sequence[Path], scans: FileIndex, masks: FileIndex) -> Tables:
        """Read the tables among `files`. Beside one called manifest, the others give only subsets and identifiers.

        Args:
            files: Any files; those that are not tables are skipped.
            scans: The images that a table may list.
            masks: The annotation files that a table may list.
        """
        tables, manifests = cls(), [path for path in files if normalize_name(path.stem) == "manifest"]
        for path in sorted(files, key=lambda path: path not in manifests):
            table_scans, table_masks = scans.anchor_at_table(path), masks.anchor_at_table(path)
            if path.name == CASE_TABLE:
                tables._add_case_table(path, table_scans)
            elif rows := _read_image_rows(path, table_scans, table_masks, is_manifest=path in manifests):
                is_secondary = bool(manifests) and path not in manifests
                tables._add_table(path, rows, table_scans, table_masks, is_secondary)
            elif path.suffix.lower() in TABLE_SUFFIXES and _has_patient_column(path):
                tables.unmatched_patient_tables.append(path)
        return tables

    def describe_case(self, case: Case, root: Path) -> Case:
        """Return `case` with the label of its innermost labelled directory below `root`, and the values of its rows."""
        names = map(normalize_name, reversed(case.image.parts[len(root.parts) :]))
        case = replace(case, label=next((name for name in names if name in DIRECTORY_LABELS), None))
        if case.image in self.case_rows:
            case = apply_case_row(case, self.case_rows[case.image])
        if case.image in self.rows:
            case = apply_manifest_row(case, self.rows[case.image])
        return replace(case, identifiers=(*case.identifiers, *self.identifiers.get(case.image, ())))

    def check_coverage(self, cases: Sequence[Case]) -> list[str]:
        """Return an error message for each way in which annotated `cases` may have lost their rows or patients."""
        unlisted = [case for case in cases if case.is_annotated and case.image not in self.rows]
        problems = [
            f"{case.image}: has no row in {self.complete_table.name}. Add one, or move the image out of the directory."
            for case in unlisted
            if self.complete_table
        ]
        renamed = [case for case in unlisted if case.image not in self.case_rows and not case.patient]
        if renamed and (rows := [row for row in self.unmatched_case_rows if row["patient"]]):
            problems.append(
                f"{rows[0].location}: lists {rows[0]['id']!r}, which is missing, and {renamed[0].image.name} has no "
                "row, so its patient is unknown. If files were renamed, change their `id` in that table too."
            )
        if self.unmatched_patient_tables and not any(case.patient for case in cases):
            problems.append(
                f"{self.unmatched_patient_tables[0]}: names patients, but has no column that names the images, and "
                "training without them would leak. Add a column `image`, or move the table out of the directory."
            )
        return problems

    def _add_case_table(self, path: Path, scans: FileIndex) -> None:
        self.used.append(path)
        for row in read_table(path, ["id", "image"]):
            exact = path.parent / row["image"]
            candidates = [exact] if exact in scans.files else scans.find_candidates(row.get_required("id"))
            if len(candidates) == 1:
                self.case_rows[candidates[0]] = row
            elif row["image"]:
                self.unmatched_case_rows.append(row)

    def _add_table(self, path: Path, rows: list[Row], scans: FileIndex, masks: FileIndex, is_secondary: bool) -> None:
        subset, columns = parse_subset_names([path.stem]), set(rows[0].cells)
        if columns >= PREDICTION_COLUMNS:
            return
        if is_secondary and not (subset or "split" in columns or find_patient_columns(columns)):
            return
        self.used.append(path)
        is_descriptive = not is_secondary and not columns <= SPLIT_TABLE_COLUMNS
        self.complete_table = self.complete_table or (path if is_descriptive else None)
        for row in rows:
            image = scans.find_file(row.get_required("image"))
            if "mask" in columns and is_descriptive:
                names = [row["mask"]] if masks.find_file(row["mask"]).is_file() else row["mask"].split("&")
                paths = [masks.find_file(name) for name in names if normalize_name(name) not in ("", "none")]
                self.masks.setdefault(image, []).extend(paths)
            elif image not in scans.files and image not in self.masks:
                if is_descriptive:
                    self.problems.append(
                        f"{row.location}: there is no image {row['image']!r}. Correct or remove the row."
                    )
                continue
            if is_secondary:
                self.identifiers[image] += read_row_identifiers(row)
            kept = columns - {"image", "mask"} if is_descriptive else {"split"}
            cells = {name: cell for name, cell in row.cells.items() if name in kept}
            self._join_row(image, row, ({"split": subset} if subset else {}) | cells)

    def _join_row(self, image: Path, row: Row, cells: dict[str, str]) -> None:
        if not cells and image not in self.masks:
            return
        earlier = self.rows.get(image, Row({}, row.location))
        if column := next((name for name, cell in cells.items() if earlier.cells.get(name, cell) != cell), None):
            self.problems.append(
                f"{row.location}: lists {row['image']} again, with other values (`{column}`) than "
                f"{earlier.location}. Make them agree."
            )
        self.rows[image] = replace(earlier, cells=earlier.cells | cells)


def find_linked_images(files: Sequence[Path], scans: Sequence[Path]) -> dict[Path, Path]:
    """Return the source images of PNG masks that `predict` wrote, since that format copies no image.

    Args:
        files: Files of a directory, among which each `CASE_TABLE` is read.
        scans: The directory's own images, which take precedence.

    Returns:
        For each source, a path beside its mask under which it is paired, and its real path.
    """
    tables = [path for path in files if path.name == CASE_TABLE]
    present = {name for scan in scans for name in (str(scan), get_stem(scan))} if tables else set()
    return {
        table.with_name(f"{Path(row['id']).name}.png"): source
        for table in tables
        for row in read_table(table, ["id", "image"])
        if (source := Path(row["image"])).is_absolute() and not present & {row["id"], row["image"]} and source.is_file()
    }


def _read_image_rows(path: Path, scans: FileIndex, masks: FileIndex, is_manifest: bool) -> list[Row] | None:
    """Return the rows of `path`, or None if it is not a table or list of images."""
    is_text = path.suffix.lower() == ".txt"
    if not is_text and path.suffix.lower() not in TABLE_SUFFIXES:
        if is_manifest:
            raise InputError(f"{path}: is in a format that cannot be read. Save it as CSV or .xlsx.")
        return None
    is_subset_list = parse_subset_names([path.stem]) is not None
    try:
        rows = None if is_text and is_subset_list else read_manifest(path, scans, masks)
        if rows is None and is_subset_list:  # such as train.txt, with an image on each line
            rows = [Row({"image": name}, str(path)) for name in read_list(path)]
    except InputError as error:
        if is_text and not is_manifest and not isinstance(error, MissingColumnError):  # such as a README
            return None
        raise
    if rows is None and is_manifest:
        raise InputError(f"{path}: has no header row over a column that names the images. Call one `image`.")
    return rows if is_manifest or any(scans.find_candidates(row["image"]) for row in rows or ()) else None


def _has_patient_column(path: Path) -> bool:
    return any(
        find_patient_columns(normalize_header(line, {})) for grid in read_grids(path) for line in grid[:MAX_TITLE_ROWS]
    )
