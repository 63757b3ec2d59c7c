"""The typed settings of `experiment=abus`."""

from dataclasses import dataclass, fields

from bus_seg.core.case import LESION
from bus_seg.core.errors import InputError
from bus_seg.metrics.froc import validate_hit_rule
from bus_seg.training.settings import Settings
from bus_seg.transforms.preprocess import Preprocess

MIN_SPACING_MM = 0.1
UNSUPPORTED_SETTINGS = ("combine", "external", "init", "teacher", "class_weights", "clean", "normal_share", "steps")


@dataclass(frozen=True)
class AbusSettings:
    """The `abus` config node. conf/experiment/abus.yaml and docs/abus.md describe each setting."""

    spacing: list[float]
    samples_per_lesion: int
    transformer: bool
    fusion: bool
    linking: bool
    suppression: bool
    mining: bool
    classifier: bool
    classifier_epochs: int
    classifier_width: int
    rule: str

    def __post_init__(self) -> None:
        validate_hit_rule(self.rule)
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise InputError(f"abus.{field.name} must be true or false, got {value!r}.")
            if field.type is int and (type(value) is not int or value < 1):
                raise InputError(f"abus.{field.name} must be a positive integer, got {value!r}.")
        steps = self.spacing if isinstance(self.spacing, list) else []
        if len(steps) != 3 or not all(isinstance(step, int | float) and step >= MIN_SPACING_MM for step in steps):
            raise InputError(
                f"abus.spacing must be [slice, depth, lateral], each at least {MIN_SPACING_MM} mm, got {self.spacing}."
            )

    @classmethod
    def from_settings(cls, settings: Settings) -> AbusSettings:
        """Return the `abus` node of a job's settings, after checking that the others suit volumes."""
        Preprocess(settings.image_size)  # validates the size
        if settings.model.kind == "semantic":
            raise InputError(
                f"model must be a YOLO, fasterrcnn, retinanet or fcos for experiment=abus, got {settings.model.name}."
            )
        unsupported = {key: getattr(settings, key) for key in UNSUPPORTED_SETTINGS}
        unsupported["classes"] = settings.classes != [LESION] and settings.classes
        unsupported["split.leave_one_out"] = settings.leave_one_out
        for key, value in unsupported.items():
            if value:
                raise InputError(
                    f"experiment=abus does not support {key}={value}. Remove it; the manifest marks external volumes."
                )
        if (devices := settings.trainer.devices) != 1 and not (isinstance(devices, list) and len(devices) == 1):
            raise InputError(f"trainer.devices must be one device for experiment=abus, got {devices}.")
        if "root" not in settings.dataset:
            raise InputError("experiment=abus needs a directory of volumes. Give it as dataset.root=DIR.")
        values, names = settings.abus or {}, [field.name for field in fields(cls)]
        if unknown := sorted(set(values) ^ set(names)):
            raise InputError(f"abus must have the settings {names}, got a missing or unknown {unknown[0]!r}.")
        return cls(**values)
