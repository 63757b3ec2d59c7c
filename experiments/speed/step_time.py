"""Prints the median milliseconds of a training step on the CPU, whole and for the bare network, as JSON.

The whole step includes loading, augmentation, the loss, weight averaging and Lightning. The two alternate, so that the
machine's drift cancels in their ratio. The script uses the documented API alone, so it also measures other releases.
"""

import argparse
import json
import statistics
import time
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch.utils._pytree import tree_leaves

from bus_seg import Recipe, load_dataset

WARM_UP_STEPS = 2


class BareStep(Callback):
    """After each training step, times a step of a copy of `network` on random images of `shape`."""

    def __init__(self, network: torch.nn.Module, shape: tuple[int, ...]) -> None:
        self.network, self.images = deepcopy(network), torch.randn(shape).to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW([p for p in self.network.parameters() if p.requires_grad], fused=True)
        self.intervals: list[tuple[float, float]] = []

    def on_train_batch_end(self, trainer: Trainer, *step: Any) -> None:
        """Run and time the bare step."""
        start = time.perf_counter()
        with trainer.precision_plugin.forward_context():
            outputs = [leaf for leaf in tree_leaves(self.network(self.images)) if leaf is not None]
        self.optimizer.zero_grad()
        sum(output.float().square().mean() for output in outputs).backward()
        self.optimizer.step()
        self.intervals.append((start, time.perf_counter()))


def main() -> None:
    """Time the model of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    recipe = Recipe.load(arguments.model, pretrained=False, accelerator="cpu")
    data = recipe.data(load_dataset(arguments.dataset))
    module = recipe.module(**{"diagnoses": True} if arguments.model in ("fast", "accurate") else {})
    bare = BareStep(module.network, (data.batch_size, 3, data.preprocess.size, data.preprocess.size))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    recipe.trainer([bare], max_steps=WARM_UP_STEPS + arguments.steps, **quiet).fit(module, data)
    intervals = bare.intervals[WARM_UP_STEPS:]
    step = statistics.median(start - previous_end for (_, previous_end), (start, _) in pairwise(intervals))
    network = statistics.median(end - start for start, end in intervals)
    print(json.dumps({"step_ms": round(1000 * step, 1), "bare_ms": round(1000 * network, 1), "ratio": step / network}))


if __name__ == "__main__":
    main()
