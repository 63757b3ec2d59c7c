"""The task function that a Hydra launcher calls for each job of a sweep."""

import gc
import logging
import math
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.multiprocessing import ProcessRaisedException

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.files import write_text
from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory
from bus_seg.training.job import create_job
from bus_seg.training.logs import configure_logging
from bus_seg.training.overrides import split_override
from bus_seg.training.placement import sanitize_directory_name
from bus_seg.training.progress import format_progress
from bus_seg.training.variants import NON_IDENTITY_SETTINGS, Variant

SIGTERM_EXIT_STATUS = 143

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VariantParser:
    """Derives a job's `Variant` from its overrides.

    Args:
        swept_keys: Keys that have several values in the sweep.
        inherited_overrides: Overrides that `init=RUN` added, which the user did not type.
    """

    swept_keys: tuple[str, ...]
    inherited_overrides: frozenset[str]

    def parse(self, overrides: Sequence[str]) -> Variant:
        """Return the variant of the job with `overrides`."""
        typed = (split_override(line) for line in overrides if line not in self.inherited_overrides)
        return Variant(dict(typed), self.swept_keys)


@dataclass(frozen=True)
class JobRunner:
    """Runs one job and keeps its record current. Launchers pickle it into other processes.

    Args:
        sweep_directory: Where the records of the command's jobs are.
        variant_parser: Names the job.
        job_count: Number of jobs in the sweep, or None if its sweeper does not tell.
        sweep_id: As in `create_job`.
    """

    sweep_directory: SweepDirectory
    variant_parser: VariantParser
    job_count: int | None
    sweep_id: str | None = None

    def __call__(self, config: DictConfig) -> float:
        """Run the job, and return its validation score for a sweeper to maximise, or NaN if it failed."""
        configure_logging()
        hydra_config = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)  # unresolved: a path may contain "${"
        index, variant = hydra_config.job.num, self.variant_parser.parse(overrides)
        config = remove_launcher_settings(config)
        record = self.sweep_directory.read_job(index) or describe_job(config, variant)
        with self.sweep_directory.lock_job(index):
            record = self._run(index, replace(record, status=JobStatus.RUNNING), config, variant)
            with suppress(OSError):  # the disk may be full
                self.sweep_directory.write_job(index, record)
        gc.collect()  # a Trainer and its module refer to each other
        torch.cuda.empty_cache()
        return math.nan if record.score is None else record.score

    def _run(self, index: int, record: JobRecord, config: DictConfig, variant: Variant) -> JobRecord:
        """Return the record of the finished or failed job. Only an interruption of the whole process raises."""
        start_time, directory = time.monotonic(), None
        try:
            self.sweep_directory.write_job(index, record)
            log.info("%s", format_progress(index, record, self.sweep_directory.read_jobs(), self.job_count))
            job = create_job(config, variant, self.sweep_id)
            directory = job.claim_run_directory()
            record = replace(record, directory=directory.path.resolve(), trained_on=job.origin["trained_on"])
            self.sweep_directory.write_job(index, record)
            was_finished = directory.is_finished
            score = job.run(directory)[job.objective]
        except SIGTERMException:
            raise SystemExit(SIGTERM_EXIT_STATUS) from None
        except (Exception, SystemExit) as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning converts Ctrl-C to SystemExit
                raise error.__context__ from None
            if isinstance(error, SystemExit) and _is_raised_by("submitit", error):  # it has requeued this job
                self.sweep_directory.write_job(index, replace(record, status=JobStatus.PENDING))
                raise
            message = _describe_error(error)
            log.error("  failed: %s", message)
            if directory:
                with suppress(OSError):  # the disk may be full
                    write_text(directory.failure, f"{message}\n\n{traceback.format_exc()}")
            return replace(record, status=JobStatus.FAILED, error=message)
        seconds = None if was_finished else time.monotonic() - start_time
        return replace(record, status=JobStatus.FINISHED, score=score, training_seconds=seconds)


def describe_job(config: DictConfig, variant: Variant) -> JobRecord:
    """Return the pending record of the job with `config` and `variant`, without loading its data."""
    values: Any = OmegaConf.to_container(config)
    ignored_keys = set(NON_IDENTITY_SETTINGS) - {"dataset", "combine"}
    dataset_names = [config.dataset.get("name") or config.dataset.get("layout"), *config.combine]
    trained_on = "+".join(dict.fromkeys(Path(str(name)).name for name in dataset_names))
    experiment, model = str(config.name), str(config.model.name)
    directory_names = map(sanitize_directory_name, (experiment, model, trained_on))
    return JobRecord(
        key=compute_digest({key: value for key, value in values.items() if key not in ignored_keys}),
        experiment=experiment,
        model=model,
        trained_on=trained_on,
        seed=config.seed,
        fold=config.fold if config.split.get("folds") else None,
        parent_directory=Path(config.out).expanduser().resolve().joinpath(*directory_names),
        **variant.to_record(model),
    )


def remove_launcher_settings(config: DictConfig) -> DictConfig:
    """Remove `jobs_per_gpu`, which only the launcher reads, from `config`, and return `config`."""
    with open_dict(config):
        config.pop("jobs_per_gpu", None)
    return config


def _is_raised_by(package: str, error: BaseException) -> bool:
    """Check every frame, since the last one is W&B's if it has wrapped `sys.exit`."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == package for module in modules)


def _describe_error(error: BaseException) -> str:
    if isinstance(error, ProcessRaisedException):  # its message is the traceback of a DDP process
        return str(error).strip().splitlines()[-1]
    message = get_first_line(error)
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}"
