"""Access to NRRD, NIfTI and MetaImage files through SimpleITK, for both slices and volumes."""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from bus_seg.core.errors import InputError
from bus_seg.io.files import ITK_SUFFIX

# By the first two letters of the extension.
IMAGE_IO = {"nr": "NrrdImageIO", "nh": "NrrdImageIO", "ni": "NiftiImageIO", "mh": "MetaImageIO"}


@contextmanager
def open_itk_reader(path: Path) -> Iterator[sitk.ImageFileReader]:
    """Yield a reader that has read the header at `path`, and raise the block's ITK errors as `InputError`."""
    if not (suffix := ITK_SUFFIX.search(path.name)):
        raise InputError(f"{path}: is not a volume. Pass NRRD, NIfTI, MHA, multi-frame DICOM or a directory of slices.")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(IMAGE_IO[suffix[2][:2].lower()])
    try:
        reader.ReadImageInformation()
        yield reader
    except (RuntimeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: is truncated or damaged, or its data file is missing. Copy it again.") from error


def read_itk_array(reader: sitk.ImageFileReader, path: Path) -> np.ndarray:
    """Return the array of the file at `path`, in k, j, i order. Call it within `open_itk_reader`."""
    if reader.GetImageIO() == IMAGE_IO["ni"]:  # ITK would fill the missing part of a truncated file with zeros
        byte_count = math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            file.seek(int(float(reader.GetMetaData("vox_offset"))) + byte_count - 1)
            if not file.read(1):
                raise EOFError
    return sitk.GetArrayFromImage(reader.Execute())
