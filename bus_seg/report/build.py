"""Assembly of the report that `bus-seg report` writes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib

from bus_seg.report import coverage
from bus_seg.report.ablation import build_ablation_table, plot_ablations
from bus_seg.report.breakdowns import build_breakdown_tables
from bus_seg.report.classes import build_class_tables
from bus_seg.report.cohort import build_cohort_table
from bus_seg.report.comparisons import build_comparison_table, find_reference
from bus_seg.report.costs import build_cost_table, plot_latency, plot_learning_curves
from bus_seg.report.detection import ScoredVolumes, list_scored_volumes
from bus_seg.report.detection_figures import FIGURE_NAMES, plot_froc_curves
from bus_seg.report.detection_tables import build_detection_tables
from bus_seg.report.diagnosis import build_diagnosis_table, plot_diagnosis_curves
from bus_seg.report.figures import plot_dice_distributions, plot_mean_dice
from bus_seg.report.gallery import plot_galleries
from bus_seg.report.load import load_study
from bus_seg.report.methods import build_methods_text
from bus_seg.report.page import render_page
from bus_seg.report.parallel import run_tasks
from bus_seg.report.plotting import RC_PARAMETERS, EncodedFigure
from bus_seg.report.scores import build_error_table, build_leaderboard, build_matrix
from bus_seg.report.study import Study
from bus_seg.report.table import Table
from bus_seg.report.thresholds import build_threshold_table, plot_threshold_curves
from bus_seg.report.uncertainty import build_uncertainty_table, plot_review_curves
from bus_seg.storage.outputs import OutputDirectory

PAGES = ("index.html", "methods.txt")
SECTIONS = ("Results", "Ablation", "Errors", "Diagnosis", "Detection", "Comparisons", "Breakdowns", "Cost", "Cases")
PRINTED_TABLES = ("matrix", "froc", "absent")
MIN_PARALLEL_RESULTS = 50

type Task = Callable[[], Sequence[Table | EncodedFigure]]


def write_report(
    runs: Sequence[str | Path],
    out: str | Path,
    data_dir: str | Path | None = None,
    by: Sequence[str] = (),
    images: bool = True,
    reference: str | None = None,
) -> None:
    """Write index.html, methods.txt, tables/ and figures/, replacing an earlier report, and print the main tables.

    Args:
        runs: Directories that contain runs, or results of `evaluate`, `score` and `froc`.
        out: Output directory.
        data_dir: Directory that contains the datasets, if they have moved since training.
        by: Additional columns of cases.csv to break Dice down by.
        images: Whether to show example cases, which are patient images.
        reference: The entry to test every other entry against. By default all pairs are tested.
    """
    output, study = OutputDirectory(out, "report", PAGES), load_study(runs)
    reference = None if reference is None else find_reference(study, reference)
    subsets = list_scored_volumes(study)
    tasks = _list_tasks(study, subsets, by, reference)
    if images:  # first, since it is the slowest
        tasks.insert(
            0, ("Cases", lambda: list(plot_galleries(study, Path(data_dir).expanduser() if data_dir else None)))
        )
    for _, entry in study.iterate_entries():
        _ = entry.dice  # reads the cases once, for all tasks
    with matplotlib.rc_context(RC_PARAMETERS):
        outcomes = run_tasks([task for _, task in tasks], len(study.results) >= MIN_PARALLEL_RESULTS)
    tables: dict[str, list[Table]] = {name: [] for name in SECTIONS}
    figures: dict[str, list[EncodedFigure]] = {name: [] for name in SECTIONS}
    files: dict[str, bytes] = {}
    for (section, _), items in zip(tasks, outcomes, strict=True):
        for item in items:
            if isinstance(item, EncodedFigure):
                figures[section].append(item)
                files |= item.files
            elif item.rows:
                tables[section].append(item)
                files |= item.encode_files()
    tables_by_name = {table.name: table for section in tables.values() for table in section}
    methods = build_methods_text(study, "comparisons" in tables_by_name, reference)
    sections = {name: (tables[name], figures[name]) for name in SECTIONS if tables[name] or figures[name]}
    page = render_page("report.html", sections=sections, methods=methods, result_count=len(study.results))
    output.replace(files | {"methods.txt": ("\n\n".join(methods) + "\n").encode(), "index.html": page})
    for name in (*PRINTED_TABLES, *(() if study.blocks or subsets else ["validation"])):
        if name in tables_by_name:
            tables_by_name[name].print()
    print(f"Wrote {output.path / 'index.html'}")


def check_detection_report(out: str | Path) -> None:
    """Raise `InputError` if a report of 3D detection in `out` would replace a file that bus_seg did not write."""
    tables = [path for table in build_detection_tables([]) for path in table.encode_files()]
    figures = [f"figures/{name}.{suffix}" for name in FIGURE_NAMES for suffix in ("png", "pdf")]
    OutputDirectory(out, "report", [*PAGES, *tables, *figures])


def _list_tasks(
    study: Study, subsets: Sequence[ScoredVolumes], by: Sequence[str], reference: str | None
) -> list[tuple[str, Task]]:
    """Return independent tasks with their sections. Within a section, tables and figures keep this order."""
    coverage_builders = (coverage.build_absent_table, coverage.build_overlap_table, coverage.build_repeat_table)
    return [
        ("Breakdowns", lambda: build_breakdown_tables(study, by)),
        ("Errors", lambda: [build_error_table(study), build_threshold_table(study), *plot_threshold_curves(study)]),
        ("Diagnosis", lambda: [build_diagnosis_table(study)]),
        ("Diagnosis", lambda: plot_diagnosis_curves(study)),
        ("Detection", lambda: [*build_detection_tables(subsets), *plot_froc_curves(subsets)]),
        ("Errors", lambda: [build_uncertainty_table(study), *plot_review_curves(study)]),
        ("Cost", lambda: [build_cost_table(study), *plot_latency(study)]),
        ("Cost", lambda: plot_learning_curves(study)),
        ("Results", lambda: plot_mean_dice(study)),
        ("Results", lambda: plot_dice_distributions(study)),
        ("Ablation", lambda: [build_ablation_table(study), *plot_ablations(study)]),
        ("Comparisons", lambda: [build_comparison_table(study, reference)]),
        ("Results", lambda: [build(study) for build in coverage_builders]),
        ("Results", lambda: [build_matrix(study), build_cohort_table(study), build_leaderboard(study)]),
        ("Results", lambda: [*build_class_tables(study), coverage.build_validation_table(study)]),
    ]
