"""Reading of DICOM tags."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from bus_seg.core.errors import InputError, get_first_line

DELIMITER_GROUP = 0xFFFE  # item and sequence delimiters, which are no data elements (PS3.5, 7.5)
IDENTIFIER_KEYWORDS = ("PatientID", "PatientName", "StudyInstanceUID", "AccessionNumber")


def read_tags(path: Path) -> pydicom.Dataset:
    """Return all tags of the file at `path` but its pixels. The result is cached, and must not be modified."""
    with translate_dicom_errors(path):
        status = path.stat()
        return _read_tags_cached(path, status.st_size, status.st_mtime_ns)


def read_identifiers(path: Path) -> dict[str, str]:
    """Return the values of `IDENTIFIER_KEYWORDS` in the file at `path`. They serve grouping and enter no result."""
    with translate_dicom_errors(path):
        status = path.stat()
        return _read_identifiers_cached(path, status.st_size, status.st_mtime_ns)


def count_frames(header: pydicom.Dataset) -> int:
    """Return the number of frames that a `header` declares."""
    return int(header.get("NumberOfFrames") or 1)


def iter_public_elements(dataset: pydicom.Dataset) -> Iterator[pydicom.DataElement]:
    """Yield the public elements of `dataset` and of its sequences, skipping those that cannot be parsed."""
    for tag in sorted(dataset.keys()):
        if tag.is_private or tag.group == DELIMITER_GROUP:
            continue
        try:
            element = dataset[tag]
        except Exception:  # pydicom parses lazily and raises many types; an unrelated tag must not stop the search
            continue
        yield element
        for item in element.value if element.VR == "SQ" else ():
            yield from iter_public_elements(item)


def find_nested_tag(header: pydicom.Dataset, *keywords: str) -> Any:
    """Return the value of the first of `keywords` that is set, also in the functional groups of an enhanced file."""
    for keyword in keywords:
        nested_values = (element.value for element in iter_public_elements(header) if element.keyword == keyword)
        if value := header.get(keyword) or next(nested_values, None):
            return value
    return None


@contextmanager
def translate_dicom_errors(path: Path) -> Iterator[None]:
    """Raise any error of the block as an `InputError` that names `path`, and suppress pydicom's warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote header values, which can identify a patient
            yield
    except InputError:
        raise
    except Exception as error:  # pydicom and its codecs raise many types
        lacks_codec = "plugins are missing" in str(error)  # pydicom raises a plain RuntimeError for this
        remedy = 'Install the extra "dicom".' if lacks_codec else "Check that it is complete and opens in a viewer."
        raise InputError(f"{path}: is not a readable DICOM image ({get_first_line(error)}). {remedy}") from error


@lru_cache(maxsize=64)
def _read_tags_cached(path: Path, *version: int) -> pydicom.Dataset:
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)  # old exports lack the preamble
    if not header.preamble and "Rows" not in header:
        raise ValueError("it has neither the DICM prefix nor image tags")
    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit, _ = header.original_encoding
        header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit else ExplicitVRLittleEndian
    for tag in [tag for tag in header.keys() if tag.group == DELIMITER_GROUP]:  # noqa: SIM118 (iteration parses values)
        del header[tag]
    return header


@lru_cache(maxsize=2**17)
def _read_identifiers_cached(path: Path, *version: int) -> dict[str, str]:
    return {keyword: str(read_tags(path).get(keyword) or "") for keyword in IDENTIFIER_KEYWORDS}
