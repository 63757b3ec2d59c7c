from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from bus_seg import Predictor, load_dataset
from bus_seg.core.prediction import Lesion, Prediction
from bus_seg.datasets.samples import read_samples
from bus_seg.evaluation.thresholds import ThresholdSelector, compute_conformal_threshold, find_threshold_for_fpr
from bus_seg.metrics import Dice
from bus_seg.metrics.thresholds import ImageCandidates, ThresholdCurve
from bus_seg.transforms.preprocess import Preprocess
from tests.support import TINY, read_csv, read_summary, run_cli


def make_candidates(true_pixels, *rows):
    """Each row is a candidate's score, the pixels that it adds, and the true pixels among them."""
    return ImageCandidates(true_pixels, *np.reshape(rows, (-1, 3)).T)


def make_scripted_predictor(scores):
    """The n-th image of a stream gets one lesion whose score and malignancy are `scores[n]`."""

    def predict_stream(items, prepare):
        for item, score in zip(items, scores, strict=True):
            lesion = Lesion((0, 0, 1, 1), np.ones((1, 1), bool), 1, score)
            yield prepare(item).postprocess(Prediction(np.zeros((1, 1), np.uint8), (lesion,), malignancy=score))

    return SimpleNamespace(card=SimpleNamespace(preprocess=Preprocess(32)), device="cpu", predict_stream=predict_stream)


@pytest.fixture(scope="module")
def lesion_sample(phantoms):
    return next(sample for sample in read_samples(load_dataset(phantoms)) if sample.has_lesion)


def test_conformal_threshold_matches_hand_worked_values():
    scores = [0.1 * n for n in range(1, 10)]
    thresholds = [compute_conformal_threshold(scores, target) for target in (0.05, 0.1, 0.25)]
    assert thresholds == pytest.approx([None, 0.9, 0.8])


def test_threshold_curve_matches_hand_worked_values():
    images = [(100, (0.9, 60, 60), (0.6, 80, 0)), (50, (0.7, 50, 50)), (0, (0.8, 9, 0), (0.7, 9, 0)), (0,)]
    curve = ThresholdCurve.from_candidates([make_candidates(*image) for image in images])
    assert curve.thresholds.tolist() == [np.inf, 0.9, 0.8, 0.7, 0.6]
    assert curve.dice.tolist() == [0, 0.375, 0.375, 0.875, 0.75]
    assert curve.true_positive_rate.tolist() == [0, 0.5, 0.5, 1, 1]
    assert curve.false_positive_rate.tolist() == [0, 0, 0.5, 0.5, 0.5]
    assert [curve.find_max_threshold_within_dice_drop(drop) for drop in (0.02, 0.4, 0.8)] == [0.7, 0.9, np.inf]


@pytest.mark.parametrize(("count", "target"), [(9, 0.1), (19, 0.15), (40, 0.1)])
def test_conformal_threshold_bounds_false_positive_rate(count, target):
    draws = np.random.default_rng(0).beta(2, 5, (4000, count + 1))
    rate = np.mean([new > compute_conformal_threshold(scores, target) for new, *scores in draws.tolist()])
    assert target - 0.03 < rate < target + 0.015


@pytest.mark.parametrize(("target", "expected"), [(0, 0.01), (0.1, 0.03), (0.5, 0.11)])
def test_fnr_threshold_is_just_under_the_quantile_of_augmented_scores(lesion_sample, target, expected):
    """Two images are repeated ten times each, and score 0.20 down to 0.01."""
    selector = ThresholdSelector(make_scripted_predictor(np.arange(20, 0, -1) / 100), [lesion_sample] * 2)
    assert selector.find_threshold_for_fnr(target) == pytest.approx(expected - 1e-4)


@pytest.mark.parametrize(("current", "expected"), [(0, 0.5), (0.65, 0.65), (0.9, 0.8)])
def test_dice_limit_never_lowers_the_current_threshold(current, expected):
    """Rejecting the normal image, at 0.8, would lose the only lesion, at 0.5."""
    images = [make_candidates(100, (0.5, 100, 100)), make_candidates(0, (0.8, 9, 0))]
    assert find_threshold_for_fpr(images, 0.5, current) == pytest.approx(expected, abs=1e-3)


def test_malignancy_threshold_separates_pathologies_given_enough_cases(lesion_sample):
    labels = ["benign"] * 5 + ["malignant"] * 5
    samples = [replace(lesion_sample, case=replace(lesion_sample.case, label=label)) for label in labels]
    predictor = make_scripted_predictor([0.1, 0.1, 0.1, 0.1, 0.2, 0.3, 0.8, 0.8, 0.8, 0.9])
    threshold, rule = ThresholdSelector(predictor, samples).select_malignancy_threshold()
    assert rule == "validation"
    assert 0.2 < threshold <= 0.3
    assert ThresholdSelector(predictor, samples[1:]).select_malignancy_threshold() == (None, "too few cases")


def test_normal_fp_target_sets_threshold_unless_dice_drops_too_far(phantoms, tmp_path, monkeypatch):
    """The network is untrained, so its scores cannot separate normal images from lesions."""
    settings = ["+model.normal_fp_target=0.5", "trainer.max_epochs=1", "split.val=0.4", "optimizer.lr=0", "seed=1"]
    false_positives, dice_drops = {}, {}
    for limit in (1.0, 0.02):
        monkeypatch.setattr("bus_seg.evaluation.thresholds.MAX_DICE_DROP", limit)
        run_cli("train", *TINY, *settings, "dataset=folder", f"dataset.root={phantoms}", f"out={tmp_path / str(limit)}")
        run = tmp_path / f"{limit}/default/unet/folder/seed1"
        validation_ids, predictor = set(read_csv(run / "split.csv").query("split == 'val'")["id"]), Predictor.load(run)
        cases = [case for case in load_dataset(phantoms) if case.id in validation_ids]
        normals = [case.image for case in cases if case.label == "normal"]
        masks = [(np.array(Image.open(phantoms / f"masks/{case.id}.png")) > 0).astype("u1") for case in cases]
        assert predictor.card.decoder.score_threshold == read_summary(run)["confidence"] > 0.5
        assert read_summary(run)["threshold_rule"] == "validation normals"
        dice_drops[limit] = read_summary(run)["val_dice"] - Dice()([predictor(case.image) for case in cases], masks)
        false_positives[limit] = sum(bool(predictor(image).lesions) for image in normals)
    assert false_positives[1.0] == (len(normals) + 1) // 2 - 1 < false_positives[0.02]
    assert dice_drops[0.02] <= 0.02 < dice_drops[1.0]
    assert all(Predictor.load(run, confidence=0)(image).lesions for image in normals)
    run_cli("predict", run, *normals, "--out", tmp_path / "none", "--confidence", 1)
    assert read_csv(tmp_path / "none/lesions.csv").empty
    run_cli("evaluate", run, phantoms, "--out", tmp_path / "strict", "--confidence", 1)
    assert read_summary(tmp_path / "strict")["dice"] == 0


def test_curve_from_saved_matches_passes_through_the_runs_scores(run):
    cases, matches = read_csv(run / "cases.csv"), read_csv(run / "matches.csv")
    for name, scores in read_summary(run)["datasets"].items():
        rows = matches[matches["dataset"] == name]
        curve = ThresholdCurve.from_candidates(
            [
                make_candidates(case.true_pixels, *rows[rows["id"] == case.id][["score", "pixels", "shared"]].values)
                for case in cases[cases["dataset"] == name].itertuples()
            ]
        )
        point = pytest.approx((scores["dice"], scores["normal_fp_rate"]), abs=1e-4)
        assert point in list(zip(curve.dice, curve.false_positive_rate, strict=True))
