"""`load_results` and the ablation table."""

import json
import subprocess
import sys
from itertools import product

import pytest

from bus_seg import load_results
from bus_seg.report.build import write_report
from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory
from tests.report.support import copy_run
from tests.support import read_csv, read_summary

DICE = {("none", "1e-3"): 0.5, ("none", "1e-2"): 0.6, ("standard", "1e-3"): 0.7, ("standard", "1e-2"): 0.8}


@pytest.fixture(scope="module")
def sweep(run, tmp_path_factory):
    """Four variants with two seeds, a tuning trial, a pending job and a failed job."""
    out = tmp_path_factory.mktemp("sweep")
    parent = out / "default/unet/clinic"
    for ((augment, learning_rate), dice), seed in product(DICE.items(), (0, 1)):
        changes = {
            "typed": {"augment": augment, "optimizer.lr": learning_rate},
            "settings": {"augment": {"flip": float(augment != "none")}, "optimizer": {"lr": float(learning_rate)}},
            "facts": {"clinic": {"dice": dice + seed / 10}},
        }
        copy_run(run, parent / f"{dice}-{seed}", lambda _, value=dice + seed / 10: value, seed=seed, **changes)
    trial = copy_run(run, parent / "trial", typed={"optimizer.lr": "0.0042"}, datasets={}, tested=False, val_dice=0.99)
    (trial / "cases.csv").unlink()
    summary = read_summary(trial)
    summary["settings"]["batch_size"] = 2
    (trial / "summary.json").write_text(json.dumps(summary))
    record, overrides = SweepDirectory.create(out), {"augment": "none", "optimizer.lr": "1e30"}
    for seed, (status, error) in enumerate([(JobStatus.PENDING, None), (JobStatus.FAILED, "loss is nan")]):
        fields = (str(seed), "default", "unet", "clinic", seed, None, "unet (augment=none, optimizer.lr=1e30)", parent)
        record.write_job(seed, JobRecord(*fields, overrides, sorted(overrides), status=status, error=error))
    return out


def test_load_results_has_a_row_for_each_run_and_dataset(run):
    results, summary = load_results(run).set_index("dataset"), read_summary(run)
    assert results.index.tolist() == ["clinic", "other"]
    for name, row in results.iterrows():
        facts = summary["datasets"][name]
        keys = ["model", "train_dataset", "seed", "fold", "status", "run_directory"]
        assert row[keys].tolist() == ["unet", "clinic", 0, 0, "finished", str(run)]
        pooled = [facts["pooled"][score] for score in ("mean_iou", "weighted_iou")]
        scores = row[["val_dice", "dice", "iou", "mean_iou", "weighted_iou"]].tolist()
        assert scores == [summary["val_dice"], facts["dice"], facts["iou"], *pooled]


def test_load_results_has_typed_settings_and_unfinished_jobs(sweep):
    results = load_results(sweep)
    means = results.query("dataset == 'clinic'").groupby(["augment", "optimizer.lr"])["dice"].mean()
    assert means.to_dict() == pytest.approx({key: dice + 0.05 for key, dice in DICE.items()})
    unscored = results[results["dice"].isna()]
    assert unscored[["optimizer.lr", "status"]].values.tolist() == [
        ["0.0042", "finished"],
        ["1e30", "pending"],
        ["1e30", "failed"],
    ]
    assert len(results) == 8 * 2 + 3


def test_load_results_of_an_empty_directory_has_the_columns(tmp_path):
    results = load_results(str(tmp_path))
    assert results.empty
    assert {"model", "status", "dice"} <= set(results)


def test_load_results_imports_neither_torch_nor_matplotlib(run):
    script = "import sys, bus_seg; bus_seg.load_results(sys.argv[1]); "
    script += "print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "set()\n"


def test_report_of_a_sweep(sweep, tmp_path):
    write_report([sweep], tmp_path, images=False, reference="augment=none,optimizer.lr=1e-3")
    ablation = read_csv(tmp_path / "tables/ablation.csv").query("dataset == 'clinic'")
    assert ablation.set_index(["augment", "optimizer.lr"])["dice"].to_dict() == pytest.approx(
        {(augment, float(learning_rate)): dice + 0.05 for (augment, learning_rate), dice in DICE.items()}
    )
    assert "unet,none,1e-3," in (tmp_path / "tables/ablation.csv").read_text()
    assert [path.name for path in tmp_path.glob("figures/ablation*.pdf")] == ["ablation_optimizer_lr.pdf"]
    comparisons = read_csv(tmp_path / "tables/comparisons.csv")
    assert comparisons["Model B"].tolist() == ["unet (augment=none, optimizer.lr=1e-3)"] * 6
    assert comparisons["Dice A - B"].tolist() == pytest.approx([0.3, 0.2, 0.1] * 2)
    assert read_csv(tmp_path / "tables/absent.csv")[["Run", "State"]].values.tolist() == [
        ["seed0", "pending"],
        ["seed1", "failed: loss is nan"],
    ]
    assert [path.name for path in tmp_path.glob("tables/*.csv") if "=0.0042" in path.read_text()] == ["validation.csv"]
    assert "1 run of unet on clinic (simulated), which varied optimizer.lr," in (tmp_path / "methods.txt").read_text()


def test_report_of_tuning_trials_alone(sweep, tmp_path):
    write_report([sweep / "default/unet/clinic/trial"], tmp_path)
    assert [path.name for path in tmp_path.glob("tables/*.csv")] == ["validation.csv"]
    assert read_csv(tmp_path / "tables/validation.csv")["Validation Dice"].tolist() == [0.99]
