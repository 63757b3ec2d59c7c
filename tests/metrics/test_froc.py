import numpy as np
import pytest
from monai.metrics import compute_fp_tp_probs_nd, compute_froc_curve_data

from bus_seg.abus.lesions import GroundTruthLesion
from bus_seg.abus.results import DetectionResults
from bus_seg.core.boxes import Box3D
from bus_seg.metrics.froc import ALL_STAGES, FALSE_POSITIVE, FALSE_POSITIVE_RATES, IGNORED, match_boxes


def make_cube(corner, side=10):
    return [*np.broadcast_to(corner, 3), *np.broadcast_to(np.add(corner, side), 3)]


def make_boxes(edges, scores=1):
    return Box3D(*np.hsplit(np.reshape(edges, (-1, 6)), 2), scores)


def compute_froc(rule, volumes):
    """Each volume is its lesions' boxes, and rows of a box and its probability."""
    results = DetectionResults(rule)
    for index, (lesions, detections) in enumerate(volumes):
        ground_truth = [GroundTruthLesion(box, {}) for box in make_boxes(lesions)]
        detections = np.reshape(detections, (-1, 7))
        results.add(
            {"id": str(index), "split": "test"},
            ground_truth,
            {ALL_STAGES: make_boxes(detections[:, :6], detections[:, 6])},
        )
    return results.compute_froc("test")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("iou", [FALSE_POSITIVE, 0, 1, FALSE_POSITIVE]),
        ("centre", [IGNORED, 0, FALSE_POSITIVE, FALSE_POSITIVE]),
        ("tdsc", [IGNORED, 0, FALSE_POSITIVE, FALSE_POSITIVE]),
    ],
)
def test_each_rule_on_repeated_hit_and_small_overlap(rule, expected):
    detections = make_boxes(
        [make_cube(0), make_cube(1), make_cube([56, 50, 50]), make_cube(90)], [0.5, 0.9, 0.7, 0.6]
    )  # the third's IoU is 4 / 16
    assert match_boxes(detections, make_boxes([make_cube(0), make_cube(50)]), rule).tolist() == expected


def test_tdsc_score_equals_hand_worked_value():
    """Its points are (0, 1/4), (1/4, 1/4), (1/4, 2/4), (3/4, 3/4), with a lesion-free volume in the denominator."""
    volumes = [
        ([make_cube(0)], [[*make_cube(0), 0.9], [*make_cube(1), 0.85], [*make_cube(50), 0.8]]),
        ([make_cube(0), make_cube(30)], [[*make_cube(0), 0.7], [*make_cube(30), 0.501]]),
        ([make_cube(0)], [[*make_cube(50), 0.502]]),
        ([], [[*make_cube(50), 0.503]]),
    ]
    assert compute_froc("tdsc", volumes).compute_sensitivity() == pytest.approx(
        [0.25, 0.5, 0.625, 0.75, 0.75, 0.75, 0.75]
    )
    assert compute_froc(
        "tdsc", [([make_cube(0)], [[*make_cube(0), 1], [*make_cube(50), 1]])]
    ).compute_sensitivity() == pytest.approx([0] * 3 + [1] * 4)


@pytest.mark.parametrize("seed", range(5))
def test_centre_rule_equals_monai(seed):
    rng, volumes, false_positives, hits, count = np.random.default_rng(seed), [], [], [], 0
    for _ in range(12):
        lesions = [make_cube([16 * n, *rng.integers(0, 20, 2)], 15) for n in range(rng.integers(3))]
        centres, scores = rng.integers(0, 32, (15, 3)), rng.random(15)
        volumes.append((lesions, np.column_stack([centres - 2, centres + 3, scores])))
        ids = np.zeros((40, 40, 40), int)
        for number, box in enumerate(lesions, 1):
            ids[make_boxes(box)[0].slices] = number
        monai_result = compute_fp_tp_probs_nd(scores, centres, ids)
        false_positives, hits, count = (
            [*false_positives, *monai_result[0]],
            [*hits, *monai_result[1]],
            count + monai_result[2],
        )
    rates, detections = compute_froc_curve_data(np.array(false_positives), np.array(hits), count, len(volumes))
    expected = [detections[rates <= rate].max() for rate in FALSE_POSITIVE_RATES]
    assert 0 < expected[-1] < 1
    assert compute_froc("centre", volumes).compute_sensitivity() == pytest.approx(expected)


def test_bands_resample_patients_and_not_volumes():
    froc = compute_froc("iou", [([make_cube(0)], [[*make_cube(0), 0.9]] * (n < 50)) for n in range(100)])
    assert froc.compute_confidence_band(range(100), [1])[:, 0] == pytest.approx(
        [0.4, 0.6], abs=0.02
    )  # 0.5 ± 1.96 x 0.05
    assert froc.compute_confidence_band([n // 50 for n in range(100)], [1])[:, 0].tolist() == [0, 1]


def test_lesion_subgroup_keeps_all_false_positives():
    detections = [[*make_cube(0), 0.9], [*make_cube(60), 0.8], [*make_cube(30), 0.7]]
    froc = compute_froc("iou", [([make_cube(0), make_cube(30)], detections), ([], [])])
    assert froc.compute_sensitivity([0.25, 0.5]).tolist() == [0.5, 1]
    assert froc.select_lesions(np.array([False, True])).compute_sensitivity([0.25, 0.5]).tolist() == [0, 1]
