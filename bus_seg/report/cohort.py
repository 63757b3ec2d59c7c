"""The table that describes each test dataset."""

from typing import Any

from bus_seg.report.labels import DatasetName
from bus_seg.report.study import Study
from bus_seg.report.table import Interval, Row, Table

AGE_COLUMNS = ("Median age", "Age IQR", "Age range", "Age known")
LAST_COLUMNS = ("Unannotated", "Patients", *AGE_COLUMNS, "Exact repeats", "Grouped by")


def collect_dataset_facts(study: Study) -> dict[DatasetName, dict[str, Any]]:
    """Return the record of each test dataset. Of several, the one with the newest format has the most fields."""
    facts: dict[DatasetName, dict[str, Any]] = {}
    for block, entry in study.iterate_entries():
        for dataset in entry.datasets:
            facts[block.tested_on] = dataset.facts | facts.get(block.tested_on, {})
    return facts


def build_cohort_table(study: Study) -> Table:
    """Tabulate the images, labels, patients and ages of each dataset."""
    rows = [_describe_dataset(name, facts) for name, facts in collect_dataset_facts(study).items()]
    names = dict.fromkeys(column for row in rows for column in row)
    columns = [name for name in names if name not in LAST_COLUMNS] + [name for name in LAST_COLUMNS if name in names]
    note = "All images of each dataset, in any subset."
    if "Age known" in names:
        note += " Age is in years. Age known counts the patients with an age, or the images where patients are unknown."
    rows = [{column: row.get(column) for column in columns} for row in rows]
    return Table("cohort", "Cohort", note, rows, digits=dict.fromkeys(AGE_COLUMNS, 0))


def _describe_dataset(name: DatasetName, facts: dict[str, Any]) -> Row:
    row = {"Dataset": str(name), "Annotated images": facts["n_images"]}
    row |= {label.capitalize(): count for label, count in sorted(facts.get("labels", {}).items())}
    row |= {"Unannotated": facts.get("n_not_outlined"), "Patients": facts.get("n_patients")}
    if age := facts.get("age"):
        values = (float(age["median"]), Interval(age["q1"], age["q3"]), Interval(age["min"], age["max"]), age["count"])
        row |= dict(zip(AGE_COLUMNS, values, strict=True))
    return row | {"Exact repeats": facts.get("n_repeats"), "Grouped by": ", ".join(facts.get("grouped_by", ())) or None}
