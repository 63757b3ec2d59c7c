"""Reading of a volume from a multi-frame DICOM file or from a directory of slices."""

from pathlib import Path

import numpy as np
import pydicom

from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader
from bus_seg.io.dicom import count_frames, find_nested_tag, read_tags, translate_dicom_errors
from bus_seg.io.dicom_calibration import read_calibration
from bus_seg.io.dicom_frames import iter_stored_frames, read_frames
from bus_seg.io.files import is_dicom, walk_directory

MAX_GAP_VARIATION = 0.1  # as a fraction of the largest gap between slices
POSITION_KEYWORDS = ("ImagePositionPatient", "ImagePositionVolume")  # an Enhanced US Volume may have only the second


def is_series(directory: Path) -> bool:
    """Return whether a `directory` holds the DICOM slices of one volume, as opposed to multi-frame volumes."""
    files = list_dicom_files(directory) if directory.is_dir() else []
    return len(files) > 1 and count_frames(read_tags(files[0])) == 1


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the DICOM files directly in `directory`, sorted by name."""
    return [directory / name for name in next(walk_directory(directory))[1] if is_dicom(directory / name)]


def read_dicom_header(path: Path) -> VolumeHeader:
    """Return the geometry of the multi-frame file or the directory of slices at `path`."""
    files, first, positions = _sort_slices(path)
    with translate_dicom_errors(path):
        row_direction, column_direction = _read_orientation(first)
        normal = np.cross(row_direction, column_direction)
        spacing, gap = read_calibration(first).spacing, find_nested_tag(first, "SpacingBetweenSlices", "SliceThickness")
        if len(positions) > 1:
            gaps = np.diff(positions @ normal)
            if np.ptp(gaps) > MAX_GAP_VARIATION * np.abs(gaps).max() or not gaps.all():
                raise InputError(
                    f"{path}: the gaps between its slices range from {gaps.min():g} to {gaps.max():g} mm, so some are "
                    "missing or repeated. Supply each slice once."
                )
            gap, normal = abs(gaps.mean()), normal * np.sign(gaps[0])
        return VolumeHeader(
            path,
            (len(files) if path.is_dir() else count_frames(first), first.Rows, first.Columns),
            (abs(float(gap)), *spacing) if gap and spacing else None,
            tuple(map(float, find_nested_tag(first, *POSITION_KEYWORDS) or (0, 0, 0))),
            tuple(np.column_stack([row_direction, column_direction, normal]).ravel().tolist()),
        )


def read_dicom_voxels(header: VolumeHeader) -> np.ndarray:
    """Return the voxels of the volume that `header` describes, with one intensity mapping for all slices."""
    files, first, _ = _sort_slices(header.path)
    with translate_dicom_errors(header.path):
        is_signed, photometric = bool(first.get("PixelRepresentation")), first.PhotometricInterpretation
        # `read_frames` would infer the depth and the offset of these from each file's own values.
        keeps_values = photometric.startswith("MONOCHROME") and (first.BitsStored == 16 or is_signed)
        voxels = np.empty(header.shape, np.int16 if keeps_values and is_signed else np.uint16)
        frames = (frame for file in files for frame in (iter_stored_frames if keeps_values else read_frames)(file))
        for plane, frame in zip(voxels, frames, strict=True):
            plane[:] = frame
    if keeps_values and photometric == "MONOCHROME1":
        return np.invert(voxels, out=voxels) if is_signed else np.subtract(voxels.max(), voxels, out=voxels)
    return voxels


def _sort_slices(path: Path) -> tuple[list[Path], pydicom.Dataset, np.ndarray]:
    """Return the files in slice order, the first one's header, and the positions (N x 3) if all are known."""
    headers = {file: read_tags(file) for file in (list_dicom_files(path) if path.is_dir() else [path])}
    with translate_dicom_errors(path):
        if len({(header.get("SeriesInstanceUID"), header.Rows, header.Columns) for header in headers.values()}) > 1:
            raise InputError(f"{path}: holds several DICOM series. Put each in a separate directory.")
        if all("ImagePositionPatient" in header for header in headers.values()):
            order = {
                file: np.cross(*_read_orientation(header)) @ np.array(header.ImagePositionPatient, float)
                for file, header in headers.items()
            }
        else:
            order = {file: int(header.get("InstanceNumber") or 0) for file, header in headers.items()}
            if sorted(order.values()) != list(range(min(order.values()), min(order.values()) + len(order))):
                raise InputError(
                    f"{path}: its slices have no positions, and their InstanceNumbers are not consecutive. "
                    "Supply each slice once."
                )
        files = sorted(headers, key=order.__getitem__)
        frames = headers[files[0]].get("PerFrameFunctionalGroupsSequence") or [headers[file] for file in files]
        positions = [find_nested_tag(frame, *POSITION_KEYWORDS) for frame in frames]
        return files, headers[files[0]], np.array(positions if all(positions) else [], float)


def _read_orientation(header: pydicom.Dataset) -> np.ndarray:
    cosines = find_nested_tag(header, "ImageOrientationPatient", "ImageOrientationVolume") or (1, 0, 0, 0, 1, 0)
    return np.array(cosines, float).reshape(2, 3)
