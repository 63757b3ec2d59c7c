"""A simulated volume of TDSC-ABUS's size, from its file to 3D boxes, on the CPU."""

import time
from pathlib import Path
from typing import Any

from experiments.peers import yolo as peer_yolo
from experiments.speed.harness import Setup, Timing, print_row, run_in_subprocess, time_command

SHAPE, SPACING = (330, 608, 865), (0.475674, 0.073, 0.2)
LESIONS = 12


def benchmark_volume(setup: Setup) -> None:
    """Time one volume from its file to 3D boxes, beside Ultralytics on its slices."""
    if not setup.abus:
        return
    path = setup.output_directory / "full_size.nrrd"
    ground_truth = run_in_subprocess(_simulate, path)
    bus_seg_result = run_in_subprocess(_detect, setup, path, ground_truth, False)
    print_row(
        "a full-size volume, beside Ultralytics' `predict` on each slice",
        bus_seg_result,
        run_in_subprocess(_detect, setup, path, ground_truth, True, True),
    )
    print_row(
        "the same, with Ultralytics on the 1 mm slices only",
        bus_seg_result,
        run_in_subprocess(_detect, setup, path, ground_truth, True),
    )
    print_row(
        "`bus-seg detect` of that volume, from a cold start",
        time_command("detect", setup.abus, path, "--out", setup.output_directory),
    )


def _simulate(path: Path) -> Any:
    from dataclasses import replace

    import numpy as np

    from bus_seg.core.boxes import Box3D
    from bus_seg.io.volumes import write_volume
    from bus_seg.simulate.abus.lesions import sample_mass
    from bus_seg.simulate.abus.scanner import SITES
    from bus_seg.simulate.abus.write import simulate_volume

    random, field = np.random.default_rng(0), tuple(np.multiply(SHAPE, SPACING))
    masses = [sample_mass(random) for _ in range(LESIONS)]
    voxels, ids = simulate_volume(random, masses, replace(SITES["a"], spacing=SPACING), field)
    padding = [(0, max(target - side, 0)) for target, side in zip(SHAPE, voxels.shape, strict=True)]
    write_volume(path, np.pad(voxels, padding, "edge")[tuple(map(slice, SHAPE))], SPACING, compress=True)
    return Box3D.concatenate(box for n in range(1, LESIONS + 1) if (box := Box3D.from_mask(ids == n)) is not None)


def _detect(setup: Setup, path: Path, ground_truth: Any, uses_ultralytics: bool, every_slice: bool = False) -> Timing:
    """Time one detection. Only the slice detectors' runtime differs between the sides."""
    from bus_seg.abus import VolumeDetector
    from bus_seg.metrics.froc import FALSE_POSITIVE, match_boxes

    detector = VolumeDetector.load(setup.abus, device="cpu")
    if uses_ultralytics:
        detector.detect_slice_boxes = _build_ultralytics_detector(setup, detector)
    if every_slice:
        detector.spacing = (SPACING[0], *detector.spacing[1:])
    start = time.perf_counter()
    detections = detector(path)
    seconds, kept = time.perf_counter() - start, detections.probabilities >= detector.threshold
    hits = match_boxes(detections.scored_boxes[kept], ground_truth, "iou")
    return Timing(seconds, f"{(hits >= 0).sum()} of {len(ground_truth)} found, {(hits == FALSE_POSITIVE).sum()} false")


def _build_ultralytics_detector(setup: Setup, detector: Any) -> Any:
    import numpy as np

    from bus_seg.abus.networks import MAX_BOXES, MIN_SCORE, NMS_IOU, to_slice_boxes
    from bus_seg.core.boxes import Box3D

    models = {}
    for name in detector.steps.detectors:
        peer_yolo.save_checkpoint(detector.networks[name], setup.output_directory / f"{name}.pt", 0)
        models[name] = peer_yolo.load_model(setup.output_directory, setup.output_directory / f"{name}.pt", "detect")
    options = {"conf": MIN_SCORE, "iou": NMS_IOU, "max_det": MAX_BOXES, "device": "cpu", "verbose": False}

    def detect_slice_boxes(name: str, voxels: np.ndarray) -> Box3D:
        size = [-(-side // 32) * 32 for side in voxels.shape[1:]]
        results = (models[name].predict(np.dstack([plane] * 3), imgsz=size, **options)[0] for plane in voxels)
        return Box3D.concatenate(
            to_slice_boxes(r.boxes.xyxy, r.boxes.conf).translate((z, 0, 0)) for z, r in enumerate(results)
        )

    return detect_slice_boxes
