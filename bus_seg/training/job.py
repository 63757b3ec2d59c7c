"""The life cycle that 2D and 3D jobs share: creation, dry run, locking and resumption."""

import logging
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from bus_seg.core.case import Case
from bus_seg.io.tables import read_result_rows
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.files import format_json, recover_transaction, write_json, write_text, write_transaction
from bus_seg.storage.migrations import replace_source_digests
from bus_seg.storage.outputs import create_runs_directory
from bus_seg.storage.run_directory import FORMAT_VERSION, RunDirectory, read_versioned_json
from bus_seg.training.config import resolve_config
from bus_seg.training.costs import StageTimer
from bus_seg.training.hardware import reserve_device
from bus_seg.training.identity import append_code_digest, describe_identity, describe_starting_weights
from bus_seg.training.placement import RunLocator
from bus_seg.training.recipe import Recipe
from bus_seg.training.settings import Settings
from bus_seg.training.tracking import Tracker
from bus_seg.training.variants import Variant
from bus_seg.utils.specs import find_targets, import_target, instantiate_spec

# A dry run builds the objects that these settings describe.
DRY_RUN_KEYS = ("model", "init", "image_size", "class_weights", "augment", "trainer", "logger", "callbacks", "abus")

log = logging.getLogger(__name__)


def create_job(config: DictConfig, variant: Variant | None = None, sweep_id: str | None = None) -> Job:
    """Resolve a composed config, load its datasets and return the job that it describes.

    Args:
        config: The composed config of one job.
        variant: The overrides that the user typed for this job.
        sweep_id: A unique name of the job's sweep, whose jobs then load each dataset once in each process.
    """
    timer = StageTimer()
    job = import_target(config.job).from_config(config, variant or Variant(), sweep_id)
    job.timer = timer
    return job


class Job(ABC):
    """One training run. A subclass supplies the data, the training and the scoring.

    Args:
        settings: The resolved settings.
        variant: The overrides that the user typed for this job.

    Attributes:
        objective: The summary key that a hyperparameter search maximises.
        timer: Times the job's stages, from the start of its creation.
    """

    objective: str

    def __init__(self, settings: Settings, variant: Variant) -> None:
        self.settings, self.variant, self.recipe = settings, variant, Recipe(settings)
        self.timer = StageTimer()

    @classmethod
    def from_config(cls, config: DictConfig, variant: Variant, sweep_id: str | None) -> Self:
        """Build the job from the arguments of `create_job`."""
        return cls(resolve_config(config), variant)

    @abstractmethod
    def get_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each training dataset, by name."""

    @abstractmethod
    def get_cases(self) -> Sequence[Case]:
        """Return all cases that are split."""

    @abstractmethod
    def get_subsets(self) -> Sequence[str]:
        """Return the subset of each case of `get_cases`."""

    @abstractmethod
    def build_models(self) -> None:
        """Build and discard the modules to train, with their starting weights, so that errors are raised."""

    @abstractmethod
    def train_and_score(self, directory: RunDirectory, tracker: Tracker, /, **options: Any) -> None:
        """Train or resume the run, score it, and write its summary last.

        Args:
            directory: The run directory, which the caller has locked.
            tracker: Receives the training curves and the final scores.
            **options: Keyword arguments for the Trainer.
        """

    def describe_starting_weights(self) -> str:
        """Return the name of the starting weights, as reports show it."""
        return describe_starting_weights(self.settings.model)

    def check(self) -> None:  # noqa: B027 (optional hook)
        """Raise `InputError` for a mistake that depends on this job's seed, fold or data."""

    def evaluate_new_datasets(self, directory: RunDirectory, /) -> None:
        """Add the scores that the settings request and the finished run in `directory` lacks."""
        log.info("%s: finished earlier, skipped.", directory.path)

    def has_same_data(self, directory: RunDirectory) -> bool:
        """Return whether a run of this job's recipe, seed and fold also has its split, and is therefore its run."""
        if not directory.split.exists():
            return True
        return [row["split"] for row in read_result_rows(directory.split)] == self.get_subsets()

    @cached_property
    def tracker(self) -> Tracker:
        """The tracker of the `logger` setting."""
        return instantiate_spec(self.settings.logger) if self.settings.logger else Tracker()

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The record fields that the settings and the data determine."""
        identity = describe_identity(self.settings, self.get_fingerprints(), self.get_cases())
        return identity | {"starting_weights": self.describe_starting_weights()}

    @property
    def origin(self) -> dict[str, Any]:
        """The fields that job.json, model.json and summary.json share."""
        return self.identity | self.variant.to_record(self.settings.model.name)

    @property
    def variant_name(self) -> str:
        """The model's name with this job's swept values."""
        return self.variant.format_name(self.settings.model.name)

    @property
    def dry_run_key(self) -> str:
        """A digest that is equal for jobs whose `validate_dry_run` builds the same objects."""
        return compute_digest([self.settings.resolved.get(key) for key in DRY_RUN_KEYS])

    def find_run_directory(self) -> RunDirectory:
        """Return this job's existing run directory, or the one that it would claim now."""
        return self._locator.locate(self.variant)[0]

    def claim_run_directory(self) -> RunDirectory:
        """Return this job's run directory, and create it with its job.json if it does not exist."""
        parent = self._locator.select_parent()
        create_runs_directory(parent.parents[1])
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / ".lock"):
            self._migrate_source_digests()
            directory, self.variant = self._locator.locate(self.variant)
            if not directory.job.exists():
                header = {"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex[:16]}
                write_json(directory.job, header | self.origin)
        return directory

    def validate_dry_run(self) -> None:
        """Build the Trainer, the tracker, the optimiser and the models, so that a mistake fails before any training."""
        # A cluster's login node has none of the GPUs that the job will get.
        self.recipe.trainer(accelerator="cpu", devices=1, logger=False)
        _ = self.tracker
        if self.settings.optimizer:
            optimizer = instantiate_spec(self.settings.optimizer, params=[torch.zeros(1, 1, requires_grad=True)])
            if self.settings.scheduler.get("_partial_"):
                instantiate_spec(self.settings.scheduler, optimizer=optimizer)
        self.build_models()

    def run(self, directory: RunDirectory) -> dict[str, Any]:
        """Train or resume the run in `directory` unless it is finished, and return its summary."""
        lock = FileLock(directory.lock)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("%s: locked by another process; waiting for it.", directory.path)
            lock.acquire()
        try:
            recover_transaction(directory.path)
            for leftover in (directory.failure, *directory.path.rglob(".partial-*")):
                shutil.rmtree(leftover, ignore_errors=True)
                leftover.unlink(missing_ok=True)
            self._record_swept_keys(directory)
            if directory.is_finished:
                self.evaluate_new_datasets(directory)
            else:
                write_text(
                    directory.config, yaml.safe_dump(self.settings.resolved, sort_keys=False, allow_unicode=True)
                )
                with self.tracker.track(directory), reserve_device(self.settings.trainer.options) as devices:
                    self.train_and_score(directory, self.tracker, **devices)
            directory.checkpoint.unlink(missing_ok=True)
        finally:
            lock.release()
        return read_versioned_json(directory.summary)

    @property
    def _locator(self) -> RunLocator:
        return RunLocator(self.settings, self.identity, self.has_same_data)

    def _migrate_source_digests(self) -> None:
        """Let the runs of earlier formats that were trained with today's user code match this job."""
        targets = set(find_targets({key: self.settings.resolved[key] for key in self.identity["settings"]}))
        digests = {append_code_digest(target, compute_file_digest): append_code_digest(target) for target in targets}
        if replacements := {old: new for old, new in digests.items() if old != new}:
            for run in self._locator.list_runs():
                replace_source_digests(run.path, replacements)

    def _record_swept_keys(self, directory: RunDirectory) -> None:
        """Rename an existing run if this command sweeps a key that the command that created it did not."""
        if set(self.variant.swept) - set(read_versioned_json(directory.job)["swept"]):
            fields = self.variant.to_record(self.settings.model.name)
            records = {
                path.name: read_versioned_json(path) for path in (directory.job, directory.summary) if path.exists()
            }
            write_transaction(
                directory.path, {name: format_json(record | fields).encode() for name, record in records.items()}
            )
