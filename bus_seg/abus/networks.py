"""The slice detectors, and the 3D network that rejects false positives."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, nms

from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.modules.tensors import to_network_input
from bus_seg.modules.ultralytics import YoloNetwork
from bus_seg.networks.encoders import build_timm_encoder
from bus_seg.networks.weights import Pretrained

MIN_SCORE = 0.02
NMS_IOU = 0.4
MAX_BOXES = 20  # on one slice
ROI_BINS = 2
ROI_SCALES = (1.0, 2.0)  # the candidate, and the candidate with its surroundings


def to_slice_boxes(corners: Tensor, scores: Tensor) -> Box3D:
    """Convert N x 4 corners (x0, y0, x1, y1) and N scores to boxes on slice 0."""
    x0, y0, x1, y1 = corners.float().cpu().numpy().T
    first = np.zeros_like(x0)
    return Box3D(np.column_stack([first, y0, x0]), np.column_stack([first + 1, y1, x1]), scores.float().cpu().numpy())


class YoloDetector(YoloNetwork):
    """A YOLO detector of one class.

    Args:
        variant: Ultralytics' model name, such as yolov5n.
        pretrained: True for COCO weights, false, or the path of a checkpoint.
        transformer: Whether the last backbone block has a transformer encoder.
    """

    def __init__(self, variant: str, pretrained: Pretrained = True, transformer: bool = False) -> None:
        super().__init__(variant, 1, pretrained, masks=False, transformer=transformer)

    def detect_boxes(self, slices: Tensor) -> list[Box3D]:
        """Return the boxes on each of B x 1 x H x W uint8 slices, positioned on slice 0."""
        detections = []
        for anchors in self.decode_anchors(self(to_network_input(slices / 255))):
            *_, all_scores = anchors
            x, y, width, height, score = anchors[:, all_scores >= MIN_SCORE]
            corners = torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], dim=1)
            kept = nms(corners, score, NMS_IOU)[:MAX_BOXES]
            detections.append(to_slice_boxes(corners[kept], score[kept]))
        return detections


class TorchvisionDetector(nn.Module):
    """A torchvision detector on a timm encoder, with a feature pyramid at strides 8 to 32.

    Args:
        architecture: fasterrcnn, retinanet or fcos.
        encoder: A timm model name.
        pretrained: True for timm's weights, false, or the path of a weights file.
        width: The pyramid's channel count.
    """

    def __init__(self, architecture: str, encoder: str, pretrained: Pretrained = True, width: int = 64) -> None:
        super().__init__()
        pyramid, sizes = _PyramidBackbone(encoder, pretrained, width), ((12, 20), (32, 48), (72, 108))
        anchors = AnchorGenerator(sizes, ((0.5, 1.0),) * 3)
        options = {"score_thresh": MIN_SCORE, "nms_thresh": NMS_IOU, "detections_per_img": MAX_BOXES}
        if architecture == "fasterrcnn":
            self.model: Any = detection.FasterRCNN(
                pyramid,
                2,
                rpn_anchor_generator=anchors,
                rpn_post_nms_top_n_test=50,
                box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2, canonical_scale=48),
                box_batch_size_per_image=64,
                **{f"box_{name}": value for name, value in options.items()},
            )
        elif architecture == "retinanet":
            self.model = detection.RetinaNet(pyramid, 1, anchor_generator=anchors, **options)
        elif architecture == "fcos":  # its anchors' sizes are the strides
            self.model = detection.FCOS(pyramid, 1, anchor_generator=AnchorGenerator((8, 16, 32), (1.0,)), **options)
        else:
            raise InputError(f"architecture must be fasterrcnn, retinanet or fcos, got {architecture!r}.")
        self.label = int(architecture == "fasterrcnn")  # only it counts the background as a class
        self.model.transform.resize = _skip_resize  # slices are already at the working spacing

    def forward(self, slices: Tensor, boxes: list[Tensor]) -> Tensor:
        """Return the training loss of B x 1 x H x W uint8 slices, for each slice's N x 4 ground-truth corners."""
        targets = [{"boxes": b, "labels": b.new_full((len(b),), self.label, dtype=torch.int64)} for b in boxes]
        return sum(self.model(list(to_network_input(slices / 255)), targets).values())  # type: ignore[return-value]

    def detect_boxes(self, slices: Tensor) -> list[Box3D]:
        """Return the boxes on each of B x 1 x H x W uint8 slices, positioned on slice 0."""
        detections = self.model(list(to_network_input(slices / 255)))
        return [to_slice_boxes(detection["boxes"], detection["scores"]) for detection in detections]


class CandidateNetwork(nn.Module):
    """A 3D ResNet whose three stages are each pooled over the candidate's box, at two scales.

    Args:
        width: The channel count of the first stage.
    """

    def __init__(self, width: int = 12) -> None:
        super().__init__()
        widths = (width, 2 * width, 4 * width)
        self.stem = nn.Sequential(_build_conv_norm(1, width, 2), nn.ReLU(True))
        self.stages = nn.ModuleList(map(_ResidualBlock, (width, *widths[:-1]), widths, strict=True))
        pooled = sum(widths) * len(ROI_SCALES) * ROI_BINS**3
        self.head = nn.Sequential(nn.Linear(pooled + 3, 64), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(64, 1))

    def forward(self, crops: Tensor, extents: Tensor, sizes: Tensor) -> Tensor:
        """Return the logit that each candidate is a lesion.

        Args:
            crops: B uint8 cubes, each centred on its candidate.
            extents: B x 3 sides of the candidates, as fractions of their cubes' sides.
            sizes: B x 3 sides of the candidates in mm.
        """
        x = self.stem(((crops[:, None] - 120.0) / 50).contiguous(memory_format=torch.channels_last_3d))
        features = [sizes.log() - 2]
        for stage in self.stages:
            x = stage(x)
            features += [_pool_box(x, extents * scale) for scale in ROI_SCALES]
        return self.head(torch.cat(features, dim=1))[:, 0]


class _PyramidBackbone(nn.Module):
    def __init__(self, encoder: str, pretrained: Pretrained, width: int) -> None:
        super().__init__()
        self.body, self.out_channels = build_timm_encoder(encoder, pretrained, out_indices=(-3, -2, -1)), width
        self.pyramid = FeaturePyramidNetwork(self.body.feature_info.channels(), width)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.pyramid(OrderedDict((str(level), maps) for level, maps in enumerate(self.body(images))))


class _ResidualBlock(nn.Module):
    """A residual block, with stride 2 if it changes the channel count."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.body = nn.Sequential(
            _build_conv_norm(in_channels, out_channels, stride),
            nn.ReLU(True),
            _build_conv_norm(out_channels, out_channels),
        )
        self.skip = (
            nn.Identity() if stride == 1 else nn.Sequential(nn.AvgPool3d(2), nn.Conv3d(in_channels, out_channels, 1))
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def _build_conv_norm(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm3d(out_channels))


def _pool_box(maps: Tensor, extents: Tensor) -> Tensor:
    """Apply ROI alignment to a central box. Each bin is the mean of eight samples."""
    steps = (torch.arange(2 * ROI_BINS, device=maps.device) + 0.5) / ROI_BINS - 1
    points = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"), dim=-1) * extents[:, None, None, None]
    samples = F.grid_sample(maps.float(), points.flip(-1), padding_mode="border", align_corners=False)
    return F.avg_pool3d(samples, 2).flatten(1)


def _skip_resize(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    return image, target
