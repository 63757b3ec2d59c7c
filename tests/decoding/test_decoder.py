import numpy as np
import pytest

from bus_seg.core.components import box_to_slices
from bus_seg.core.geometry import Geometry
from bus_seg.decoding.decoder import Decoder
from tests.support import make_box_mask


def test_semantic_decoder_scores_each_component_and_applies_threshold():
    geometry = Geometry.from_crop((60, 80), (0, 0, 80, 60), 80)
    probabilities = (make_box_mask(value=9) + make_box_mask(60, 40, 70, 50, value=6)) / np.float32(10)
    foreground = geometry.transform_image(probabilities)
    prediction = Decoder("semantic", 0.7)([np.stack([1 - foreground, foreground])], geometry)
    assert np.array_equal(prediction.mask, make_box_mask(value=1))
    assert [(lesion.box, round(lesion.score, 3)) for lesion in prediction.lesions] == [((20, 10, 50, 30), 0.9)]
    assert [(lesion.box, round(lesion.score, 3)) for lesion in prediction.rejected] == [((60, 40, 70, 50), 0.6)]


@pytest.mark.parametrize(("max_rejected", "expected_count"), [(0, 0), (1, 1), (100, 2)])
def test_instance_decoder_suppresses_duplicates_and_limits_rejected_candidates(max_rejected, expected_count):
    geometry = Geometry.from_crop((64, 128), (0, 0, 128, 64), 64)
    anchors = [[20, 30, 20, 10, 0.9, 1], [21, 30, 20, 10, 0.8, 1], [50, 30, 8, 8, 0.1, 1], [5, 20, 4, 4, 0.01, 1]]
    outputs = [np.array(anchors, np.float32).T, np.ones((1, 16, 16), np.float32)]
    prediction = Decoder("instance", 0.25)(outputs, geometry, max_rejected)
    assert np.array_equal(prediction.mask, make_box_mask(20, 18, 60, 38, (64, 128), 1))
    assert [lesion.box for lesion in prediction.rejected] == [(92, 20, 108, 36), (6, 4, 14, 12)][:expected_count]
    empty = Decoder("instance", 0.95)(outputs, geometry, max_rejected)
    assert np.array_equal(empty.mask, np.zeros((64, 128)))
    assert empty.confidence == pytest.approx(0.9)


@pytest.mark.parametrize("seed", range(10))
def test_windowed_mask_logits_equal_dense_logits(seed):
    generator = np.random.default_rng(seed)
    height, width = generator.integers(40, 300, 2).tolist()
    geometry = Geometry.from_crop((height, width), (0, 0, width, height), 128)
    prototypes = generator.normal(size=(8, 32, 32)).astype(np.float32)
    boxes, scores = generator.uniform((-5, -5, 2, 2), (133, 133, 70, 70), (30, 4)), generator.uniform(0.3, 1, (30, 1))
    anchors = np.hstack([boxes, scores, generator.normal(size=(30, 8))]).astype(np.float32)
    lesions = Decoder("instance", 0.25)([anchors.T, prototypes], geometry).lesions
    assert len(lesions) > 5
    for lesion in lesions:
        (anchor,) = anchors[anchors[:, 4] == lesion.score]
        logits = geometry.restore_map(np.einsum("k,khw->hw", anchor[5:], prototypes), (0, 0, width, height), 4)
        logits = logits[box_to_slices(lesion.box)]
        assert ((logits > 0) == lesion.mask)[abs(logits) > 1e-3].all()
