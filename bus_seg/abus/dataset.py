"""Finds a dataset of volumes in a directory."""

import re
from collections.abc import Sequence
from pathlib import Path

from bus_seg.abus.manifest import identify_volumes, read_manifest
from bus_seg.abus.tdsc import TDSC_TABLES, load_tdsc_volumes
from bus_seg.abus.volumes import Volume, has_mask_name
from bus_seg.core.case import NORMAL
from bus_seg.core.errors import InputError
from bus_seg.io.files import is_itk, require_directory
from bus_seg.io.inventory import Inventory
from bus_seg.io.volumes import get_volume_name
from bus_seg.storage.names import normalize_name
from bus_seg.utils.progress import warn_once


def load_volumes(root: str | Path, name: str = "volumes") -> list[Volume]:
    """Return the volumes of a dataset, in the order of their ids.

    Args:
        root: A directory that contains, at any depth, a manifest or the files of TDSC-ABUS.
        name: The dataset's name in results.
    """
    root = require_directory(root)
    files = Inventory(root).list_input_files()
    manifests = [path for path in files if normalize_name(path.stem) == "manifest"]
    if len(manifests) > 1:
        raise InputError(f"{root}: contains both {manifests[0]} and {manifests[1]}. Set dataset.root to one directory.")
    if manifests:
        volumes = read_manifest(manifests[0], name, files)
    else:
        volumes = identify_volumes(load_tdsc_volumes(files, name), root)
    if not volumes:
        raise InputError(f"dataset.root must contain a manifest of volumes or the files of TDSC-ABUS, got {root}.")
    used = {*manifests, *(file for volume in volumes for file in volume.files)}
    if unused := [path for path in files if path not in used and normalize_name(path.name) not in TDSC_TABLES]:
        _reject_unlisted_masks(volumes, [path for path in unused if is_itk(path) and has_mask_name(path, root)], root)
        warn_once(f"{name}: {len(unused)} files are not used, such as {unused[0].name}: no row names them.")
    return sorted(volumes, key=lambda volume: volume.case.id)


def _reject_unlisted_masks(volumes: Sequence[Volume], masks: Sequence[Path], root: Path) -> None:
    """Raise an error if a mask is named after a volume whose row is blank, since it may then have lesions."""
    masks_by_path = {normalize_name(str(mask.relative_to(root))): mask for mask in masks}
    for case in (volume.case for volume in volumes if not volume.annotations and not volume.case.label):
        pattern = re.compile(rf"(?<![^\W_]){re.escape(normalize_name(get_volume_name(case.image)))}(?![^\W_])")
        if mask := next((mask for path, mask in masks_by_path.items() if pattern.search(path)), None):
            raise InputError(
                f"{case.image}: its row has no mask and no box, but {mask} exists, so it is lesion-free or its mask "
                f"is not listed. Give that file as its `mask`, or set its `pathology` to {NORMAL}."
            )
