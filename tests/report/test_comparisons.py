import numpy as np
import pytest

from bus_seg.core.errors import InputError
from bus_seg.metrics.statistics import estimate_mean
from bus_seg.report.comparisons import build_comparison_table, find_reference
from bus_seg.report.load import load_study
from tests.report.support import copy_run
from tests.support import read_csv

LEVELS = {"dice": 0.8, "hybrid": 0.8, "focal": 0.4}


@pytest.fixture(scope="module")
def runs(run, tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("losses"), np.random.default_rng(0)
    for index, (loss, level) in enumerate(LEVELS.items()):
        for seed in range(3):
            changes = {"typed": {"loss": loss}, "settings": {"loss": {"name": loss}}, "val_dice": index / 10}
            copy_run(
                run, root / f"{loss}{seed}", lambda n, at=level: generator.normal(at, 0.03, n), seed=seed, **changes
            )
    return root


def get_external_rows(study, reference=None):
    return [row for row in build_comparison_table(study, reference).rows if row["Tested on"].startswith("other")]


def test_all_pairs_are_tested_by_default(runs):
    verdicts = sorted(row["Verdict"] for row in get_external_rows(load_study([runs])))
    assert verdicts == ["cannot be told apart", "unet (loss=dice) is better", "unet (loss=hybrid) is better"]


def test_reference_is_tested_against_every_other_entry(runs):
    study = load_study([runs])
    rows = get_external_rows(study, find_reference(study, "loss=focal"))
    assert {(row["Model A"], row["Model B"]) for row in rows} == {
        ("unet (loss=dice)", "unet (loss=focal)"),
        ("unet (loss=hybrid)", "unet (loss=focal)"),
    }
    assert [row["Dice A - B"] for row in rows] == pytest.approx([0.4, 0.4], abs=0.03)


@pytest.mark.parametrize(("reference", "count"), [("unet", 3), ("loss=dic", 0), ("", 0)])
def test_reference_must_match_one_entry(runs, reference, count):
    with pytest.raises(InputError, match=rf"matches {count}\. Choose: unet \(loss=dice\); "):
        find_reference(load_study([runs]), reference)


def test_large_block_is_tested_against_the_best_on_validation(runs, monkeypatch):
    monkeypatch.setattr("bus_seg.report.comparisons.MAX_ALL_PAIRS_ENTRIES", 2)
    assert [row["Model B"] for row in get_external_rows(load_study([runs]))] == ["unet (loss=focal)"] * 2


@pytest.mark.parametrize("reference_seeds", [(0, 1), (2,)])
def test_paired_interval_equals_that_of_the_differences(runs, reference_seeds):
    def read_dice(loss, seed):
        return read_csv(runs / f"{loss}{seed}/cases.csv").query("dataset == 'other' and true_lesions > 0")

    # Without a shared seed, each seed is paired with the other entry's mean.
    pairs = zip((0, 1), reference_seeds * 2, strict=False)
    differences = np.concatenate([read_dice("dice", a)["dice"] - read_dice("hybrid", b)["dice"] for a, b in pairs])
    groups = read_dice("dice", 0)["group"].tolist()
    expected = estimate_mean(differences, groups * 2, np.repeat([0, 1], len(groups)))
    study = load_study([runs / "dice0", runs / "dice1", *(runs / f"hybrid{seed}" for seed in reference_seeds)])
    (row,) = get_external_rows(study, "unet (loss=hybrid)")
    actual = (row["Dice A - B"], row["95% interval"].low, row["95% interval"].high, row["p (Holm)"])
    assert actual == pytest.approx((expected.mean, expected.low, expected.high, expected.p))
