"""timm encoders, with weights from the hub, from a local file or from random initialisation."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from bus_seg.core.errors import InputError
from bus_seg.networks.weights import Pretrained, make_weights_error, resolve_weights_file

UNUSED_WEIGHTS = re.compile(r"(head|fc|classifier|conv_head|bn2|norm_head|fc_norm|pre_logits)\.|.*num_batches_tracked")


def build_timm_encoder(name: str, pretrained: Pretrained, **options: Any) -> Any:
    """Build a timm model that returns a list of feature maps.

    Args:
        name: A timm model name.
        pretrained: True for timm's weights, false, or the path of a weights file.
        **options: Further arguments of `timm.create_model`.
    """
    with resolve_weights_source(name, pretrained) as source:
        return timm.create_model(name, pretrained=bool(pretrained), features_only=True, **source, **options)


@contextmanager
def resolve_weights_source(name: str, pretrained: Pretrained) -> Iterator[dict[str, Any]]:
    """Yield timm's arguments for the source of the weights, and raise a failure to load them as an `InputError`."""
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"model.encoder must be in `timm.list_models()`, got {name!r}.")
    try:
        if isinstance(pretrained, str):
            _validate_weights(name, file := resolve_weights_file(pretrained))
            yield {"pretrained_cfg_overlay": {"file": str(file)}}
        else:
            yield {}
    except InputError, TypeError:
        raise
    except Exception as error:  # the hub client and the file formats raise many exception types
        if not pretrained:
            raise
        raise make_weights_error(pretrained if isinstance(pretrained, str) else name, error) from error


def _validate_weights(name: str, file: Path) -> None:
    """Check that `file` fits the model: timm loads encoders non-strictly, and would silently keep random weights."""
    model, state = timm.create_model(name, num_classes=0), timm.models.load_state_dict(str(file))
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        state = convert(state, model)
    load_strictly(model, state, name)


def load_strictly(model: nn.Module, state: dict[str, Any], name: str) -> None:
    """Load `state` into the model called `name`, and raise a `ValueError` unless all but the classifier match."""
    mismatch = model.load_state_dict(
        {key: value for key, value in state.items() if not UNUSED_WEIGHTS.match(key)}, strict=False
    )
    missing = [key for key in mismatch.missing_keys if not UNUSED_WEIGHTS.match(key)]
    if missing or mismatch.unexpected_keys:
        raise ValueError(
            f"they are not those of {name}: {len(missing)} of its tensors are missing, and "
            f"{len(mismatch.unexpected_keys)} are unknown"
        )


def get_normalization_statistics(network: nn.Module) -> tuple[float, float]:
    """Return the intensity mean and standard deviation, in [0, 1], of the first timm encoder, or else ImageNet's."""
    config: dict[str, Any] = next(
        filter(None, (getattr(module, "pretrained_cfg", None) for module in network.modules())), {}
    )
    mean, deviation = (
        config.get(key, default) for key, default in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD))
    )
    return round(fmean(mean), 6), round(fmean(deviation), 6)


def build_conv_block(in_channels: int, out_channels: int, bias: bool = False, stride: int = 1) -> nn.Sequential:
    """Build a 3 x 3 convolution with batch normalisation and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=bias), nn.BatchNorm2d(out_channels), nn.ReLU(True)
    )
