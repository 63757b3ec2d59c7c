"""Reading of spreadsheet workbooks as grids of text."""

import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from pathlib import Path

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum

from bus_seg.core.errors import InputError

MAX_CELLS = 5_000_000  # of a sheet, from A1 to its last value
MAX_UNCOMPRESSED_BYTES = 500_000_000
XLSX_CELL = re.compile(rb'<(?:\w+:)?c (?:[^<>]* )?r="([A-Z]+)(\d+)"[^<>]*(?<!/)><(?!/)')  # one with content
ODS_ELEMENT = re.compile(rb"<table:(table|table-row|table-cell|covered-table-cell)( [^<>]*|/?)>")
ODS_REPEAT = re.compile(rb'number-(?:rows|columns)-repeated="(\d+)"')


def read_workbook(path: Path) -> list[list[list[str]]]:
    """Return the rows of each worksheet of the .xlsx, .xlsm, .xls or .ods file at `path`."""
    # Calamine allocates every cell up to the last value, so that position is checked first.
    for row_count, column_count in _measure_sheets(path) if zipfile.is_zipfile(path) else ():
        _check_extent(path, row_count, column_count)
    grids = []
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        for metadata in workbook.sheets_metadata:
            if metadata.typ == SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name)
                _check_extent(path, *(index + 1 for index in sheet.end or (0, 0)))
                rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                grids.append([list(map(_format_cell, row)) for row in rows])
    return grids


def _check_extent(path: Path, row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_CELLS:
        raise InputError(
            f"{path}: a sheet has values up to row {row_count:,} and column {column_count:,}, over the limit of "
            f"{MAX_CELLS:,} cells. Clear any stray cell there, or save the table as CSV."
        )


def _measure_sheets(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the last row and column with a value in each sheet of a zipped workbook."""
    with zipfile.ZipFile(path) as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"{path}: unpacks to {size:,} bytes, over the limit of {MAX_UNCOMPRESSED_BYTES:,}.")
        for name in archive.namelist():
            if name == "content.xml":
                yield from _measure_ods_sheets(archive.read(name))
            elif name.startswith("xl/worksheets/") and (cells := XLSX_CELL.findall(archive.read(name))):
                letters = max({column for column, _ in cells}, key=lambda column: (len(column), column))
                column_count = sum((letter - ord("@")) * 26**power for power, letter in enumerate(letters[::-1]))
                yield max(int(row) for _, row in cells), column_count


def _measure_ods_sheets(content: bytes) -> Iterator[tuple[int, int]]:
    row = column = row_count = column_count = 0
    for element, attributes in (match.groups() for match in ODS_ELEMENT.finditer(content)):
        repeat_count = int(repeat[1]) if (repeat := ODS_REPEAT.search(attributes)) else 1
        if element == b"table":
            yield row_count, column_count
            row = row_count = column_count = 0
        elif element == b"table-row":
            row, column = row + repeat_count, 0
        else:
            column += repeat_count
            if b"value-type" in attributes:
                row_count, column_count = row, max(column_count, column)
    yield row_count, column_count


def _format_cell(value: object) -> str:
    if isinstance(value, CellError):  # such as #REF!, which must not pass for an empty cell
        return value.value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(datetime.combine(value, time()) if type(value) is date else value)
