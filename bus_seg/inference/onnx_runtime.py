"""Execution of an export on a CPU, without torch."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.decoding.sparse_head import STAGES, STRIDES, MinScoreFunction, Stage, run_sparse_head
from bus_seg.utils.progress import get_compute_thread_count

MAX_DIFFERENCE = 0.005  # Of a converted network from the original; see `measure_difference`.


class EngineError(InputError):
    """Signals that an engine cannot compile an ONNX file. `reason` is the message without the path and remedy."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}. Export it again."


class OnnxRuntime:
    """Runs an ONNX file on one image at a time. See `Runtime` for the interface.

    Args:
        path: Path of the ONNX file.
        engine: A key of `ENGINES`.
        precision: `float32`, `bfloat16` or `int8`.
        one_core_each: Whether each call uses one core instead of all, so that threads can call concurrently.
    """

    device = "cpu"

    def __init__(self, path: Path, engine: str, precision: str = "float32", one_core_each: bool = False) -> None:
        self.path, self.engine, self.precision, self.one_core_each = path, engine, precision, one_core_each
        with self._translate_errors():
            self.model = path.read_bytes()  # A model that is loaded from bytes cannot refer to other files.
            self.stages = {name: self._compile(stage) for name, stage in _split_into_stages(self.model).items()}
        if not self.stages:
            _ = self.dense_network  # Reports a corrupt file now instead of on the first image.

    @cached_property
    def dense_network(self) -> Stage:
        """The whole graph, compiled on first use."""
        with self._translate_errors():
            return self._compile(self.model)

    def __call__(
        self, images: np.ndarray, get_min_score: MinScoreFunction | None = None, sparse: bool = True
    ) -> Sequence[np.ndarray]:
        """Return the outputs for 1 x 1 x H x W uint8 `images`. See `Runtime.__call__`."""
        if get_min_score and sparse and self.stages:
            return run_sparse_head(self.stages, images, get_min_score)
        return self.dense_network(images)

    def _compile(self, model: bytes) -> Stage:
        return ENGINES[self.engine](model, self.precision, self.one_core_each)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has its own exception types.
            raise EngineError(self.path, f"cannot be run by {self.engine} ({get_first_line(error)})") from error


def _split_into_stages(model: bytes) -> dict[str, bytes]:
    """Return one subgraph for each of the `STAGES`, or none if the model does not name their tensors."""
    if f"coefficients{STRIDES[-1]}".encode() not in model:  # This check saves other models a slow import.
        return {}
    import onnx

    extractor = onnx.utils.Extractor(onnx.load_from_string(model))
    return {
        name: extractor.extract_model([input_name], output_names).SerializeToString()
        for name, (input_name, output_names) in STAGES.items()
    }


def measure_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the difference between two outputs, relative to their magnitude where that is over 1.

    It is the 99.9th percentile, since a tie in a pooling or a gate may be broken differently for a few values.
    """
    return float(np.quantile(np.abs(actual - expected) / np.maximum(np.abs(expected), 1), 0.999))


def list_installed_engines() -> list[str]:
    """Return the keys of `ENGINES` whose package is installed."""
    return [name for name in ENGINES if name in sys.modules or find_spec(name)]


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime with its telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, whose import sends telemetry."""
    converter = "openvino.tools.ovc"
    is_blocked = sys.modules.setdefault(converter, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if is_blocked:
            del sys.modules[converter]
    return openvino


def _compile_with_onnxruntime(model: bytes, precision: str, one_core_each: bool) -> Stage:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1 if one_core_each else get_compute_thread_count(), 3
    # The spinning threads of one stage would otherwise slow down the next stage.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (model_input,) = session.get_inputs()
    return lambda image: session.run(None, {model_input.name: image})


@cache
def _get_openvino_core() -> Any:
    """Return the process's only core. Freeing two cores in creation order crashes the process on its next signal."""
    return import_openvino().Core()


def _compile_with_openvino(model: bytes, precision: str, one_core_each: bool) -> Stage:
    core, thread_count = _get_openvino_core(), get_compute_thread_count()
    options = {
        "NUM_STREAMS": str(thread_count if one_core_each else 1),
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_CPU_PINNING": False,
    }
    if precision != "bfloat16":  # OpenVINO defaults to bfloat16 on processors that support it.
        options["INFERENCE_PRECISION_HINT"] = "f32"
    compiled_model, thread_state = core.compile_model(core.read_model(model), "CPU", options), threading.local()

    def run(image: np.ndarray) -> Sequence[np.ndarray]:
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled_model.create_infer_request()
        return thread_state.request.infer(image).to_tuple()

    return run


ENGINES = {"openvino": _compile_with_openvino, "onnxruntime": _compile_with_onnxruntime}
