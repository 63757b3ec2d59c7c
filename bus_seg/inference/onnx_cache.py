"""A cache of YOLO runs converted to ONNX, which predict many images faster on a CPU and without importing torch."""

import ctypes
import logging
import sys
from pathlib import Path

import numpy as np

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.inference.card import ModelCard
from bus_seg.inference.onnx_runtime import MAX_DIFFERENCE, OnnxRuntime, list_installed_engines, measure_difference
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.files import write_atomically
from bus_seg.storage.run_directory import RunDirectory

CACHE_VERSION = 1  # Raise it when the converted graph changes.
MIN_IMAGE_COUNT = 200  # For fewer images, the conversion costs more than it saves.
MAX_CACHED_MODELS = 8
ENGINE = "openvino"  # ONNX Runtime is no faster than torch on these networks.

log = logging.getLogger(__name__)


def load_converted_runtime(
    run: RunDirectory, card: ModelCard, trust: bool, device: str | None, one_core_each: bool
) -> OnnxRuntime | None:
    """Return a float32 runtime for a run's cached conversion, or None if the run should predict with torch.

    Args:
        run: Directory of the run.
        card: Its card.
        trust: See `Predictor.load`.
        device: See `Predictor.load`.
        one_core_each: See `Predictor.load`.
    """
    if not card.has_sparse_head or ENGINE not in list_installed_engines() or not _resolves_to_cpu(device):
        return None
    key = compute_digest([CACHE_VERSION, compute_file_digest(run.weights), card.module, card.classes])
    try:
        path = get_cache_directory("onnx") / f"{key}.onnx"
        if path.is_file():
            return OnnxRuntime(path, ENGINE, one_core_each=one_core_each)
        runtime = _convert(run, card, trust, path, one_core_each)
        for old_path in sorted(path.parent.glob("[!.]*.onnx"), key=lambda p: -p.stat().st_mtime)[MAX_CACHED_MODELS:]:
            old_path.unlink(missing_ok=True)
        return runtime
    except Exception as error:  # The cache is only an optimization, and loading with torch reports real problems.
        if not isinstance(error, InputError):
            log.info("%s: predicting with torch, since the conversion failed (%s).", run.path, get_first_line(error))
        return None


def _convert(run: RunDirectory, card: ModelCard, trust: bool, path: Path, one_core_each: bool) -> OnnxRuntime:
    """Write the ONNX file to `path` if it reproduces torch's outputs on a shape that it was not traced with."""
    from bus_seg.inference.onnx_files import trace_stages
    from bus_seg.inference.torch_runtime import TorchRuntime, load_inference_module

    module = load_inference_module(run, card, trust).eval()
    image = np.random.default_rng(0).integers(256, size=(1, 1, 128, 96), dtype=np.uint8)
    with write_atomically(path, durable=False) as partial_path:
        trace_stages(module.build_stages(), partial_path)
        runtime = OnnxRuntime(partial_path, ENGINE, one_core_each=one_core_each)
        for actual, expected in zip(runtime(image, lambda _: 0), TorchRuntime(module, "cpu")(image), strict=True):
            if not (difference := measure_difference(actual, expected)) <= MAX_DIFFERENCE:
                raise ValueError(f"its outputs differ by {difference:.3g}")
    return runtime


def _resolves_to_cpu(device: str | None) -> bool:
    if device or not _has_gpu_driver():
        return device in (None, "cpu")
    from bus_seg.inference.torch_runtime import select_device

    return select_device().type == "cpu"


def _has_gpu_driver() -> bool:
    """Return whether torch could find a GPU, without the seconds that importing it takes."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists() or Path("/dev/dxg").exists()  # ROCm, natively or under WSL.
    return True
