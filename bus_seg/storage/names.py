"""Normalisation and filtering of file names."""

import unicodedata


def normalize_name(text: str) -> str:
    """Return `text` in a form that is equal for names that macOS or Windows treat as equal."""
    return unicodedata.normalize("NFC", text).casefold()


def is_system_file(name: str) -> bool:
    """Return whether `name` is that of a hidden file, an office lock file or a file manager's metadata."""
    return name.startswith((".", "~$")) or name.lower() in {"__macosx", "thumbs.db", "desktop.ini"}
