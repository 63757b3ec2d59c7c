"""Images at network size, decoded once and memory-mapped, so that a dataset need not fit in memory."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from bus_seg.core.components import box_to_slices, compute_bounding_box
from bus_seg.core.geometry import Geometry
from bus_seg.core.ground_truth import GroundTruth
from bus_seg.datasets.samples import CACHE_VERSION, Sample
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.files import write_atomically
from bus_seg.transforms.preprocess import Preprocess
from bus_seg.utils.progress import map_in_threads


class ImageCache:
    """Resized images and id maps by index. The object holds a path and no pixels, so it is cheap to pickle.

    Args:
        samples: The images to cache.
        preprocess: Cleans and resizes each image.
    """

    def __init__(self, samples: Sequence[Sample], preprocess: Preprocess) -> None:
        self.samples, self.preprocess = samples, preprocess
        key = compute_digest([[sample.case.is_annotated and sample.digest for sample in samples], asdict(preprocess)])
        self.path = get_cache_directory(f"images-{CACHE_VERSION}") / f"{key}.bin"
        with FileLock(self.path.with_suffix(".lock")):
            if not self.path.is_file():
                # Plain writes raise on a full disk, where writes to a memory map would kill the process.
                with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
                    file.writelines(map_in_threads(self._encode_entry, samples, "Resizing"))
        crops = _open_entries(self.path, preprocess.size)["crop"].tolist()
        self.geometries = [
            Geometry.from_crop(sample.shape, tuple(crop), preprocess.size, preprocess.resize)
            for sample, crop in zip(samples, crops, strict=True)
        ]

    def __getitem__(self, index: int) -> tuple[np.ndarray, GroundTruth]:
        """Return the read-only image at `index` and its ground truth, without padding."""
        sample, (height, width) = self.samples[index], self.geometries[index].content_shape
        entries = _open_entries(self.path, self.preprocess.size)
        image, regions = (entries[name][index, :height, :width] for name in ("image", "regions"))
        return image, GroundTruth(regions, sample.names, sample.n_lesions, sample.pathology)

    def get_image(self, index: int) -> np.ndarray:
        """Return the image at `index` as the network receives it: H x W uint8, with its padding."""
        return self.geometries[index].pad_to_canvas(self[index][0])

    def _encode_entry(self, sample: Sample) -> bytes:
        if not sample.case.is_annotated:  # a placeholder, so that indices match `samples`
            return np.array(((0, 0, 1, 1), 0, 0), _get_entry_dtype(self.preprocess.size)).tobytes()
        image, geometry = self.preprocess(sample.image())
        entry, (height, width) = np.zeros((), _get_entry_dtype(self.preprocess.size)), geometry.content_shape
        entry["crop"] = geometry.crop
        entry["image"][:height, :width] = image[box_to_slices(geometry.content)]
        regions = _resize_regions(sample.decode_ground_truth(), geometry)
        entry["regions"][:height, :width] = regions[box_to_slices(geometry.content)]
        return entry.tobytes()


def _get_entry_dtype(size: int) -> np.dtype:
    return np.dtype([("crop", "<i4", 4), ("regions", "<u2", (size, size)), ("image", "u1", (size, size))], align=True)


@lru_cache(maxsize=16)
def _open_entries(path: Path, size: int) -> np.ndarray:
    return np.asarray(np.memmap(path, _get_entry_dtype(size), mode="r"))


def _resize_regions(ground_truth: GroundTruth, geometry: Geometry) -> np.ndarray:
    """Resize the id map. A lesion that nearest-neighbour sampling would drop keeps one pixel."""
    regions = geometry.transform_id_map(ground_truth.regions)
    for missing_id in set(range(1, ground_truth.n_lesions + 1)) - set(np.unique(regions[regions > 0]).tolist()):
        box = np.array(compute_bounding_box(ground_truth.regions == missing_id))
        centre = ((box[:2] + box[2:]) / 2 - geometry.crop[:2]) * geometry.scale + geometry.content[:2]
        if (centre >= geometry.content[:2]).all() and (centre < geometry.content[2:]).all():
            regions[int(centre[1]), int(centre[0])] = missing_id
    return regions
