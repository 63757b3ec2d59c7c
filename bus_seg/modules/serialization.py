"""Serialisation of a module's arguments to the plain values that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from bus_seg.core.errors import InputError
from bus_seg.storage.migrations import migrate_spec
from bus_seg.utils.specs import check_trust, get_config, instantiate_spec

NOT_SAVED = "not saved"


@dataclass(frozen=True)
class UnsavedArgument:
    """A placeholder for the user's own object in `argument`, which a checkpoint could hold only as a pickle."""

    argument: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f"The checkpoint does not hold your own {self.argument}. "
            f"Pass it again, as in load_from_checkpoint(path, {self.argument}=...)."
        )


def serialize_argument(value: Any) -> Any:
    """Return the spec of `value`, a network, loss, optimiser or scheduler, or `NOT_SAVED` if it has none."""
    return None if value is None else get_config(value) or NOT_SAVED


def deserialize_argument(value: Any, argument: str) -> Any:
    """Return the object for the parameter `argument`, whether `value` is that object or its serialised form."""
    if isinstance(value, str) and value == NOT_SAVED:
        return UnsavedArgument(argument)() if argument == "network" else UnsavedArgument(argument)
    if isinstance(value, Mapping):
        spec = migrate_spec(dict(value))
        check_trust(spec, "The checkpoint")
        return instantiate_spec(spec) if spec else None
    return value
