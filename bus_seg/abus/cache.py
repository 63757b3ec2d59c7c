"""Volumes on the working grid, decoded once and memory-mapped, so that a dataset need not fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import xxhash

from bus_seg.abus.alignment import MaskTransform, find_mask_transform
from bus_seg.abus.grid import Grid
from bus_seg.abus.lesions import GroundTruthLesion, read_lesions
from bus_seg.abus.volumes import Annotation, Volume
from bus_seg.core.boxes import Box3D
from bus_seg.core.case import Case
from bus_seg.core.errors import InputError, raise_first
from bus_seg.io.volumes import list_volume_files, read_header, read_voxels
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.files import read_json, write_atomically, write_json
from bus_seg.utils.progress import map_in_threads

CACHE_VERSION = 3
MAX_LESIONS = 255
MAX_READER_THREADS = 4  # each holds a whole volume


@dataclass(frozen=True)
class CachedVolume:
    """A volume in the cache. It stores a path and no voxels, so it is cheap to send to workers.

    Attributes:
        case: The volume's case.
        grid: The mapping between its file and the working grid.
        lesions: Its ground truth.
        path: The cache file, whose stem is a digest of the files and annotations.
        content_digest: A digest of the voxels on the grid.
        orientation_invariant_digest: One that is equal for flipped and transposed copies.
    """

    case: Case
    grid: Grid
    lesions: tuple[GroundTruthLesion, ...]
    path: Path
    content_digest: str
    orientation_invariant_digest: str

    @property
    def has_lesion(self) -> bool:
        """Whether the ground truth has a lesion."""
        return bool(self.lesions)

    @property
    def voxels(self) -> np.ndarray:
        """The uint8 intensities on the grid."""
        return _open_memmap(self.path)[0]

    @property
    def instance_ids(self) -> np.ndarray:
        """A uint8 map on the grid, in which the lesions count from 1."""
        return _open_memmap(self.path)[1]

    @cached_property
    def boxes(self) -> Box3D:
        """The lesions' boxes on the grid."""
        return self.grid.to_grid(Box3D.concatenate(lesion.box for lesion in self.lesions))


def cache_volumes(volumes: Sequence[Volume], spacing: Sequence[float]) -> list[CachedVolume]:
    """Validate `volumes`, and cache them on a grid with this `spacing` in mm: slice, depth, lateral."""

    def load_volume(volume: Volume) -> CachedVolume | str:
        try:
            return _load_cached_volume(volume, spacing)
        except InputError as error:
            return str(error)

    results = list(map_in_threads(load_volume, volumes, "Reading volumes", MAX_READER_THREADS))
    raise_first([result for result in results if isinstance(result, str)])
    return [result for result in results if isinstance(result, CachedVolume)]


def _load_cached_volume(volume: Volume, spacing: Sequence[float]) -> CachedVolume:
    grid = Grid(volume.read_header(), spacing, volume.axes)
    annotations = [_describe_annotation(annotation, volume) for annotation in volume.annotations]
    file_digests = _hash_volume_files(volume.case.image)
    key = compute_digest([file_digests, grid.header.spacing, list(spacing), volume.axes, annotations])
    path = get_cache_directory(f"volumes-{CACHE_VERSION}") / f"{key}.npy"
    if not (path.is_file() and path.with_suffix(".json").is_file()):
        _write_cache_entry(volume, grid, path)
    metadata = read_json(path.with_suffix(".json"))
    lesions = tuple(
        GroundTruthLesion(Box3D(*np.reshape(edges, (2, 3))), attributes) for edges, attributes in metadata["lesions"]
    )
    return CachedVolume(volume.case, grid, lesions, path, metadata["content"], metadata["invariant"])


def _describe_annotation(annotation: Annotation, volume: Volume) -> list[object]:
    """List what determines an annotation's lesions. It enters the fingerprints of runs, so defaults add nothing."""
    mask = annotation.mask
    transform = mask and find_mask_transform(
        read_header(mask), read_header(volume.case.image), annotation.mask_alignment
    )
    description = [
        annotation.edges,
        mask and _hash_volume_files(mask),
        annotation.attributes,
        annotation.covers_whole_mask,
    ]
    return [
        *description,
        *(value for value in (transform, annotation.mask_value) if value not in (None, MaskTransform())),
    ]


def _hash_volume_files(path: Path) -> list[str]:
    return [compute_file_digest(file) for file in list_volume_files(path)]


def _write_cache_entry(volume: Volume, grid: Grid, path: Path) -> None:
    lesions = [
        (lesion, mask if mask is None else grid.resample_labels(mask) > 0)
        for lesion, mask in read_lesions(volume, grid.header)
    ]
    if len(lesions) > MAX_LESIONS:
        raise InputError(
            f"{volume.case.image}: has {len(lesions)} lesions, over the limit of {MAX_LESIONS}. Check its mask."
        )
    instance_ids = np.zeros(grid.shape, np.uint8)
    # Where boxes overlap the smaller is drawn last, so that none is hidden.
    for index in np.argsort([-lesion.box.sides.prod() for lesion, _ in lesions]):
        lesion, mask = lesions[index]
        _draw_lesion(instance_ids, grid.to_grid(lesion.box), mask, index + 1)
    raw = read_voxels(grid.header)
    # Flips and transpositions only reorder the sums of the planes along each axis.
    sums = (
        np.sort(raw.sum(axis=others, dtype=np.float64)).astype(np.float32).tolist()
        for others in ((1, 2), (0, 2), (0, 1))
    )
    voxels = grid.resample_voxels(raw)
    with write_atomically(path) as partial:
        np.save(partial, np.stack([voxels, instance_ids]))
    metadata = {
        "lesions": [(lesion.box.edges.tolist(), lesion.attributes) for lesion, _ in lesions],
        "content": xxhash.xxh3_128_hexdigest(voxels.tobytes()),
        "invariant": compute_digest(sorted(sums)),
    }
    write_json(path.with_suffix(".json"), metadata)


def _draw_lesion(instance_ids: np.ndarray, box: Box3D, mask: np.ndarray | None, instance_id: int) -> None:
    """Draw a lesion's mask, or without one the ellipsoid in its box, which gives each slice a plausible box."""
    slices = box.clip(instance_ids.shape).slices
    if mask is not None and mask[slices].any():
        inside = mask[slices]
    else:
        offsets = zip(np.ogrid[slices], box.centre, box.sides / 2, strict=True)
        distance = np.asarray(sum(((index + 0.5 - centre) / radius) ** 2 for index, centre, radius in offsets))
        inside = distance <= max(1, distance.min())
    instance_ids[slices][inside] = instance_id


@lru_cache(maxsize=64)  # each holds an open file, of which macOS allows 256
def _open_memmap(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))
