"""A table of results and its output formats: CSV, Markdown, LaTeX and the terminal."""

import math
import re
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from bus_seg.io.tables import format_table

MISSING = "\N{EN DASH}"
MAX_LATEX_ROWS = 20  # fits a page even with a heading above each row
MAX_PRINTED_ROWS = 60
MAX_UNWRAPPED_LENGTH = 48
MARKDOWN_ESCAPES = str.maketrans({character: "\\" + character for character in "\\`*_<>[]|&$~"})
LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # else arguments of the preceding line break
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "→": r"$\rightarrow$",
        MISSING: "--",
    }
)

type Row = dict[str, Any]


@dataclass(frozen=True)
class MeanSd:
    """A mean with its standard deviation over seeds. Each gets a column in CSV."""

    mean: float
    sd: float


@dataclass(frozen=True)
class Interval:
    """A lower and an upper limit. Each gets a column in CSV."""

    low: float
    high: float


class PValue(float):
    """A p-value, which is displayed as an upper bound where it would round to zero."""


@dataclass
class Table:
    """A table of the report.

    Args:
        name: Stem of the files in `tables/`, and the HTML id.
        title: Heading on the page.
        note: Caption on the page.
        rows: Cells by column. A cell is text, a number, a `MeanSd`, an `Interval` or None.
        heading_columns: Columns that HTML and LaTeX show as one heading above consecutive rows with equal values.
        digits: Decimal places by column, where they are not 3.
        is_collapsed: Whether the page hides the table until it is clicked.
        csv_only_columns: Columns that the other formats omit.
    """

    name: str
    title: str
    note: str
    rows: list[Row]
    heading_columns: tuple[str, ...] = ()
    digits: dict[str, int] = field(default_factory=dict)
    is_collapsed: bool = False
    csv_only_columns: tuple[str, ...] = ()

    @cached_property
    def columns(self) -> list[str]:
        """The displayed columns, in order of first appearance."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return [name for name in names if name not in self.csv_only_columns]

    @cached_property
    def body_columns(self) -> list[str]:
        """The displayed columns that are not part of a heading."""
        return [column for column in self.columns if column not in self.heading_columns]

    @cached_property
    def text_columns(self) -> set[str]:
        """The columns that contain text, and are therefore left-aligned."""
        return {column for row in self.rows for column, cell in row.items() if isinstance(cell, str)}

    @cached_property
    def css_classes(self) -> dict[str, str]:
        """The CSS class of each text column. Only a column with long cells wraps, so that names stay whole."""
        lengths = {column: max(len(str(row.get(column))) for row in self.rows) for column in self.text_columns}
        return {column: "text long" if length > MAX_UNWRAPPED_LENGTH else "text" for column, length in lengths.items()}

    @cached_property
    def formatted_rows(self) -> list[dict[str, str]]:
        """The rows with every displayed cell as text."""
        digits = {column: self.digits.get(column, 3) for column in self.columns}
        return [{column: format_cell(row.get(column), count) for column, count in digits.items()} for row in self.rows]

    def get_heading(self, row: Row) -> list[tuple[str, str]]:
        """Return the name and the value of each heading column of `row`."""
        return [(column, row[column]) for column in self.heading_columns]

    def encode_files(self) -> dict[str, bytes]:
        """Return the CSV, Markdown and LaTeX files by their paths in the report."""
        csv = format_table([_expand_cells(row) for row in self.rows])
        texts = {"csv": csv, "md": self.to_markdown(), "tex": self.to_latex()}
        return {f"tables/{self.name}.{suffix}": text.encode() for suffix, text in texts.items()}

    def to_markdown(self) -> str:
        """Return a GitHub-flavoured Markdown table."""
        lines = [[cell.translate(MARKDOWN_ESCAPES) for cell in line] for line in self._format_lines()]
        lines.insert(1, ["---" if column in self.text_columns else "--:" for column in self.columns])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_latex(self) -> str:
        """Return `tabular` environments of at most one page each. They need the packages booktabs and graphicx."""
        columns = self.body_columns
        alignment = "".join("l" if column in self.text_columns else "r" for column in columns)
        header = " & ".join(map(_format_latex_header, columns))
        lines = []
        for rows in batched(self.formatted_rows, MAX_LATEX_ROWS, strict=False):
            lines.append(r"\par\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
            lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header + r" \\"]
            for heading, block in groupby(rows, self.get_heading):
                lines.append(r"\midrule")
                if heading:
                    text = _escape_latex("; ".join(f"{column} {value}" for column, value in heading))
                    lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\itshape {text}}} \\")
                lines += [" & ".join(_escape_latex(row[column]) for column in columns) + r" \\" for row in block]
            lines += [r"\bottomrule", r"\end{tabular}}\par\medskip"]
        return "\n".join([*lines, ""])

    def print(self) -> None:
        """Print the first `MAX_PRINTED_ROWS` rows to standard output."""
        header, *body = self._format_lines()
        omitted_count = len(body) - MAX_PRINTED_ROWS
        caption = f"{omitted_count} more rows are in index.html." if omitted_count > 0 else None
        table = RichTable(title=self.title, caption=caption, box=box.SIMPLE_HEAD)
        for column in header:
            table.add_column(Text(column), justify="left" if column in self.text_columns else "right", overflow="fold")
        for line in body[:MAX_PRINTED_ROWS]:
            table.add_row(*map(Text, line))
        console = Console()
        (console if console.is_terminal else Console(width=240)).print(table)

    def _format_lines(self) -> list[list[str]]:
        lines = [self.columns, *(row.values() for row in self.formatted_rows)]
        return [[" ".join(cell.split()) for cell in line] for line in lines]


def format_cell(value: Any, digits: int = 3) -> str:
    """Return a cell as text, with `digits` decimal places for a float."""
    if isinstance(value, MeanSd):
        mean = format_cell(value.mean, digits)
        return mean if math.isnan(value.sd) else f"{mean} ± {format_cell(value.sd, digits)}"
    if isinstance(value, Interval):
        return MISSING if math.isnan(value.low) else f"{value.low:z.{digits}f} to {value.high:z.{digits}f}"
    if isinstance(value, PValue) and value < 10**-digits:
        return f"<{10**-digits:.{digits}f}"
    if value is None or value != value:
        return MISSING
    return f"{value:z.{digits}f}" if isinstance(value, float) else str(value)


def to_file_stem(text: str) -> str:
    """Replace each character of `text` that is unsafe in a file name by an underscore."""
    return re.sub(r"\W", "_", text)


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def _format_latex_header(column: str) -> str:
    """Wrap the name onto two lines, since it is usually wider than the numbers under it."""
    lines = textwrap.wrap(column, max(10, len(column) * 2 // 3), break_long_words=False)
    return r"\shortstack{" + r"\\".join(map(_escape_latex, lines)) + "}"


def _expand_cells(row: Row) -> Row:
    expanded: Row = {}
    for column, value in row.items():
        if isinstance(value, MeanSd):
            expanded |= {column: value.mean, f"{column} SD": value.sd}
        elif isinstance(value, Interval):
            expanded |= {f"{column} low": value.low, f"{column} high": value.high}
        else:
            expanded[column] = value
    return expanded
