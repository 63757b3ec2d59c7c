"""Computational cost of a run: the time of its stages, and its model's floating-point operations and latency."""

import statistics
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bus_seg.inference.card import ModelCard
from bus_seg.inference.predictor import Predictor
from bus_seg.modules.base import LesionModule
from bus_seg.storage.digests import compute_digest

LATENCY_REPEATS = 7

_flop_counts: dict[str, int] = {}  # by network, since the jobs of a sweep repeat a few


class StageTimer:
    """Wall-clock time of consecutive stages.

    Attributes:
        seconds: Duration of each finished stage, by name.
    """

    def __init__(self) -> None:
        self.restart({})

    def restart(self, seconds: Mapping[str, float]) -> None:
        """Start the next stage now, after the stages that an earlier process timed in `seconds`."""
        self.seconds, self._start_time = dict(seconds), time.perf_counter()

    def finish_stage(self, name: str) -> None:
        """Record the time since the previous stage ended under `name`."""
        self.restart(self.seconds | {name: round(time.perf_counter() - self._start_time, 2)})


def count_flops(module: LesionModule, card: ModelCard) -> int:
    """Run one forward pass on a square image, and count the operations of its convolutions and matrix products.

    A multiply-add counts as two. The module is left in evaluation mode.

    Args:
        module: The module as it predicts, so that a mirrored second pass counts too.
        card: The module's card, which gives the image size.
    """
    size = card.preprocess.size
    # The recorded settings include the digest of user code, which `card.module` lacks.
    key = compute_digest([card.module, size, card.origin["settings"]["model"]["network"]])
    if key in _flop_counts:
        return _flop_counts[key]
    image = torch.zeros(1, 1, size, size, dtype=torch.uint8, device=module.device)
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # The counter has no formula for the fused attention kernels of a CPU.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            module.eval()(image)
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
    return _flop_counts.setdefault(key, counter.get_total_flops())


def measure_latency_ms(predictor: Predictor, image: np.ndarray) -> float:
    """Return the median time in milliseconds from a decoded H x W image to its full-size mask."""
    durations = []
    for _ in range(LATENCY_REPEATS):
        start = time.perf_counter()
        predictor(image)
        durations.append(time.perf_counter() - start)
    return round(1000 * statistics.median(durations), 2)
