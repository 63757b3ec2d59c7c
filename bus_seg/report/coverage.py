"""Tables of what the scores do not cover: missing results, unchecked overlap and runs without test scores."""

import math

from bus_seg.report.aggregation import compute_mean_sd, group_by
from bus_seg.report.saved_results import SavedResult
from bus_seg.report.study import BLOCK_COLUMNS, Study
from bus_seg.report.table import Table


def build_absent_table(study: Study) -> Table:
    """List the requested jobs that lack a result."""
    rows = [
        {
            "Model": job.variant,
            "Trained on": job.trained_on,
            "Run": f"seed{job.seed}" + ("" if job.fold is None else f"-fold{job.fold}"),
            "State": f"{job.status}: {job.error}" if job.error else str(job.status),
        }
        for job in study.unfinished_jobs
    ]
    return Table("absent", "Runs without a result", "These jobs were requested, and are in no other table.", rows)


def build_repeat_table(study: Study) -> Table:
    """List the results that were set aside for another with the same variant, data, seed and fold."""
    rows = [
        {
            "Model": study.labels.variants[dataset.result].name,
            "Tested on": str(study.labels.get_test_dataset(dataset)),
            "Seed": dataset.result.seed,
            "Dice": dataset.facts["dice"],
            "Images": dataset.facts["n_lesion"],
            "Directory": "/".join(dataset.result.directory.path.parts[-5:]),
        }
        for dataset in study.repeats
    ]
    note = (
        "Each has the variant, data, seed and fold of another result, with different scores. The other tables count "
        "only one result: a run before an evaluation, and then the first by path."
    )
    return Table("repeats", "Repeated results", note, rows)


def build_overlap_table(study: Study) -> Table:
    """List the entries whose test data could not be compared with their training data."""
    rows = [
        {**block.columns, "Model": entry.name, "Not checked": unchecked}
        for block, entry in study.iterate_entries()
        for unchecked in dict.fromkeys(dataset.unchecked_overlap for dataset in entry.datasets)
        if unchecked
    ]
    note = "These scores may include images or patients that the model was trained on."
    return Table("overlap", "Overlap with training data was not checked", note, rows, BLOCK_COLUMNS)


def build_validation_table(study: Study) -> Table:
    """Rank the runs that have no test scores, such as tuning trials, by their validation score."""
    labels = study.labels

    def get_key(result: SavedResult) -> tuple[str, str, str]:
        return str(labels.get_training_dataset(result)), labels.protocols[result], labels.variants[result].name

    rows = []
    for key, results in group_by((result for result in study.results if not result.is_tested), get_key).items():
        name = "val_dice" if "val_dice" in results[0].summary else "val_sensitivity"
        score = compute_mean_sd(result.summary.get(name) for result in results)
        row = dict(zip(("Trained on", "Protocol", "Model"), key, strict=True))
        title = "Validation Dice" if name == "val_dice" else "Validation sensitivity"
        rows.append(((*key[:2], 0 if math.isnan(score.mean) else -score.mean), row | {title: score}))
    ranked_rows = [row for _, row in sorted(rows, key=lambda pair: pair[0])]
    note = "These runs stopped after validation, as the trials of a hyperparameter search do. They have no test scores."
    headings = ("Trained on", "Protocol")
    return Table("validation", "Validation-only runs", note, ranked_rows, headings, is_collapsed=bool(study.blocks))
