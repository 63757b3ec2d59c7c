"""A YOLO module for inference only, which saves the seconds that importing Lightning and torchmetrics takes."""

from torch import Tensor, nn

from bus_seg.modules.stages import YoloStages
from bus_seg.modules.ultralytics import YoloNetwork


class YoloInferenceModule(nn.Module):
    """Implements the inference methods of `YoloModule` for a `network` that has a sparse head."""

    def __init__(self, network: YoloNetwork) -> None:
        super().__init__()
        self.stages = YoloStages(network)

    @property
    def inference_network(self) -> YoloNetwork:
        """The network that the run's weights belong to."""
        return self.stages.network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the anchors and the prototypes for B x 1 x H x W uint8 `images`."""
        return self.stages(images)[:2]

    def build_stages(self) -> YoloStages:
        """Return the network in the stages that `run_sparse_head` calls."""
        return self.stages
