"""Helpers that run the command line, and write small datasets in the published layouts."""

import json
import sys
from unittest import mock

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from bus_seg.cli.main import main
from bus_seg.datasets import load_dataset
from bus_seg.datasets.samples import read_samples

TINY = [
    "model=unet",
    "model.encoder=null",
    "+model.network.width=4",
    "model.pretrained=false",
    "image_size=32",
    "batch_size=8",
]


def run_cli(*arguments):
    with mock.patch.object(sys, "argv", ["bus-seg", *map(str, arguments)]), pytest.raises(SystemExit) as exit_info:
        main()
    assert not exit_info.value.code, exit_info.value.code


def get_cli_error(*arguments):
    """Return the message with which the command exits."""
    with mock.patch.object(sys, "argv", ["bus-seg", *map(str, arguments)]), pytest.raises(SystemExit) as exit_info:
        main()
    assert isinstance(exit_info.value.code, str)
    return exit_info.value.code


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_csv(path):
    return pd.read_csv(path, dtype={"id": str, "patient": str})


def save_image(path, array, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = array if isinstance(array, Image.Image) else Image.fromarray(array)
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def make_speckle(seed, shape=(60, 80)):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), 1.2)
    return (120 + 45 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def make_box_mask(x0=20, y0=10, x1=50, y1=30, shape=(60, 80), value=255):
    mask = np.zeros(shape, np.uint8)
    mask[y0:y1, x0:x1] = value
    return mask


def make_blob_mask(random, shape=(48, 64), count=2):
    mask = np.zeros(shape, np.uint8)
    for _ in range(count):
        centre = (int(random.integers(shape[1])), int(random.integers(shape[0])))
        cv2.ellipse(mask, centre, random.integers(3, 15, 2).tolist(), int(random.integers(180)), 0, 360, 1, -1)
    return mask


def write_busi(root, each=4):
    for k, label in enumerate(("benign", "malignant", "normal")):
        for n in range(1, each + 1):
            save_image(root / label / f"{label} ({n}).png", make_speckle(100 * k + n), "RGB")
            mask = make_box_mask(value=255 * (label != "normal"))
            save_image(root / label / f"{label} ({n})_mask.png", mask, ("1", "RGB", "RGBA")[n % 3])
    return root


def write_uclm(root, patients=("ALWI", "BOBA", "CHCO", "CHVI", "DAPA", "HESN")):
    lines = ["Image;Resolution;Label;Doppler;Marks;Combined"]
    for p, patient in enumerate(patients):
        for n, (label, colour) in enumerate({"Benign": (0, 1, 0), "Malignant": (1, 0, 0), "Normal": (0, 0, 0)}.items()):
            name = f"{patient}_{n:03d}.png"
            copied = (patient, n) == ("CHVI", 0)
            image = make_speckle(1000 + 10 * (p - copied) + n, (30, 40) if patient == "HESN" else (60, 80))
            save_image(root / "images" / name, image, "RGB")
            save_image(root / "masks" / name, make_box_mask()[..., None] * np.array(colour, np.uint8))
            lines.append(f"{name};80x60;{label};{('No', 'Yes', 'Y')[n]};{'Yes' if p % 2 else 'No'};No")
    (root / "INFO.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return root


def write_pairs(root, count=3, image="images/{}.png", mask="masks/{}.png"):
    for n in range(count):
        save_image(root / image.format(f"scan{n}"), make_speckle(n))
        save_image(root / mask.format(f"scan{n}"), make_box_mask(x1=50 + n))
    return root


def make_dicom(pixels, photometric="MONOCHROME2", bits=8):
    data = pydicom.Dataset()
    data.SOPClassUID, data.PatientName = pydicom.uid.UltrasoundImageStorage, "Secret^Name"
    data.set_pixel_data(pixels, photometric, bits)
    return data


def make_dicom_region(cm_across, cm_down, spatial_format=1, top=0):
    item = pydicom.Dataset()
    item.RegionSpatialFormat, item.RegionDataType, item.RegionLocationMinY0 = spatial_format, 1, top
    item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3
    item.PhysicalDeltaX, item.PhysicalDeltaY = cm_across, cm_down
    return item


def compute_dice(a, b):
    a, b = np.asarray(a) > 0, np.asarray(b) > 0
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def load_ground_truth_masks(root, classes=("lesion",), **options):
    """The mask of each annotated case of a dataset."""
    return {sample.case.id: sample.mask(classes) for sample in read_samples(load_dataset(root, **options))}


def save_dicom(path, pixels, **tags):
    data = make_dicom(pixels)
    data.Modality, data.PatientName = "US", ""
    for keyword, value in tags.items():
        setattr(data, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return data
