"""Reading of users' tables, and reading and writing of result tables that are safe to open in a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.io.workbooks import read_workbook
from bus_seg.storage.files import write_text

if TYPE_CHECKING:
    import pandas as pd

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
TABLE_SUFFIXES = {".csv", ".tsv", *WORKBOOK_SUFFIXES}
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30
MAX_TABLE_BYTES = 200_000_000
MISSING_VALUES = {"", "not available", "n/a", "#n/a", "na", "nan", "null", "-", "```"}
FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[+-]?\d+)?")  # as read back from a result table
ESCAPED_FORMULA = re.compile(r"^'(?='*[=+\-@\t\r])")

type Aliases = Mapping[str, Sequence[str]]  # the alternative names of each column


class MissingColumnError(InputError):
    """A table has no header row with the required columns."""


@dataclass(frozen=True)
class Row:
    """One row of a user's table.

    Args:
        cells: The text of each cell, by normalised column name. A missing value is the empty string.
        location: The file and row number, for error messages.
    """

    cells: dict[str, str]
    location: str

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def get_keyword(self, column: str) -> str:
        """Return the cell of `column` as a keyword such as a label: NFKC, lower case and without a full stop."""
        return unicodedata.normalize("NFKC", self[column]).lower().rstrip(".")

    def get_required(self, column: str) -> str:
        """Return the cell of `column`, or raise `InputError` if it is empty."""
        if not self[column]:
            raise InputError(f"{self.location}: `{column}` is empty. Fill it in.")
        return self[column]

    def get_number(self, column: str) -> float | None:
        """Return the number in `column`, or None if it is empty. A comma is a decimal separator."""
        try:
            # The values read here are never large enough for thousands separators.
            return float(unicodedata.normalize("NFKC", self[column]).replace(",", ".")) if self[column] else None
        except ValueError:
            raise InputError(f"{self.location}: `{column}` is {self[column]!r}. Enter a plain number.") from None


def read_table(path: Path, required: Sequence[str], aliases: Aliases | None = None) -> list[Row]:
    """Return the rows below the first line at `path` that names the `required` columns, directly or by `aliases`."""
    for grid in read_grids(path):
        for index, line in enumerate(grid[:MAX_TITLE_ROWS]):
            header = normalize_header(line, aliases or {})
            if set(required) <= set(header):
                return parse_rows(path, header, grid, index)
    raise MissingColumnError(f"{path}: has no header row with the columns {list(required)}. Add or rename them.")


def read_list(path: Path) -> list[str]:
    """Return the non-empty cells of the headerless list at `path`."""
    return [cell.strip() for line in read_grids(path)[0] for cell in line if cell.strip()]


def read_grids(path: Path) -> list[list[list[str]]]:
    """Return the table at `path` as rows of text: one grid for each sheet, or for each of `DELIMITERS`."""
    try:
        if (size := path.stat().st_size) > MAX_TABLE_BYTES:
            raise InputError(f"{path}: has {size:,} bytes, over the limit of {MAX_TABLE_BYTES:,}. Split the table.")
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return read_workbook(path)
        text = path.read_text(encoding="utf-8-sig")
        return [list(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in DELIMITERS]
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f'{path}: is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from None
    except Exception as error:  # a damaged workbook raises whatever its zip or XML layer does
        raise InputError(f"{path}: is not a readable table ({get_first_line(error)}). Save it as CSV.") from error


def normalize_column_name(text: str) -> str:
    """Return a column heading in snake case."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_").replace("bi_rads", "birads")


def normalize_header(line: Sequence[str], aliases: Aliases) -> list[str]:
    """Return the normalised column names of a header `line`. The first alias of a missing column takes its name."""
    names = [normalize_column_name(cell) for cell in line]
    for name, alternatives in aliases.items():
        match = next((alternative for alternative in (name, *alternatives) if alternative in names), name)
        names = [name if column == match else column for column in names]
    return names


def parse_rows(path: Path, header: list[str], grid: list[list[str]], start: int) -> list[Row]:
    """Return the data rows of a table, without empty rows and repetitions of the header.

    Args:
        path: The file, for error messages.
        header: The normalised column names.
        grid: All rows of the table.
        start: Index of the header row in `grid`.
    """
    if duplicates := sorted(name for name, count in Counter(header).items() if name and count > 1):
        raise InputError(f"{path}: has the columns {duplicates} twice. Rename one of each.")
    rows = []
    for number, line in enumerate(grid[start + 1 :], start + 2):
        location = f"{path}, row {number}"
        cells = [ESCAPED_FORMULA.sub("", cell.rstrip("\0").strip()) for cell in line]
        if any(cells[len(header) :]):
            raise InputError(f"{location}: has more cells than the header. Quote values that contain the delimiter.")
        cells = ["" if cell.casefold() in MISSING_VALUES else cell for cell in cells] + [""] * len(header)
        if any(cells) and line != grid[start]:
            rows.append(Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, location))
    return rows


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Write the result of `format_table` atomically to `path`."""
    write_text(path, format_table(rows, columns))


def format_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """Return `rows` as CSV, with `columns` first. Missing values are empty, and formulas are escaped."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_cell, names))
    writer.writerows([escape_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def escape_cell(value: Any) -> Any:
    """Return `value` for a CSV cell: NaN as None, and text that a spreadsheet would evaluate prefixed with a quote."""
    if isinstance(value, str):
        return value if NEGATIVE_NUMBER.fullmatch(value) else FORMULA.sub("'", value)
    return None if value != value else value


def read_result_table(path: Path, numeric: Collection[str]) -> pd.DataFrame:
    """Read a table that `write_table` wrote to `path`. The `numeric` columns are floats, and all others text."""
    import pandas as pd

    types: dict[str, type] = defaultdict(lambda: object, dict.fromkeys(numeric, float))
    try:
        table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=dict.fromkeys(numeric, ("",)))
    except ValueError as error:
        raise InputError(f"{path}: is damaged ({get_first_line(error)}). Copy the directory again.") from error
    if "'" in path.read_text(encoding="utf-8"):
        table = table.replace(ESCAPED_FORMULA, "", regex=True)
    return table


def read_result_rows(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a table that `write_table` wrote to `path`, as text. A missing file has no rows."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [{name: ESCAPED_FORMULA.sub("", cell) for name, cell in row.items() if name} for row in rows]
