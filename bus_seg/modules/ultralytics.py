"""Ultralytics' networks. No other file imports that package."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bus_seg.core.errors import InputError
from bus_seg.modules.yolo_boxes import decode_boxes, decode_offsets
from bus_seg.networks.weights import Pretrained, make_weights_error, resolve_weights_file
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.files import write_atomically
from bus_seg.utils.specs import capture_init_args

VARIANT_PATTERN = re.compile(r"yolo(v5|v8|11|26)[nsmlx]|yolov9[ce]")
WEIGHTS_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"


@capture_init_args
class YoloNetwork(nn.Module):
    """One of Ultralytics' networks, with raw outputs in training and evaluation alike.

    Args:
        variant: Its name, such as yolo11n.
        n_classes: The number of classes.
        pretrained: True for COCO weights, false for random ones, or the path of a `.pt` file.
        masks: Include the mask branches. Without them it outputs boxes alone.
        transformer: Put a transformer encoder in YOLOv5's last backbone block.
    """

    def __init__(
        self,
        variant: str,
        n_classes: int = 1,
        pretrained: Pretrained = True,
        masks: bool = True,
        transformer: bool = False,
    ) -> None:
        super().__init__()
        if not VARIANT_PATTERN.fullmatch(variant):
            raise InputError(f"variant must name a YOLO network, such as yolo11n or yolov9c, got {variant!r}.")
        if transformer and not variant.startswith("yolov5"):
            raise InputError(f"transformer=true needs a YOLOv5 variant, such as yolov5n, got {variant!r}.")
        self.variant, self.n_classes, self.masks, self.transformer = variant, n_classes, masks, transformer
        self.yolo = _build_model(variant, n_classes, masks, transformer)
        self.register_load_state_dict_pre_hook(YoloNetwork._resize_class_branch)
        if pretrained:
            self._load_starting_weights(pretrained)

    def __reduce__(self) -> tuple[Any, ...]:
        """Import Ultralytics in isolation before its layers are unpickled, as in a DDP process."""
        return _create_uninitialized, (type(self),), self.__getstate__()

    def forward(self, images: Tensor) -> dict[str, Any]:
        """Return the head's raw outputs for B x 3 x H x W `images` from 0 to 1."""
        return self.yolo.predict(images)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the head's inputs for `images`, at strides 8, 16 and 32."""
        outputs: list[Tensor] = []
        for layer in self.yolo.model[:-1]:
            sources = outputs or [images]
            outputs.append(layer(sources[layer.f] if isinstance(layer.f, int) else [sources[n] for n in layer.f]))
        return [outputs[n] for n in self.head.f]

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, but keep the outputs raw."""
        super().train(mode)
        self.head.training = True  # its own flag alone, which disables its box decoding
        return self

    def decode_anchors(self, outputs: dict[str, Any]) -> Tensor:
        """Convert raw `outputs` to B x (centre x, centre y, width, height, class scores, mask coefficients) x N."""
        head = outputs.get("one2many", outputs)
        boxes = decode_boxes(decode_offsets(head["boxes"]), head["feats"])
        coefficients = [head["mask_coefficient"].float()] if self.masks else []
        return torch.cat([boxes, head["scores"].float().sigmoid(), *coefficients], dim=1)

    @property
    def head(self) -> Any:
        """The detection or segmentation head."""
        return self.yolo.model[-1]

    def fuse(self) -> None:
        """Fold each batch normalisation into its convolution. The network can then only predict."""
        self.yolo.fuse(verbose=False)

    def get_class_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the class branches."""
        branches = ("cv3.", "one2one_cv3.", "proto.semseg.")
        return [parameter for name, parameter in self.head.named_parameters() if name.startswith(branches)]

    def _resize_class_branch(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Match the width of the class branch in `state_dict`, which depends on the classes of its starting weights."""
        name = f"yolo.model.{len(self.yolo.model) - 1}.cv3.0.2.weight"
        if (width := state_dict[prefix + name].shape[1]) != self.state_dict()[name].shape[1]:
            self.yolo.load(_build_model(self.variant, width, self.masks, self.transformer), verbose=False)

    def _load_starting_weights(self, pretrained: Pretrained) -> None:
        # YOLOv5 has detection weights alone, so its mask branches start from random values.
        suffix = "u" if self.variant.startswith("yolov5") else "-seg" if self.masks else ""
        name = f"{self.variant}{suffix}.pt"
        reference = _build_model(self.variant, self.n_classes, self.masks) if self.transformer else self.yolo
        try:
            file = resolve_weights_file(pretrained) if isinstance(pretrained, str) else _download_weights(name)
            checkpoint, _ = import_ultralytics().tasks.torch_safe_load(str(file), safe_only=True)
            source = checkpoint.get("ema") or checkpoint["model"]
            if _get_body_shapes(source) != _get_body_shapes(reference):
                raise ValueError(f"they are not those of an unfused {self.variant}")
            self.yolo.load(source, verbose=False)
        except InputError:
            raise
        except Exception as error:  # downloads and pickles raise many exception types
            raise make_weights_error(pretrained if isinstance(pretrained, str) else name, error) from error
        for parameter_name, parameter in self.named_parameters():
            parameter.requires_grad_(".dfl." not in parameter_name)  # released checkpoints are frozen


@cache
def import_ultralytics() -> SimpleNamespace:
    """Import Ultralytics once, in isolation, and return the parts that are used."""
    with _isolate_import():
        from ultralytics.cfg import get_cfg
        from ultralytics.nn import tasks
        from ultralytics.optim import MuSGD
    logging.getLogger("ultralytics").setLevel(logging.ERROR)
    return SimpleNamespace(get_cfg=get_cfg, tasks=tasks, MuSGD=MuSGD)


@contextmanager
def _isolate_import() -> Iterator[None]:
    """Keep the import off the network and away from the user's settings, and undo what it changes in the process."""
    environment = dict(os.environ)
    originals = torch.save, Image.open, cv2.imread, cv2.imwrite, cv2.imshow
    threads = torch.get_num_threads(), cv2.getNumThreads()
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_CONFIG_DIR=str(get_cache_directory("yolo")),
    )
    try:
        with np.printoptions(), warnings.catch_warnings():
            yield
    finally:
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)
        torch.save, Image.open, cv2.imread, cv2.imwrite, cv2.imshow = originals
        torch.set_num_threads(threads[0])
        cv2.setNumThreads(threads[1])


def _build_model(variant: str, n_classes: int, masks: bool, transformer: bool = False) -> Any:
    tasks = import_ultralytics().tasks
    is_v5 = variant.startswith("yolov5")
    family = variant if variant.startswith("yolov9") else variant[:-1]
    # By full path, since Ultralytics would prefer a file of that name in the working directory.
    suffix = "-seg" if masks and not is_v5 else ""
    path = next(Path(tasks.__file__).parents[1].glob(f"cfg/models/*/{family}{suffix}.yaml"))
    definition = {**tasks.YAML.load(path), "scale": variant[-1]}
    if transformer:
        definition["backbone"][-2][2] = "C3TR"
    if not masks:
        return tasks.DetectionModel(definition, nc=n_classes, verbose=False)
    if is_v5:
        definition["head"][-1][2:] = ["Segment", ["nc", 32, 256]]
    return tasks.SegmentationModel(definition, nc=n_classes, verbose=False)


def _create_uninitialized(network_type: type[YoloNetwork]) -> YoloNetwork:
    import_ultralytics()
    return network_type.__new__(network_type)


def _download_weights(name: str) -> Path:
    path = get_cache_directory("yolo") / name
    if not path.is_file():
        with write_atomically(path) as temporary_path:
            torch.hub.download_url_to_file(f"{WEIGHTS_URL}/{name}", str(temporary_path))
    return path


def _get_body_shapes(yolo: Any) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in yolo.model[:-1].named_parameters()}
