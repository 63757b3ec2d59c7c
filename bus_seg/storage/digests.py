"""Content digests of values and files."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from bus_seg.core.errors import InputError


def compute_digest(value: Any) -> str:
    """Return a hexadecimal digest of a JSON-serialisable `value`, independent of the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def drop_none_values(value: Any) -> Any:
    """Return nested dicts without their None values, so that a new optional setting changes no run's digest."""
    if isinstance(value, dict):
        return {name: drop_none_values(item) for name, item in value.items() if item is not None}
    return value


def compute_file_digest(path: Path) -> str:
    """Return a hexadecimal digest of the file at `path`. It is cached by the file's size and timestamps."""
    try:
        status = path.stat()
        return _hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path, or restore the file.") from None


@lru_cache(maxsize=65536)
def _hash_file(path: Path, *version: int) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()
