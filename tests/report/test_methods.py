import pandas as pd
import pytest

from bus_seg.report.coverage import build_overlap_table
from bus_seg.report.diagnosis import build_diagnosis_table
from bus_seg.report.load import load_study
from bus_seg.report.methods import build_methods_text
from tests.report.support import copy_run, get_split_settings, remove_summary_fields
from tests.support import read_csv, read_summary


def get_methods(root):
    return "\n".join(build_methods_text(load_study([root])))


def test_methods_give_the_recipe(run):
    text, sizes = get_methods(run), read_summary(run)["split_sizes"]
    for expected in (
        "The split gave {train} training, {val} validation and {test} test images.".format_map(sizes),
        "Training started from random weights.",
        "Training ran for 12 epochs at 32 px with batch size 8.",
        "The optimiser was AdamW (base learning rate 0.01, weight decay 0.01).",
        "The loss was cross-entropy + Dice.",
        "rotation by up to 10 degrees, horizontal flips (p=0.5)",
        "the epoch with the highest validation Dice",
        "External scores are from 12 images",
    ):
        assert expected in text
    for false_statement in ("between seeds", "Holm", "incomplete", "not checked", "None"):
        assert false_statement not in text


def test_methods_name_variants_only_where_they_differ(run, tmp_path):
    model = read_summary(run)["settings"]["model"]
    losses = {
        "hybrid": {"_target_": "bus_seg.modules.SegmentationLoss", "cross_entropy": 0, "focal": 1, "iou": 0.5},
        "own": {"_target_": "my_losses.Tversky@0123456789abcdef", "alpha": 0.3},
    }
    for name, loss in losses.items():
        settings = {"model": model | {"module": model["module"] | {"loss": loss}}, "augment": {"flip": 0.0}}
        copy_run(run, tmp_path / name, typed={"loss": name}, settings=settings)
    text = get_methods(tmp_path)
    assert "The loss was focal + 0.5 x IoU for unet (loss=hybrid); Tversky(alpha=0.3) for unet (loss=own)." in text
    assert "Augmentation was off." in text


@pytest.mark.parametrize("is_old_format", [False, True])
def test_a_run_that_validated_once_selected_no_checkpoint(run, tmp_path, is_old_format):
    directory = copy_run(run, tmp_path / "run", n_validations=1, best_epoch=12)
    if is_old_format:
        remove_summary_fields(directory, "n_validations")
        history = pd.read_csv(run / "history.csv")
        history.loc[:10, "val_dice"] = None
        history.to_csv(directory / "history.csv", index=False)
    text = get_methods(tmp_path)
    assert "of the last epoch, with no checkpoint selection" in text
    assert "highest validation Dice" not in text


def test_k_fold_test_size_is_that_of_all_folds(run, tmp_path):
    cases = read_csv(run / "cases.csv")
    for fold in range(3):
        directory = copy_run(run, tmp_path / str(fold), fold=fold, settings=get_split_settings(run, folds=3))
        ids = cases["id"].where(cases["dataset"] == "other", cases["id"] + str(fold))
        cases.assign(id=ids).to_csv(directory / "cases.csv", index=False)
    text, fold_size = get_methods(tmp_path), read_summary(run)["split_sizes"]["test"]
    assert f"The test folds (3 of 3) were pooled, and together held {3 * fold_size} images" in text
    assert f"{fold_size} test images" not in text
    assert "External scores are from 12 images" in text


@pytest.mark.parametrize(
    ("rule", "sentence", "source"),
    [
        (
            "too few cases",
            "was 0.5, not set on validation data, which had too few",
            "default (too few validation cases)",
        ),
        ("no separation", "where no threshold separated", "default (no separation on validation)"),
        ("parent", "was that of the base model", "base model"),
    ],
)
def test_malignancy_threshold_has_its_recorded_reason(run, tmp_path, rule, sentence, source):
    directory = copy_run(run, tmp_path / "run", malignancy_threshold_rule=rule, malignant_from=0.5)
    read_csv(run / "cases.csv").assign(malignancy=0.3).to_csv(directory / "cases.csv", index=False)
    assert sentence in get_methods(tmp_path)
    assert {row["Threshold from"] for row in build_diagnosis_table(load_study([tmp_path])).rows} == {source}
    remove_summary_fields(directory, "malignancy_threshold_rule")
    assert "malignancy" not in get_methods(tmp_path)


def test_incomplete_public_dataset_is_stated(run, tmp_path):
    facts = {"labels": {"benign": 430, "malignant": 210}, "published": {"benign": 437, "malignant": 210, "normal": 133}}
    copy_run(run, tmp_path / "run", facts={"other": facts})
    assert "This copy is incomplete: it has 430 of 437 benign and 0 of 133 normal images." in get_methods(tmp_path)


def test_unchecked_overlap_is_stated(run, tmp_path):
    copy_run(run, tmp_path / "run", facts={"other": {"overlap_checked": {"images": True, "patients": False}}})
    expected = "Overlap of patients between other (simulated) and the training data of unet was not checked."
    assert expected in get_methods(tmp_path)
    (row,) = build_overlap_table(load_study([tmp_path])).rows
    assert (row["Tested on"], row["Not checked"]) == ("other (simulated)", "patients")
