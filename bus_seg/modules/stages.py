"""A YOLO network split into the stages that `run_sparse_head` calls."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from bus_seg.decoding.sparse_head import STAGES, STRIDES
from bus_seg.modules.tensors import to_network_input
from bus_seg.modules.ultralytics import YoloNetwork
from bus_seg.modules.yolo_boxes import decode_boxes, decode_offsets


class YoloStages(nn.Module):
    """Runs `network` as a trunk, a box branch for each level, and a mask branch."""

    output_names = ("anchors", *STAGES["masks"][1], *(n for s in STAGES if s != "masks" for n in STAGES[s][1]))

    def __init__(self, network: YoloNetwork) -> None:
        super().__init__()
        self.network = network

    def get_stages(self) -> dict[str, Callable[[Tensor], Sequence[Tensor]]]:
        """Return each stage by its name in `STAGES`."""
        boxes = {f"boxes{stride}": partial(self._run_box_branch, level) for level, stride in enumerate(STRIDES)}
        return {"trunk": self._run_trunk, **boxes, "masks": lambda maps: [self.network.head.proto(maps)]}

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the `output_names` of a uint8 `image`: the anchors, the prototypes, and the tensors between stages."""
        tensors = {"image": image}
        for name, stage in self.get_stages().items():
            input_name, output_names = STAGES[name]
            tensors |= zip(output_names, stage(tensors[input_name]), strict=True)
        offsets, scores, coefficients = (
            torch.cat([tensors[f"{kind}{stride}"].flatten(2) for stride in STRIDES], dim=2)
            for kind in ("offsets", "scores", "coefficients")
        )
        boxes = decode_boxes(offsets, [tensors[f"maps{stride}"] for stride in STRIDES])
        tensors["anchors"] = torch.cat([boxes, scores, coefficients], dim=1)
        return tuple(tensors[name] for name in self.output_names)

    def _run_trunk(self, image: Tensor) -> list[Tensor]:
        levels = self.network.extract_features(to_network_input(image.float() / 255))
        return [*levels, *(branch(maps).sigmoid() for branch, maps in zip(self.network.head.cv3, levels, strict=True))]

    def _run_box_branch(self, level: int, maps: Tensor) -> list[Tensor]:
        head = self.network.head
        return [decode_offsets(head.cv2[level](maps)), head.cv4[level](maps)]
