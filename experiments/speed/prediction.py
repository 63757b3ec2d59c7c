"""Time from a file to its full-size mask, beside Ultralytics with the same weights, on `setup.device`.

`setup.busi` may also be a directory from `bus-seg simulate 2d`.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from experiments.peers import yolo as peer_yolo
from experiments.speed.harness import (
    Setup,
    Timing,
    measure_median_seconds,
    print_row,
    run_in_subprocess,
    time_alternately,
    time_command,
    time_program,
)

IMAGE_SIZE = 512
DIRECTORY_FILE_COUNT = 500
PEER = "Ultralytics"
PEER_SCRIPT = """
import sys
from pathlib import Path
from experiments.peers.yolo import load_model, write_masks
home, weights, images, size, device = sys.argv[1:]
write_masks(load_model(Path(home), weights), Path(images), Path(home) / "peer_masks", int(size), device)
"""


def benchmark_single_images(setup: Setup) -> None:
    """Time `Predictor` on one image at a time, and the start of the command."""
    sides = {PEER: partial(run_in_subprocess, _time_peer, setup, _ensure_peer_weights(setup))}
    for name, run in {"yolo11n": setup.yolo, "fast": setup.fast, "accurate": setup.accurate}.items():
        if run:
            sides[f"`{name}` from its run"] = partial(run_in_subprocess, _time_predictor, setup, run)
            sides[f"`{name}` exported"] = partial(run_in_subprocess, _time_predictor, setup, ensure_export(setup, run))
    _show_beside_peer(time_alternately(sides, rounds=5))
    arguments = [
        "predict",
        ensure_export(setup, setup.yolo),
        list_images(setup)[0],
        "--out",
        setup.output_directory / "cold",
    ]
    commands = {
        "a cold `bus-seg predict` of one image from an export": partial(time_command, *arguments),
        "`bus-seg --help`": partial(time_command, "--help"),
    }
    for description, side in time_alternately(commands, rounds=3).items():
        print_row(description, side)


def benchmark_directory(setup: Setup) -> None:
    """Time whole processes that predict a directory and save its masks."""
    (images := setup.output_directory / "directory").mkdir()
    for path in list_images(setup)[:DIRECTORY_FILE_COUNT]:
        shutil.copy(path, images)
    peer_arguments = [setup.output_directory, _ensure_peer_weights(setup), images, IMAGE_SIZE, setup.device]
    label = f"`bus-seg predict` on {len(list(images.iterdir()))} files, from yolo11n's"
    sides = {PEER: partial(time_program, sys.executable, "-c", PEER_SCRIPT, *peer_arguments)}
    time_predict = partial(_time_predict, setup, images)
    if setup.device == "cpu":
        cache = setup.output_directory / "conversion_cache"
        sides[f"{label} run, first call"] = partial(time_predict, setup.yolo, cache, clear_cache=True)
        sides[f"{label} run, later calls"] = partial(time_predict, setup.yolo, cache)
        sides[f"{label} export"] = partial(time_predict, ensure_export(setup, setup.yolo), cache)
    else:
        sides[f"{label} run"] = partial(time_predict, setup.yolo, setup.output_directory / "cache")
    _show_beside_peer(time_alternately(sides, rounds=3))


def ensure_export(setup: Setup, run: Path) -> Path:
    """Return the export of `run`, and write it if it does not exist."""
    export = setup.output_directory / f"export_{run.parents[1].name}"
    if not export.exists():
        time_command("export", run, "--out", export)
    return export


def list_images(setup: Setup) -> list[Path]:
    """Return the images of BUSI, or of a simulated dataset."""
    return sorted(setup.busi.glob("*/*).png")) or sorted(setup.busi.glob("images/*.png"))


def _show_beside_peer(sides: dict[str, Timing]) -> None:
    for description, side in sides.items():
        if description != PEER:
            print_row(description, side, sides[PEER])


def _time_images(setup: Setup, count_lesions: Callable[[Path], int]) -> Timing:
    counts: list[int] = []
    seconds = measure_median_seconds(lambda path: counts.append(count_lesions(path)), list_images(setup)[::12])
    return Timing(seconds, f"{sum(counts) / len(counts):.1f} lesions per image")


def _time_predictor(setup: Setup, model: Path) -> Timing:
    from bus_seg import Predictor

    predictor = Predictor.load(model, device=setup.device)
    side = _time_images(setup, lambda path: len(predictor(path).lesions))
    export = predictor.card.export
    return side._replace(note=f"{predictor.runtimes[0].engine} {export['precision']}, {side.note}") if export else side


def _time_peer(setup: Setup, weights: Path) -> Timing:
    model = peer_yolo.load_model(setup.output_directory, weights)

    def count_lesions(path: Path) -> int:
        (result,) = model.predict(path, imgsz=IMAGE_SIZE, retina_masks=True, device=setup.device, verbose=False)
        peer_yolo.get_mask(result)
        return len(result)

    return _time_images(setup, count_lesions)


def _time_predict(setup: Setup, images: Path, model: Path, cache: Path, clear_cache: bool = False) -> Timing:
    if clear_cache:
        shutil.rmtree(cache, ignore_errors=True)
    environment = [f"BUS_SEG_CACHE={cache}", *(["CUDA_VISIBLE_DEVICES="] if setup.device == "cpu" else [])]
    with tempfile.TemporaryDirectory(dir=setup.output_directory) as output_directory:
        arguments = ["predict", model, images, "--out", output_directory]
        return time_program("env", *environment, sys.executable, "-m", "bus_seg", *arguments)


def _ensure_peer_weights(setup: Setup) -> Path:
    if not setup.yolo:
        raise SystemExit(f"--yolo must be a run of model=yolo11n image_size={IMAGE_SIZE} that detects lesions.")
    if not (weights := setup.output_directory / "same_weights.pt").exists():
        run_in_subprocess(_write_peer_weights, setup.yolo, weights)
    return weights


def _write_peer_weights(run: Path, weights: Path) -> None:
    from bus_seg.inference.torch_runtime import load_weights
    from bus_seg.modules import YoloNetwork
    from bus_seg.storage.run_directory import RunDirectory

    network = load_weights(YoloNetwork("yolo11n", pretrained=False), RunDirectory(run))
    peer_yolo.save_checkpoint(network, weights, IMAGE_SIZE)
