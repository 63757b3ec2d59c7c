"""Reading and writing of 3D volumes. Shapes and spacings are in array order: k, j, i."""

import glob
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader
from bus_seg.io.dicom_volumes import is_series, list_dicom_files, read_dicom_header, read_dicom_voxels
from bus_seg.io.files import ITK_SUFFIX, is_dicom
from bus_seg.io.itk import open_itk_reader, read_itk_array
from bus_seg.storage.files import write_atomically


def get_volume_name(path: Path) -> str:
    """Return the name of a volume's file without its extension, or the name of its directory of DICOM slices."""
    return unicodedata.normalize("NFC", re.sub(r"(?i)\.(dcm|dicom)$", "", ITK_SUFFIX.sub("", path.absolute().name)))


def list_volume_files(path: Path) -> list[Path]:
    """Return all files of the volume at `path`, including DICOM slices and the data beside a detached header."""
    if path.is_dir():
        return list_dicom_files(path)
    if path.suffix.lower() in (".nhdr", ".mhd"):
        return sorted(path.parent.glob(f"{glob.escape(path.stem)}.*")) or [path]
    return [path]


def read_header(path: Path) -> VolumeHeader:
    """Return the geometry of the NRRD, NIfTI, MetaImage or DICOM volume at `path`, without reading its voxels."""
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path, or restore the file.")
    if is_dicom(path) or is_series(path):
        return read_dicom_header(path)
    with open_itk_reader(path) as reader:
        size, channel_count = reader.GetSize(), reader.GetNumberOfComponents()
        if len(size) != 3 or channel_count != 1:
            raise InputError(f"{path}: must be a 3D volume of 1 channel, got size {size} and {channel_count} channels.")
        # ITK reports 1 mm where a file has no spacing, and converters write it as a placeholder.
        spacing = None if reader.GetSpacing() == (1, 1, 1) else reader.GetSpacing()[::-1]
        return VolumeHeader(path, size[::-1], spacing, reader.GetOrigin(), reader.GetDirection())


def read_voxels(header: VolumeHeader) -> np.ndarray:
    """Return the voxels of the volume that `header` describes, in the shape `header.shape`."""
    if is_dicom(header.path) or header.path.is_dir():
        return read_dicom_voxels(header)
    with open_itk_reader(header.path) as reader:
        return read_itk_array(reader, header.path)


def write_volume(path: Path, voxels: np.ndarray, spacing: Sequence[float], compress: bool = False) -> None:
    """Write `voxels` with their `spacing` in mm atomically, in the format of the extension of `path`."""
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing[::-1])
    with write_atomically(path, durable=False) as temporary_path:
        sitk.WriteImage(image, temporary_path, compress)
