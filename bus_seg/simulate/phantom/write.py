"""Simulated patients, written as a directory of images and masks with a manifest."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from bus_seg.core.errors import InputError
from bus_seg.simulate.phantom.anatomy import Tissue, simulate_breast
from bus_seg.simulate.phantom.lesions import add_lesions, sample_lesion
from bus_seg.simulate.phantom.lexicon import NAMES, add_features, sample_features
from bus_seg.simulate.phantom.scanner import SCANNERS

COLUMNS = ("image", "mask", "patient", "label", "spacing", "scanner", "simulated")
# Patients cycle through these, so that even a few cases include every label.
LABELS = ("benign", "malignant", "normal", "benign", "malignant")

Finding = Callable[[Generator, Tissue], np.ndarray]
"""Adds one view of a patient's finding to the tissue, and returns its uint8 mask."""


def write_phantoms(out: Path, cases: int = 240, seed: int = 0, scanner: str = "a") -> None:
    """Write `cases` images with 0/255 lesion masks, and manifest.csv. `scanner` is "a" or "b"."""
    _write_cases(out, cases, seed, scanner, scanner, _sample_lesion_finding)


def write_lexicon(out: Path, cases: int = 240, seed: int = 0) -> None:
    """Write `cases` images with label maps of BI-RADS features, classes.csv and manifest.csv."""
    _write_table(out / "classes.csv", ("value", "name"), [(int(value), name) for value, name in NAMES.items()])
    _write_cases(out, cases, seed, "a", "lex", _sample_lexicon_finding)


def _sample_lesion_finding(rng: Generator, malignant: bool) -> Finding:
    lesion, count = sample_lesion(rng, malignant), 2 if rng.random() < 0.1 else 1
    return lambda view_rng, tissue: add_lesions(view_rng, tissue, lesion, count).astype(np.uint8) * 255


def _sample_lexicon_finding(rng: Generator, malignant: bool) -> Finding:
    return partial(add_features, features=sample_features(rng, malignant))


def _write_cases(
    out: Path, cases: int, seed: int, scanner: str, prefix: str, finding: Callable[[Generator, bool], Finding]
) -> None:
    if scanner not in SCANNERS:
        raise InputError(f"scanner must be one of {', '.join(SCANNERS)}, got {scanner!r}.")
    if cases < 1 or seed < 0:
        raise InputError(f"cases must be at least 1 and seed at least 0, got {cases} cases and seed {seed}.")
    # Without its manifest, an interrupted rewrite is not mistaken for a whole dataset.
    (out / "manifest.csv").unlink(missing_ok=True)
    rows = []
    for patient, view, label, image, mask in itertools.islice(_generate_views(seed, scanner, prefix, finding), cases):
        paths = [f"{directory}/{patient}_{view}.png" for directory in ("images", "masks")]
        _write_png(out / paths[0], image)
        _write_png(out / paths[1], mask)
        rows.append((*paths, patient, label, round(SCANNERS[scanner].field_mm / image.shape[1], 4), scanner, "yes"))
    _write_table(out / "manifest.csv", COLUMNS, rows)


def _generate_views(
    seed: int, scanner: str, prefix: str, finding: Callable[[Generator, bool], Finding]
) -> Iterator[tuple[str, int, str, np.ndarray, np.ndarray]]:
    """Yield the patient, view number, label, image and mask of an unlimited number of views."""
    for index, label in enumerate(itertools.cycle(LABELS)):
        patient = f"{prefix}{seed}-{index:04d}"
        rng = np.random.default_rng(list(patient.encode()))
        add_finding = finding(rng, label == "malignant")
        for view in range(rng.integers(1, 4)):
            tissue = simulate_breast(rng, SCANNERS[scanner].sample_image_shape(rng))
            mask = np.zeros(tissue.echo.shape, np.uint8) if label == "normal" else add_finding(rng, tissue)
            yield patient, view, label, SCANNERS[scanner].scan(rng, tissue), mask


def _write_png(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # cv2.imwrite fails silently, and on Windows cannot open paths with accents.
    path.write_bytes(cv2.imencode(".png", image)[1].tobytes())


def _write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
