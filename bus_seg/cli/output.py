"""Terminal output and exit status of the subcommands."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bus_seg.storage.sweeps import JobRecord


def exit_on_failures(failures: Sequence[str], plural_noun: str) -> None:
    """Exit with status 1 and the messages in `failures`, if there are any. `plural_noun` names what failed."""
    if failures:
        header = [f"{len(failures)} {plural_noun} failed:"] if len(failures) > 1 else []
        sys.exit("\n".join([*header, *failures]))


def report_written_files(file_count: int, failures: Sequence[str], output_directory: Path) -> None:
    """Print how many input files have results in `output_directory`, and exit with an error if others failed."""
    if file_count:
        print(f"Wrote the results of {file_count} files to {output_directory}")
    exit_on_failures(failures, "files")


def print_scores(summary: Mapping[str, Any]) -> None:
    """Print one line for each dataset in `summary`, the content of a summary.json."""
    for name, scores in summary["datasets"].items():
        lesion_text, normal_text = f"{scores['n_lesion']} lesion images", f"{scores['n_normal']} normal images"
        if scores["n_lesion"]:
            overlap = f"Dice {scores['dice']:.4f}, IoU {scores['iou']:.4f}"
            lesion_text = f"{overlap} on {lesion_text} ({scores['n_missed']} with an empty prediction)"
        if scores["n_normal"]:
            normal_text = f"false positives on {scores['normal_fp_rate']:.1%} of {normal_text}"
        print(f"{name}: {lesion_text}; {normal_text}")


def print_jobs(jobs: Sequence[JobRecord]) -> None:
    """Print one line for each job, and then the number of jobs with each status."""
    for job in jobs:
        trial = "" if job.trial is None else f", trial {job.trial}"
        error = f": {job.error}" if job.error else ""
        print(f"{job.status:<8}  {job.experiment}: {job.label}{trial}{error}")
    status_counts = Counter(job.status for job in jobs)
    totals = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    print(f"{len(jobs)} {'job' if len(jobs) == 1 else 'jobs'}: {totals}")
