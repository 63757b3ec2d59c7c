"""Listing of directories, and file types and stems by name."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from bus_seg.core.errors import InputError
from bus_seg.storage.names import is_system_file, normalize_name

RASTER_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
DICOM_SUFFIXES = {".dcm", ".dicom"}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".wmv", ".mpg", ".mpeg", ".webm"}  # the first four are read
ITK_SUFFIX = re.compile(r"(\.seg)?\.(nrrd|nhdr|nii|nii\.gz|mha|mhd)$", re.IGNORECASE)


def require_directory(path: str | Path) -> Path:
    """Return `path` as an absolute path, or raise `InputError` if it is not a directory."""
    directory = Path(path).expanduser()
    if not directory.is_dir():
        remedy = "Unpack it first." if directory.is_file() else "Check the path."
        raise InputError(f"{directory}: is not a directory. {remedy}")
    return directory.absolute()


def walk_directory(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield `root` and each directory under it with its sorted file names, without hidden and system files."""

    def raise_unlistable(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise InputError(f"{error.filename}: cannot be listed ({error.strerror}). Get read permission, or move it.")

    visited = set()
    for directory, subdirectories, names in os.walk(root, onerror=raise_unlistable, followlinks=True):
        visited.add(os.path.realpath(directory))
        unvisited = (name for name in subdirectories if os.path.realpath(Path(directory, name)) not in visited)
        subdirectories[:] = sorted(name for name in unvisited if not is_system_file(name))
        yield Path(directory), sorted(name for name in names if not is_system_file(name))


def list_files(root: Path) -> list[Path]:
    """Return the files in and under `root`, without hidden and system files."""
    return [directory / name for directory, names in walk_directory(root) for name in names]


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a UTF-8 text file."""
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def is_image(path: Path) -> bool:
    """Return whether `path` is a raster image, a DICOM file, or a NRRD, NIfTI or MetaImage file."""
    return path.suffix.lower() in RASTER_SUFFIXES | DICOM_SUFFIXES or is_itk(path) or is_dicom(path)


def is_itk(path: Path) -> bool:
    """Return whether `path` has the extension of NRRD, NIfTI or MetaImage."""
    return bool(ITK_SUFFIX.search(path.name))


def is_video(path: Path) -> bool:
    """Return whether `path` has the extension of a video container."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_dicom(path: Path) -> bool:
    """Return whether `path` is an existing file with DICOM's extension or magic number."""
    suffix = path.suffix.lower()
    if suffix in RASTER_SUFFIXES or path.name == "DICOMDIR" or not path.is_file():
        return False
    if suffix in DICOM_SUFFIXES or not os.access(path, os.R_OK):  # reading it will name the cause
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def find_child(directory: Path, name: str) -> Path | None:
    """Return the entry of `directory` that is called `name`, ignoring case."""
    matches = [entry for entry in os.listdir(directory) if entry.casefold() == name.casefold()]  # noqa: PTH208 (faster)
    return directory / min(matches) if matches else None


@lru_cache(maxsize=2**17)
def get_stem(path: Path) -> str:
    """Return the file name without its extension, in NFC form. The last number of a DICOM UID is no extension."""
    has_special_suffix = is_itk(path) or re.fullmatch(r"\.\d+", path.suffix)
    return unicodedata.normalize("NFC", ITK_SUFFIX.sub("", path.name) if has_special_suffix else path.stem)


def make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem. Equal stems are prefixed with their directories, then suffixed with their extension."""
    names = [get_stem(path) for path in paths]
    counts = Counter(map(normalize_name, names))
    duplicates = [index for index, name in enumerate(names) if counts[normalize_name(name)] > 1]
    if not duplicates:
        return names
    common_directory = os.path.commonpath([paths[index].absolute().parent for index in duplicates])
    used_names = {name for name, count in counts.items() if count == 1}
    for index in duplicates:
        name = "_".join([*paths[index].absolute().parent.relative_to(common_directory).parts, names[index]])
        while normalize_name(name) in used_names:
            name += "_" + paths[index].suffix.lstrip(".")
        used_names.add(normalize_name(name))
        names[index] = name
    return names


def summarize_reasons(reasons: Mapping[Path, str]) -> str:
    """Return one line with the number of files for each reason in `reasons`, and an example of each."""
    examples = {reason: path for path, reason in sorted(reasons.items(), reverse=True)}
    counts = Counter(reasons.values())
    return "; ".join(f"{reason}: {count}, such as {examples[reason].name}" for reason, count in counts.most_common())
