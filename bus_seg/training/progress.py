"""The progress line that a job of a sweep prints when it starts."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from bus_seg.storage.sweeps import JobRecord, JobStatus


def format_progress(index: int, job: JobRecord, jobs: Sequence[JobRecord], job_count: int | None) -> str:
    """Return a line such as "job 3/12: unet on busi, seed 0 (about 14 min remaining)".

    Args:
        index: Zero-based index of the job that starts.
        job: Its record.
        jobs: Current records of the sweep, including that of `job`.
        job_count: Number of jobs in the sweep, or None if it is unknown.
    """
    if job_count is None:
        return f"job {index + 1}: {job.label}"
    seconds = estimate_remaining_seconds(jobs, job_count)
    estimate = "" if seconds is None else f" (about {_format_duration(seconds)} remaining)"
    return f"job {index + 1}/{job_count}: {job.label}{estimate}"


def estimate_remaining_seconds(jobs: Sequence[JobRecord], job_count: int) -> float | None:
    """Estimate the time until the sweep ends, when a job has just started. Return None until a job has trained.

    A job is expected to take the mean time of the finished jobs of its model, or of all models if there are none.

    Args:
        jobs: Current records of the sweep.
        job_count: Number of jobs in the sweep, including trials that have no record yet.
    """
    durations = defaultdict(list)
    for job in jobs:
        if job.training_seconds is not None:
            durations[job.model].append(job.training_seconds)
    if not durations:
        return None
    overall_mean = fmean(seconds for values in durations.values() for seconds in values)
    means = {model: fmean(values) for model, values in durations.items()}
    pending, running = (
        [means.get(job.model, overall_mean) for job in jobs if job.status is status]
        for status in (JobStatus.PENDING, JobStatus.RUNNING)
    )
    parallel_count = max(len(running), 1)
    # On average, all running jobs but the one that has just started are half done.
    running_seconds = sum(running) * (parallel_count + 1) / (2 * parallel_count)
    return (running_seconds + sum(pending) + (job_count - len(jobs)) * overall_mean) / parallel_count


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
