"""The batched code that a GPU uses, run on the CPU."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from bus_seg import Predictor, load_dataset
from bus_seg.core.geometry import Geometry
from bus_seg.core.prediction import PredictionRequest
from bus_seg.data.cache import ImageCache
from bus_seg.datasets.samples import Sample, read_samples
from bus_seg.decoding.decoder import Decoder
from bus_seg.evaluation.predictions import map_predictions
from bus_seg.inference import batching
from bus_seg.inference.card import ModelCard
from bus_seg.inference.predict import predict_files
from bus_seg.transforms.preprocess import Preprocess
from tests.support import make_speckle, read_csv

SHAPES = [(96, 96), (60, 96), (96, 96), (96, 50), (60, 96), (96, 96), (96, 96)]


@pytest.fixture(scope="module")
def yolo_runtime(yolo_run):
    return Predictor.load(yolo_run, device="cpu").runtimes[0]


def make_request(width, name):
    return PredictionRequest(np.zeros((1, width), np.uint8), Geometry.create_identity(1, width), name)


def test_batches_group_by_shape_and_keep_order():
    items = [make_request(width, name) for width, name in zip([1, 2, 1, 1, 2], "abcde", strict=True)]
    items.insert(2, "no request")
    batches = []

    def run_batch(requests):
        batches.append("".join(request.postprocess for request in requests))
        return [request.postprocess.upper() for request in requests]

    expected = list(zip(items, ["A", "B", None, "C", "D", "E"], strict=True))
    assert list(batching.map_in_batches(run_batch, items, 2)) == expected
    assert batches == ["ac", "be", "d"]


@pytest.mark.parametrize(("max_pixels", "expected_count"), [(10**6, 25), (35, 4)])
def test_lookahead_is_bounded_by_count_and_pixels(monkeypatch, max_pixels, expected_count):
    monkeypatch.setattr(batching, "MAX_LOOKAHEAD_PIXELS", max_pixels)
    items = iter([make_request(10, "a")] * 100)
    next(batching.map_in_batches(list, items, 4))
    assert 100 - len(list(items)) == expected_count


@pytest.mark.parametrize(("member_count", "max_rejected"), [(1, 0), (1, 100), (2, 0)])
def test_batched_yolo_equals_decoding_of_all_anchors(yolo_runtime, member_count, max_rejected):
    card = ModelCard(("lesion",), Preprocess(96, resize="rectangle"), Decoder("instance", 0.002), {}, {})
    inputs = [card.preprocess(make_speckle(seed, shape)) for seed, shape in enumerate(SHAPES)]
    spy = mock.Mock(wraps=yolo_runtime, device="cpu", one_core_each=False)
    stream = Predictor(card, *[spy] * member_count, batch_size=3).predict_stream(
        inputs, lambda pair: PredictionRequest(*pair, lambda prediction: prediction, max_rejected)
    )
    dense = mock.Mock(side_effect=lambda images, *_, **__: yolo_runtime(images), device="cpu")
    lesion_count = 0
    for pair, actual in zip(inputs, stream, strict=True):
        expected = Predictor(card, *[dense] * member_count).predict_preprocessed(*pair, max_rejected)
        assert np.count_nonzero(actual.mask != expected.mask) <= 2
        actual_scores, expected_scores = ([c.score for c in (*p.lesions, *p.rejected)] for p in (actual, expected))
        assert actual_scores == pytest.approx(expected_scores, rel=1e-3)
        lesion_count += len(expected.lesions)
    assert lesion_count
    assert [len(call.args[0]) for call in spy.call_args_list] == [3] * 4 * member_count


def test_runtime_returns_only_the_anchors_to_decode(yolo_runtime):
    images = np.stack([make_speckle(seed, (96, 96)) for seed in range(2)])[:, None]
    all_anchors, best_anchors = yolo_runtime(images)[0], yolo_runtime(images, lambda best_score: best_score)[0]
    assert all_anchors.shape[2] == 12 * 12 + 6 * 6 + 3 * 3 > 10 * best_anchors.shape[2]
    assert np.array_equal(best_anchors[:, 4].max(axis=1), all_anchors[:, 4].max(axis=1))


def test_batch_is_halved_when_the_device_runs_out_of_memory(run):
    (runtime,) = Predictor.load(run, device="cpu").runtimes
    images = np.stack([make_speckle(seed, (32, 32)) for seed in range(5)])[:, None]
    (expected,), module = runtime(images), runtime.module

    def forward(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return module(batch)

    runtime.module = forward
    assert runtime(images)[0] == pytest.approx(expected, abs=1e-4)


def test_batched_predict_files_equals_single_images(run, other_scanner, tmp_path):
    single = Predictor.load(run, device="cpu")
    inputs = [other_scanner / "images", tmp_path / "missing.png"]
    for name, predictor in (("single", single), ("batched", Predictor(single.card, *single.runtimes, batch_size=5))):
        predicted_count, failures = predict_files(predictor, inputs, tmp_path / name)
        assert (predicted_count, len(failures)) == (12, 1)
    expected, actual = (read_csv(tmp_path / name / "lesions.csv") for name in ("single", "batched"))
    assert len(expected) > 3
    assert actual["id"].tolist() == expected["id"].tolist()
    assert actual["x1"].tolist() == pytest.approx(expected["x1"].tolist(), abs=1)


def test_cache_replaces_reading_only_if_its_preprocessing_matches(run, other_scanner):
    predictor, samples = Predictor.load(run, device="cpu"), read_samples(load_dataset(other_scanner))[:4]
    expected = [predictor(sample.case.image).mask for sample in samples]
    for size, expected_read_count in ((32, 1), (64, 4)):
        cache = ImageCache(samples[1:], replace(predictor.card.preprocess, size=size))
        with mock.patch.object(Sample, "image", autospec=True, side_effect=Sample.image) as read_image:
            masks = map_predictions(predictor, samples, lambda _, prediction: prediction.mask, cache)
        assert read_image.call_count == expected_read_count
        assert all(map(np.array_equal, masks, expected, strict=True))
