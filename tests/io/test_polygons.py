import json
import tracemalloc

import numpy as np
import pytest
from matplotlib.path import Path as MatplotlibPath
from scipy import ndimage

from bus_seg.core.components import find_lesion_components
from bus_seg.core.prediction import Lesion
from bus_seg.io.annotations.polygons import fill_rings, trace_rings
from tests.support import compute_dice, load_ground_truth_masks, make_speckle, save_image


def make_noisy_lesion(seed, radius):
    """Return a disc with a ragged boundary and a hole."""
    distance = np.hypot(*np.mgrid[-radius - 20 : radius + 20, -radius - 20 : radius + 20])
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=distance.shape), 1)
    mask = (distance + 6 * noise < radius) & (distance > radius / 5)
    component = max(find_lesion_components(mask), key=lambda component: component.mask.sum())
    return Lesion((0, 0, *component.mask.shape[::-1]), component.mask, 1, 1.0)


@pytest.mark.parametrize("seed", range(5))
def test_fill_matches_matplotlib(seed):
    ring = np.random.default_rng(seed).uniform(-10, 70, (9, 2))  # self-intersecting, and partly outside
    centres = np.stack(np.meshgrid(np.arange(60), np.arange(40)), axis=-1).reshape(-1, 2) + 0.5
    assert np.array_equal(fill_rings([ring], (40, 60)).ravel(), MatplotlibPath(ring).contains_points(centres))


@pytest.mark.parametrize("radius", [4, 12, 40, 200])
def test_traced_rings_are_exact_or_simplified_within_dice(radius):
    lesion = make_noisy_lesion(radius, radius)
    (exact, has_holes), (simplified, _) = trace_rings(lesion, exact=True), trace_rings(lesion)
    assert has_holes
    assert np.array_equal(fill_rings(exact, lesion.mask.shape), lesion.mask)
    assert compute_dice(fill_rings(simplified, lesion.mask.shape), lesion.mask) >= 0.98
    assert len(simplified[0]) <= 120


def test_large_declared_size_is_not_rasterised(tmp_path):
    save_image(tmp_path / "a.png", make_speckle(0, (70, 70)))
    shapes = [{"label": "mass", "points": [[100, 100], [6900, 100], [6900, 6000], [100, 6000]]}]
    content = {"shapes": shapes, "imagePath": "a.png", "imageHeight": 7000, "imageWidth": 7000}
    (tmp_path / "a.json").write_text(json.dumps(content))
    tracemalloc.start()
    try:
        mask = load_ground_truth_masks(tmp_path)["a"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mask.sum() == 68 * 59
    assert peak_bytes < 7000 * 7000
