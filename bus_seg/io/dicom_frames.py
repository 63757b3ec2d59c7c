"""Decoding of DICOM pixel data."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, iter_pixels
from pydicom.uid import JPEGBaseline8Bit, MPEGTransferSyntaxes

from bus_seg.core.errors import InputError
from bus_seg.io.dicom import count_frames, read_tags, translate_dicom_errors
from bus_seg.io.dicom_calibration import read_calibration
from bus_seg.io.images import (
    MAX_OUTLIER_PIXELS,
    check_frame_count,
    check_size,
    infer_bit_depth,
    to_8_bits,
    to_grayscale,
)
from bus_seg.io.scan_types import Scan

PIXEL_HEADER_BYTES = 12  # the tag, VR and length before the pixel data (PS3.5, 7.1.2)
MAX_OUTLIER_FRACTION = 0.001


def open_dicom(path: Path) -> Scan:
    """Open the single-frame or multi-frame DICOM image at `path`."""
    header = read_tags(path)
    with translate_dicom_errors(path):
        if "Rows" not in header or "SegmentSequence" in header:
            raise InputError(f"{path}: is a DICOM {header.get('Modality', 'file')} object, not a scan. Pass an image.")
        check_size(header.Columns, header.Rows, path)
        check_frame_count(count_frames(header), path)
        return Scan(read_frames(path), count_frames(header) > 1, read_calibration(header))


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield the frames of the file at `path` as H x W uint8. One intensity mapping applies to all of them."""
    header = read_tags(path)
    with translate_dicom_errors(path):
        photometric, bits = header.PhotometricInterpretation, header.BitsStored
        offset = _find_signed_offset(iter_stored_frames(path), bits) if header.get("PixelRepresentation") else None

        def iter_unsigned_frames() -> Iterator[np.ndarray]:
            for frame in iter_stored_frames(path):
                yield frame if offset is None else np.maximum(frame.astype(np.int32) + offset, 0)

        if photometric == "PALETTE COLOR":
            palette = apply_color_lut(np.arange(2**bits, dtype=np.uint16)[None], header)
            bits = infer_bit_depth(palette.astype(np.uint16))
        elif bits >= 16:  # scanners often declare 16 bits for fewer
            bits = max(map(infer_bit_depth, iter_unsigned_frames()))
        # A JPEG decoder would take untransformed RGB for YCbCr, so pydicom decodes that.
        is_plain_jpeg = header.file_meta.TransferSyntaxUID == JPEGBaseline8Bit and photometric != "RGB"
        frames = _iter_jpeg_frames(path, header) if is_plain_jpeg else iter_unsigned_frames()
    for _ in range(count_frames(header)):
        with translate_dicom_errors(path):
            frame = apply_color_lut(next(frames), header) if photometric == "PALETTE COLOR" else next(frames)
            frame = to_grayscale(to_8_bits(frame, path, max(bits, 8)))
        yield 255 - frame if photometric == "MONOCHROME1" else frame


def iter_stored_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield the stored values of each frame at `path`, with YBR as RGB. Call it within `translate_dicom_errors`."""
    header = read_tags(path)
    syntax = header.file_meta.TransferSyntaxUID
    if syntax in MPEGTransferSyntaxes:
        raise InputError(f"{path}: holds video ({syntax.name}). Export the clip as MP4 or AVI, or as JPEG DICOM.")
    if header.preamble and not syntax.is_deflated:
        yield from iter_pixels(path)
    else:  # pydicom cannot read these one frame at a time
        dataset = pydicom.dcmread(path, force=True)
        dataset.file_meta = header.file_meta
        yield from iter_pixels(dataset)


def _find_signed_offset(frames: Iterable[np.ndarray], bits: int) -> int:
    """Return the offset that makes the tissue in signed frames non-negative. Outliers and padding are clipped."""
    minimum = 0
    for frame in frames:
        negative = frame[frame < 0]
        is_tissue = negative.size > max(MAX_OUTLIER_PIXELS, MAX_OUTLIER_FRACTION * frame.size)
        # Padding is one value, far below the others or alone below zero.
        if is_tissue and (above_padding := negative[negative > negative.min()]).size:
            minimum = min(minimum, int(above_padding.min()))
    if not minimum:
        return 0
    return 2 ** (bits - 1) if bits < 16 else 2 ** (-minimum - 1).bit_length()


def _iter_jpeg_frames(path: Path, header: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Decode only the luminance, which is several times faster than pydicom's conversion through RGB."""
    with path.open("rb") as file:
        pydicom.dcmread(file, stop_before_pixels=True, force=True)
        file.seek(PIXEL_HEADER_BYTES, io.SEEK_CUR)
        for encoded in generate_frames(file, number_of_frames=count_frames(header)):
            image = Image.open(io.BytesIO(encoded), formats=["JPEG"])
            if image.size != (header.Columns, header.Rows):
                raise ValueError(f"a frame is {image.width} x {image.height}, unlike its header")
            image.draft("L", None)
            yield np.asarray(image.convert("L"))
    raise ValueError("it holds fewer frames than its header declares")  # the caller requests no more than those
