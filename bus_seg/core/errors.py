"""Errors that a user can correct."""

from collections.abc import Sequence


class InputError(ValueError):
    """An invalid file or setting. The message names the file or parameter, the cause and the remedy."""


def raise_first(problems: Sequence[str], hint: str = "") -> None:
    """Raise the first of `problems`, if any, as an `InputError`. With several, add their count and `hint`."""
    if len(problems) > 1:
        raise InputError(f"{problems[0]}\nThere are {len(problems)} problems in all. {hint}".rstrip())
    if problems:
        raise InputError(problems[0])


def get_first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its type's name if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
