"""`bus-seg train`: validates a sweep, runs its jobs, and collects their outcomes."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from omegaconf import OmegaConf

from bus_seg.core.errors import InputError
from bus_seg.storage.outputs import create_runs_directory
from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory
from bus_seg.training.config import CONFIG_MODULE, initialize_hydra
from bus_seg.training.launcher import JobLauncher
from bus_seg.training.logs import configure_logging
from bus_seg.training.overrides import parse_arguments
from bus_seg.training.placement import sanitize_directory_name
from bus_seg.training.sweep_plan import SweepPlan
from bus_seg.utils.specs import instantiate_spec

INSPECTION_FLAGS = {"--cfg", "-c", "--info", "-i", "--help", "-h", "--hydra-help"}
GRID_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
OPTUNA_SWEEPER = "bus_seg.training.tuning.SearchSettings"


@dataclass(frozen=True)
class Sweep:
    """The outcome of `run_sweep`. After a hyperparameter search, it describes the best trial.

    Attributes:
        folders: Run directories of the jobs that claimed one, in job order.
        failures: One line for each job that did not finish.
        report: Directory for the report, if the setting `report` asks for one.
        directory: The directory under `<out>/.sweeps` that records the jobs.
        best_overrides: The searched settings of the best trial, as `key=value`.
    """

    folders: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    report: Path | None = None
    directory: Path | None = None
    best_overrides: list[str] = field(default_factory=list)


def run_sweep(arguments: Sequence[str]) -> Sweep:
    """Run the jobs that `arguments`, those of `bus-seg train`, describe. A single run is a sweep of one job."""
    configure_logging()
    overrides, config_directory = parse_arguments(arguments)
    if INSPECTION_FLAGS & set(overrides):
        _print_hydra_information([*overrides, *(["--config-dir", str(config_directory)] if config_directory else [])])
        return Sweep()
    with initialize_hydra():
        plan = SweepPlan(overrides, config_directory)
        search = _create_search(plan)
        jobs = plan.validate_jobs()
        settings = jobs[0].settings
        directory = SweepDirectory.create(create_runs_directory(settings.out))
        launcher, best_overrides = JobLauncher(plan, directory), []
        with launcher.notify_callbacks():
            if search:
                records, best_overrides = search.run(launcher, jobs, directory.path.parent)
            elif plan.config.hydra.sweeper._target_ == GRID_SWEEPER:
                del jobs  # they hold their datasets
                launcher.job_count = len(grid := plan.list_jobs())
                records = launcher.launch(grid)
            else:
                records = launcher.run_sweeper_plugin()
    return Sweep(
        folders=[record.directory for record in records if record.directory],
        failures=[_describe_failure(record) for record in records if record.status is not JobStatus.FINISHED],
        report=settings.out / sanitize_directory_name(settings.name) / "report" if settings.report else None,
        directory=directory.path,
        best_overrides=best_overrides,
    )


def _create_search(plan: SweepPlan) -> Any:
    """Return the `OptunaSearch` that `hydra/sweeper=optuna` selects, or None for any other sweeper."""
    sweeper: Any = OmegaConf.to_container(plan.config.hydra.sweeper, resolve=True)
    target = sweeper["_target_"]
    if target == OPTUNA_SWEEPER:
        from bus_seg.training.tuning import OptunaSearch

        return OptunaSearch(instantiate_spec(sweeper), plan)
    for override in plan.task_overrides.values():
        if target == GRID_SWEEPER and override.is_interval_sweep():
            raise InputError(f"{override.input_line} is an interval. Add hydra/sweeper=optuna, or list its values.")
    return None


def _describe_failure(record: JobRecord) -> str:
    return f"{record.directory or record.label}: {record.error or 'did not finish; repeat the command to resume'}"


def _print_hydra_information(arguments: list[str]) -> None:
    """Handle `--help`, `--cfg` and `--info`, which Hydra reads only from `sys.argv`."""
    # argparse rejects one of Hydra 1.3's help texts, which is converted to a string only when it is shown.
    unchecked_help = patch.object(ArgumentParser, "_check_help", create=True)
    with patch.object(sys, "argv", ["bus-seg", *arguments]), unchecked_help:
        hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(_print_hydra_information)()
