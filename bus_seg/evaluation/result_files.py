"""Encoding of result files, for 2D images and 3D volumes alike."""

import io
from collections.abc import Mapping, Sequence
from typing import Any
from zipfile import ZipFile, ZipInfo

from bus_seg.io.tables import format_table
from bus_seg.storage.files import format_json
from bus_seg.storage.run_directory import FORMAT_VERSION

Rows = Sequence[Mapping[str, Any]]


def encode_result_files(
    tables: Mapping[str, Rows | tuple[Rows, Sequence[str]]],
    summary: Mapping[str, Any],
    masks: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """Return the content of each result file. summary.json is last, since it marks a complete result.

    Args:
        tables: For each file name, a list of rows, or a tuple of the rows and the columns that an empty table has.
        summary: Content of summary.json, to which the current `format_version` is added.
        masks: PNG files by name, which are stored in masks.zip.
    """
    files = {
        name: (format_table(*table) if isinstance(table, tuple) else format_table(table)).encode()
        for name, table in tables.items()
    }
    if masks is not None:
        with ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in masks.items():
                archive.writestr(ZipInfo(name), content)
        files["masks.zip"] = buffer.getvalue()
    versioned = {"format_version": FORMAT_VERSION} | {key: summary[key] for key in summary if key != "format_version"}
    return files | {"summary.json": format_json(versioned).encode()}
