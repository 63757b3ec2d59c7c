"""The record of a network's outputs, and the conversion of any network's return value to it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from bus_seg.core.errors import InputError

PREDICTION_KEYS = ("out", "logits")
AUXILIARY_KEYS = ("aux", "aux_logits", "auxiliary_logits")


class NetworkOutput(NamedTuple):
    """The outputs of a semantic network for one batch.

    Attributes:
        logits: The prediction, then any auxiliary outputs to supervise, each B x C x H x W at the input's size.
        presence: For each image, the logit that it contains a lesion.
        malignancy: Coarse B x 1 x h x w logit maps, whose mean inside a lesion is its malignancy logit.
    """

    logits: list[Tensor]
    presence: Tensor | None = None
    malignancy: Sequence[Tensor] = ()


def normalize_output(output: Any, size: Sequence[int], channel_count: int | None = None) -> NetworkOutput:
    """Convert a network's return value to a `NetworkOutput` whose logits have the input's size.

    Only types and shapes decide the control flow, so `torch.compile` and the ONNX exporter trace it.

    Args:
        output: B x C x h x w logits; a B x N x C x h x w stack, a list or a tuple with the prediction first; or a
            mapping or an object with `out` or `logits`, and optionally one of `AUXILIARY_KEYS`. Items after the
            prediction are auxiliary outputs if they are maps with its batch size and channels, and are otherwise
            ignored, like class logits and features.
        size: The height and width of the network's input.
        channel_count: The expected C, or None to accept any.

    Raises:
        InputError: If the prediction is not a map of logits at `size` or at a stride of it.
    """
    prediction, *extras = _flatten_output(output) or [output]
    if not isinstance(prediction, Tensor) or prediction.ndim != 4 or not prediction.is_floating_point():
        raise InputError(
            f"The network must return B x C x H x W floating-point logits, got {_describe_value(prediction)}. Return "
            "them as a tensor, as the first item of a list or tuple, or under the name `out` or `logits`."
        )
    if channel_count is not None and prediction.shape[1] != channel_count:
        raise InputError(
            f"The network must return logits with {channel_count} channels (1 for one class, else background plus "
            f"each class), got shape {tuple(prediction.shape)}. Pass it ${{model.outputs}}."
        )
    if not _is_strided_map(prediction, size):
        raise InputError(
            f"The network must return logits of the input's size {tuple(size)}, or smaller by an integer stride, got "
            f"shape {tuple(prediction.shape)}. Pad its convolutions, or resize the logits in its forward method."
        )
    auxiliary = [extra for extra in extras if _is_auxiliary_output(extra, prediction, size)]
    logits = [_resize_logits(maps, size) for maps in (prediction, *auxiliary)]
    if isinstance(output, NetworkOutput):
        return NetworkOutput(logits, output.presence, output.malignancy)
    return NetworkOutput(logits)


def _flatten_output(output: Any) -> list[Any]:
    """List the items of a nested output, with the prediction first."""
    if isinstance(output, Tensor):
        return list(output.unbind(1)) if output.ndim == 5 else [output]
    # Names come before positions, since a named tuple has both.
    if predictions := _get_fields(output, PREDICTION_KEYS):
        output = [predictions[0], *_get_fields(output, AUXILIARY_KEYS)]
    if isinstance(output, (list, tuple)):
        return [leaf for item in output for leaf in _flatten_output(item)]
    return [output]


def _get_fields(output: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(output, Mapping):
        values = [output[name] for name in names if name in output]
    else:
        values = [getattr(output, name, None) for name in names]
    return [value for value in values if value is not None]


def _is_auxiliary_output(extra: Any, prediction: Tensor, size: Sequence[int]) -> bool:
    is_map = isinstance(extra, Tensor) and extra.ndim == 4 and extra.is_floating_point()
    return is_map and extra.shape[:2] == prediction.shape[:2] and _is_strided_map(extra, size)


def _is_strided_map(maps: Tensor, size: Sequence[int]) -> bool:
    """Check that `maps` cover the whole input. Unpadded convolutions give a crop, which resizing would displace."""
    (height, width), (input_height, input_width) = maps.shape[2:], size
    if height == input_height and width == input_width:
        return True
    if height * width <= 1 or height > input_height:
        return False
    stride = (input_height + height // 2) // height
    return abs(height * stride - input_height) <= stride and abs(width * stride - input_width) <= stride


def _resize_logits(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if tuple(maps.shape[2:]) == tuple(size) else F.interpolate(maps.float(), tuple(size), mode="bilinear")


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    keys = f" with the keys {list(value)}" if isinstance(value, Mapping) else ""
    return f"{type(value).__name__}{keys}"
