"""The entry point for reading a 2D scan in any supported format."""

from pathlib import Path

import numpy as np

from bus_seg.core.case import Spacing
from bus_seg.core.errors import InputError
from bus_seg.io.files import is_dicom, is_itk, is_video
from bus_seg.io.images import open_image, pil_to_grayscale, to_grayscale
from bus_seg.io.scan_types import PixelCalibration, Scan
from bus_seg.io.video import open_video


def open_scan(path: Path) -> Scan:
    """Open the raster image, DICOM file, video, or single-slice NRRD, NIfTI or MetaImage file at `path`."""
    if is_itk(path):
        from bus_seg.io.planes import read_plane  # SimpleITK is slow to import

        plane = read_plane(path)
        return Scan(iter([to_grayscale(plane.pixels, path)]), calibration=PixelCalibration(plane.spacing))
    if is_video(path):
        return Scan(open_video(path), is_clip=True)
    if is_dicom(path):
        from bus_seg.io.dicom_frames import open_dicom  # pydicom is slow to import

        return open_dicom(path)
    return Scan(iter([pil_to_grayscale(open_image(path), path)]))


def read_single_frame(path: Path) -> tuple[np.ndarray, Spacing | None]:
    """Return the H x W uint8 image at `path`, and its spacing in mm if the file has one. A clip is an error."""
    scan = open_scan(path)
    if scan.is_clip:
        raise InputError(f"{path}: is a clip, where a single-frame image is required. Save one of its frames.")
    return next(scan.frames), scan.calibration.spacing
