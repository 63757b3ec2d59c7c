"""Epochs and prediction beside their peers. A ratio is the peer's time over that of bus_seg."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import cv2

from bus_seg import load_dataset
from bus_seg.datasets import read_samples
from bus_seg.datasets.convert import convert
from bus_seg.io.tables import read_result_rows, write_table
from experiments.gpu.workspace import Workspace, read_history

BATCH_SIZE = 16
PEER_PREDICTION = """
import sys
from pathlib import Path
from experiments.peers.yolo import load_model, write_masks
weights, images, output = map(Path, sys.argv[1:4])
write_masks(load_model(weights.parent, weights), images, output, int(sys.argv[4]), sys.argv[5])
"""
WEIGHT_CONVERSION = """
import sys
from pathlib import Path
from safetensors.torch import load_file
from bus_seg.modules import YoloNetwork
from experiments.peers.yolo import save_checkpoint
network = YoloNetwork("yolo11n", pretrained=False)
network.load_state_dict(load_file(sys.argv[1]))
save_checkpoint(network, Path(sys.argv[2]), int(sys.argv[3]))
"""


def time_yolo_epoch(workspace: Workspace) -> dict[str, Any]:
    """Time yolo11n's epochs beside Ultralytics' trainer with its RAM cache, both with mosaics and validation."""
    size, peer = workspace.plan.timed_yolo_size, workspace.directory / "yolo_peer"
    runs = {is_compiled: _train_yolo(workspace, is_compiled) for is_compiled in workspace.plan.compile_modes}
    convert(workspace.timed_dataset, "ultralytics", peer, runs[False] / "split.csv")
    _run_python("-m", "experiments.peers.yolo", peer, "--seed=0", *_get_peer_options(workspace, size))
    return _compare_epochs(runs, peer)


def time_unet_epoch(workspace: Workspace) -> dict[str, Any]:
    """Time U-Net's epochs beside a plain Lightning, smp and albumentations script, both with validation."""
    size, peer = workspace.plan.timed_unet_size, workspace.directory / "unet_peer"
    runs = {mode: _train(workspace, "unet", size, mode) for mode in workspace.plan.compile_modes}
    subsets = {row["id"]: row["split"] for row in read_result_rows(runs[False] / "split.csv")}
    peer.mkdir()
    rows = []
    for index, sample in enumerate(read_samples(load_dataset(workspace.timed_dataset))):
        cv2.imwrite(mask := peer / f"{index}.png", sample.mask())
        rows.append({"image": sample.case.image, "mask": mask, "split": subsets[sample.case.id]})
    write_table(peer / "cases.csv", rows)
    _run_python("-m", "experiments.peers.unet", peer / "cases.csv", *_get_peer_options(workspace, size))
    return _compare_epochs(runs, peer)


def time_prediction(workspace: Workspace) -> dict[str, Any]:
    """Time `bus-seg predict` beside Ultralytics with the same weights, each from a cold start to saved masks."""
    run, directory, size = _train_yolo(workspace, False), workspace.directory, workspace.plan.timed_yolo_size
    _run_python("-c", WEIGHT_CONVERSION, run / "weights.safetensors", weights := directory / "peer.pt", size)
    cases, results = load_dataset(workspace.timed_dataset).cases, {}
    for count in (1, workspace.plan.predicted_files):  # one file gives the cost of starting
        (images := directory / f"images{count}").mkdir()
        for index, case in enumerate(cases[:count]):
            shutil.copy(case.image, images / f"{index}.png")
        seconds = _run_python("-m", "bus_seg", "predict", run, images, "--out", directory / f"masks{count}")
        peer_seconds = _run_python(
            "-c", PEER_PREDICTION, weights, images, directory / "peer_masks", size, workspace.device
        )
        results[f"{count} files"] = {"seconds": seconds, "peer_seconds": peer_seconds, "ratio": peer_seconds / seconds}
    return results | {"lesions": len(read_result_rows(directory / f"masks{count}" / "lesions.csv"))}


def _train_yolo(workspace: Workspace, is_compiled: bool) -> Path:
    settings = [f"model.nominal_batch={BATCH_SIZE}", "augment.close_mosaic=0"]
    return _train(workspace, "yolo11n", workspace.plan.timed_yolo_size, is_compiled, *settings)


def _train(workspace: Workspace, model: str, size: int, is_compiled: bool, *settings: str) -> Path:
    data = [
        "dataset=folder",
        f"dataset.root={workspace.timed_dataset}",
        f"image_size={size}",
        f"batch_size={BATCH_SIZE}",
    ]
    budget = [
        f"trainer.max_epochs={workspace.plan.timed_epochs}",
        f"compile={is_compiled}",
        f"name=compile_{is_compiled}",
    ]
    return workspace.train(f"model={model}", *data, *budget, *settings)


def _get_peer_options(workspace: Workspace, size: int) -> list[str]:
    epochs = workspace.plan.timed_epochs
    return [f"--size={size}", f"--batch={BATCH_SIZE}", f"--epochs={epochs}", f"--device={workspace.device}"]


def _compare_epochs(runs: dict[bool, Path], peer: Path) -> dict[str, Any]:
    """Compare the median epochs after the first, which includes autotuning and compilation."""
    epochs = {"compiled" if is_compiled else "eager": read_history(run, "seconds") for is_compiled, run in runs.items()}
    epochs["peer"] = json.loads((peer / "seconds.json").read_text())
    medians = {side: statistics.median(seconds[1:]) for side, seconds in epochs.items()}
    return {
        side: {"first_seconds": epochs[side][0], "seconds": median, "ratio": medians["peer"] / median}
        for side, median in medians.items()
    } | {"losses": {f"compile={mode}": read_history(run, "train_loss") for mode, run in runs.items()}}


def _run_python(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr, cwd=Path(__file__).parents[2])
    return time.perf_counter() - start
