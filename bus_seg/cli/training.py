"""Subcommands that run, monitor and report sweeps."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from bus_seg.cli.options import DataDirectory, OutputDirectory
from bus_seg.cli.output import exit_on_failures, print_jobs
from bus_seg.core.errors import InputError

HYDRA_CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

commands = Typer()


@commands.command("demo")
def run_demo(output_directory: OutputDirectory = Path("demo")) -> None:
    """Sweep two models and two seeds on simulated images, and write a report."""
    _run_sweep(["experiment=demo", f"out={output_directory}"])


@commands.command("train", context_settings=HYDRA_CONTEXT)
def train_models(context: Context) -> None:
    """Train a run or a sweep, as in: train -m model=unet,yolo11n dataset=busi seed=0,1 data_dir=DIR"""
    _run_sweep(context.args)


@commands.command("status")
def show_status(runs: Annotated[list[Path], Argument(help="The `out` directory of train, or a part of it.")]) -> None:
    """List each requested job as pending, running, finished or failed."""
    from bus_seg.storage.sweeps import read_jobs

    if not (jobs := read_jobs(runs)):
        raise InputError(f"{runs[0]}: contains no job. Pass the `out` directory of bus-seg train.")
    print_jobs(jobs)


@commands.command("report")
def build_report(
    runs: Annotated[list[Path], Argument(help="Directories that contain runs, or results of evaluate and score.")],
    output_directory: OutputDirectory,
    data_directory: DataDirectory = None,
    by: Annotated[list[str] | None, Option(help="An additional column of cases.csv to stratify Dice by.")] = None,
    images: Annotated[bool, Option(help="Show example cases, which are patient images.")] = True,
    reference: Annotated[
        str | None,
        Option(
            help="Test every other entry against this one: its name in the leaderboard, or settings like loss=dice."
        ),
    ] = None,
) -> None:
    """Write tables, figures and one HTML page."""
    from bus_seg.report.build import write_report

    write_report(runs, output_directory, data_directory, by or (), images, reference)


@commands.command("dashboard")
def save_dashboard(entity: str, project: Annotated[str, Argument()] = "bus_seg") -> None:
    """Save a preconfigured dashboard to a W&B project."""
    from bus_seg.training.dashboard import build_workspace

    print(build_workspace(entity, project).save().url)


def _run_sweep(arguments: list[str]) -> None:
    from bus_seg.training.sweep import run_sweep

    sweep = run_sweep(arguments)
    if sweep.report and len(sweep.failures) < len(sweep.folders):
        from bus_seg.report.build import write_report

        write_report(list(filter(None, [*sweep.folders, sweep.directory])), sweep.report)
    if sweep.best_overrides:
        print(shlex.join(sweep.best_overrides))
    exit_on_failures(sweep.failures, "jobs")
