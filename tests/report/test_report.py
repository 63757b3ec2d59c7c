import math
import re

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score

from bus_seg.report.cohort import build_cohort_table
from bus_seg.report.comparisons import build_comparison_table
from bus_seg.report.diagnosis import Diagnoses
from bus_seg.report.load import load_study
from bus_seg.report.scores import build_error_table, build_leaderboard
from bus_seg.report.table import Interval
from tests.report.support import copy_run, get_split_settings
from tests.support import get_cli_error, read_csv, read_summary, run_cli

MARKUP = "<b>a_b</b> & $x^2$ | 5%"


def test_report_writes_page_tables_and_figures(run, phantoms, other_scanner, tmp_path, capsys):
    copy_run(run, tmp_path / "runs/a", lambda _: 0.5, model=MARKUP, seed=0)
    copy_run(run, tmp_path / "runs/b", lambda _: 0.7, model=MARKUP, seed=1)
    run_cli("evaluate", run, other_scanner, "--out", tmp_path / "runs/again")
    run_cli("predict", run, phantoms, "--out", tmp_path / "masks")
    labels = ["--model", "peer", "--trained-on", "clinic", "--split", run / "split.csv"]
    run_cli("score", phantoms, tmp_path / "masks", *labels, "--out", tmp_path / "runs/peer")
    out = tmp_path / "report"
    run_cli("report", run, tmp_path / "runs", "--out", out, "--by", "Scanner")

    matrix = read_csv(out / "tables/matrix.csv").set_index("Model")
    assert matrix["Protocol"].unique().tolist() == ["by group 70/15/15"]
    assert matrix["Seeds"].to_dict() == {MARKUP: 2, "unet": 1, "peer": 1}
    assert matrix["Dice on clinic (simulated)"].to_dict() == pytest.approx(
        {MARKUP: 0.6, "unet": read_summary(run)["dice"], "peer": read_summary(tmp_path / "runs/peer")["dice"]}
    )
    assert matrix["Dice on other (simulated) SD"][MARKUP] == pytest.approx(0.02**0.5)
    assert "0.600 ± 0.141" in capsys.readouterr().out
    assert not (out / "tables/absent.csv").exists()  # nobody requested a second seed of unet
    assert read_csv(out / "tables/overlap.csv")["Model"].tolist() == ["peer"]
    assert set(read_csv(out / "tables/by_scanner.csv")["Scanner"]) == {"a", "b"}
    costs = read_csv(out / "tables/costs.csv")
    assert costs["GFLOPs"].tolist() == pytest.approx([read_summary(run)["flops"] / 1e9] * 2)

    page = (out / "index.html").read_text()
    assert MARKUP not in page
    assert "&lt;b&gt;a_b" in page
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)', page))
    assert {path.suffix for path in out.glob("tables/leaderboard.*")} == {".csv", ".md", ".tex"}
    expected = {"dice", "distribution", "review", "latency", "thresholds", "curves", "cases_1", "cases_2"}
    for suffix in ("png", "pdf"):
        assert {path.stem for path in out.glob(f"figures/*.{suffix}")} == expected

    run_cli("report", run, "--out", out, "--no-images")
    assert not [*out.glob("figures/cases*"), *out.glob("tables/comparisons*")]


def test_invalid_arguments_are_named(run, tmp_path):
    assert "holds no finished run" in get_cli_error("report", tmp_path, "--out", tmp_path)
    assert "column 'ward'" in get_cli_error("report", run, "--out", tmp_path, "--by", "ward")


def test_leaderboard_has_mean_and_weighted_iou_for_one_class(run, tmp_path):
    copy_run(run, tmp_path / "run", facts={"clinic": {"confusion": [[80, 10], [5, 5]]}})
    row = build_leaderboard(load_study([tmp_path])).rows[0]
    assert row["Mean IoU"] == pytest.approx((80 / 95 + 5 / 20) / 2)
    assert row["Weighted IoU"] == pytest.approx(0.9 * 80 / 95 + 0.1 * 5 / 20)
    assert row["IoU"] == pytest.approx(read_summary(run)["iou"])


def test_intervals_stay_within_the_range_of_their_score(run, tmp_path):
    for model, seed, dice in (("a", 0, 0.95), ("a", 1, 0.1), ("b", 0, 0.1), ("b", 1, 0.6)):
        directory = copy_run(run, tmp_path / f"{model}{seed}", model=model, seed=seed)
        cases = read_csv(run / "cases.csv").query("true_lesions > 0")
        cases.assign(dice=dice, nsd=dice, hd95=100 * dice, unit="mm").to_csv(directory / "cases.csv", index=False)
    study = load_study([tmp_path])
    assert {row["95% interval"] for row in build_comparison_table(study).rows} == {Interval(-1, 1)}
    assert {row["95% interval"] for row in build_leaderboard(study).rows} == {Interval(0, 1)}
    row = build_error_table(study).rows[0]
    assert row["Surface Dice (1 mm) 95%"] == Interval(0, 1)
    # Student's t at one degree of freedom is 12.706, and the standard error of 95 and 10 is 42.5.
    assert (row["HD95 (mm) 95%"].low, row["HD95 (mm) 95%"].high) == pytest.approx((0, 52.5 + 12.706 * 42.5), abs=0.1)


def test_lesion_sensitivity_pools_the_folds(run, tmp_path):
    for fold, (true_count, found_count) in enumerate([(1, 1), (3, 0)]):
        copy_run(run, tmp_path / str(fold), fold=fold, settings=get_split_settings(run, folds=3))
        cases = read_csv(run / "cases.csv").query("true_lesions > 0")
        cases = cases.assign(id=cases["id"] + str(fold), true_lesions=true_count, found_lesions=found_count)
        cases.to_csv(tmp_path / str(fold) / "cases.csv", index=False)
    study = load_study([tmp_path])
    assert {row["Lesion sensitivity"] for row in build_error_table(study).rows} == {0.25}
    assert {row["Folds"] for row in build_leaderboard(study).rows} == {"2 of 3"}


def test_cohort_table_has_age_where_it_is_known(run, tmp_path):
    age = {"count": 40, "median": 52, "q1": 44, "q3": 61, "min": 23, "max": 88}
    copy_run(run, tmp_path / "run", facts={"clinic": {"age": age}, "other": {"age": None}})
    clinic, other = build_cohort_table(load_study([tmp_path])).formatted_rows
    columns = ("Median age", "Age IQR", "Age range", "Age known")
    assert [clinic[column] for column in columns] == ["52", "44 to 61", "23 to 88", "40"]
    assert {other[column] for column in columns} == {"\N{EN DASH}"}


def test_weighted_diagnosis_measures_equal_scikit_learn():
    generator = np.random.default_rng(0)
    scores, is_malignant = generator.integers(0, 8, 60) / 8, generator.random(60) < 0.4
    seeds, groups = np.arange(60) % 2, generator.integers(0, 15, 60)
    diagnoses = Diagnoses(scores, np.full(60, 0.5), is_malignant, seeds, np.arange(60), groups)
    group_weights = generator.integers(0, 4, (3, 15)).astype(float)

    def compute_expected(weights, seed):
        labels, values, weights = (array[seeds == seed] for array in (is_malignant, scores, weights[groups]))
        return [
            roc_auc_score(labels, values, sample_weight=weights),
            recall_score(labels, values >= 0.5, sample_weight=weights),
            recall_score(~labels, values < 0.5, sample_weight=weights),
            brier_score_loss(labels, values, sample_weight=weights),
        ]

    expected = [np.mean([compute_expected(weights, seed) for seed in (0, 1)], axis=0) for weights in group_weights]
    assert diagnoses.compute_measures(group_weights) == pytest.approx(np.array(expected), abs=1e-5)
    assert all(map(math.isnan, diagnoses.compute_measures(np.zeros((1, 15)))[0]))
