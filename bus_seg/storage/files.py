"""Atomic writes of one file or of several, and JSON files."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.storage.digests import compute_file_digest

PENDING_DIRECTORY_NAME = ".pending"


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. With `durable` it is synced to disk first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}{path.name[-12:]}")  # writers go by the extension
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_transaction(directory: Path, files: Mapping[str, bytes | None], durable: bool = True) -> None:
    """Write all of `files` or none, even if the process is killed. The caller holds the directory's lock.

    Args:
        directory: An existing directory.
        files: The content of each relative path, or None to delete the file.
        durable: Whether to sync the content to disk before the transaction commits.
    """
    recover_transaction(directory)
    # With unique names, a slow reader that recovers one transaction cannot touch the files of the next.
    plan_name = f"plan-{uuid.uuid4().hex}"
    staging = directory / f".partial-{plan_name}"
    staging.mkdir()
    try:
        plan = [
            (name, content is not None, _compute_digest_if_present(directory / name)) for name, content in files.items()
        ]
        staged = {f"{index}-{plan_name}": content or b"" for index, content in enumerate(files.values())}
        for name, content in {**staged, plan_name: json.dumps(plan).encode()}.items():
            with (staging / name).open("wb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        staging.rename(directory / PENDING_DIRECTORY_NAME)  # the commit: from here on, the next reader completes it
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    recover_transaction(directory)


def recover_transaction(directory: Path) -> None:
    """Complete a committed transaction in `directory`, if there is one. A file that was changed since is kept."""
    pending = directory / PENDING_DIRECTORY_NAME
    for plan_path in pending.glob("plan*"):
        with suppress(FileNotFoundError):  # another process has just completed it
            for index, (name, has_content, *digests) in enumerate(json.loads(plan_path.read_bytes())):
                target = directory / name
                if Path(name).is_absolute() or ".." in Path(name).parts or target.parent.is_symlink():
                    raise InputError(f"{pending}: would change {name}, which lies outside {directory}. Delete it.")
                if digests:
                    staged = pending / f"{index}-{plan_path.name}"
                    is_edited = _compute_digest_if_present(target) not in (None, *digests)
                else:  # format version 2 recorded no digests
                    staged = pending / str(index)
                    is_edited = target.exists() and target.stat().st_mtime_ns > plan_path.stat().st_mtime_ns
                _apply_change(staged, target, has_content, is_edited)
            plan_path.unlink()
    with suppress(OSError):
        pending.rmdir()


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically to `path`, as UTF-8 with its line endings unchanged."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    """Write the result of `format_json` atomically to `path`."""
    write_text(path, format_json(value))


def format_json(value: Any) -> str:
    """Return `value` as indented JSON, with null for NaN and infinities."""
    return json.dumps(_replace_non_finite(value), indent=2, ensure_ascii=False) + "\n"


def read_json(path: Path) -> Any:
    """Return the parsed JSON file at `path`, or raise `InputError`."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path}: cannot be read as JSON ({cause}). Restore or correct it.") from None


def _compute_digest_if_present(path: Path) -> str | None:
    try:
        return compute_file_digest(path) if path.is_file() else None
    except InputError:
        if path.exists():
            raise
        return None  # another process has just deleted it


def _apply_change(staged: Path, target: Path, has_content: bool, is_edited: bool) -> None:
    if not staged.exists():  # it was applied before the interruption
        return
    if has_content and not is_edited:
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another process has just applied it
            staged.replace(target)
    elif not is_edited:
        target.unlink(missing_ok=True)
    staged.unlink(missing_ok=True)


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
