"""Migrations of what released versions wrote: records, checkpoints and pickled modules.

Format 1 is commit 3208652, and format 2 is commit df2b5df. A run's recorded settings are migrated to those that the
same command resolves to now, so that the command finds its finished run and reports pool old and new seeds.
"""

import pickle
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from bus_seg.storage.files import write_text

FORMAT_1_MODEL_KINDS = {
    "bus_seg.modules.SemanticModule": "semantic",
    "bus_seg.modules.YoloModule": "yolo",
    "bus_seg.abus.modules.TorchvisionSlices": "boxes",
}
FORMAT_1_NON_MODULE_KEYS = ("name", "pretrained", "outputs", "encoder", "gate", "normal_fp_target")
FORMAT_1_STATISTICS = (0.449, 0.226)
CONSTANT_SCHEDULE = {"_target_": "bus_seg.modules.Schedule", "shape": "constant", "warmup": 0.0}
# Dotted names in specs and pickles of formats 1 and 2, and their current names.
RENAMED_OBJECTS = {
    "bus_seg.abus.modules.TorchvisionSlices": "bus_seg.abus.modules.TorchvisionSliceModule",
    "bus_seg.abus.modules.YoloSlices": "bus_seg.abus.modules.YoloSliceModule",
    "bus_seg.core.decoding.Decoder": "bus_seg.decoding.decoder.Decoder",
    "bus_seg.modules.losses.ForeignLoss": "bus_seg.modules.losses.LossAdapter",
    "bus_seg.modules.settings.NotSaved": "bus_seg.modules.serialization.UnsavedArgument",
    "bus_seg.networks.Committee": "bus_seg.networks.EnsembleNetwork",
    "bus_seg.networks.committee.Committee": "bus_seg.networks.EnsembleNetwork",
    "bus_seg.networks.committee_of": "bus_seg.networks.build_ensemble",
    "bus_seg.networks.heads.Heads": "bus_seg.networks.heads.NetworkOutput",
}
ENCODER_TARGETS = tuple(f"bus_seg.networks.{kind}Encoder" for kind in ("Conv", "Hiera", "Transformer"))
AUGMENTATION_TARGET = "bus_seg.data.Augmentation"
INTENSITY_DEFAULTS = {"gamma": 0.0, "jitter": 0.0, "brightness": 0.0, "contrast": 0.0, "blur": 0.0}
# The albumentations transforms of `augment=standard` and `augment=yolo`, and the arguments that replaced them.
REPLACED_TRANSFORMS = (
    (
        [
            {"_target_": "albumentations.RandomGamma", "gamma_limit": [70, 140], "p": 0.7},
            {
                "_target_": "albumentations.RandomBrightnessContrast",
                "brightness_limit": 0.1,
                "contrast_limit": 0.3,
                "p": 0.7,
            },
            {"_target_": "albumentations.GaussianBlur", "sigma_limit": [0.3, 1.2], "p": 0.2},
        ],
        {"gamma": 0.7, "jitter": 0.7, "brightness": 0.1, "contrast": 0.3, "blur": 0.2},
    ),
    (
        [
            {
                "_target_": "albumentations.RandomBrightnessContrast",
                "brightness_limit": 0.0,
                "contrast_limit": 0.4,
                "p": 1.0,
            }
        ],
        {"jitter": 1.0, "contrast": 0.4},
    ),
)


def migrate_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the content of a job.json, model.json or summary.json from format `version` to the current one."""
    record = migrate_spec(_migrate_format_1(record) if version == 1 else record)
    origin = record.get("origin", record)
    if "settings" in origin:
        origin |= {"variant": origin["model"], "overrides": {}, "swept": []}
        origin["settings"]["augment"] = _migrate_augmentation(origin["settings"]["augment"])
    if record.get("kind") == "run":
        record["tested"] = True
    return record


def migrate_spec(value: Any) -> Any:
    """Return a copy of `value` in which each spec of a released version has its current form."""
    if isinstance(value, list):
        return [migrate_spec(item) for item in value]
    if not isinstance(value, dict):
        return value
    spec = {key: migrate_spec(item) for key, item in value.items()}
    if spec.get("_target_") in RENAMED_OBJECTS:
        spec["_target_"] = RENAMED_OBJECTS[spec["_target_"]]
    encoders = [spec] if spec.get("_target_") in ENCODER_TARGETS else []
    if spec.get("_target_") == "bus_seg.networks.build_ensemble":
        encoders = list(spec["encoders"].values())
    for encoder in encoders:
        if "rate" in encoder:
            encoder["lr_multiplier"] = encoder.pop("rate")
    return spec


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Convert a loaded Lightning checkpoint of any released version to the current format, in place."""
    callbacks = checkpoint.get("callbacks", {})
    if "EpochKeeper" in callbacks:
        callbacks["ResumableCheckpoint"] = callbacks.pop("EpochKeeper")
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = migrate_spec(checkpoint["hyper_parameters"])
    state = checkpoint.get("state_dict", {})
    for keys in (state, getattr(state, "_metadata", {})):
        for key in [key for key in keys if key.partition(".")[0] == "average"]:
            keys[key.replace("average", "ema_network", 1)] = keys.pop(key)
    return checkpoint


def load_module_pickle(path: Path) -> Any:
    """Load the module.pickle that `save_run` of any version wrote. It can run arbitrary code."""
    with path.open("rb") as file:
        module = _RenamingUnpickler(file).load()
    for attributes in (vars(module), module._modules):  # a plain attribute if it is None
        if "average" in attributes and not hasattr(module, "ema_network"):
            attributes["ema_network"] = attributes.pop("average")
    return module


class _RenamingUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        from bus_seg.utils.specs import extend_import_path  # imports Hydra, which an export does not need

        if renamed := RENAMED_OBJECTS.get(f"{module_name}.{name}"):
            module_name, _, name = renamed.rpartition(".")
        extend_import_path(module_name)
        return super().find_class(module_name, name)


def replace_source_digests(run: Path, replacements: Mapping[str, str]) -> None:
    """Update the digests of user code in the records of a run of format 1 or 2.

    Those formats hashed the bytes of each source file, comments included.

    Args:
        run: The run directory.
        replacements: Each `target@digest` of the current source files, from its earlier form to its current one.
    """
    for path in (run / name for name in ("parent/summary.json", "summary.json", "model.json", "job.json")):
        text = original = path.read_text(encoding="utf-8") if path.is_file() else ""
        for old, new in replacements.items():
            text = text.replace(old, new)
        if text != original:
            write_text(path, text)


def _migrate_augmentation(spec: dict[str, Any]) -> dict[str, Any]:
    if spec.get("_target_") != AUGMENTATION_TARGET:
        return spec
    for transforms, arguments in REPLACED_TRANSFORMS:
        if spec.get("transforms") == transforms:
            return INTENSITY_DEFAULTS | spec | arguments | {"transforms": []}
    return INTENSITY_DEFAULTS | spec


def _migrate_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of format 1 to format 2."""
    record = deepcopy(record)
    origin = record.get("origin", record)
    if "settings" in origin:
        origin["settings"] = _migrate_format_1_settings(origin["settings"])
    module = record.get("module") or {}
    if FORMAT_1_MODEL_KINDS.get(module.get("_target_", "")) == "semantic":
        module.pop("cosine", None)
        if module["network"].get("_target_") == "bus_seg.networks.LesionNet":
            module["network"]["encoder"].pop("frozen", None)
        module |= {"statistics": list(FORMAT_1_STATISTICS), "standardise": module.get("standardise") and "with_padding"}
    if "confidence" in record:  # with too few normal images, the threshold kept its configured value
        is_selected = record["confidence"] > record["settings"]["model"]["confidence"]
        record["threshold_rule"] = "validation normals" if is_selected else "fixed"
    return record


def _migrate_format_1_settings(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings["model"]
    kind = FORMAT_1_MODEL_KINDS.get(model["_target_"])
    scheduler = {} if model.pop("cosine", True) else CONSTANT_SCHEDULE
    model.pop("n_classes", None)
    module = {key: value for key, value in model.items() if key not in FORMAT_1_NON_MODULE_KEYS}
    module["scheduler"] = scheduler
    model = {key: value for key, value in model.items() if key not in ("_target_", "loss", "optimizer")}
    if kind == "semantic":
        model["ema_warmup"] = module.setdefault("ema_warmup", 200)
        module["slow_encoder"] = bool(model["pretrained"])
    else:
        model.pop("outputs", None)
    return {
        "job": "bus_seg.training.image_job.ImageJob",
        **settings,
        "classes": settings["classes"] or ["lesion"],
        "model": {**model, "kind": kind, "module": module},
        "augment": {"stretch": 0.0, "scanner": 0.0, "calipers": 0.0, **settings["augment"]},
        "scheduler": scheduler,
        "split": {"own": False, **settings["split"]},
        "callbacks": {},
        # YOLO trains identically with either value, so its runs still match. Their cards keep `square`.
        "resize": "rectangle" if kind == "yolo" else "square",
    }
