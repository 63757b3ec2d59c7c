"""Sets of image signatures, and the cached search for duplicates within one set or between two."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from filelock import FileLock

from bus_seg.duplicates.search import find_pairs
from bus_seg.duplicates.signatures import SIGNATURE_BYTES, SIGNATURE_VERSION, is_compact_signature
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.files import write_atomically

SEARCH_VERSION = 3  # increment when the search finds other pairs
MIN_LOGGED_IMAGES = 500

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Signatures:
    """Descriptors that recognise copies of N images, and from which the images cannot be reconstructed.

    Attributes:
        pixel_digests: N digests of the decoded images.
        features: N x SIGNATURE_BYTES, uint8.
    """

    pixel_digests: np.ndarray
    features: np.ndarray

    @classmethod
    def from_arrays(cls, pixel_digests: Sequence[str], features: Sequence[np.ndarray]) -> Signatures:
        """Return the set of the images with these digests and signatures."""
        return cls(np.array(pixel_digests, str), np.array(features, np.uint8).reshape(-1, SIGNATURE_BYTES))

    @classmethod
    def from_union(cls, sets: Sequence[Signatures]) -> Signatures:
        """Return each distinct image of `sets` once, in order, with a full signature in preference to a compact one."""
        features: dict[str, np.ndarray] = {}
        for signatures in sets:
            for digest, signature in zip(signatures.pixel_digests.tolist(), signatures.features, strict=True):
                if digest not in features or is_compact_signature(features[digest]):
                    features[digest] = signature
        return cls.from_arrays(list(features), list(features.values()))

    def find_duplicates(self) -> np.ndarray:
        """Return K x 2 indices of identical or near-duplicate images: enough pairs to connect each set of copies."""
        _, first_indices, inverse = np.unique(self.pixel_digests, return_index=True, return_inverse=True)
        distinct = np.sort(first_indices)
        identical = np.column_stack([first_indices[inverse], np.arange(len(inverse))])
        similar = distinct[_find_pairs_cached(self._select(distinct), None)]
        return np.concatenate([similar, identical[identical[:, 0] != identical[:, 1]]])

    def find_copies_in(self, others: Signatures, is_searched: np.ndarray) -> np.ndarray:
        """Return a boolean for each of `others`: whether it is a copy of an image of this set.

        Args:
            others: The images to look up.
            is_searched: Which of `others` to search for near-duplicates. Identical images are always found.
        """
        is_copy = np.isin(others.pixel_digests, self.pixel_digests)
        searched = np.flatnonzero(is_searched & ~is_copy)
        if len(searched):
            is_copy[searched[_find_pairs_cached(self, others._select(searched))[:, 1]]] = True
        return is_copy

    def _select(self, indices: np.ndarray) -> Signatures:
        if len(indices) == len(self.pixel_digests):
            return self
        return Signatures(self.pixel_digests[indices], self.features[indices])


def _find_pairs_cached(first: Signatures, second: Signatures | None) -> np.ndarray:
    size = int(np.count_nonzero(first.features))  # distinguishes compact signatures of the same images
    key = compute_digest([first.pixel_digests.tolist(), size, second and second.pixel_digests.tolist()])
    path = get_cache_directory(f"duplicates-{SIGNATURE_VERSION}.{SEARCH_VERSION}") / f"{key}.npy"
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file():
            if (image_count := len((second or first).pixel_digests)) > MIN_LOGGED_IMAGES:
                log.info("Searching for near-duplicates of %d images; the result is cached.", image_count)
            with write_atomically(path) as partial:
                np.save(partial, find_pairs(first.features, second.features if second else None))
    return np.load(path)
