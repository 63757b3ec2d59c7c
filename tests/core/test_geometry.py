import numpy as np
import pytest

from bus_seg.core.geometry import Geometry


def test_odd_padding_is_recorded():
    geometry = Geometry.from_crop((61, 100), (0, 0, 100, 61), 100)
    assert geometry.content == (0, 19, 100, 80)
    assert geometry.restore_box((10, 19, 30, 25)) == (10, 0, 30, 6)


@pytest.mark.parametrize("seed", range(20))
def test_restore_map_inverts_transform_image(seed):
    generator = np.random.default_rng(seed)
    height, width = generator.integers(80, 400, 2).tolist()
    crop = (int(generator.integers(20)), int(generator.integers(20)), width - 3, height - 5)
    geometry = Geometry.from_crop((height, width), crop, int(generator.integers(64, 500)))
    inner = (crop[0] + 16, crop[1] + 16, crop[2] - 16, crop[3] - 16)
    for coordinates in np.indices((height, width), np.float32):
        restored = geometry.restore_map(geometry.transform_image(coordinates), inner)
        error = restored - coordinates[inner[1] : inner[3], inner[0] : inner[2]]
        assert abs(error.mean()) < 0.03
        assert abs(error).max() < 0.25
