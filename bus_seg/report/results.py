"""All results as one DataFrame."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bus_seg.report.labels import Labels
from bus_seg.report.saved_results import RUN_KIND, SavedResult, find_results
from bus_seg.report.table import Row
from bus_seg.storage.run_directory import BASE_MODEL_KIND
from bus_seg.storage.sweeps import JobRecord, JobStatus, read_jobs

KEY_COLUMNS = ("model", "variant", "train_dataset", "dataset", "seed", "fold")
DATASET_SCORES = (
    *("dice", "iou", "mean_iou", "weighted_iou", "precision", "recall", "f1", "map50", "hd95", "nsd"),
    *("normal_fp_rate", "lesion_sensitivity", "n_lesion", "n_normal"),
)
RUN_SCORES = ("parameters", "flops", "training_seconds", "latency_ms")
DESCRIPTIVE_COLUMNS = ("unit", "external", "kind", "experiment", "protocol", "error", "run_directory")


def load_results(runs: str | Path | Sequence[str | Path]) -> pd.DataFrame:
    """Return a row for each run and scored dataset, and one for each requested job that has no test scores.

    Each swept setting has a column, named and valued as typed: `optimizer.lr=1e-3` gives the string "1e-3".
    docs/reports.md lists the other columns.

    Args:
        runs: One or several directories that contain runs, or results of `evaluate`, `score` and `froc`.
    """
    roots = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    results = find_results(roots)
    labels = Labels(results)
    jobs = [job for job in read_jobs(roots) if job.status is not JobStatus.FINISHED]
    swept_keys = {key for variant in labels.variants.values() for key in variant.labels}
    swept = sorted(swept_keys.union(*(job.swept for job in jobs)))
    rows, scored = [], set()
    for result in results:
        for row in _build_result_rows(result, labels):
            identity = tuple(row.get(column) for column in (*KEY_COLUMNS, "protocol"))
            # An evaluation may repeat its run's scores, and each fine-tuned variant repeats its base model's.
            if result.kind not in ("evaluation", BASE_MODEL_KIND) or identity not in scored:
                rows.append(_select_settings(labels.variants[result].values, swept) | row)
            scored.add(identity)
    rows += [_select_settings(job.overrides, swept) | _build_job_row(job) for job in jobs]
    scores = ["val_dice", *DATASET_SCORES, *RUN_SCORES]
    scores += ["val_sensitivity", "mean_sensitivity"] if any("val_sensitivity" in row for row in rows) else []
    columns = dict.fromkeys([*KEY_COLUMNS, *swept, "status", *scores, *DESCRIPTIVE_COLUMNS])
    return pd.DataFrame(rows, columns=list(columns)).astype(dict.fromkeys(scores, float))


def _select_settings(values: Mapping[str, str], keys: Sequence[str]) -> Row:
    return {key: values.get(key) for key in keys}


def _build_result_rows(result: SavedResult, labels: Labels) -> Iterator[Row]:
    summary, variant = result.summary, labels.variants[result]
    row: dict[str, Any] = {
        "model": variant.model,
        "variant": variant.name,
        "train_dataset": labels.get_training_dataset(result).name,
        "seed": result.seed,
        "fold": result.fold,
        "status": str(JobStatus.FINISHED),
        "kind": result.kind,
        "experiment": summary.get("experiment"),
        "protocol": labels.protocols[result],
        "run_directory": str(result.directory.path),
        **{name: summary[name] for name in ("val_dice", "val_sensitivity", *RUN_SCORES) if name in summary},
    }
    for dataset in result.datasets:
        facts = dataset.facts["pooled"] | dataset.facts
        scores = {name: facts.get(name) for name in (*DATASET_SCORES, "unit")}
        yield row | scores | {"dataset": labels.get_test_dataset(dataset).name, "external": dataset.is_external}
    for subset, facts in (summary.get("splits") or {}).items():
        scores = {"val_sensitivity": summary.get("val_sensitivity"), "mean_sensitivity": facts["mean_sensitivity"]}
        yield row | scores | {"dataset": subset, "external": subset == "external"}
    if not result.is_tested:
        yield row


def _build_job_row(job: JobRecord) -> Row:
    return {
        "model": job.model,
        "variant": job.variant,
        "train_dataset": job.trained_on,
        "seed": job.seed,
        "fold": job.fold or 0,
        "status": str(job.status),
        "kind": RUN_KIND,
        "experiment": job.experiment,
        "error": job.error,
        "run_directory": job.directory and str(job.directory),
    }
