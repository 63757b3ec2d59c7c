import io
import struct

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space
from pydicom.uid import JPEG2000Lossless, JPEGBaseline8Bit, RLELossless

from bus_seg import InputError
from bus_seg.io.scans import open_scan, read_single_frame
from tests.support import make_dicom, make_dicom_region, make_speckle

IMAGE = make_speckle(0)
RGB = np.dstack([IMAGE] * 3)


def make_palette_dicom():
    data = make_dicom(255 - IMAGE, "PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        data.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        data.add_new(
            f"{colour}PaletteColorLookupTableData", "OW", (np.arange(255, -1, -1, dtype="<u2") * 257).tobytes()
        )
    return data


def make_rle_dicom():
    data = make_dicom(IMAGE)
    data.compress(RLELossless)
    return data


def make_encapsulated_dicom(kind, syntax, **options):
    data, file = make_dicom(IMAGE), io.BytesIO()
    Image.fromarray(IMAGE).save(file, kind, **options)
    data.PixelData, data.file_meta.TransferSyntaxUID = encapsulate([file.getvalue()]), syntax
    return data


ENCODINGS = {
    "grey": lambda: make_dicom(IMAGE),
    "inverted": lambda: make_dicom(255 - IMAGE, "MONOCHROME1"),
    "12 bits": lambda: make_dicom(IMAGE.astype(np.uint16) << 4, bits=12),
    "12 bits inverted": lambda: make_dicom(4095 - (IMAGE.astype(np.uint16) << 4), "MONOCHROME1", 12),
    "rgb": lambda: make_dicom(RGB, "RGB"),
    "ybr": lambda: make_dicom(convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL"),
    "palette": make_palette_dicom,
    "rle": make_rle_dicom,
    "jpeg": lambda: make_encapsulated_dicom("JPEG", JPEGBaseline8Bit, quality=100),
    "jpeg 2000": lambda: make_encapsulated_dicom("JPEG2000", JPEG2000Lossless, no_jp2=True),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_decodes_to_same_pixels(tmp_path, encoding):
    ENCODINGS[encoding]().save_as(tmp_path / "IM0001", enforce_file_format=True)
    image, spacing = read_single_frame(tmp_path / "IM0001")
    assert np.abs(image.astype(int) - IMAGE).max() <= (encoding == "jpeg")
    assert spacing is None


def write_jpeg_clip(path, frames, photometric, fragments=1, **options):
    data, files = make_dicom(frames, "RGB"), [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "JPEG", quality=100, **options)
    data.PixelData = encapsulate([file.getvalue() for file in files], fragments, has_bot=False)
    data.PhotometricInterpretation, data.file_meta.TransferSyntaxUID = photometric, JPEGBaseline8Bit
    data.save_as(path, enforce_file_format=True)
    return path


COLOURED = np.stack([np.dstack([make_speckle(n), make_speckle(n) // 2, 255 - make_speckle(n)]) for n in range(3)])


@pytest.mark.parametrize("photometric", ["YBR_FULL_422", "RGB"])
@pytest.mark.parametrize("options", [{}, {"keep_rgb": True}, {"fragments": 3}])
def test_colour_jpeg_clip_decodes_to_luminance(tmp_path, photometric, options):
    path = write_jpeg_clip(tmp_path / "loop.dcm", COLOURED, photometric, subsampling=0, **options)
    assert np.abs(list(open_scan(path).frames) - COLOURED @ [0.299, 0.587, 0.114]).max() < 3


@pytest.mark.parametrize("change", [{"Rows": 5}, {"NumberOfFrames": 4}])
def test_jpeg_clip_that_contradicts_header_is_rejected(tmp_path, change):
    data = pydicom.dcmread(path := write_jpeg_clip(tmp_path / "loop.dcm", COLOURED, "YBR_FULL_422"))
    data.update(change)
    data.save_as(path)
    with pytest.raises(InputError, match=r"loop\.dcm: is not a readable DICOM"):
        list(open_scan(path).frames)


def test_declared_bit_depth_is_used(tmp_path):
    make_dicom((IMAGE // 8).astype(np.uint16) << 4, bits=12).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(read_single_frame(tmp_path / "a.dcm")[0], IMAGE // 8)


def test_three_frames_are_not_read_as_rgb(tmp_path):
    frames = np.stack([make_speckle(n, (3, 3)) for n in range(3)])
    make_dicom(frames).save_as(tmp_path / "loop.dcm", enforce_file_format=True)
    assert np.array_equal(list(open_scan(tmp_path / "loop.dcm").frames), frames)
    with pytest.raises(InputError, match="is a clip"):
        read_single_frame(tmp_path / "loop.dcm")


@pytest.mark.parametrize(
    ("regions", "pixel_spacing", "expected"),
    [
        ([make_dicom_region(0.5, 0.9, spatial_format=3), make_dicom_region(0.01, 0.02)], None, (0.2, 0.1)),
        ([make_dicom_region(0.01, 0.02), make_dicom_region(0.02, 0.04)], None, None),
        ([], [0.2, 0.1], (0.2, 0.1)),
        ([], [1, 1], None),
    ],
)
def test_spacing_comes_from_tissue_region(tmp_path, regions, pixel_spacing, expected):
    data = make_dicom(IMAGE)
    data.SequenceOfUltrasoundRegions, data.PixelSpacing = pydicom.Sequence(regions), pixel_spacing
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert read_single_frame(tmp_path / "a.dcm")[1] == expected


def test_truncated_file_is_rejected(tmp_path):
    make_dicom(IMAGE).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:-900])
    with pytest.raises(InputError, match=r"a\.dcm: is not a readable DICOM"):
        read_single_frame(tmp_path / "a.dcm")


@pytest.mark.parametrize("negative", [np.s_[0, 0], np.s_[:8]], ids=["outlier", "padding"])
def test_negative_outliers_in_one_frame_are_clipped(tmp_path, negative):
    frames = np.stack([IMAGE.astype(np.int16) << 4] * 3)
    frames[1][negative] = -2000
    make_dicom(frames, bits=16).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(list(open_scan(tmp_path / "a.dcm").frames), frames.clip(0) >> 4)


@pytest.mark.parametrize("bits", [12, 16])
def test_signed_frames_get_one_offset(tmp_path, bits):
    expected = np.stack([IMAGE, IMAGE | 128])  # the second frame has no negative value
    make_dicom((expected.astype(np.int16) << 4) - 2048, bits=bits).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.array_equal(list(open_scan(tmp_path / "a.dcm").frames), expected)


PIXEL_DATA_TAG = struct.pack("<HH", 0x7FE0, 0x0010)


@pytest.mark.parametrize("encoding", ["grey", "jpeg"])
@pytest.mark.parametrize("delimiter", [0xE000, 0xE0DD], ids=["item", "sequence end"])
def test_stray_delimiter_tag_is_skipped(tmp_path, encoding, delimiter):
    ENCODINGS[encoding]().save_as(path := tmp_path / "a.dcm", enforce_file_format=True)
    stray = struct.pack("<HHI", 0xFFFE, delimiter, 0)
    path.write_bytes(path.read_bytes().replace(PIXEL_DATA_TAG, stray + PIXEL_DATA_TAG, 1))
    assert np.abs(read_single_frame(path)[0].astype(int) - IMAGE).max() <= 1


def test_malformed_spacing_gives_pixels_and_reason(tmp_path):
    data = make_dicom(IMAGE)
    data.PixelSpacing = ["0.25", "0.25"]
    data.save_as(path := tmp_path / "a.dcm", enforce_file_format=True)
    path.write_bytes(path.read_bytes().replace(b"0.25\\0.25", b"0,25\\0,25"))
    scan = open_scan(path)
    assert (scan.calibration.spacing, scan.calibration.problem) == (None, "its calibration tags are malformed")
    assert np.array_equal(next(scan.frames), IMAGE)


@pytest.mark.parametrize("is_implicit", [False, True])
def test_file_without_preamble_is_read(tmp_path, is_implicit):
    data = make_dicom(IMAGE)
    del data.file_meta
    data.save_as(tmp_path / "a.dcm", implicit_vr=is_implicit, little_endian=True)
    assert np.array_equal(read_single_frame(tmp_path / "a.dcm")[0], IMAGE)
    (tmp_path / "b.dcm").write_text("This is not a DICOM file.")
    with pytest.raises(InputError, match="is not a readable DICOM"):
        read_single_frame(tmp_path / "b.dcm")
