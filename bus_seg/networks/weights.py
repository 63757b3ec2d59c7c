"""The source of pretrained weights. This module imports neither timm nor torch."""

from pathlib import Path

from bus_seg.core.errors import InputError, get_first_line

Pretrained = bool | str  # true for the published weights, false for random ones, or the path of a weights file


def resolve_weights_file(path: str) -> Path:
    """Return the path of a weights file, which must exist."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{file}: does not exist. Set model.pretrained to true, false or a weights file.")
    return file


def make_weights_error(source: str, error: Exception) -> InputError:
    """Build the error for pretrained weights from `source` that failed to load with `error`."""
    return InputError(
        f"The starting weights {source} cannot be loaded ({get_first_line(error)[:200]}).\n"
        "Give a local file as model.pretrained=FILE, or start from random weights with model.pretrained=false."
    )
