"""Prediction time for the same images in each input format that `predict` and `Predictor` accept."""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from bus_seg import Predictor
from bus_seg.io.overlays import encode_jpeg
from experiments.speed.harness import Setup, Timing, print_row, run_in_subprocess, time_alternately, time_command
from experiments.speed.prediction import ensure_export, list_images

FRAME_COUNT, WIDTH, HEIGHT = 200, 800, 600


def run(setup: Setup) -> None:
    """Print the time per image for each format."""
    if not setup.fast:
        raise SystemExit("--fast must be a run of model=fast.")
    model, directories = (
        ensure_export(setup, setup.fast),
        _write_formats(_load_images(setup), setup.output_directory / "forms"),
    )
    sides = {
        f"`Predictor` on {format_name}": partial(run_in_subprocess, _time_in_memory, setup, model, format_name)
        for format_name in ("arrays", "Pillow")
    }
    for format_name, directory in directories.items():
        sides[f"`Predictor` on {format_name}"] = partial(run_in_subprocess, _time_files, model, directory)
        sides[f"`bus-seg predict` on {format_name}"] = partial(_time_command, model, directory)
    for description, side in time_alternately(sides, rounds=3).items():
        # Peak memory is omitted, since each side inherits it from the images that this process held.
        print_row(f"{description}, for each of {FRAME_COUNT} images", Timing(side.seconds / FRAME_COUNT))


def _load_images(setup: Setup) -> list[np.ndarray]:
    paths = list_images(setup)[::3][:FRAME_COUNT]
    return [np.asarray(Image.open(path).convert("RGB").resize((WIDTH, HEIGHT))) for path in paths]


def _write_formats(images: Sequence[np.ndarray], root: Path) -> dict[str, Path]:
    format_names = ("PNG", "DICOM", "JPEG DICOM", "a cine loop", "a JPEG cine loop", "MP4")
    directories = {format_name: root / format_name.replace(" ", "_") for format_name in format_names}
    for directory in directories.values():
        directory.mkdir(parents=True)
    clip = cv2.VideoWriter(directories["MP4"] / "clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (WIDTH, HEIGHT))
    for index, image in enumerate(images):
        Image.fromarray(image).save(directories["PNG"] / f"{index}.png")
        _write_dicom([image], directories["DICOM"] / f"{index}.dcm", jpeg=False)
        _write_dicom([image], directories["JPEG DICOM"] / f"{index}.dcm", jpeg=True)
        clip.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    clip.release()
    _write_dicom(images, directories["a cine loop"] / "loop.dcm", jpeg=False)
    _write_dicom(images, directories["a JPEG cine loop"] / "loop.dcm", jpeg=True)
    return directories


def _write_dicom(images: Sequence[np.ndarray], path: Path, jpeg: bool) -> None:
    data = pydicom.Dataset()
    data.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    data.set_pixel_data(np.stack(images), "RGB", 8)
    if jpeg:
        data.PhotometricInterpretation, data.file_meta.TransferSyntaxUID = "YBR_FULL_422", uid.JPEGBaseline8Bit
        data.PixelData = encapsulate([encode_jpeg(image) for image in images])
        data["PixelData"].is_undefined_length = True
    data.save_as(path, enforce_file_format=True)


def _time_in_memory(setup: Setup, model: Path, format_name: str) -> Timing:
    predictor, arrays = Predictor.load(model), _load_images(setup)
    images = arrays if format_name == "arrays" else [Image.fromarray(array) for array in arrays]
    start = time.perf_counter()
    for image in images:
        predictor(image)
    return Timing(time.perf_counter() - start)


def _time_files(model: Path, directory: Path) -> Timing:
    predictor, start = Predictor.load(model), time.perf_counter()
    for path in directory.iterdir():
        for _ in predictor.frames(path):
            pass
    return Timing(time.perf_counter() - start)


def _time_command(model: Path, directory: Path) -> Timing:
    with tempfile.TemporaryDirectory(dir=directory.parent) as output_directory:
        return time_command("predict", model, directory, "--out", output_directory)
