"""Names of a model's variants, from the overrides as the user typed them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# These do not change the trained model. Datasets enter a run's identity by their fingerprints instead.
NON_IDENTITY_SETTINGS = (
    "out",
    "data_dir",
    "logger",
    "workers",
    "dataset",
    "external",
    "combine",
    "report",
    "compile",
    "monitor",
    "keep_columns",
    "checkpoint_seconds",
    "test",
)
# Each of these has a field of its own in a run's records, or is a location.
COORDINATE_KEYS = ("name", "model", "dataset", "dataset.name", "dataset.root", "seed", "fold")
IGNORED_GROUPS = {"hydra", "launcher", *NON_IDENTITY_SETTINGS} - {"dataset", "combine"}
PATH_KEY = re.compile(r"init|teacher|combine|.*(pretrained|file)")
LEADING_DIRECTORIES = re.compile(r"[^\[\],]*/(?=[^\[\],/])")


@dataclass(frozen=True)
class Variant:
    """The overrides of one job, which name it in logs, tables, W&B and its directory.

    Args:
        overrides: Typed values by key, such as `{"loss": "hybrid", "optimizer.lr": "1e-3"}`. Only those that define
            the recipe are kept, and paths are reduced to their last component, because records leave the machine.
        swept: Keys that have several values in the sweep. They are kept sorted.
    """

    overrides: Mapping[str, str] = field(default_factory=dict)
    swept: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        overrides = {
            key: LEADING_DIRECTORIES.sub("", value) if PATH_KEY.fullmatch(key) or value.startswith("/") else value
            for key, value in sorted(self.overrides.items())
            if key not in COORDINATE_KEYS and re.split(r"[./]", key)[0] not in IGNORED_GROUPS
        }
        object.__setattr__(self, "overrides", overrides)
        object.__setattr__(self, "swept", tuple(key for key in overrides if key in self.swept))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Variant:
        """Return the variant that a job.json or summary.json records."""
        return cls(record["overrides"], tuple(record["swept"]))

    @property
    def swept_values(self) -> dict[str, str]:
        """The typed value of each swept key."""
        return {key: self.overrides[key] for key in self.swept}

    def format_name(self, model_name: str) -> str:
        """Return `model_name` followed by any swept values, as in `unet (augment=none, loss=hybrid)`."""
        values = ", ".join(f"{key}={value}" for key, value in self.swept_values.items())
        return f"{model_name} ({values})" if values else model_name

    def merge_with(self, other: Variant) -> Variant:
        """Add the keys that an earlier command typed for the same recipe. Its spelling of a value takes precedence."""
        return Variant({**self.overrides, **other.overrides}, (*self.swept, *other.swept))

    def to_record(self, model_name: str) -> dict[str, Any]:
        """Return the fields `variant`, `overrides` and `swept` of a run's records."""
        return {"variant": self.format_name(model_name), "overrides": dict(self.overrides), "swept": list(self.swept)}
