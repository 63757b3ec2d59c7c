"""Records of the jobs that sweeps requested, and their current status."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from filelock import FileLock, Timeout

from bus_seg.core.errors import InputError
from bus_seg.storage.files import read_json, write_json
from bus_seg.storage.run_directory import RunDirectory, read_versioned_json

SWEEPS_DIRECTORY_NAME = ".sweeps"
RECORD_FILE = "record.json"
RUN_DEPTH = 4  # <out>/<experiment>/<model>/<dataset>/<run>
INTERRUPTED = "interrupted; repeat the command to resume"


class JobStatus(StrEnum):
    """State of a requested job."""

    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True)
class JobRecord:
    """One requested job.

    Attributes:
        key: Digest of the job's settings, equal in every command that requests the job.
        experiment: The `name` setting.
        model: Model name.
        trained_on: Training dataset name; before the job starts, the name in its settings.
        seed: Random seed.
        fold: Fold index, or None without k-fold.
        variant: Model name with the swept settings, as in "unet (loss=dice)".
        parent_directory: Directory that contains, or will contain, the run directory.
        overrides: Settings that affect the model, as typed.
        swept: Keys that have several values in the sweep.
        trial: Trial number in a hyperparameter search.
        status: State of the job.
        error: One-line cause of a failure.
        directory: Run directory, or None until the job has claimed one.
        score: Validation score of a finished job.
        training_seconds: Wall-clock duration of a finished job, or None if it had no model to train.
    """

    key: str
    experiment: str
    model: str
    trained_on: str
    seed: int
    fold: int | None
    variant: str
    parent_directory: Path
    overrides: dict[str, str] = field(default_factory=dict)
    swept: list[str] = field(default_factory=list)
    trial: int | None = None
    status: JobStatus = JobStatus.PENDING
    error: str | None = None
    directory: Path | None = None
    score: float | None = None
    training_seconds: float | None = None

    @property
    def label(self) -> str:
        """The job's name in progress lines, as in "unet (loss=dice) on busi, seed 0"."""
        fold = "" if self.fold is None else f", fold {self.fold}"
        return f"{self.variant} on {self.trained_on}, seed {self.seed}{fold}"


@dataclass(frozen=True)
class SweepDirectory:
    """`<out>/.sweeps/<start time>`, which has a subdirectory for each job of one command, named by its index."""

    path: Path

    @classmethod
    def create(cls, runs_directory: Path) -> SweepDirectory:
        """Create the directory of a new command under `runs_directory`, the `out` setting."""
        parent = runs_directory.resolve() / SWEEPS_DIRECTORY_NAME
        parent.mkdir(exist_ok=True)
        path = Path(tempfile.mkdtemp(prefix=datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f-"), dir=parent))
        path.chmod(parent.stat().st_mode)  # mkdtemp's 0o700 would hide the records from colleagues
        return cls(path)

    @property
    def runs_directory(self) -> Path:
        """The `out` directory. Records store paths relative to it, so that it can be moved."""
        return self.path.parents[1]

    def write_job(self, index: int, job: JobRecord) -> None:
        """Write or replace the record of job `index`."""
        content = asdict(job)
        for name in ("parent_directory", "directory"):
            if path := content[name]:
                content[name] = path.relative_to(self.runs_directory, walk_up=True).as_posix()
        write_json(self.path / str(index) / RECORD_FILE, content)

    def read_job(self, index: int) -> JobRecord | None:
        """Return the record of job `index` as it was last written, or None if there is none."""
        path = self.path / str(index) / RECORD_FILE
        if not path.is_file():
            return None
        content = read_json(path)
        try:
            for name in ("parent_directory", "directory"):
                content[name] = content[name] and self.runs_directory / content[name]
            return JobRecord(**content | {"status": JobStatus(content["status"])})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: is not a valid job record ({error!r}). Remove the file.") from error

    def read_jobs(self) -> list[JobRecord]:
        """Return all records in job order. A running job whose process has died is returned as failed."""
        jobs = []
        for index in sorted(int(path.name) for path in self.path.iterdir() if path.name.isdecimal()):
            job = self.read_job(index)
            if job and job.status is JobStatus.RUNNING and not is_locked(self._get_lock_path(index)):
                job = self.read_job(index)  # it may have ended since the first read
                if job and job.status is JobStatus.RUNNING:
                    job = replace(job, status=JobStatus.FAILED, error=INTERRUPTED)
            if job:
                jobs.append(job)
        return jobs

    @contextmanager
    def lock_job(self, index: int) -> Iterator[None]:
        """Hold the lock by which readers know that the process of job `index` is alive."""
        with FileLock(self._get_lock_path(index)):
            yield

    def _get_lock_path(self, index: int) -> Path:
        return self.path / str(index) / ".lock"


def read_jobs(roots: Iterable[str | Path]) -> list[JobRecord]:
    """Return every requested job under `roots` with its current status, in the order of the requests.

    A job that several commands requested appears once. Run directories that no sweep recorded are included.

    Args:
        roots: `out` directories, any directories above or below them, or sweep directories.
    """
    root_paths = {Path(root).expanduser().resolve() for root in roots}
    if missing := sorted(root for root in root_paths if not root.is_dir()):
        raise InputError(f"{missing[0]}: is not a directory. Check the path.")
    run_paths, sweep_paths = _find_directories(root_paths)
    latest_jobs: dict[tuple[Path, str], JobRecord] = {}
    named_keys = set()
    for sweep in map(SweepDirectory, sorted(sweep_paths)):
        for job in sweep.read_jobs():
            key = (sweep.runs_directory, job.key)
            latest_jobs[key] = _merge_requests(latest_jobs.get(key), job)
            if sweep.path in root_paths:
                named_keys.add(key)
    jobs: dict[object, JobRecord] = {}
    for key, job in latest_jobs.items():
        location = job.directory or job.parent_directory
        if key in named_keys or not root_paths.isdisjoint([location, *location.parents]):
            identity = job.directory.resolve() if job.directory else key
            if identity not in jobs or job.status is JobStatus.RUNNING:
                jobs[identity] = job
    jobs |= {path: _read_unrecorded_run(RunDirectory(path)) for path in sorted(run_paths - jobs.keys())}
    return [_update_status(job) for job in jobs.values()]


def _find_directories(roots: set[Path]) -> tuple[set[Path], set[Path]]:
    """Return the run directories under `roots`, and the sweep directories that may have requested jobs there."""
    run_paths, visited = set(), set()
    for root in roots:
        for directory, subdirectories, file_names in root.walk(follow_symlinks=True):
            resolved = directory.resolve()
            if RunDirectory(resolved).job.name in file_names:
                run_paths.add(resolved)
            is_leaf = resolved in visited or resolved in run_paths
            subdirectories[:] = [name for name in subdirectories if not is_leaf and not name.startswith(".")]
            visited.add(resolved)
    candidates = visited | {parent for root in roots for parent in root.parents[:RUN_DEPTH]}
    sweep_paths = {path for directory in candidates for path in directory.glob(f"{SWEEPS_DIRECTORY_NAME}/*/")}
    return run_paths, sweep_paths


def _merge_requests(earlier: JobRecord | None, later: JobRecord) -> JobRecord:
    """Return the later request, with what the earlier one knows if the later has no run directory yet."""
    if earlier and earlier.status is JobStatus.RUNNING:
        return earlier
    if earlier and not later.directory:
        return replace(later, directory=earlier.directory, trained_on=earlier.trained_on)
    return later


def _update_status(job: JobRecord) -> JobRecord:
    """Correct a recorded status by the run directory, which another command may have finished or a user deleted."""
    if not job.directory or job.status is JobStatus.RUNNING:
        return job
    run = RunDirectory(job.directory)
    if run.is_finished and not run.failure.exists():
        return replace(job, status=JobStatus.FINISHED, error=None)
    if run.failure.exists() and job.status is not JobStatus.PENDING:
        return replace(job, status=JobStatus.FAILED, error=run.failure.read_text(encoding="utf-8").partition("\n")[0])
    return replace(job, status=JobStatus.PENDING) if job.status is JobStatus.FINISHED else job


def _read_unrecorded_run(run: RunDirectory) -> JobRecord:
    origin = read_versioned_json(run.job)
    is_running = not run.is_finished and is_locked(run.lock)
    return JobRecord(
        key=str(run.path),
        experiment=origin["experiment"],
        model=origin["model"],
        trained_on=origin["trained_on"],
        seed=origin["seed"],
        fold=origin["fold"] if origin["settings"]["split"].get("folds") else None,
        variant=origin.get("variant", origin["model"]),
        parent_directory=run.path.parent,
        overrides=origin.get("overrides", {}),
        swept=origin.get("swept", []),
        status=JobStatus.RUNNING if is_running else JobStatus.FAILED,
        error=None if is_running else INTERRUPTED,
        directory=run.path,
    )


def is_locked(path: Path) -> bool:
    """Return whether a process holds the file lock at `path`."""
    if not path.exists():
        return False
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout, PermissionError:  # another user's lock cannot be probed, so it counts as held
        return True
