"""The `bus-seg` command. Each subcommand imports its implementation lazily, so that `--help` is fast."""

import os
import sys

import typer

from bus_seg.cli import abus, datasets, inference, training
from bus_seg.core.errors import InputError

app = typer.Typer(
    help="Train, compare and apply breast ultrasound lesion models. Research software, not a medical device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (training, inference, datasets, abus):
    app.add_typer(module.commands)


def main() -> None:
    """Run the command in `sys.argv`. An input or file error exits with its message and no traceback."""
    from bus_seg.utils.progress import emitted_warnings, log_to_terminal

    # Idle OpenMP threads busy-wait, which makes training ten times slower when other processes use the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    log_to_terminal()
    emitted_warnings.clear()
    try:
        app()
    except InputError as error:
        sys.exit(str(error))
    except OSError as error:
        remedy = "Check the path, its permissions and the free disk space."
        sys.exit(f"{error.filename or 'File error'}: {error.strerror or error}. {remedy}")
