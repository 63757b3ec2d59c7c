"""Resolution of a RUN argument to the run or export directories that it stands for."""

from pathlib import Path
from typing import TYPE_CHECKING

from bus_seg.core.errors import InputError
from bus_seg.inference.card import ModelCard
from bus_seg.io.files import walk_directory
from bus_seg.storage.files import recover_transaction
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.utils.progress import warn_once

if TYPE_CHECKING:
    from bus_seg.datasets.training_index import TrainingIndex


PRETRAINED = "pretrained"
PRETRAINED_DIRECTORY = Path(__file__).parent / PRETRAINED


def resolve_run(run: str | Path) -> Path:
    """Return the directory that a RUN argument names. `pretrained` names the bundled model, if there is one."""
    if str(run) != PRETRAINED or not RunDirectory(PRETRAINED_DIRECTORY).card.is_file():
        return Path(run).expanduser()
    local_directory = Path(PRETRAINED).absolute()
    if local_directory.is_dir() and not is_pretrained(local_directory) and _list_runs(local_directory):
        raise InputError(
            f"`{PRETRAINED}` may mean the bundled model or the runs in {local_directory}. "
            f"Give that path for your runs, or {PRETRAINED_DIRECTORY} for the bundled model."
        )
    return PRETRAINED_DIRECTORY


def is_pretrained(directory: Path) -> bool:
    """Return whether `directory` is that of the bundled model, in which nothing may be written."""
    return directory.resolve() == PRETRAINED_DIRECTORY.resolve()


def find_members(run: str | Path) -> list[RunDirectory]:
    """Return the run or export that `run` names, or the seeds and folds of one recipe under that directory.

    Failed and unfinished runs are skipped with a warning.
    """
    root = RunDirectory(resolve_run(run))
    recover_transaction(root.path)
    if root.card.exists() or root.job.exists() or not root.path.is_dir():
        return [root]
    members = _skip_unfinished(_list_runs(root.path))
    members = [member for member in members if not member.onnx.exists()] or members  # A run precedes its export.
    by_recipe = {ModelCard.read(member.card).recipe_digest: member for member in members}
    if len(by_recipe) > 1:
        first, second, *_ = (member.path for member in by_recipe.values())
        raise InputError(
            f"{root.path}: holds runs of different recipes or data, such as {first} and {second}. "
            "Give one run, or a directory with the seeds or folds of one recipe."
        )
    return members or [root]


def load_training_index(run: str | Path) -> TrainingIndex:
    """Return the training data index of a run, or the union of the indices of an ensemble's members."""
    from bus_seg.datasets.training_index import TrainingIndex  # Slow to import, and not needed for prediction.

    return TrainingIndex.from_union([TrainingIndex.load(member.training_index) for member in find_members(run)])


def _list_runs(directory: Path) -> list[RunDirectory]:
    return [RunDirectory(path) for path, names in walk_directory(directory) if {"model.json", "job.json"} & {*names}]


def _skip_unfinished(members: list[RunDirectory]) -> list[RunDirectory]:
    for member in members:
        recover_transaction(member.path)
    unfinished = [member for member in members if member.job.exists() and not member.is_finished]
    if len(unfinished) == len(members):
        return members
    for member in unfinished:
        state = "failed" if member.failure.exists() else "is unfinished"
        warn_once(f"{member.path}: skipped, since the run {state}.")
    return [member for member in members if member not in unfinished]
