"""Tunes thresholding with connected components on simulated volumes, to check that they are not trivial.

It prints the best sensitivity, which is optimistic, since it is tuned and scored on the same volumes.
"""

import argparse
import itertools
from dataclasses import replace

import numpy as np
from scipy import ndimage

from bus_seg.abus import load_volumes
from bus_seg.abus.cache import cache_volumes
from bus_seg.abus.results import DetectionResults
from bus_seg.core.boxes import Box3D
from bus_seg.metrics.froc import ALL_STAGES

SPACING = (1.0, 0.7, 0.7)
SMOOTHING_MM, DARKNESS_THRESHOLDS, MAX_DEPTHS_MM, MIN_VOXELS = (0.6, 1.2), (25, 35, 45, 55, 65), (22, 28, 40), 8
RANKINGS = {
    "size": lambda voxels, darkness, fill: voxels,
    "darkness": lambda voxels, darkness, fill: darkness,
    "darkness and fill": lambda voxels, darkness, fill: darkness * fill,
    "size, darkness and fill": lambda voxels, darkness, fill: voxels ** (1 / 3) * darkness * fill**2,
}


def find_components(darkness, threshold):
    """Return the components' boxes, and their voxel counts, mean darkness and filled fraction of the box."""
    ids, boxes, measures = ndimage.label(darkness > threshold)[0], [], []
    for number, slices in enumerate(ndimage.find_objects(ids), 1):
        if (inside := ids[slices] == number).sum() >= MIN_VOXELS:
            boxes.append(Box3D([side.start for side in slices], [side.stop for side in slices]))
            measures.append([inside.sum(), darkness[slices][inside].mean(), inside.mean()])
    return Box3D.concatenate(boxes), np.reshape(measures, (-1, 3)).T


def main():
    """Score every setting on the volumes of site a, and print the best."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="written by `bus-seg simulate abus`")
    parser.add_argument("--volumes", type=int, default=80)
    args = parser.parse_args()
    site_volumes = [volume for volume in load_volumes(args.directory) if volume.case.extra["site"] == "a"]
    results = {}
    for volume in cache_volumes(site_volumes[: args.volumes], SPACING):
        for smoothing in SMOOTHING_MM:
            smooth = ndimage.gaussian_filter(volume.voxels.astype("f4"), smoothing / np.array(SPACING))
            darkness = np.median(smooth, axis=(0, 2), keepdims=True) - smooth  # against tissue at the same depth
            for threshold, max_depth_mm in itertools.product(DARKNESS_THRESHOLDS, MAX_DEPTHS_MM):
                candidates, measures = find_components(darkness[:, : round(max_depth_mm / SPACING[1])], threshold)
                for name, rank in RANKINGS.items():
                    boxes = replace(volume.grid.to_file(candidates), score=rank(*measures))
                    setting_results = results.setdefault(
                        (smoothing, threshold, max_depth_mm, name), DetectionResults("iou")
                    )
                    setting_results.add({"id": volume.case.id, "split": "test"}, volume.lesions, {ALL_STAGES: boxes})
    curves = {setting: setting_results.compute_froc("test") for setting, setting_results in results.items()}
    best = max(curves, key=lambda setting: curves[setting].compute_sensitivity([1])[0])
    print(f"{len(curves)} settings, {len(curves[best].hit_scores)} lesions.")
    print(f"Best smoothing, threshold, depth and ranking: {best}")
    print(f"Sensitivity at 1 false positive per volume: {curves[best].compute_sensitivity([1])[0]:.3f}")


if __name__ == "__main__":
    main()
