"""Conversion of a module to an ONNX file, in float32 or INT8."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.inference.onnx_runtime import import_onnxruntime

if TYPE_CHECKING:
    from bus_seg.modules.base import LesionModule
    from bus_seg.modules.stages import YoloStages

OPSET = 18
MIN_QUANTIZED_CHANNELS = 8
YOLO_OUTPUT_COUNT = 2  # The anchors and the prototypes.


def write_onnx(module: LesionModule, image: np.ndarray, path: Path, any_shape: bool = False) -> None:
    """Write `module` as a float32 ONNX file.

    Args:
        module: Module in evaluation mode.
        image: Example input, 1 x 1 x H x W uint8.
        path: File to write.
        any_shape: Whether H and W are dynamic. Engines optimize a static shape better.
    """
    example = (torch.from_numpy(image),)
    staged: Any = module.build_stages()
    shapes = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}] if any_shape else None
    try:
        with _suppress_warnings(), torch.no_grad():
            program = torch.onnx.export(
                staged or module,
                example,
                input_names=["image"],
                output_names=list(staged.output_names) if staged else None,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise InputError(f"This network cannot be written as ONNX ({cause}). Predict from the run itself.") from error
    assert program
    model = program.model_proto
    if staged:  # The tensors between stages keep their names, but are not graph outputs.
        model.graph.value_info.extend(model.graph.output[YOLO_OUTPUT_COUNT:])
        del model.graph.output[YOLO_OUTPUT_COUNT:]
    # The exporter records each node's source file, which would reveal local paths.
    for item in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        del item.metadata_props[:]
    onnx.save(model, path)


def trace_stages(stages: YoloStages, path: Path) -> None:
    """Write `stages` as an ONNX file for any input shape, with all their tensors as outputs.

    This uses the TorchScript exporter, which is deprecated, but ten times faster than that of `write_onnx`.
    """
    with _suppress_warnings(), torch.no_grad():
        torch.onnx.export(
            stages,
            (torch.zeros(1, 1, 64, 96, dtype=torch.uint8),),
            str(path),
            input_names=["image"],
            output_names=list(stages.output_names),
            dynamic_axes={"image": {2: "height", 3: "width"}},
            opset_version=OPSET,
            dynamo=False,
        )


def quantize_onnx(source: Path, images: Sequence[np.ndarray], path: Path) -> None:
    """Quantize the inputs and weights of dense layers to INT8. Depthwise filters and outputs would lose accuracy.

    Args:
        source: Float32 ONNX file.
        images: H x W uint8 network inputs for calibration.
        path: File to write.
    """
    import_onnxruntime()
    from onnxruntime.quantization import QuantType, quantize_static

    graph = onnx.load(source).graph
    weight_shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    dense_nodes = [
        node.name
        for node in graph.node
        if node.op_type in ("Conv", "MatMul")
        and min(weight_shapes.get(node.input[1], [0])[:2]) >= MIN_QUANTIZED_CHANNELS
    ]
    feeds = ({"image": image[None, None]} for image in images)
    with _suppress_warnings():
        quantize_static(
            source,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_quantize=dense_nodes,
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow on processors without VNNI.
            activation_type=QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"], "QuantizeBias": False},
        )


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter and the quantizer, whose warnings are addressed to their own developers."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
