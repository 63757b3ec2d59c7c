"""Matches the volumes that a table of detections names to those of the ground truth."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from bus_seg.abus.volumes import parse_tdsc_number
from bus_seg.core.errors import InputError
from bus_seg.io.volumes import get_volume_name
from bus_seg.storage.names import normalize_name


class VolumeIdResolver:
    """Resolves an id, a path or a TDSC-ABUS number to a volume's id. An unknown volume gets its name as its id.

    Args:
        paths: The path of each ground-truth volume, by id.
        detected_paths: The path of each volume that `detect` processed, by its id in that command's tables.
    """

    def __init__(self, paths: Mapping[str, Path], detected_paths: Mapping[str, Path]) -> None:
        self._paths, self._detected_paths = paths, detected_paths
        self._detected_ids = {str(path): volume_id for volume_id, path in detected_paths.items()}
        self._ids_by_name: dict[object, list[str]] = defaultdict(list)
        self._ids_by_suffix: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._first_paths: dict[str, Path] = {}
        for volume_id, path in paths.items():
            self._ids_by_name[_normalize_volume_id(volume_id)].append(volume_id)
            for suffix in {*_list_suffixes(path.absolute()), *_list_suffixes(path.resolve())}:
                self._ids_by_suffix[suffix].append(volume_id)

    def resolve(self, cell: str) -> str:
        """Return the id of the volume that a table's cell names."""
        cell = self._detected_ids.get(cell, cell)
        path = self._detected_paths.get(cell) or Path(cell.replace("\\", "/"))
        candidates = next(filter(None, map(self._ids_by_suffix.get, _list_suffixes(path))), [])
        if len(candidates) != 1:
            name = cell if cell in self._paths else get_volume_name(Path(cell.replace("\\", "/")))
            candidates = (
                [name] if name in self._paths else self._ids_by_name.setdefault(_normalize_volume_id(name), [name])
            )
        if len(candidates) > 1:
            raise InputError(f"The volume {cell!r} could be {candidates[0]!r} or {candidates[1]!r}. Use the exact id.")
        (volume_id,) = candidates
        if path.parent.name:
            first_path = self._first_paths.setdefault(volume_id, path)
            if any(a != b for a, b in zip(first_path.parent.parts[::-1], path.parent.parts[::-1], strict=False)):
                raise InputError(
                    f"{first_path} and {path} both match the volume {volume_id!r}. List each in the ground truth, "
                    "with its directory."
                )
        return volume_id


def _list_suffixes(path: Path) -> list[tuple[str, ...]]:
    """List the trailing parts of a path that include a directory, from the longest to the shortest."""
    return [path.parts[start:] for start in range(len(path.parts) - 1)]


def _normalize_volume_id(volume_id: str) -> object:
    """Return a key that is equal for ids which differ only in case, punctuation or leading zeros."""
    if (number := parse_tdsc_number(volume_id)) is not None:
        return number
    tokens = re.findall(r"\d+|[^\W\d_]+", normalize_name(volume_id))
    return tuple(int(token) if token.isdecimal() else token for token in tokens)
