"""Ultralytics, kept off the network. As a script, it trains yolo11n-seg with its own trainer and writes masks."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def load_model(home: Path, model: str | Path | None = None, task: str = "segment") -> Any:
    """Load a YOLO model that keeps its settings in `home`, and uses as many threads as bus_seg does."""
    threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(home))
    sys.modules["openvino_telemetry"] = None  # OpenVINO's converter then uses a silent stand-in
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from ultralytics import YOLO, settings
    from ultralytics.data import utils
    from ultralytics.engine import trainer
    from ultralytics.utils import torch_utils

    settings.update(sync=False, wandb=False)
    utils.check_font = lambda *_: None  # it would download a font for plots, which are off
    trainer.check_amp = lambda model: next(model.parameters()).is_cuda  # it would download weights
    torch_utils.NUM_THREADS = threads
    return YOLO(model or "yolo11n-seg.yaml", task)


def train_model(directory: Path, weights: Path | None = None, **options: Any) -> tuple[Any, list[tuple[float, bool]]]:
    """Return the trained model, and for each epoch its seconds with validation and whether it was the best so far."""
    model, starts, epochs = load_model(directory, weights), [], []
    model.add_callback("on_train_epoch_start", lambda _: starts.append(time.perf_counter()))
    model.add_callback(
        "on_model_save", lambda t: epochs.append((time.perf_counter() - starts[-1], t.fitness == t.best_fitness))
    )
    fixed = {"cache": "ram", "plots": False, "project": directory, "exist_ok": True}
    model.train(data=directory / "data.yaml", pretrained=bool(weights), **fixed, **options)
    return model, epochs


def save_checkpoint(network: Any, path: Path, size: int) -> None:
    """Save a `YoloNetwork` as an Ultralytics checkpoint."""
    import torch

    task = "segment" if network.masks else "detect"
    torch.save({"model": network.yolo, "train_args": {"imgsz": size, "task": task}}, path)


def get_mask(result: Any) -> np.ndarray:
    """Return the union of a result's masks."""
    return np.zeros(result.orig_shape, bool) if result.masks is None else result.masks.data.cpu().numpy().any(axis=0)


def write_masks(model: Any, images: Path, out: Path, size: int, device: str = "cpu") -> None:
    """Write the predicted mask of each PNG under `images` to the same relative path under `out`."""
    for directory in sorted({path.parent for path in images.rglob("*.png")}):
        (target := out / directory.relative_to(images)).mkdir(parents=True, exist_ok=True)
        for result in model.predict(
            directory, imgsz=size, retina_masks=True, stream=True, verbose=False, device=device
        ):
            Image.fromarray(get_mask(result)).save(target / Path(result.path).name)


def main() -> None:
    """Train, and write the epoch times and the masks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="written by `bus-seg convert --to ultralytics`")
    for name in ("size", "batch", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--epochs", type=int)
    budget.add_argument("--minutes", type=float)
    parser.add_argument("--images", type=Path, help="their masks go to DIRECTORY/masks; by default the test images")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    directory, batch = arguments.directory.absolute(), {"batch": arguments.batch, "nbs": arguments.batch}
    length = {"epochs": arguments.epochs} if arguments.epochs else {"time": arguments.minutes / 60}
    model, epochs = train_model(
        directory, imgsz=arguments.size, seed=arguments.seed, device=arguments.device, **batch, **length
    )
    seconds = [seconds for seconds, _ in epochs]
    best = max(number for number, (_, is_best) in enumerate(epochs, 1) if is_best)
    (directory / "seconds.json").write_text(json.dumps(seconds))
    (directory / "seconds_to_best.json").write_text(json.dumps(sum(seconds[:best])))
    write_masks(
        model, arguments.images or directory / "images/test", directory / "masks", arguments.size, arguments.device
    )


if __name__ == "__main__":
    main()
