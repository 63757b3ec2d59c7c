"""The page and the table that `bus-seg audit` writes."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bus_seg.datasets.audit import (
    LEAK_SEEDS,
    Audit,
    compute_mask_agreement,
    find_duplicate_conflicts,
    get_display_label,
    measure_lesion_sizes,
)
from bus_seg.datasets.group_keys import normalize_identifier
from bus_seg.datasets.samples import Sample, compute_fingerprint
from bus_seg.io.overlays import draw_contours, encode_jpeg, make_thumbnail, resize_labels_like
from bus_seg.io.tables import format_table
from bus_seg.report.aggregation import group_by
from bus_seg.report.page import encode_data_url, render_page
from bus_seg.report.table import Interval, Row, Table
from bus_seg.storage.outputs import OutputDirectory

COLUMNS = ("id", "patient", "group", "label", "dataset", "duplicate_set", "lesions", "width", "height", "split", "file")
MAX_DUPLICATE_SETS, MAX_THUMBNAILS_PER_SET = 300, 6
THUMBNAIL_SIZE = 160


def write_audit(
    roots: Sequence[str | Path], out: str | Path, accept_predictions: bool = False, **annotation_options: Any
) -> None:
    """Audit datasets, write cases.csv and index.html, and print the overview and the findings.

    Args:
        roots: Dataset directories.
        out: Output directory.
        accept_predictions, annotation_options: As in `load_dataset`.
    """
    output = OutputDirectory(out, "audit", ["cases.csv", "index.html"])
    audit = Audit.from_directories(roots, accept_predictions, **annotation_options)
    overview, findings = _build_overview(audit), _build_finding_table(audit)
    tables = [overview, findings, _build_count_table(audit), _build_agreement_table(audit), _build_size_table(audit)]
    duplicate_sets = sorted(
        audit.duplicate_sets,
        key=lambda members: (not _has_label_conflict(members), not find_duplicate_conflicts(members)),
    )
    rendered_sets = [_render_duplicate_set(members) for members in duplicate_sets[:MAX_DUPLICATE_SETS]]
    if overview.rows:
        overview.print()
    for row in findings.rows:
        print(("{Dataset}: {Where}" if row["Count"] is None else "{Dataset}: {Finding}: {Count}").format(**row))
    omitted_count = len(duplicate_sets) - len(rendered_sets)
    page = render_page("audit.html", tables=tables, duplicate_sets=rendered_sets, omitted_count=omitted_count)
    output.replace({"cases.csv": format_table(_build_case_rows(audit), COLUMNS).encode(), "index.html": page})
    print(f"Wrote {output.path / 'index.html'}")


def _build_case_rows(audit: Audit) -> list[Row]:
    set_names = {sample.case.key: members[0].case.key for members in audit.duplicate_sets for sample in members}
    return [
        {
            "id": sample.case.id,
            "patient": sample.case.patient,
            "group": group,
            "label": get_display_label(sample),
            "dataset": sample.case.dataset,
            "duplicate_set": set_names.get(sample.case.key),
            "lesions": sample.n_lesions,
            "width": sample.shape[1],
            "height": sample.shape[0],
            "split": sample.case.subset,
            "file": str(sample.case.image),
        }
        for sample, group in zip(audit.samples, audit.groups.names, strict=True)
    ]


def _build_overview(audit: Audit) -> Table:
    rows = []
    by_dataset = group_by(zip(audit.samples, audit.groups.names, strict=True), lambda pair: pair[0].case.dataset)
    for dataset in (dataset for dataset in audit.datasets if dataset.name in by_dataset):
        samples, groups = zip(*by_dataset[dataset.name], strict=True)
        set_sizes = [sum(sample.case.dataset == dataset.name for sample in members) for members in audit.duplicate_sets]
        patients = {normalize_identifier(sample.case.patient) for sample in samples if sample.case.patient}
        rows.append(
            {
                "Dataset": dataset.name + (" (simulated)" if dataset.is_simulated else ""),
                "Images": len(samples),
                "Unannotated": sum(not sample.case.is_annotated for sample in samples),
                "With a lesion": sum(sample.has_lesion for sample in samples),
                "Lesions": sum(sample.n_lesions for sample in samples),
                "Patients": len(patients) or None,
                "Groups": len(set(groups)),
                "Exact repeats": audit.groups.repeat_counts[dataset.name],
                "Duplicate sets": sum(map(bool, set_sizes)),
                "Images in them": sum(set_sizes),
                "Leak of an image split (%)": 100 * audit.estimate_image_split_leak(dataset),
                "Fingerprint": compute_fingerprint(samples),
            }
        )
    note = (
        "A group is a patient with all near-duplicates of that patient's images; the default split never divides one. "
        "The leak is the fraction of test images whose group would be in training under an 80/10/10 split of the "
        f"lesion images, as a mean over {LEAK_SEEDS} seeds."
    )
    return Table("overview", "Overview", note, rows, digits={"Leak of an image split (%)": 0})


def _build_finding_table(audit: Audit) -> Table:
    rows: list[Row] = []
    for (dataset, kind), findings in group_by(audit.list_findings(), lambda finding: finding[:2]).items():
        keys, details = {"Dataset": dataset, "Finding": kind}, [finding.detail for finding in findings]
        if kind in ("error", "note"):
            rows += [keys | {"Count": None, "Where": detail} for detail in details]
        else:
            rows.append(keys | {"Count": len(details), "Where": ("\n" if "duplicates" in kind else ", ").join(details)})
    return Table("findings", "Findings", "An error stops training until it is fixed. Other findings do not.", rows)


def _build_count_table(audit: Audit) -> Table:
    counts = Counter((sample.case.dataset, get_display_label(sample)) for sample in audit.samples)
    published = {
        (dataset.name, label): count for dataset in audit.datasets for label, count in dataset.published_counts.items()
    }
    rows = [
        {"Dataset": key[0], "Label": key[1], "Readable images": counts[key], "Published": published.get(key)}
        for key in sorted({*counts, *published})
    ]
    return Table("counts", "Counts", "Repackaged copies of public datasets often lack images.", rows)


def _build_agreement_table(audit: Audit) -> Table:
    rows = []
    for dataset, duplicate_sets in group_by(audit.duplicate_sets, lambda members: members[0].case.dataset).items():
        if scores := [score for members in duplicate_sets for score in compute_mask_agreement(members)]:
            low, median, high = np.percentile(scores, [25, 50, 75]).tolist()
            row = {"Dataset": dataset, "Pairs": len(scores), "Mean Dice": float(np.mean(scores)), "Median": median}
            rows.append(row | {"Interquartile range": Interval(low, high)})
    note = (
        "Dice between the masks of two copies of a scan, after aligning the images. It estimates the consistency of "
        "the annotations, which limits the Dice that a model can reach. Neighbouring frames also differ slightly."
    )
    return Table("agreement", "Agreement between the masks of duplicates", note, rows)


def _build_size_table(audit: Audit) -> Table:
    rows = []
    lesion_samples = (sample for sample in audit.samples if sample.has_lesion)
    by_unit = group_by(lesion_samples, lambda sample: (sample.case.dataset, "mm" if sample.case.spacing else "px"))
    for (dataset, unit), samples in by_unit.items():
        sizes = [size for sample in samples for size in measure_lesion_sizes(sample)]
        smallest, low, median, high, largest = np.percentile(sizes, [0, 25, 50, 75, 100])
        row = {"Dataset": dataset, "Unit": unit, "Smallest": smallest, "Median": median}
        rows.append(row | {"Interquartile range": Interval(low, high), "Largest": largest})
    digits = dict.fromkeys(("Smallest", "Median", "Interquartile range", "Largest"), 1)
    return Table("sizes", "Lesion sizes", "The longer side of each lesion's bounding box.", rows, digits=digits)


def _has_label_conflict(members: Sequence[Sample]) -> bool:
    return any("conflicting" in kind for kind in find_duplicate_conflicts(members))


def _render_duplicate_set(members: Sequence[Sample]) -> dict[str, Any]:
    thumbnails = []
    for sample in members[:: math.ceil(len(members) / MAX_THUMBNAILS_PER_SET)]:
        image = make_thumbnail(sample.image(), THUMBNAIL_SIZE)
        labels = resize_labels_like(sample.decode_ground_truth().regions, image) if sample.case.is_annotated else None
        data_url = encode_data_url(encode_jpeg(draw_contours(image, ground_truth=labels)), "jpeg")
        thumbnails.append((f"{sample.case.id}, {get_display_label(sample)}", data_url))
    return {
        "has_label_conflict": _has_label_conflict(members),
        "thumbnails": thumbnails,
        "omitted_count": len(members) - len(thumbnails),
    }
