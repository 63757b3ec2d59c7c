"""Output directories. A manifest records the files that bus_seg wrote, and no other file is replaced or deleted."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock

from bus_seg.core.errors import InputError
from bus_seg.storage.digests import compute_file_digest
from bus_seg.storage.files import read_json, recover_transaction, write_transaction
from bus_seg.storage.names import is_system_file, normalize_name

MANIFEST_FILE = ".bus_seg_files.json"
RUNS_MARKER_FILE = ".bus_seg_output"  # marks a directory that holds only results


class ManifestEntry(NamedTuple):
    """The `kind` of result that a file belongs to, such as `report`, and the `digest` of its content as written."""

    kind: str
    digest: str


@dataclass
class OutputManifest:
    """The record of what bus_seg wrote to a directory.

    Attributes:
        files: The entry of each relative path.
        sources: The resolved path of the input file that each output name was assigned to.
    """

    files: dict[str, ManifestEntry] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> OutputManifest:
        """Complete any interrupted write in `directory` and return its manifest, which is empty if there is none."""
        recover_transaction(directory)
        if not (directory / MANIFEST_FILE).is_file():
            return cls()
        content = read_json(directory / MANIFEST_FILE)
        return cls({name: ManifestEntry(*entry) for name, entry in content["files"].items()}, content["sources"])

    def get_kind(self, directory: Path, name: str) -> str | None:
        """Return the kind of the file `name` in `directory`, or None unless bus_seg wrote it and it is unchanged."""
        entry, path = self.files.get(name), directory / name
        return entry.kind if entry and path.is_file() and compute_file_digest(path) == entry.digest else None


class OutputDirectory:
    """A directory for one kind of result. Creating the object writes nothing.

    Args:
        path: The directory, which need not exist.
        kind: The kind of result, such as `report`. Only files of the same kind are replaced.
        names: Relative paths that will be written, so that a conflict is reported before any work is done.
    """

    def __init__(self, path: str | Path, kind: str, names: Iterable[str] = ()) -> None:
        self.path, self.kind = Path(path).expanduser(), kind
        existing = next(parent for parent in (self.path, *self.path.absolute().parents) if parent.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"{existing}: is not a writable directory. Choose another --out.")
        self.manifest, self.lock = OutputManifest.read(self.path), FileLock(self.path / ".lock")
        self.check_replaceable(names)

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if any of the relative paths `names` exists and is not an unchanged earlier result."""
        for name in names:
            path = self.path / name
            existing = next((parent for parent in path.parents if parent.exists()), path)
            if not existing.is_dir():
                raise InputError(f"{existing}: is a file, where the results need a directory. Choose another --out.")
            if (path.exists() or path.is_symlink()) and self.manifest.get_kind(self.path, name) != self.kind:
                is_run = (self.path / "job.json").exists()
                cause = "is a run's" if is_run else "is no earlier result of this command, or was changed since"
                raise InputError(f"{path}: would be replaced, and {cause}. Choose another --out, or move the file.")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers during the block, so that a file can be read and rewritten. It is reentrant."""
        if self.lock.is_locked:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock:
            self.manifest = OutputManifest.read(self.path)
            for abandoned in self.path.glob(".partial-*/"):
                shutil.rmtree(abandoned, ignore_errors=True)
            yield

    def write(self, files: Mapping[str, bytes], outdated: Iterable[str] = (), durable: bool = True) -> None:
        """Write `files` in one transaction.

        Args:
            files: The content of each relative path.
            outdated: Relative paths to delete, if they are unchanged earlier results of the same kind.
            durable: Whether to sync the content to disk.
        """
        with self.acquire_lock():
            self.check_replaceable(files)
            manifest = self.manifest
            deleted = {
                name for name in outdated if name not in files and manifest.get_kind(self.path, name) == self.kind
            }
            manifest.files = {name: entry for name, entry in manifest.files.items() if name not in deleted}
            manifest.files |= {name: ManifestEntry(self.kind, xxhash.xxh3_128_hexdigest(files[name])) for name in files}
            changes = {MANIFEST_FILE: json.dumps(vars(manifest)).encode(), **dict.fromkeys(sorted(deleted)), **files}
            write_transaction(self.path, changes, durable)

    def replace(self, files: Mapping[str, bytes]) -> None:
        """Write `files` and delete the rest of the earlier result, so that none of it passes for part of this one."""
        with self.acquire_lock():
            self.write(files, list(self.manifest.files))

    def assign_names(self, paths: Sequence[Path], preferred_names: Sequence[str]) -> list[str]:
        """Return an output name for each input in `paths`: its earlier one, or its preferred one made unique."""
        sources, names = self.manifest.sources, []
        names_by_source, used_names = {path: name for name, path in sources.items()}, set(map(normalize_name, sources))
        for path, preferred_name in zip(paths, preferred_names, strict=True):
            source = path.resolve()
            if str(source) not in names_by_source:
                qualified = f"{source.parent.name}_{preferred_name}"
                candidates = chain([preferred_name, qualified], (f"{qualified}_{number}" for number in count(2)))
                name = next(candidate for candidate in candidates if normalize_name(candidate) not in used_names)
                names_by_source[str(source)], sources[name] = name, str(source)
                used_names.add(normalize_name(name))
            names.append(names_by_source[str(source)])
        return names


def create_runs_directory(path: str | Path) -> Path:
    """Create the output directory of a sweep. A new one is marked, so that inside a dataset it is not read as data."""
    directory = Path(path).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        (directory / RUNS_MARKER_FILE).touch()
    return directory


@contextmanager
def stage_new_directory(path: str | Path) -> Iterator[Path]:
    """Yield a staging directory whose content moves to `path` if the block succeeds. `path` must be new or empty."""
    directory = Path(path).expanduser().absolute()
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        if not all(is_system_file(entry.name) for entry in directory.iterdir()):
            raise InputError(f"{directory}: is not empty. Choose a new --out.")
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as staging:
            yield Path(staging)
            for entry in sorted(Path(staging).iterdir()):
                entry.rename(directory / entry.name)
