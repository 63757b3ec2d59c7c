import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from bus_seg import InputError, Predictor
from bus_seg.inference import export, export_validation
from bus_seg.inference.onnx_runtime import list_installed_engines
from tests.support import compute_dice, get_cli_error, read_csv, read_summary, run_cli


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    run_cli("export", run, "--out", directory, "--bfloat16")
    return directory


def read_export_record(directory):
    return json.loads((directory / "model.json").read_text())["export"]


def compute_validation_dice(model, run, phantoms):
    predictor, scores = Predictor.load(model), []
    for case_id in read_csv(run / "split.csv").query("split == 'val'")["id"]:
        if (mask := np.array(Image.open(phantoms / f"masks/{case_id}.png"))).any():
            scores.append(compute_dice(predictor(phantoms / f"images/{case_id}.png").mask, mask))
    return np.mean(scores)


def test_export_scores_like_its_run_and_excludes_training_data(run, exported, phantoms, tmp_path):
    for name, model in (("run", run), ("export", exported)):
        run_cli("evaluate", model, phantoms, "--out", tmp_path / name)
    actual, expected = (read_summary(tmp_path / name)["datasets"]["clinic"] for name in ("export", "run"))
    assert actual["dice"] == pytest.approx(expected["dice"], abs=0.01)
    assert actual["n_left_out"] == expected["n_left_out"] > 0


def test_export_of_a_format_2_index_holds_no_digest_that_ids_can_be_tried_against(run, exported, tmp_path, monkeypatch):
    index_path, entry = shutil.copytree(run, tmp_path / "run") / "seen.npz", "0123abcd:feedc0de"
    with np.load(index_path) as index:
        arrays = {name: index[name] for name in ("pixels", "features", "version")}
    np.savez(index_path, **arrays, patients=np.array([entry]))
    monkeypatch.setattr(export, "write_onnx", lambda _, __, path, ___: shutil.copy(exported / "model.onnx", path))
    run_cli("export", tmp_path / "run", "--out", tmp_path / "out", "--float32")
    with np.load(tmp_path / "out/seen.npz") as index:
        assert np.array_equal(index["pixels"], arrays["pixels"])
        assert "feedc0de" not in str([index[name].tolist() for name in index if index[name].dtype.kind == "U"])


def test_recorded_validation_dice_equals_independent_computation(run, exported, phantoms):
    record = read_export_record(exported)
    assert record["run_val_dice"] == pytest.approx(compute_validation_dice(run, run, phantoms), abs=1e-6)
    assert record["val_dice"] == pytest.approx(compute_validation_dice(exported, run, phantoms), abs=1e-6)


@pytest.mark.parametrize("engine", list_installed_engines())
def test_each_engine_predicts_without_torch_or_telemetry(run, exported, phantoms, tmp_path, engine):
    predictor = Predictor.load(run)
    image = max(phantoms.glob("images/*"), key=lambda path: predictor(path).mask.sum())
    script = (
        "import sys, numpy, bus_seg.inference.predict; from bus_seg import Predictor; "
        "numpy.save('mask', Predictor.load(sys.argv[1], runtime=sys.argv[2])(sys.argv[3]).mask); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, exported, engine, image]
    imported = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in imported if name == "torch" or "telemetry" in name]
    assert compute_dice(np.load(tmp_path / "mask.npy"), predictor(image).mask) > 0.975


def test_process_survives_a_signal_after_two_exports_are_freed(exported):
    script = """
import gc, signal, sys
from bus_seg import Predictor
signal.signal(signal.SIGINT, lambda *_: print("handled"))
predictors = [Predictor.load(sys.argv[1], runtime="openvino") for _ in range(2)]
while predictors:
    del predictors[0]
    gc.collect()
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.check_output([sys.executable, "-c", script, exported], text=True) == "handled\n"


@pytest.mark.parametrize(
    ("int8_ms", "is_corrupted", "expected"), [(1, False, "int8"), (1, True, "float32"), (8.5, False, "float32")]
)
def test_int8_is_kept_only_if_faster_and_accurate(
    run, exported, phantoms, tmp_path, monkeypatch, int8_ms, is_corrupted, expected
):
    """Float32 takes 9 ms. The corrupted file has negated weights, and its Dice is really measured."""
    quantize_onnx = export.quantize_onnx

    def quantize_negated(source, images, path):
        model = onnx.load(source)
        for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4):
            tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
        onnx.save(model, path)
        quantize_onnx(path, images, path)

    # Converting the run again would take most of this test's time.
    monkeypatch.setattr(export, "write_onnx", lambda _, __, path, ___: shutil.copy(exported / "model.onnx", path))
    monkeypatch.setattr(export, "quantize_onnx", quantize_negated if is_corrupted else quantize_onnx)
    latencies = {"float32": 9, "int8": int8_ms}
    monkeypatch.setattr(export_validation, "measure_latency_ms", lambda runtime, _: latencies[runtime.precision])
    monkeypatch.setattr(export_validation, "MAX_DICE_LOSS", 0.1)  # INT8 costs a network of width 4 over 0.005.
    run_cli("export", run, "--out", tmp_path, "--int8", "--float32")
    record = read_export_record(tmp_path)
    assert record["precision"] == expected
    assert (b"QuantizeLinear" in (tmp_path / "model.onnx").read_bytes()) == (expected == "int8")
    assert record["val_dice"] == pytest.approx(compute_validation_dice(tmp_path, run, phantoms), abs=1e-6)


def test_export_that_differs_from_its_run_is_not_written(run, exported, tmp_path, monkeypatch):
    def write_scaled_model(module, example, path, any_shape):
        model = onnx.load(exported / "model.onnx")
        tensor = [tensor for tensor in model.graph.initializer if len(tensor.dims) == 4][-1]
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) / 2, tensor.name))
        onnx.save(model, path)

    monkeypatch.setattr(export, "write_onnx", write_scaled_model)
    assert "differs from the run" in get_cli_error("export", run, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_invalid_arguments_and_corrupt_files_are_reported(run, exported, tmp_path):
    assert "is a run's" in get_cli_error("export", run, "--out", run)
    assert "is an export already" in get_cli_error("export", exported, "--out", tmp_path)
    assert b"site-packages" not in (exported / "model.onnx").read_bytes()
    (shutil.copytree(exported, tmp_path / "copy") / "model.onnx").write_bytes(b"truncated")
    with pytest.raises(InputError, match="Export it again"):
        Predictor.load(tmp_path / "copy")
