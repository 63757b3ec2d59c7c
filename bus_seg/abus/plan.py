"""The stages that `experiment=abus` trains, and the ablations that it scores."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from bus_seg.abus.pipeline import CLASSIFIER, PipelineSteps
from bus_seg.abus.settings import AbusSettings
from bus_seg.abus.stages import Stage
from bus_seg.metrics.froc import ALL_STAGES
from bus_seg.storage.digests import compute_digest
from bus_seg.training.settings import ModelSettings

DETECTOR, TRANSFORMER = "detector", "transformer"


def plan_stages(
    model: ModelSettings, abus: AbusSettings, identity: Mapping[str, Any], data_digest: str
) -> dict[str, Stage]:
    """Return the stages to train, by name and in order.

    Args:
        model: The slice detector's settings.
        abus: The settings that switch stages on and off.
        identity: The job's `identity`.
        data_digest: A digest of the training and validation volumes.
    """
    settings = {name: value for name, value in identity["settings"].items() if name not in ("abus", "name")}
    key = compute_digest([[data_digest, identity["seed"], abus.spacing, abus.samples_per_lesion], settings])
    is_yolo = model.kind == "yolo"
    variant, yolo_config = (model.network["variant"], model.module) if is_yolo else ("", {})
    modules = {
        DETECTOR: _build_yolo_config(yolo_config, variant, model.network["pretrained"]) if is_yolo else model.module
    }
    if abus.transformer:  # always a YOLOv5, as in the paper
        is_yolov5 = variant.startswith("yolov5")
        pretrained = model.pretrained if is_yolov5 else is_yolo and model.pretrained is True
        modules[TRANSFORMER] = _build_yolo_config(yolo_config, variant if is_yolov5 else "yolov5n", pretrained, True)
    stages = {name: Stage(name, m, {**m["network"], "pretrained": False}, key) for name, m in modules.items()}
    if abus.classifier:
        network = {"_target_": "bus_seg.abus.networks.CandidateNetwork", "width": abus.classifier_width}
        module = {"_target_": "bus_seg.abus.modules.CandidateModule", "network": network, "ema_decay": 0.99}
        classifier_settings = {name: value for name, value in asdict(abus).items() if name != "rule"}
        stages[CLASSIFIER] = Stage(CLASSIFIER, module, network, compute_digest([key, classifier_settings]))
    return stages


def list_ablations(steps: PipelineSteps) -> dict[str, PipelineSteps]:
    """Return `steps`, and each variant of them with one step disabled that needs no further training."""
    has_two_detectors = len(steps.detectors) > 1
    variants = {
        "no transformer": replace(steps, detectors=[DETECTOR]),
        "transformer alone": replace(steps, detectors=[TRANSFORMER]) if has_two_detectors else steps,
        "no weighted fusion": replace(steps, fusion=False) if has_two_detectors else steps,
        "no linking": replace(steps, linking=False),
        "no 3D suppression": replace(steps, suppression=False),
        "no 3D network": replace(steps, classifier=False),
    }
    return {ALL_STAGES: steps} | {name: variant for name, variant in variants.items() if variant != steps}


def _build_yolo_config(
    module: Mapping[str, Any], variant: str, pretrained: bool | str, transformer: bool = False
) -> dict[str, Any]:
    network = {"variant": variant, "pretrained": pretrained, "transformer": transformer}
    return {
        **module,
        "_target_": "bus_seg.abus.modules.YoloSliceModule",
        "nominal_batch": 1,  # there are too few batches to accumulate gradients over
        "network": {"_target_": "bus_seg.abus.networks.YoloDetector", **network},
    }
