import numpy as np
import pytest

from bus_seg.abus.grid import Grid
from bus_seg.abus.linking import apply_nms, fuse_boxes, link_boxes
from bus_seg.core.boxes import Box3D
from bus_seg.core.volume import VolumeHeader


def make_boxes(*rows):
    """From rows of six edges and a score."""
    rows = np.array(rows, float)
    return Box3D(rows[:, :3], rows[:, 3:6], rows[:, 6])


def to_approx_rows(boxes):
    return pytest.approx(np.column_stack([boxes.edges, boxes.score]))


def test_fusion_weighs_boxes_by_score_and_halves_unconfirmed_score():
    a, b = make_boxes([3, 0, 0, 4, 10, 10, 0.9], [4, 0, 0, 5, 10, 10, 0.8]), make_boxes([3, 0, 2, 4, 10, 12, 0.3])
    assert to_approx_rows(fuse_boxes([a, b])) == np.array([[3, 0, 0.5, 4, 10, 10.5, 0.6], [4, 0, 0, 5, 10, 10, 0.4]])
    assert to_approx_rows(fuse_boxes([a, b], weighted=False)) == to_approx_rows(a).expected


def test_linking_bridges_one_missed_slice_but_not_two():
    boxes = make_boxes(*([z, 0, 0, z + 1, 10, 10 + z, score] for z, score in ((0, 0.6), (1, 0.9), (3, 0.6), (6, 0.3))))
    assert to_approx_rows(link_boxes(boxes)) == np.array([[0, 0, 0, 4, 10, 13, 0.7], [6, 0, 0, 7, 10, 16, 0.1]])


def test_suppression_drops_lower_score_inside_higher():
    boxes = make_boxes([2, 2, 2, 4, 4, 4, 0.5], [0, 0, 0, 20, 20, 20, 0.9], [30, 0, 0, 40, 9, 9, 0.1])
    assert apply_nms(boxes).score.tolist() == [0.9, 0.1]
    assert apply_nms(boxes, suppress=False).score.tolist() == [0.9, 0.5, 0.1]


@pytest.mark.parametrize("seed", range(8))
def test_boxes_follow_their_voxels_to_the_grid_and_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    axes = ",".join(random.choice(["", "-"]) + name for name in random.permutation(["lateral", "depth", "slice"]))
    grid = Grid(VolumeHeader(tmp_path, (30, 40, 50), tuple(random.uniform(0.5, 1, 3))), (0.4, 0.3, 0.5), axes)
    low = random.integers(0, 15, 3)
    box, mask = Box3D(low, low + random.integers(3, 15, 3)), np.zeros((30, 40, 50), bool)
    mask[box.slices] = True
    points = np.argwhere(grid.resample_labels(mask))
    assert grid.to_grid(box).edges == pytest.approx([*points.min(axis=0), *points.max(axis=0) + 1], abs=0.51)
    assert grid.to_file(grid.to_grid(box)).edges.tolist() == box.edges.tolist()
