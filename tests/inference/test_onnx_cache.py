import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from bus_seg import Predictor
from bus_seg.inference import onnx_cache, onnx_files, torch_runtime
from bus_seg.inference.onnx_runtime import OnnxRuntime, list_installed_engines
from bus_seg.storage.run_directory import RunDirectory
from tests.support import make_speckle

pytestmark = pytest.mark.skipif("openvino" not in list_installed_engines(), reason="OpenVINO is for x86-64 only")
IMAGES = [make_speckle(seed, shape) for seed, shape in enumerate([(96, 96), (60, 96), (96, 50)])]


def load_for_many_images(run):
    return Predictor.load(run, device="cpu", image_count=onnx_cache.MIN_IMAGE_COUNT)


def assert_same_masks(actual, expected):
    expected_masks = [expected(image).mask for image in IMAGES]
    assert any(mask.any() for mask in expected_masks)
    for image, mask in zip(IMAGES, expected_masks, strict=True):
        assert np.count_nonzero(actual(image).mask != mask) <= 2


def test_inference_module_equals_the_lightning_module(yolo_run):
    predictor, images = Predictor.load(yolo_run, device="cpu"), IMAGES[0][None, None]
    reference = torch_runtime.TorchRuntime(torch_runtime.load_module(RunDirectory(yolo_run), predictor.card), "cpu")
    assert type(predictor.runtimes[0].module) is not type(reference.module)
    for actual, expected in zip(predictor.runtimes[0](images), reference(images), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_conversion_is_cached_by_weights_and_gives_the_same_masks(yolo_run, tmp_path):
    assert isinstance(load_for_many_images(yolo_run).runtimes[0], OnnxRuntime)
    copy = shutil.copytree(yolo_run, tmp_path / "copy")
    with mock.patch.object(torch_runtime, "load_weights", side_effect=AssertionError):
        cached = load_for_many_images(copy)
    assert_same_masks(cached, Predictor.load(yolo_run, device="cpu"))

    weights = load_file(yolo_run / "weights.safetensors")
    name = next(name for name in weights if name.endswith("proto.cv3.bn.weight"))
    save_file(weights | {name: -weights[name]}, copy / "weights.safetensors")
    with mock.patch.object(onnx_files, "trace_stages", lambda _, path: shutil.copy(cached.runtimes[0].path, path)):
        fallback = load_for_many_images(copy)  # The conversion yields the old weights, and must fail its check.
    assert isinstance(fallback.runtimes[0], torch_runtime.TorchRuntime)
    assert list(cached.runtimes[0].path.parent.iterdir()) == [cached.runtimes[0].path]


def test_other_models_and_few_images_use_torch(run, yolo_run):
    for predictor in (load_for_many_images(run), Predictor.load(yolo_run, device="cpu", image_count=199)):
        assert isinstance(predictor.runtimes[0], torch_runtime.TorchRuntime)
