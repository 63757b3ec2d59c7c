"""`bus-seg detect`: from volume files to a table of 3D boxes and preview images."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bus_seg.abus.grid import AXES
from bus_seg.abus.pipeline import Detections, VolumeDetector
from bus_seg.abus.previews import draw_orthogonal_planes
from bus_seg.abus.volumes import TDSC_FILE, has_mask_name, make_volume_ids, parse_tdsc_number
from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.io.box_tables import to_box_cells, to_tdsc_cells
from bus_seg.io.dicom_volumes import is_series
from bus_seg.io.files import is_dicom, is_itk, list_files, walk_directory
from bus_seg.io.overlays import encode_jpeg
from bus_seg.io.tables import format_table, read_result_rows
from bus_seg.io.volumes import list_volume_files
from bus_seg.storage.outputs import OutputDirectory
from bus_seg.utils.progress import track_progress

TABLES = {
    "detections.csv": ("id", "lesion", "probability", "found", "i0", "j0", "k0", "i1", "j1", "k1"),
    "volumes.csv": ("id", "file", "slices", "found"),
}
TDSC_TABLE = "tdsc.csv"

log = logging.getLogger(__name__)


def detect_files(
    detector: VolumeDetector,
    inputs: Sequence[str | Path],
    out: str | Path,
    spacing: Sequence[float] | None = None,
    axes: str = AXES,
) -> tuple[int, list[str]]:
    """Detect lesions in volumes, and add them to the results in `out`.

    Args:
        detector: From `VolumeDetector.load`.
        inputs: Volumes, or directories of them.
        out: The output directory.
        spacing: The mm per voxel along the files' i, j and k, which override their own.
        axes: The names of i, j and k. See `Grid`.

    Returns:
        The number of volumes written, and an error message for each that failed.
    """
    paths, output, failures = find_volumes(inputs), OutputDirectory(out, "detection", [*TABLES, TDSC_TABLE]), []
    with output.acquire_lock():
        names = output.assign_names(paths, make_volume_ids(paths))
        output.check_replaceable(preview for name in names for preview in _list_existing_previews(output, name))
        output.write({})
    for path, name in track_progress(zip(paths, names, strict=True), "Detecting", len(paths)):
        try:
            detections = detector(path, spacing, axes)
        except InputError as error:
            failures.append(str(error))
            continue
        _save_detections(output, path, name, detections, int((detections.probabilities >= detector.threshold).sum()))
    return len(paths) - len(failures), failures


def _save_detections(output: OutputDirectory, path: Path, name: str, detections: Detections, found_count: int) -> None:
    """Write a volume's rows and previews in one transaction, so that a kill or a second process loses none."""
    voxels, grid = detections.voxels, detections.grid
    files = {
        f"pictures/{name}/lesion{number}.jpg": encode_jpeg(draw_orthogonal_planes(voxels, box, grid.spacing))
        for number, box in enumerate(grid.to_grid(detections.scored_boxes[:found_count]), 1)
    }
    volume = {
        "id": name,
        "file": str(path.absolute()),
        "slices": grid.slice_count,
        "found": found_count,
    }
    with output.acquire_lock():
        tables = {
            "detections.csv": list(_iterate_detection_rows(name, detections, found_count)),
            "volumes.csv": [volume],
        }
        for table, rows in tables.items():
            rows[:0] = [row for row in read_result_rows(output.path / table) if row["id"] != name]
            files[table] = format_table(rows, TABLES[table]).encode()
        if TDSC_FILE.fullmatch(path.name) or TDSC_TABLE in output.manifest.files:
            files[TDSC_TABLE] = format_table(list(map(_to_tdsc_row, tables["detections.csv"])), ["public_id"]).encode()
        output.write(files, outdated=_list_existing_previews(output, name))


def _list_existing_previews(output: OutputDirectory, name: str) -> list[str]:
    previews = (output.path / "pictures" / name).glob("lesion*.jpg")
    return [f"pictures/{name}/{path.name}" for path in previews if re.fullmatch(r"lesion\d+", path.stem)]


def parse_spacing(text: str) -> list[float]:
    """Parse mm per voxel along i, j and k from text such as `0.2x0.07x0.5`."""
    if not re.fullmatch(r"(\d*[.,]?\d+x){3}", normalized := text.lower().replace(" ", "") + "x"):
        raise InputError(f"--spacing must be mm per voxel along i, j and k, such as 0.2x0.07x0.5, got {text!r}.")
    return [float(number) for number in normalized.replace(",", ".").split("x")[:3]]


def find_volumes(inputs: Sequence[str | Path]) -> list[Path]:
    """Return the files in `inputs`, and the volumes under its directories except those named as masks."""
    paths: list[Path] = []
    for input_path in (Path(path).expanduser() for path in inputs):
        volumes = [input_path] if not input_path.is_dir() else list(_iterate_volumes(input_path))
        if not volumes:
            raise InputError(f"{input_path}: contains no volumes. Give NRRD, NIfTI, MHA or DICOM files.")
        used = {file for path in volumes for file in list_volume_files(path)}
        if skipped := [path for path in list_files(input_path) if path not in used] if input_path.is_dir() else []:
            log.info(
                "%s: %d files, such as %s, are skipped as masks or other files.",
                input_path,
                len(skipped),
                skipped[0].name,
            )
        paths += volumes
    return list({path.absolute(): path for path in paths}.values())


def _iterate_volumes(root: Path) -> Iterator[Path]:
    for directory, names in walk_directory(root):
        files = [directory / name for name in names if is_itk(directory / name) or is_dicom(directory / name)]
        for path in [directory] if is_series(directory) else files:
            if not has_mask_name(path, root):
                yield path


def _iterate_detection_rows(name: str, detections: Detections, found_count: int) -> Iterator[dict[str, Any]]:
    header = detections.grid.header
    for number, box in enumerate(detections.scored_boxes, 1):
        corners = np.array([header.to_physical(box.low + box.sides * corner) for corner in np.ndindex(2, 2, 2)])
        points = {"{}_mm": corners.mean(axis=0), "{}0_mm": corners.min(axis=0), "{}1_mm": corners.max(axis=0)}
        lengths = {key.format(axis): v for key, point in points.items() for axis, v in zip("xyz", point, strict=True)}
        sizes = dict(zip("kji", box.sides * header.spacing, strict=True))
        lengths |= {"size_mm": max(sizes.values()), **{f"size_{axis}_mm": sizes[axis] for axis in "ijk"}}
        cells = {"id": name, "lesion": number, "probability": float(box.score), "found": number <= found_count}
        yield cells | to_box_cells(box) | {key: round(float(value), 3) for key, value in lengths.items()}


def _to_tdsc_row(row: dict[str, Any]) -> dict[str, Any]:
    box = Box3D(*(np.array([row[f"{axis}{end}"] for axis in "kji"], float) for end in "01"))
    number = parse_tdsc_number(row["id"])
    return {
        "public_id": row["id"] if number is None else number,
        **to_tdsc_cells(box),
        "probability": row["probability"],
    }
