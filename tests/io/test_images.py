import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from bus_seg import InputError
from bus_seg.io.files import make_unique_names
from bus_seg.io.images import to_grayscale
from bus_seg.io.masks import extract_class_values, extract_foreground, open_mask
from bus_seg.io.scans import read_single_frame
from tests.support import make_box_mask, make_speckle, save_image

IMAGE = make_speckle(0)
WIDE = IMAGE.astype(np.uint16)
RING = cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 18, 1, 9) | make_box_mask(2, 2, 10, 10, value=1)


def make_palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    assert np.array_equal(read_single_frame(save_image(tmp_path / "Ä (1), b.PNG", IMAGE, mode))[0], IMAGE)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    "pixels", [WIDE, WIDE * 257, WIDE << 8, WIDE << 4, np.rint(WIDE * (4095 / 255)).astype(np.uint16)]
)
def test_16_bit_file_decodes_to_8_bit_image(tmp_path, suffix, pixels):
    assert np.array_equal(read_single_frame(save_image(tmp_path / f"a{suffix}", pixels))[0], IMAGE)


@pytest.mark.parametrize(
    "array", [IMAGE / 255, IMAGE.astype(float), IMAGE[..., None], np.dstack([IMAGE] * 3), WIDE * 257]
)
def test_arrays_give_the_same_pixels(array):
    assert np.array_equal(to_grayscale(array), IMAGE)


@pytest.mark.parametrize("array", [np.zeros((3, 60, 80)), np.full((9, 9), np.nan), IMAGE - 128.0, np.zeros((0, 4))])
def test_ambiguous_array_is_rejected(array):
    with pytest.raises(InputError):
        to_grayscale(array)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / "a.jpg", np.rot90(make_box_mask()).copy(), exif=exif, quality=95)
    assert np.array_equal(read_single_frame(path)[0] > 127, make_box_mask() > 0)


def test_truncated_file_is_rejected(tmp_path):
    path = save_image(tmp_path / "cut.png", IMAGE)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.png: is not a readable image"):
        read_single_frame(path)


@pytest.mark.parametrize("side", [8000, 60000])
def test_image_over_size_limit_is_rejected(tmp_path, side):
    path = save_image(tmp_path / "huge.png", IMAGE)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="limit of"):
        read_single_frame(path)


MASKS = {
    "01.png": RING,
    "255.png": RING * 255,
    "bool.png": RING > 0,
    "16.png": RING.astype(np.uint16) * 65535,
    "float.tif": RING.astype(np.float32),
    "red.png": RING[..., None] * np.array([255, 0, 0], np.uint8),
    "dark.png": RING[..., None] * np.array([0, 0, 60], np.uint8),
    "opaque.png": np.dstack([RING * 255] * 3 + [np.full_like(RING, 255)]),
    "transparent.png": np.dstack([np.full_like(RING, 255)] * 3 + [RING * 255]),
    "palette.png": make_palette_image(RING, [0, 0, 0, 128, 0, 0]),
    "black-palette.png": make_palette_image(RING, [0] * 6),
    "soft.png": cv2.GaussianBlur(RING * 255, (3, 3), 0.5),
    "lossy.jpg": RING * 255,
}


def read_binary_mask(path):
    return extract_foreground(open_mask(path)[0], path)


def read_label_map(path, known):
    return extract_class_values(open_mask(path)[0], path, known)


@pytest.mark.parametrize("name", MASKS)
def test_every_mask_encoding_gives_same_foreground(tmp_path, name):
    assert np.array_equal(read_binary_mask(save_image(tmp_path / name, MASKS[name])), RING > 0)


@pytest.mark.parametrize("values", [(1, 2), (128, 255), (1, 255)])
def test_second_value_in_binary_mask_is_rejected(tmp_path, values):
    path = save_image(
        tmp_path / "m.png", make_box_mask(value=values[0]) + make_box_mask(60, 40, 70, 50, value=values[1])
    )
    with pytest.raises(InputError, match=rf"\[{values[0]}, {values[1]}\]"):
        read_binary_mask(path)


def test_label_maps_use_palette_indices_and_name_unknown_values(tmp_path):
    path = save_image(tmp_path / "m.png", make_palette_image(make_box_mask(value=3), [0, 0, 0] + [9, 200, 9] * 3))
    assert np.array_equal(read_label_map(path, [3]), make_box_mask(value=3))
    with pytest.raises(InputError, match=r"unknown class values \[3\]"):
        read_label_map(path, [1, 2])


def test_equal_stems_get_unique_names(tmp_path):
    paths = [tmp_path / name for name in ("a/x.png", "b/x.png", "b/X.jpg", "a_x.png", "y.png")]
    assert make_unique_names(paths) == ["a_x_png", "b_x", "b_X_jpg", "a_x", "y"]
