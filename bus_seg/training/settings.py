"""Typed settings of a job. conf/config.yaml describes each one."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from bus_seg.core.geometry import Resize
from bus_seg.datasets.splits import Split
from bus_seg.utils.specs import Spec, instantiate_spec


@dataclass(frozen=True)
class ModelSettings:
    """The `model` config group. Settings that a model does not define keep the defaults below.

    Attributes:
        module: Spec of the LightningModule, which includes `network`, the loss and the optimiser.
        untrained_network: Spec of `network` without its starting weights, used to reload a trained run.
        infers_diagnoses: Whether the training data decides if malignancy is learned (`model.diagnoses=null`).
    """

    name: str
    kind: Literal["semantic", "yolo", "boxes"]
    pretrained: bool | str
    network: Spec
    untrained_network: Spec
    module: Spec
    encoder: str | None = None
    second_encoder: str | None = None
    second_pretrained: bool | str = False
    confidence: float = 0.0
    highest_confidence: float = 1.0
    normal_fp_target: float | None = None
    missed_target: float | None = None
    infers_diagnoses: bool = False

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], untrained_network: Spec) -> ModelSettings:
        """Build the settings from the resolved `model` group."""
        derived: dict[str, Any] = {
            "name": str(values["name"]),
            "infers_diagnoses": values.get("diagnoses", False) is None,
        }
        return cls(**_select_fields(cls, values) | derived, untrained_network=untrained_network)


@dataclass(frozen=True)
class TrainerSettings:
    """The `trainer` config group.

    Attributes:
        options: All keyword arguments for Lightning's Trainer, including the other four attributes.
    """

    max_epochs: int
    accelerator: str
    devices: int | str | list[int]
    precision: int | str
    options: dict[str, Any]


@dataclass(frozen=True)
class DataSettings:
    """The settings that name a job's datasets.

    They are resolved before all others, because the datasets determine the classes, and the classes the network.
    """

    dataset: Spec
    data_dir: Path
    combine: list[str]
    external: list[str]
    leave_one_out: bool

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> DataSettings:
        """Build the settings from the resolved values of `dataset`, `data_dir`, `combine`, `external` and `split`."""
        return DataSettings(
            values["dataset"],
            Path(str(values["data_dir"])).expanduser(),
            _to_names(values["combine"]),
            _to_names(values["external"]),
            values["split"]["leave_one_out"],
        )


@dataclass(frozen=True)
class Settings(DataSettings):
    """All settings of one job.

    Attributes:
        steps: Total number of training batches, or None if `trainer.max_epochs` is the budget.
        resolved: The whole resolved config, which is written to config.yaml and enters the run's identity.
        abus: The `abus` config node of `experiment=abus`.
    """

    name: str
    out: Path
    same_patients: bool | None
    keep_columns: list[str]
    init: str | None
    teacher: str | None
    seed: int
    fold: int
    image_size: int
    resize: Resize
    batch_size: int
    steps: int | None
    classes: list[str]
    class_weights: dict[str, float] | None
    normal_share: float | None
    sampling_weights: dict[str, float] | None
    clean: bool
    workers: int | None
    compile: bool
    checkpoint_seconds: float
    test: bool
    report: bool
    monitor: str
    split: Split
    model: ModelSettings
    trainer: TrainerSettings
    augment: Spec
    optimizer: Spec
    scheduler: Spec
    logger: Spec
    callbacks: dict[str, Spec]
    resolved: dict[str, Any]
    abus: dict[str, Any] | None = None

    @classmethod
    def from_resolved_config(cls, values: dict[str, Any], untrained_network: Spec) -> Settings:
        """Build the settings from a resolved config.

        Args:
            values: The config as plain values.
            untrained_network: See `ModelSettings`.
        """
        data = DataSettings.from_mapping(values)
        split = {key: value for key, value in values["split"].items() if key != "leave_one_out"}
        converted = {
            "name": str(values["name"]),
            "out": Path(str(values["out"])).expanduser(),
            "keep_columns": _to_names(values["keep_columns"]),
            "split": instantiate_spec({"_target_": f"{Split.__module__}.Split"}, **split),
            "model": ModelSettings.from_mapping(values["model"], untrained_network),
            "trainer": TrainerSettings(**_select_fields(TrainerSettings, values["trainer"]), options=values["trainer"]),
            "resolved": values,
        }
        return cls(**_select_fields(cls, values) | vars(data) | converted)


def _select_fields(settings_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(settings_class) if field.name in values}


def _to_names(value: Any) -> list[str]:
    """Convert a list, a single name or None to a list of strings."""
    return [str(name) for name in ([value] if isinstance(value, str) else value or [])]
