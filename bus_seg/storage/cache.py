"""The per-user cache directory."""

import os
import re
from pathlib import Path

import platformdirs

from bus_seg.core.errors import InputError

CACHE_DIRECTORY_PATTERN = re.compile(r"(cases|images|volumes|duplicates)-[\d.]+|simulated|yolo|gpus|keys|onnx")
_restricted_roots: set[Path] = set()


def get_cache_directory(name: str) -> Path:
    """Create and return the private subdirectory `name` of `$BUS_SEG_CACHE`, or of the user's cache directory."""
    root = Path(os.environ.get("BUS_SEG_CACHE") or platformdirs.user_cache_dir("bus_seg"))
    try:
        if not (root / name).is_dir() or root not in _restricted_roots:
            (root / name).mkdir(parents=True, exist_ok=True, mode=0o700)
            _restrict_permissions(root)
    except OSError as error:
        raise InputError(
            f"{root}: cannot hold the cache ({error.strerror}). Set BUS_SEG_CACHE to a writable directory."
        ) from None
    return root / name


def _restrict_permissions(root: Path) -> None:
    """Restrict the cache, which holds patient images, to its owner. A `root` with other content keeps its mode."""
    entries = list(root.iterdir())
    cache_entries = [entry for entry in entries if CACHE_DIRECTORY_PATTERN.fullmatch(entry.name)]
    for directory in cache_entries + ([root] if cache_entries == entries else []):
        if directory.stat().st_mode & 0o077:
            directory.chmod(0o700)
    _restricted_roots.add(root)
