"""File names and format version of a run directory."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.storage.digests import compute_digest, drop_none_values
from bus_seg.storage.files import read_json, recover_transaction
from bus_seg.storage.migrations import migrate_record

FORMAT_VERSION = 3
DETECTION_KIND = "detection"  # `kind` of a summary of 3D results
BASE_MODEL_KIND = "parent"  # `kind` of a summary of a base model's scores on a fine-tuned run's test set


@dataclass(frozen=True)
class RunDirectory:
    """Paths of a run's files. The output of `evaluate` and `score` contains only the result files."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser())

    # The request
    job = property(lambda self: self.path / "job.json")
    config = property(lambda self: self.path / "config.yaml")
    split = property(lambda self: self.path / "split.csv")
    # Training state
    lock = property(lambda self: self.path / ".lock")
    checkpoint = property(lambda self: self.path / "resume.ckpt")
    history = property(lambda self: self.path / "history.csv")
    failure = property(lambda self: self.path / "failure.txt")
    # The model
    card = property(lambda self: self.path / "model.json")
    weights = property(lambda self: self.path / "weights.safetensors")
    onnx = property(lambda self: self.path / "model.onnx")  # replaces the weights in an export
    pickle = property(lambda self: self.path / "module.pickle")  # a module around a user-defined network
    training_index = property(lambda self: self.path / "seen.npz")
    # Results. The summary is written last, and marks the run as finished.
    cases = property(lambda self: self.path / "cases.csv")
    matches = property(lambda self: self.path / "matches.csv")
    lesions = property(lambda self: self.path / "lesions.csv")
    curve = property(lambda self: self.path / "curve.csv")
    masks = property(lambda self: self.path / "masks.zip")
    summary = property(lambda self: self.path / "summary.json")

    @property
    def base_model_results(self) -> RunDirectory:
        """The subdirectory with the base model's scores on a fine-tuned run's test set."""
        return RunDirectory(self.path / BASE_MODEL_KIND)

    def get_stage(self, name: str) -> RunDirectory:
        """Return the subdirectory in which the ABUS stage `name` trains."""
        return RunDirectory(self.path / "stages" / Path(name).name)

    @property
    def is_finished(self) -> bool:
        """Whether summary.json has been written."""
        return self.summary.is_file()


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a job.json, model.json or summary.json, and migrate its content to the current format."""
    recover_transaction(path.parent)
    record = read_json(path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: was not written by bus_seg (no format_version). Give a directory that it wrote.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format_version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade bus_seg."
        )
    if version < FORMAT_VERSION:
        try:
            record = migrate_record(record, version) | {"format_version": FORMAT_VERSION}
            if "recipe" in (origin := record.get("origin", record)):
                origin["recipe"] = compute_recipe_digest(origin)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is damaged ({error!r}). Copy the directory again.") from error
    return record


def compute_recipe_digest(origin: Mapping[str, Any]) -> str:
    """Return the digest shared by runs that differ only in seed, fold and external data.

    Args:
        origin: The content of a job.json or summary.json, or the `origin` of a model.json.
    """
    return compute_digest([drop_none_values(origin["settings"]), origin["trained_on"], origin["fingerprint"]])[:16]
