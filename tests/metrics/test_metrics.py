import math
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import metrics as monai
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as sklearn
from torchmetrics.functional.classification import multiclass_jaccard_index

from bus_seg import metrics
from bus_seg.core.case import Case, Region
from bus_seg.core.components import box_to_slices, compute_bounding_box
from bus_seg.core.ground_truth import GroundTruth
from bus_seg.core.prediction import Lesion, Prediction
from bus_seg.metrics.evaluator import score_case, summarize_scores
from bus_seg.metrics.overlap import compute_confusion_matrix, compute_pooled_scores
from tests.support import make_blob_mask, make_box_mask

EMPTY = make_box_mask(value=0)


def compute_metric(metric, predicted, target, ids=None):
    metric.update(predicted, target, ids)
    return metric.compute().item()


def score_masks(predicted, target, spacing=None, classes=("lesion",)):
    case = Case("a", Path("a.png"), spacing=spacing)
    return score_case(case, GroundTruth.from_labels(target, classes), Prediction.from_labels(predicted), classes)


def test_hand_worked_summary():
    target, half, false_lesion = (
        make_box_mask(value=1),
        make_box_mask(x1=35, value=1),
        make_box_mask(60, 40, 70, 50, value=1),
    )
    scores = [
        score_masks(half | false_lesion, target),
        score_masks(EMPTY, target),
        score_masks(false_lesion, EMPTY),
        score_masks(EMPTY, EMPTY),
    ]
    assert [scores[0].row[name] for name in ("dice", "iou", "precision", "recall")] == [0.6, 3 / 7, 0.75, 0.5]
    assert [scores[1].row[name] for name in ("dice", "precision", "hd95", "nsd")] == [0, 0, 100, 0]
    assert all(math.isnan(scores[2].row[name]) for name in ("dice", "iou", "precision", "recall", "hd95", "nsd"))
    expected = {"dice": 0.3, "f1": 0.375, "n_lesion": 2, "n_normal": 2, "n_missed": 1, "normal_fp_rate": 0.5}
    expected |= {"lesion_sensitivity": 0.5, "false_lesions_per_image": 0.5, "unit": "px"}
    assert expected.items() <= summarize_scores(scores, ["lesion"]).items()


def test_undefined_values_are_missing_and_units_are_not_pooled():
    assert math.isnan(summarize_scores([score_masks(EMPTY, EMPTY)], ["lesion"])["dice"])
    both = summarize_scores(
        [score_masks(EMPTY, make_box_mask(value=1)), score_masks(EMPTY, make_box_mask(value=1), (0.1, 0.1))], ["lesion"]
    )
    assert math.isnan(both["hd95"])
    assert math.isnan(both["normal_fp_rate"])
    assert (both["by_unit"]["px"]["hd95"], both["by_unit"]["mm"]["hd95"]) == (100, 10)


def test_candidate_matches_one_lesion_and_ignored_pixels_are_excluded():
    row = score_masks(make_box_mask(value=1), make_box_mask(x1=34, value=1) | make_box_mask(x0=36, value=1)).row
    assert (row["true_lesions"], row["found_lesions"], row["false_lesions"]) == (2, 1, 0)
    row = score_masks(
        make_box_mask(value=1) | make_box_mask(60, 40, 70, 50, value=1),
        make_box_mask(value=1) | make_box_mask(55, 35, 80, 60, value=255),
    ).row
    assert (row["dice"], row["hd95"], row["false_lesions"]) == (1, 0, 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("spacing", [None, (0.11, 0.27)])
def test_overlap_and_surface_scores_equal_monai(spacing):
    rng = np.random.default_rng(0)
    target = np.stack([make_blob_mask(rng) for _ in range(25)])
    predicted = np.stack(
        [np.roll(mask, rng.integers(-4, 5, 2), (0, 1)) | make_blob_mask(rng, count=1) for mask in target]
    )
    pair = torch.from_numpy(predicted)[:, None], torch.from_numpy(target)[:, None]
    expected = [
        (metrics.Dice(), monai.compute_dice(*pair)),
        (metrics.IoU(), monai.compute_iou(*pair)),
        (metrics.HD95(spacing), monai.compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)),
        (metrics.SurfaceDice(spacing), monai.compute_surface_dice(*pair, [1 if spacing else 2], True, spacing=spacing)),
    ]
    for metric, values in expected:
        assert compute_metric(metric, *pair) == pytest.approx(values.mean().item(), rel=1e-5)


def test_pixel_scores_equal_scikit_learn():
    rng = np.random.default_rng(1)
    target, predicted = (
        np.stack([make_blob_mask(rng, count=4) + make_blob_mask(rng) for _ in range(6)]) for _ in range(2)
    )
    target[:, :5] = 255
    t, p = target[target != 255], predicted[target != 255]
    assert compute_pooled_scores(
        sum(compute_confusion_matrix(*pair, 3) for pair in zip(predicted, target, strict=True))
    ) == pytest.approx(
        {
            "global_accuracy": sklearn.accuracy_score(t, p),
            "mean_accuracy": sklearn.balanced_accuracy_score(t, p),
            "mean_iou": sklearn.jaccard_score(t, p, average="macro"),
            "weighted_iou": sklearn.jaccard_score(t, p, average="weighted"),
            "weighted_f1": sklearn.f1_score(t, p, average="weighted"),
        }
    )
    by_image = (t.reshape(6, -1) > 0, p.reshape(6, -1) > 0)
    expected = {
        metrics.MeanIoU: sklearn.jaccard_score(t, p, average="macro"),
        metrics.WeightedIoU: sklearn.jaccard_score(t, p, average="weighted"),
        metrics.F1: sklearn.f1_score(t > 0, p > 0),
        metrics.Precision: sklearn.precision_score(*by_image, average="samples"),
        metrics.Recall: sklearn.recall_score(*by_image, average="samples"),
    }
    assert {metric: compute_metric(metric(3), predicted, target) for metric in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_mask_map_equals_coco(seed):
    rng, classes = np.random.default_rng(seed), ("benign", "malignant")
    ground_truths, predictions, true_rows, predicted_rows = [], [], [], []
    for image in range(15):
        regions, candidates = [], []
        for x in (0, 40)[: rng.integers(1, 3)]:
            mask, class_id = make_box_mask(x + 5, 10, x + 30, 40) > 0, int(rng.integers(1, 3))
            regions.append(Region(classes[class_id - 1], mask))
            true_rows.append(make_coco_row(mask, image, class_id, id=len(true_rows) + 1, area=750, iscrowd=0))
            for _ in range(rng.integers(4)):
                moved = np.roll(mask, rng.integers(-9, 10, 2), (0, 1))
                predicted_class = class_id if rng.random() < 0.8 else 3 - class_id
                candidates.append(
                    Lesion(
                        compute_bounding_box(moved),
                        moved[box_to_slices(compute_bounding_box(moved))],
                        predicted_class,
                        rng.random(),
                    )
                )
                predicted_rows.append(make_coco_row(moved, image, predicted_class, score=candidates[-1].score))
        ground_truths.append(GroundTruth.from_regions((60, 80), regions))
        predictions.append(Prediction.from_candidates((60, 80), candidates, 0.25))
    coco = COCO()
    images = [{"id": n, "height": 60, "width": 80} for n in range(15)]
    coco.dataset = {"info": {}, "images": images, "categories": [{"id": 1}, {"id": 2}], "annotations": true_rows}
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes(predicted_rows), "segm")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert 0.1 < oracle.stats[1] < 0.9
    assert compute_metric(metrics.MaskMAP50(classes), predictions, ground_truths) == pytest.approx(oracle.stats[1])
    scores = [score_case(Case("a", Path()), *pair, classes) for pair in zip(ground_truths, predictions, strict=True)]
    assert summarize_scores(scores, classes)["map50"] == pytest.approx(oracle.stats[1])


def make_coco_row(mask, image, class_id, **fields):
    encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return {"image_id": image, "category_id": class_id, "segmentation": encoded, **fields}


def test_repeated_ids_count_once_and_normals_give_a_rate():
    predicted, target = (
        [make_box_mask(value=1), EMPTY, EMPTY, make_box_mask(value=1), EMPTY],
        [make_box_mask(value=1)] * 3 + [EMPTY] * 2,
    )
    assert compute_metric(metrics.Dice(), predicted, target) == pytest.approx(1 / 3)
    assert compute_metric(metrics.Dice(), predicted, target, [0, 1, 1, 2, 3]) == 0.5
    assert compute_metric(metrics.NormalFalsePositiveRate(), predicted, target) == 0.5


def test_dice_by_class_needs_the_right_class():
    assert compute_metric(metrics.Dice(2), [make_box_mask(value=2)], [make_box_mask(value=1)]) == 1
    assert compute_metric(metrics.Dice(2, by_class=True), [make_box_mask(value=2)], [make_box_mask(value=1)]) == 0


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        (make_box_mask(value=1) * 0.7, "label map"),
        (make_box_mask(), "label map"),
        (make_box_mask(value=1)[:30], "label map"),
        (np.zeros((4, 60, 80)), "3 channels"),
        (np.full((3, 60, 80), np.nan), "NaN"),
    ],
)
def test_invalid_prediction_is_rejected(predicted, message):
    with pytest.raises(ValueError, match=message):
        metrics.Dice(2).update([predicted], [make_box_mask(value=1)])


@pytest.mark.parametrize("name", metrics.__all__)
def test_binary_probabilities_and_logits_score_like_their_label_maps(name):
    target = torch.from_numpy(np.stack([make_box_mask(value=1), make_box_mask(value=1), EMPTY]))
    labels = torch.from_numpy(np.stack([make_box_mask(x1=45, value=1), EMPTY, make_box_mask(value=1)]))
    logits = labels * 0.6 - 0.3  # the logit 0.3 is foreground, though the probability 0.3 is not
    two_channels = torch.stack([torch.zeros_like(logits), logits], dim=1)
    metric_class = getattr(metrics, name)
    expected = 51 / 101 if name == "MaskMAP50" else compute_metric(metric_class(), labels, target)
    for preds in (logits, logits[:, None].bfloat16(), logits.sigmoid(), two_channels, two_channels.softmax(dim=1)):
        assert compute_metric(metric_class(), preds, target[:, None]) == pytest.approx(expected)


def test_multiclass_logits_equal_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.randn(2, 3, 8, 8, generator=generator), torch.randint(3, (2, 8, 8), generator=generator)
    for metric, average in ((metrics.MeanIoU(2), "macro"), (metrics.WeightedIoU(2), "weighted")):
        assert metric(logits, target).item() == pytest.approx(
            multiclass_jaccard_index(logits, target, 3, average).item()
        )
