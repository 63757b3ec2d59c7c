"""Hardware detection, Trainer options that depend on it, and GPU assignment for parallel jobs."""

import itertools
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from bus_seg.core.errors import InputError
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest
from bus_seg.storage.sweeps import is_locked

LIBRARIES = (
    "bus-seg",
    "torch",
    "pytorch-lightning",
    "timm",
    "segmentation-models-pytorch",
    "ultralytics-opencv-headless",
)


def resolve_trainer_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the Trainer's keyword arguments, with `precision`, `strategy` and `benchmark` resolved for this machine.

    Args:
        settings: The `trainer` settings, with at least `accelerator`, `devices` and `precision`.
    """
    options, is_gpu = dict(settings), _is_gpu_used(settings)
    if options["precision"] in ("auto", "mixed"):
        options["precision"] = _select_precision(is_gpu, allow_cpu_bfloat16=options["precision"] == "mixed")
    if options.setdefault("strategy", "auto") not in ("auto", "ddp", "ddp_spawn"):
        raise InputError(f"trainer.strategy={options['strategy']} is not supported. Set trainer.devices for DDP.")
    devices = options["devices"]
    is_single_device = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    # The strategy "ddp" would run the whole command, and so the whole sweep, again in each process.
    # Without find_unused_parameters, DDP fails on a user's network that has a parameter without a gradient.
    options["strategy"] = "auto" if is_single_device else "ddp_spawn_find_unused_parameters_true"
    # cuDNN's benchmark mode selects algorithms by timing, which is not deterministic.
    return {"benchmark": is_gpu and not options.get("deterministic"), **options}


@contextmanager
def reserve_device(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Reserve the least loaded GPUs for the block, and yield the Trainer arguments that select them.

    Args:
        settings: The `trainer` settings. Nothing is reserved on a CPU, or unless `devices` is a number of GPUs.
    """
    devices = settings["devices"]
    if not (_is_gpu_used(settings) and isinstance(devices, int) and 0 < devices <= torch.cuda.device_count()):
        yield {}
        return
    with reserve_gpus(torch.cuda.device_count(), devices) as indices:
        yield {"devices": indices}


@contextmanager
def reserve_gpus(gpu_count: int, requested_count: int = 1) -> Iterator[list[int]]:
    """Yield the indices of the GPUs that run the fewest of this user's jobs, and count as a job on each.

    A reservation is a file lock, which the operating system releases if the process dies.

    Args:
        gpu_count: Number of visible GPUs.
        requested_count: Number of GPUs to reserve.
    """
    directory = get_cache_directory("gpus")
    prefix = compute_digest([platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")])
    with ExitStack() as reservations:
        with FileLock(directory / prefix):
            job_counts = [sum(map(is_locked, directory.glob(f"{prefix}-{index}-*"))) for index in range(gpu_count)]
            indices = sorted(sorted(range(gpu_count), key=job_counts.__getitem__)[:requested_count])
            for index in indices:
                slots = (directory / f"{prefix}-{index}-{slot}" for slot in itertools.count())
                reservations.enter_context(FileLock(next(itertools.filterfalse(is_locked, slots))))
        yield indices


def create_inference_autocast(device: torch.device) -> torch.autocast:
    """Return an autocast context for inference, which uses half precision if `device` supports it."""
    precision = _select_precision(device.type == "cuda", allow_cpu_bfloat16=True)
    dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Return the type and name of `device`, the thread count and the operating system, for a run's summary."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _get_processor_name()
    return {"device": device.type, "name": name, "threads": torch.get_num_threads(), "system": platform.system()}


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that affect a trained model."""
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}


def _is_gpu_used(settings: Mapping[str, Any]) -> bool:
    return settings["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()


def _select_precision(is_gpu: bool, allow_cpu_bfloat16: bool) -> str:
    """On a CPU, bfloat16 accelerates dense layers and slows depthwise ones, so it is opt-in there."""
    if is_gpu:
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if allow_cpu_bfloat16 and torch.cpu._is_avx512_bf16_supported() else "32-true"


def _get_processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
