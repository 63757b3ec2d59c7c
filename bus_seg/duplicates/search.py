"""Near-duplicate search: two cheap searches propose a few candidates per image, which are verified geometrically."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from bus_seg.duplicates.alignment import MIN_SIMILARITY, is_same_scan, matches_compact
from bus_seg.duplicates.signatures import (
    DESCRIPTOR_BITS,
    ORIENTATIONS,
    WORKING_SIDE,
    Keypoints,
    is_compact_signature,
    read_keypoints,
    reorient_keypoints,
    to_sign_vectors,
)
from bus_seg.utils.progress import map_in_threads

_CANDIDATES = 4  # per image and search
_NEIGHBOURS = 2  # votes cast per keypoint
_MIN_VOTES = 3
_POSE_BINS = (8, 8, 16)  # shift in x, shift in y, scale
_POSES = math.prod(_POSE_BINS)
_SHIFT_STEP = 40  # working pixels
_LAYOUT_GRID = 8
_BLOCK = 1 << 21  # similarities held at once, per thread
_MAX_THREADS = 8
_REORIENTED_KEYPOINTS = 64  # the strongest of an image vote for each of its other orientations
_MAX_CELLS = 768  # of one level
_MAX_COMPACT_CELLS = 48  # compact signatures have few votes to lose at the borders of cells
_CELL_SIZE = 1200  # that a second level aims at

_Pair = tuple[int, int]


class _Query(NamedTuple):
    """For each image: whether it is a query, whether it is a target, and its group, which a pair must not share."""

    is_query: np.ndarray
    is_target: np.ndarray
    groups: np.ndarray


def find_pairs(signatures: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    """Return K x 2 sorted indices of near-duplicates.

    Among many copies of one scan, only enough pairs are listed to connect them or, with `others`, to match each copy.

    Args:
        signatures: N x SIGNATURE_BYTES. With `others`, they may be compact.
        others: M x SIGNATURE_BYTES. If given, a pair is an index into `signatures` and one into `others`.
    """
    # BLAS's own threads spin between these small products, which is several times slower on a busy machine.
    with threadpool_limits(1, "blas"):
        pairs = _search_within(signatures) if others is None else _search_across(signatures, others)
    return np.array(sorted(set(pairs)), np.int64).reshape(-1, 2)


def find_component_roots(count: int, pairs: Sequence[Sequence[int]]) -> np.ndarray:
    """Return, for each of `count` nodes, the lowest index in its connected component, given the edges `pairs`."""
    ends = np.array(pairs, np.int64).reshape(-1, 2).T
    _, components = connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count)), False)
    return np.unique(components, return_index=True)[1][components]


def _search_within(signatures: np.ndarray) -> list[_Pair]:
    """Repeat the search for each group that grew, since close copies occupy all of each other's proposals."""
    count = len(signatures)
    if count < 2:
        return []
    index = _Index(signatures)
    query = _Query(np.ones(count, bool), np.ones(count, bool), np.arange(count))
    tested: set[_Pair] = set()
    pairs: list[_Pair] = []
    while True:
        candidates = index.propose_pairs(query) - tested
        tested |= candidates
        verified = [(min(pair), max(pair)) for pair in index.verify_pairs(candidates)]
        if not verified:
            return pairs
        pairs += verified
        groups = find_component_roots(count, pairs)
        query = _Query(np.isin(groups, groups[np.ravel(verified)]), query.is_target, groups)


def _search_across(first: np.ndarray, second: np.ndarray) -> list[_Pair]:
    is_compact = np.array([is_compact_signature(signature) for signature in first], bool)
    pairs = []
    for has_compact in (False, True):
        rows = np.flatnonzero(is_compact == has_compact).tolist()
        if not rows or len(second) == 0:
            continue
        index = _Index([*(first[row] for row in rows), *second], has_compact)
        is_first = np.arange(index.count) < len(rows)
        candidates = index.propose_pairs(_Query(~is_first, is_first, is_first))
        if not has_compact:
            candidates |= index.propose_pairs(_Query(is_first, ~is_first, is_first))
        pairs += [(rows[min(pair)], max(pair) - len(rows)) for pair in index.verify_pairs(candidates)]
    return pairs


class _Index:
    """Proposes pairs. Layouts find frames whose speckle has partly changed; votes find copies that moved or zoomed.

    A view is an image in one of the `ORIENTATIONS`, numbered orientation x count + image.
    Every view votes for upright images.
    """

    def __init__(self, signatures: Iterable[np.ndarray], has_compact: bool = False) -> None:
        self.has_compact = has_compact
        self.images = images = [read_keypoints(row) for row in signatures]
        self.count = len(images)
        self.layouts = _compute_layout_descriptors(images)
        strongest = [Keypoints(*(field[:_REORIENTED_KEYPOINTS] for field in image)) for image in images]
        upright, subsampled = (
            Keypoints(*map(np.concatenate, zip(*keypoints, strict=True))) for keypoints in (images, strongest)
        )
        self.points = Keypoints(
            *map(
                np.concatenate,
                zip(
                    upright,
                    *(reorient_keypoints(subsampled, orientation) for orientation in ORIENTATIONS[1:]),
                    strict=True,
                ),
            )
        )
        sizes = [len(image.size) for image in images] + [len(image.size) for image in strongest] * (
            len(ORIENTATIONS) - 1
        )
        self.view_indices = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        max_cells = _MAX_COMPACT_CELLS if has_compact else _MAX_CELLS
        self.cells = _sort_into_cells(self.points.bits, np.arange(len(self.view_indices)), len(upright.size), max_cells)

    def propose_pairs(self, query: _Query) -> set[_Pair]:
        """Return candidate pairs of a view and an image."""
        pairs = [*self._propose_by_layout(query), *self._propose_by_votes(query)]
        return {(min(pair), max(pair)) if max(pair) < self.count else pair for pair in pairs}

    def verify_pairs(self, candidates: set[_Pair]) -> list[_Pair]:
        """Return the image pairs among `candidates` that pass geometric verification."""

        def is_duplicate(pair: _Pair) -> bool:
            view, candidate = pair
            orientation, image = divmod(view, self.count)
            first, second = self.images[image], self.images[candidate]
            first = reorient_keypoints(first, ORIENTATIONS[orientation]) if orientation else first
            if self.has_compact:
                return matches_compact(*sorted((first, second), key=lambda points: len(points.size)))
            return is_same_scan(first, second)

        results = map_in_threads(is_duplicate, candidates, max_workers=_MAX_THREADS)
        return [(view % self.count, image) for (view, image), same in zip(candidates, results, strict=True) if same]

    def _propose_by_layout(self, query: _Query) -> Iterator[_Pair]:
        for rows, columns, _ in _find_nearest(self.layouts, query, _CANDIDATES):
            yield from zip(rows.tolist(), columns.tolist(), strict=True)

    def _propose_by_votes(self, query: _Query) -> list[_Pair]:
        codes = np.concatenate(
            list(map_in_threads(lambda cell: self._collect_votes(cell, query), self.cells, max_workers=_MAX_THREADS))
        )
        return self._select_top_pairs(*np.unique(codes, return_counts=True))

    def _collect_votes(self, cell: np.ndarray, query: _Query) -> np.ndarray:
        codes = [np.zeros(0, np.int64)]
        orientations, images = np.divmod(self.view_indices[cell], self.count)
        local = _Query(query.is_query[images], query.is_target[images] & (orientations == 0), query.groups[images])
        for rows, columns, similarity in _find_nearest(self.points.bits[cell], local, _NEIGHBOURS):
            close = similarity >= MIN_SIMILARITY
            codes.append(self._encode_votes(cell[rows[close]], cell[columns[close]]))
        return np.concatenate(codes)

    def _encode_votes(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return one integer per keypoint match, which encodes the two images and the quantised shift and scale."""
        scale = self.points.size[target] / self.points.size[source]
        shift = self.points.xy[target] - self.points.xy[source] * scale[:, None]
        bins = np.rint([*shift.T / _SHIFT_STEP, np.log2(scale) * 2]).astype(np.int64)
        pair = self.view_indices[source].astype(np.int64) * self.count + self.view_indices[target]
        return pair * _POSES + np.ravel_multi_index(tuple(bins), _POSE_BINS, mode="wrap")

    def _select_top_pairs(self, codes: np.ndarray, votes: np.ndarray) -> list[_Pair]:
        has_quorum = votes >= _MIN_VOTES
        candidates: dict[int, set[int]] = {}
        for code in codes[has_quorum][np.argsort(-votes[has_quorum], kind="stable")].tolist():
            image, candidate = divmod(code // _POSES, self.count)
            if len(candidates.setdefault(image, set())) < _CANDIDATES:
                candidates[image].add(candidate)
        return [(image, candidate) for image, selected in candidates.items() for candidate in selected]


def _find_nearest(bits: np.ndarray, query: _Query, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of (rows, columns, similarities): the `count` nearest targets of each query row of `bits`."""
    queries, targets = np.flatnonzero(query.is_query), np.flatnonzero(query.is_target)
    if len(queries) == 0 or len(targets) == 0:
        return
    vectors, groups = to_sign_vectors(bits[targets]).T, query.groups[targets]
    for rows in _split_into_blocks(queries, max(vectors.shape)):
        similarity = to_sign_vectors(bits[rows]) @ vectors
        similarity[query.groups[rows, None] == groups] = -np.inf
        for _ in range(count):
            best = np.arange(len(rows)), similarity.argmax(axis=1)
            allowed = np.isfinite(similarity[best])
            yield rows[allowed], targets[best[1][allowed]], similarity[best][allowed]
            similarity[best] = -np.inf


def _compute_layout_descriptors(images: list[Keypoints]) -> np.ndarray:
    """Return packed bits per image: its descriptors pooled on a grid and compared with the mean of the set."""
    step = WORKING_SIDE / _LAYOUT_GRID
    nodes = (np.arange(_LAYOUT_GRID, dtype=np.float32)[:, None, None] - (_LAYOUT_GRID - 1) / 2) * step
    pooled = np.zeros((len(images), _LAYOUT_GRID**2, DESCRIPTOR_BITS), np.float32)
    for layout, image in zip(pooled, images, strict=True):
        near = np.maximum(0, 1 - np.abs(image.xy - nodes) / step)
        # Large blobs outlast fine speckle as the probe moves.
        weights = (near[:, None, :, 0] * near[None, :, :, 1]).reshape(len(layout), -1) * image.size**2
        layout[:] = weights @ to_sign_vectors(image.bits)
        layout /= np.linalg.norm(layout, axis=1, keepdims=True) + 1
    return np.packbits((pooled > pooled.mean(axis=0)).reshape(len(images), -1), axis=1)


def _sort_into_cells(
    bits: np.ndarray, members: np.ndarray, upright_count: int, max_cells: int = _MAX_CELLS
) -> list[np.ndarray]:
    """Partition `members` by their nearest centre. Centres are sampled from the first `upright_count` rows of `bits`.

    sqrt(N) cells balance sorting against searching. Large sets get a second level, so that time grows in proportion.
    """
    upright = members[members < upright_count]
    if len(upright) == 0 or max_cells == 1:
        return [members]
    centres = to_sign_vectors(bits[upright[:: max(math.isqrt(len(upright)), len(upright) // max_cells)]]).T
    blocks = _split_into_blocks(members, max(centres.shape))
    nearest = np.concatenate(
        list(
            map_in_threads(
                lambda block: (to_sign_vectors(bits[block]) @ centres).argmax(axis=1), blocks, max_workers=_MAX_THREADS
            )
        )
    )
    cells = np.split(members[np.argsort(nearest, kind="stable")], np.cumsum(np.bincount(nearest))[:-1])
    if max_cells != _MAX_CELLS or len(upright) < upright_count or len(upright) <= _MAX_CELLS**2:
        return cells
    return [
        part
        for cell in cells
        for part in _sort_into_cells(bits, cell, upright_count, max_cells=len(cell) // _CELL_SIZE + 1)
    ]


def _split_into_blocks(rows: np.ndarray, columns: int) -> Iterator[np.ndarray]:
    step = max(1, _BLOCK // columns)
    return (rows[start : start + step] for start in range(0, len(rows), step))
