import numpy as np
import pytest
import torch

from bus_seg import save_run
from bus_seg.modules import YoloModule, YoloNetwork
from tests.support import make_speckle


@pytest.fixture(scope="session")
def yolo_run(tmp_path_factory):
    """An untrained yolo11n at 96 px, whose anchors score around its threshold on speckle."""
    torch.manual_seed(0)
    module = YoloModule(YoloNetwork("yolo11n", pretrained=False), ema_decay=0, confidence=0.002)
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1  # Untrained statistics would make all anchors alike.
        for level in module.network.head.cv3:
            level[-1].bias.fill_(-7)
        for level in module.network.head.cv2:
            level[-1].bias.copy_(-0.5 * torch.arange(16).repeat(4))  # Small boxes.
        images = np.stack([make_speckle(seed, (96, 96)) for seed in range(8)])
        module.network(torch.from_numpy(images)[:, None].expand(-1, 3, -1, -1) / 255)
    return save_run(module, tmp_path_factory.mktemp("yolo") / "run", image_size=96, resize="rectangle")
