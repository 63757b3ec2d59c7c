"""Submission of a sweep's jobs to Hydra's launcher."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext
from omegaconf import OmegaConf

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory
from bus_seg.training.entry import JobRunner
from bus_seg.training.sweep_plan import SweepPlan
from bus_seg.utils.progress import get_compute_thread_count, get_cpu_count

POLL_SECONDS = 5

log = logging.getLogger(__name__)


def count_parallel_jobs(jobs_per_gpu: Any, devices: Any) -> int:
    """Return the number of jobs that `launcher=joblib` runs at a time.

    Args:
        jobs_per_gpu: Number of jobs on each GPU. A machine without a GPU counts as one.
        devices: The setting `trainer.devices`.
    """
    if type(jobs_per_gpu) is not int or jobs_per_gpu < 1:
        raise InputError(f"jobs_per_gpu must be an integer of at least 1, got {jobs_per_gpu!r}.")
    has_device_count = isinstance(devices, int) and devices > 0
    return jobs_per_gpu * max(torch.cuda.device_count() // devices if has_device_count else 1, 1)


OmegaConf.register_new_resolver("bus_seg.parallel_jobs", count_parallel_jobs, replace=True)


class JobLauncher:
    """Records jobs and runs them with the launcher that `hydra.launcher` configures.

    Args:
        plan: The sweep.
        sweep_directory: Where the jobs' records and the launcher's logs go.

    Attributes:
        parallel_count: Maximum number of jobs that joblib runs at a time; 1 with any other launcher.
        job_count: Total number of jobs, for progress lines.
    """

    def __init__(self, plan: SweepPlan, sweep_directory: SweepDirectory) -> None:
        self._plan, self._config, self._directory = plan, plan.config, sweep_directory
        self._config.hydra.sweep.dir = str(sweep_directory.path).replace("${", r"\${")
        self._context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(self._config))
        self._next_index = 0
        self.job_count: int | None = None
        self.parallel_count = 1
        if "n_jobs" in self._config.hydra.launcher:
            import joblib

            self.parallel_count = joblib.effective_n_jobs(self._config.hydra.launcher.n_jobs)

    @contextmanager
    def notify_callbacks(self) -> Iterator[None]:
        """Call the multirun hooks of `hydra.callbacks` around the block."""
        self._context.callbacks.on_multirun_start(config=self._config, config_name="config")
        yield
        self._context.callbacks.on_multirun_end(config=self._config, config_name="config")

    def launch(self, jobs: Sequence[list[str]], trials: Sequence[int] | None = None) -> list[JobRecord]:
        """Record `jobs` as pending, run them, and return their final records.

        Args:
            jobs: The overrides of each job.
            trials: The trial number of each job, in a hyperparameter search.
        """
        first_index, self._next_index = self._next_index, self._next_index + len(jobs)
        records = [self._plan.describe_job(overrides) for overrides in jobs]
        for offset, record in enumerate(records):
            self._directory.write_job(first_index + offset, replace(record, trial=trials[offset] if trials else None))
        if "submitit_folder" in self._config.hydra.launcher:
            log.info("Submitting %d jobs. For progress: bus-seg status %s", len(jobs), self._directory.runs_directory)
        batch_size = self._config.hydra.sweeper.get("max_batch_size") or len(jobs)
        for batch_index, batch in enumerate(itertools.batched(jobs, batch_size, strict=False)):
            self._launch_batch(batch, first_index + batch_index * batch_size)
        return self._directory.read_jobs()[first_index:]

    def run_sweeper_plugin(self) -> list[JobRecord]:
        """Let the plug-in that `hydra.sweeper` configures choose and launch the jobs, and return their records."""
        arguments = [str(override.input_line) for override in self._plan.task_overrides.values()]
        with self._divide_cores(self.parallel_count):
            Plugins.instance().instantiate_sweeper(**self._get_plugin_arguments()).sweep(arguments)
        return self._directory.read_jobs()

    def _launch_batch(self, jobs: Sequence[list[str]], first_index: int) -> None:
        try:
            with self._divide_cores(min(self.parallel_count, len(jobs))):
                launcher = Plugins.instance().instantiate_launcher(**self._get_plugin_arguments())
                for result in launcher.launch(jobs, initial_job_idx=first_index):
                    _ = result.return_value  # raises what the task function raised
        except Exception as error:  # a job's own errors are in its record; this is a rejected or killed process
            message = f"The launcher failed with {type(error).__name__}: {get_first_line(error)}"
            if all(job.status is JobStatus.PENDING for job in self._directory.read_jobs()[first_index:]):
                raise InputError(f"{message}\nNo job has run. Check the settings under hydra.launcher.") from error
            log.error("%s", message)
            while any(job.status is JobStatus.RUNNING for job in self._directory.read_jobs()):
                time.sleep(POLL_SECONDS)

    @contextmanager
    def _divide_cores(self, process_count: int) -> Iterator[None]:
        """Make each of joblib's `process_count` processes size its threads and workers by its fraction of the cores."""
        environment = {}
        if self.parallel_count > 1:
            self._config.hydra.launcher.n_jobs = process_count
        if process_count > 1:
            core_count = max(get_cpu_count() // process_count, 1)
            environment = dict.fromkeys(("PYTHON_CPU_COUNT", "OPENCV_FOR_THREADS_NUM"), str(core_count))
            environment["OMP_NUM_THREADS"] = str(min(get_compute_thread_count(), core_count))
        with env_override(environment):
            yield

    def _get_plugin_arguments(self) -> dict[str, Any]:
        runner = JobRunner(self._directory, self._plan.variant_parser, self.job_count, self._plan.sweep_id)
        return {"hydra_context": self._context, "task_function": runner, "config": self._config}
