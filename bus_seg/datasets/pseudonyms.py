"""Keyed hashes of patient identifiers. The key never enters a run or an export, so they cannot be enumerated."""

import hmac
import os
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from bus_seg.core.case import Case, IdentifierSource
from bus_seg.core.errors import InputError
from bus_seg.storage.cache import get_cache_directory

KEY_VARIABLE = "BUS_SEG_KEY_FILE"
KEY_BYTES = 32
PATH_SOURCES = (IdentifierSource.FILE_NAME, IdentifierSource.VIEW_NAME, IdentifierSource.PSEUDONYM)


def compute_pseudonym(text: str) -> str:
    """Return `KEY_ID-HASH`: an id of this user's key, and the HMAC of `text` under that key."""
    key = _load_key(os.environ.get(KEY_VARIABLE))
    return f"{_compute_key_id(key)}-{hmac.digest(key, text.encode(errors='surrogatepass'), 'sha256')[:10].hex()}"


def get_key_id() -> str:
    """Return the id of this user's key."""
    return _compute_key_id(_load_key(os.environ.get(KEY_VARIABLE)))


def parse_key_id(pseudonym: str) -> str:
    """Return the id of the key under which `pseudonym` was computed."""
    return pseudonym.partition("-")[0]


def to_shareable_id(name: str, case: Case | None) -> str:
    """Return `name`, or its pseudonym if the id of `case` may contain a patient identifier.

    Args:
        name: The id or key of `case`, such as the name of the group that it leads.
        case: None if the case is not available, in which case `name` is always replaced.
    """
    if case is None:
        return compute_pseudonym(name)
    if case.registry or case.extra.get("simulated") == "yes":
        return name
    values = [case.patient, *(identifier.value for identifier in case.identifiers if not identifier.is_tentative)]
    is_revealing = any(identifier.source in PATH_SOURCES for identifier in case.identifiers) or any(
        value.casefold().lstrip("0") in case.id.casefold() for value in values if value
    )
    return compute_pseudonym(name) if is_revealing else name


@cache
def _compute_key_id(key: bytes) -> str:
    return hmac.digest(key, b"key id", "sha256")[:4].hex()


@cache
def _load_key(configured_path: str | None) -> bytes:
    if configured_path:
        path = Path(configured_path).expanduser()
    else:
        # The cache may be deleted at any time, so it holds the key only where the home directory is read-only.
        with suppress(OSError):
            return _read_or_create_key(platformdirs.user_data_path("bus_seg") / "patient_key")
        path = get_cache_directory("keys") / "patient_key"
    try:
        return _read_or_create_key(path)
    except OSError as error:
        raise InputError(
            f"{path}: cannot hold the key for patient ids ({error.strerror}). Set {KEY_VARIABLE} to a writable path."
        ) from None


def _read_or_create_key(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_name(f"{path.name}.partial")
                partial.touch(mode=0o600)
                partial.write_text(secrets.token_hex(KEY_BYTES))
                partial.replace(path)
    key = path.read_bytes().strip()
    if len(key) < KEY_BYTES:
        raise InputError(
            f"{path}: the key for patient ids must have at least {KEY_BYTES} characters, got {len(key)}. "
            "Restore the file, or delete it to generate a new key."
        )
    return key
