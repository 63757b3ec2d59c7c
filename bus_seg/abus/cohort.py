"""Volumes that have been validated, grouped and split."""

from collections.abc import Sequence

from bus_seg.abus.cache import CachedVolume, cache_volumes
from bus_seg.abus.volumes import Volume
from bus_seg.datasets.cohort import SplitCohort
from bus_seg.datasets.groups import join_groups
from bus_seg.datasets.splits import Split
from bus_seg.storage.digests import compute_digest


def split_volumes(
    volumes: Sequence[Volume], spacing: Sequence[float], split: Split, seed: int = 0, fold: int = 0
) -> SplitCohort[CachedVolume]:
    """Cache `volumes`, group them by their identifiers and their copies, and assign the groups to subsets.

    Args:
        volumes: From `load_volumes`.
        spacing: The working grid's mm per voxel: slice, depth, lateral.
        split: How to split them.
        seed: The seed of the split, unless `split.seed` is set.
        fold: The test fold, if `split.folds` is set.
    """
    cached, first_indices = cache_volumes(volumes, spacing), dict[str, int]()
    digests = [volume.orientation_invariant_digest for volume in cached]
    copies = [(first_indices.setdefault(digest, index), index) for index, digest in enumerate(digests)]
    cases, content_digests = [volume.case for volume in cached], [volume.content_digest for volume in cached]
    groups = join_groups(cases, content_digests, copies, "exact, flipped and transposed copies")
    return SplitCohort(cached, groups, split.assign_subsets(cached, groups.names, seed, fold))


def compute_volume_fingerprint(volumes: Sequence[CachedVolume]) -> str:
    """Return a digest of the volumes' ids, files, annotations, patients and columns."""
    return compute_digest([(v.case.id, v.path.stem, v.case.patient, v.case.extra) for v in volumes])[:16]
