"""Simulated patients, written as volumes and masks with a manifest."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from bus_seg.core.boxes import Box3D
from bus_seg.io.box_tables import to_box_cells
from bus_seg.io.tables import write_table
from bus_seg.io.volumes import write_volume
from bus_seg.simulate.abus.anatomy import simulate_breast
from bus_seg.simulate.abus.lesions import Mass, add_mass, sample_mass
from bus_seg.simulate.abus.scanner import SITES, Scanner
from bus_seg.utils.progress import map_in_threads

FIELD_MM = (72.0, 40.0, 78.0)
VIEWS = ("AP", "LAT", "MED")
# Patients cycle through these, so that even a few volumes include both sites and lesion-free breasts.
SITE_CYCLE, LESION_COUNT_CYCLE = "aaab", (2, 1, 3, 2, 0)
EXTERNAL_SITE = "b"


def write_volumes(out: Path, cases: int = 240, seed: int = 0) -> None:
    """Write `cases` volumes to the directory `out`, with their masks and manifest.csv. `seed` selects the patients."""
    plans = list(itertools.islice(_plan_volumes(seed), cases))
    rows = map_in_threads(lambda plan: _write_volume(out, *plan), plans, "Simulating")
    write_table(out / "manifest.csv", [row for volume_rows in rows for row in volume_rows])


def simulate_volume(
    rng: Generator, masses: list[Mass], scanner: Scanner, field: tuple[float, float, float] = FIELD_MM
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels, and an id map in which `masses` count from 1. A mass that does not fit is in neither.

    Args:
        field: The volume's size in mm: slice, depth, lateral.
    """
    tissue = simulate_breast(rng, field)
    instance_ids, distance_maps = np.zeros(scanner.get_volume_shape(tissue), np.uint8), list[np.ndarray]()
    for number, mass in enumerate(masses, 1):
        if (distance_map := add_mass(rng, tissue, mass, distance_maps)) is not None:
            distance_maps.append(distance_map)
            for plane, distance in zip(
                instance_ids, scanner.resample_slices(distance_map, instance_ids.shape), strict=True
            ):
                plane[distance > 0] = number
    return scanner.scan(rng, tissue), instance_ids


def _plan_volumes(seed: int) -> Iterator[tuple[str, str, str, list[Mass]]]:
    for index, site, count in zip(itertools.count(), itertools.cycle(SITE_CYCLE), itertools.cycle(LESION_COUNT_CYCLE)):
        patient = f"sim{seed}-{index:04d}"
        rng = np.random.default_rng(list(patient.encode()))
        masses = sorted((sample_mass(rng) for _ in range(count)), key=lambda mass: -mass.radii.max())
        for number, view in enumerate(VIEWS[: rng.choice((1, 2, 3), p=(0.5, 0.35, 0.15))]):
            # A further view covers another part of the breast, and shows only some of its lesions.
            yield patient, view, site, [mass for mass in masses if not number or rng.random() < 0.6]


def _write_volume(out: Path, patient: str, view: str, site: str, masses: list[Mass]) -> list[dict[str, Any]]:
    name, spacing = f"{patient}_{view}.nrrd", SITES[site].spacing
    voxels, ids = simulate_volume(np.random.default_rng(list(name.encode())), masses, SITES[site])
    write_volume(out / "volumes" / name, voxels, spacing)
    volume = {"volume": f"volumes/{name}", "patient": patient, "view": view, "site": site, "simulated": "yes"}
    volume["split"] = "external" if site == EXTERNAL_SITE else ""
    if not ids.any():
        return [volume]
    write_volume(out / "masks" / name, ids, spacing, compress=True)
    return [
        {
            **volume,
            "mask": f"masks/{name}",
            "pathology": "malignant" if mass.malignant else "benign",
            "birads": mass.birads,
            "size_mm": round(box.get_longest_side(spacing), 2),
            **to_box_cells(box),
        }
        for number, mass in enumerate(masses, 1)
        if (box := Box3D.from_mask(ids == number)) is not None
    ]
