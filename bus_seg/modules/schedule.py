"""Learning rate schedules over the progress of training, which fit any length and need no saved state."""

import math
from dataclasses import dataclass

from bus_seg.core.errors import InputError

SHAPES = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "constant": lambda progress: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule with a linear warm-up.

    Args:
        shape: The decay: cosine, linear or constant.
        warmup: The fraction of training over which the learning rate rises from zero.
    """

    shape: str = "cosine"
    warmup: float = 0.05

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise InputError(f"The schedule's shape must be one of {list(SHAPES)}, got {self.shape!r}.")

    def compute_lr_factor(self, step: int, steps: float) -> float:
        """Return the fraction of the peak learning rate at `step` of `steps`, or 1 if `steps` is infinite."""
        if not 0 < steps < math.inf:
            return 1.0
        return min(1.0, (step + 1) / max(self.warmup * steps, 1)) * SHAPES[self.shape](min(step / steps, 1))
