"""Composition of the Hydra config, and its resolution into typed settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bus_seg.core.case import LESION, PATHOLOGIES
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.core.ground_truth import IGNORE
from bus_seg.modules.semantic import count_output_channels
from bus_seg.training.settings import DataSettings, Settings
from bus_seg.utils.specs import Spec

CONFIG_MODULE = "bus_seg.conf"
DEFAULT_EPOCHS = 100
STEP_BUDGET_EPOCHS = 10  # a `steps` budget is divided into this many epochs, each followed by a validation
BUDGET_KEYS = ("steps", "trainer.max_epochs")
DATA_KEYS = ("data_dir", "combine", "external", "split")
INTEGER_MINIMUMS = {"seed": 0, "fold": 0, "batch_size": 1, "steps": 1, "trainer.max_epochs": 1}

RESOLVERS: dict[str, Any] = {
    "bool": bool,
    "if": lambda condition, then, otherwise: then if condition else otherwise,
    "len": len,
    "counts_steps": lambda max_epochs, steps: bool(steps and not max_epochs),
    "outputs": count_output_channels,
    "validation_period": lambda max_epochs, steps, *monitors: (
        1 if any(monitors) else resolve_max_epochs(max_epochs, steps)
    ),
    "patience": lambda max_epochs, steps: max(3, resolve_max_epochs(max_epochs, steps) // 5),
}
for name, resolver in RESOLVERS.items():
    OmegaConf.register_new_resolver(f"bus_seg.{name}", resolver, replace=True)


def resolve_max_epochs(max_epochs: int | None, steps: int | None) -> int:
    """Return the number of epochs for the settings `trainer.max_epochs` and `steps`."""
    return max_epochs or (min(steps, STEP_BUDGET_EPOCHS) if steps else DEFAULT_EPOCHS)


def resolve_data_settings(config: DictConfig) -> DataSettings:
    """Resolve only the settings that name the datasets."""
    return DataSettings.from_mapping(
        {"dataset": _resolve_dataset(config)} | {key: _resolve_node(config[key]) for key in DATA_KEYS}
    )


def resolve_config(config: DictConfig, default_classes: Sequence[str] = (LESION,), **changes: Any) -> Settings:
    """Resolve all interpolations of a composed config, and validate its values.

    Args:
        config: The composed config, which is not modified.
        default_classes: Class names to use if `config.classes` is unset.
        **changes: Replacement values by dotted key, such as `{"model.pretrained": False}`.
    """
    classes = [str(name) for name in config.classes or default_classes]
    if len(set(classes)) < len(classes) or len(classes) >= IGNORE:
        raise InputError(f"classes must hold fewer than {IGNORE} distinct names, got {classes}.")
    dataset, config = _resolve_dataset(config), deepcopy(config)
    # Placeholders, because OmegaConf would parse a class name such as "${x}" as an interpolation.
    for key, value in {"classes": [f"class{index}" for index in range(len(classes))], **changes}.items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    _validate_values(config)
    values = _resolve_node(config) | {"classes": classes, "dataset": dataset}
    trainer = values["trainer"]
    values["steps"] = None if trainer["max_epochs"] else values["steps"]
    trainer["max_epochs"] = resolve_max_epochs(trainer["max_epochs"], values["steps"])
    config.model.pretrained = False
    network = _resolve_node(config.model.network)
    if str(network["_target_"]).startswith("segmentation_models_pytorch."):
        network["encoder_weights"] = None  # smp downloads them by default
    return Settings.from_resolved_config(values, network)


def _resolve_dataset(config: DictConfig) -> Spec:
    """Resolve the `dataset` group. If the user lists classes of their own, those are the default of `lesions`."""
    spec, classes = _resolve_node(config.dataset), [str(name) for name in config.classes or ()]
    if spec.get("lesions", False) is None and not set(classes) <= {LESION, *PATHOLOGIES}:
        spec["lesions"] = classes
    return spec


def _resolve_node(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node


def _validate_values(config: DictConfig) -> None:
    """Check the values that resolvers compute with, or that no constructor checks."""
    for key, minimum in INTEGER_MINIMUMS.items():
        value = OmegaConf.select(config, key)
        if not (type(value) is int and value >= minimum) and not (value is None and key in BUDGET_KEYS):
            raise InputError(f"{key} must be an integer of at least {minimum}, got {value!r}.")
    for key in ("model.normal_fp_target", "model.missed_target"):
        value = OmegaConf.select(config, key)
        if value is not None and not (type(value) in (int, float) and 0 <= value < 1):
            raise InputError(f"{key} must be in [0, 1) or null, got {value!r}.")
    if not (type(seconds := config.checkpoint_seconds) in (int, float) and seconds >= 0):
        raise InputError(f"checkpoint_seconds must be a number of at least 0, got {seconds!r}.")
    if not isinstance(config.test, bool):
        raise InputError(f"test must be true or false, got {config.test!r}.")


@contextmanager
def initialize_hydra() -> Iterator[None]:
    """Point `hydra.compose` at the package's configs, and convert its errors to `InputError`.

    The global state of a surrounding Hydra application is restored on exit.
    """
    state = GlobalHydra.instance()
    previous_hydra, state.hydra = state.hydra, None
    try:
        with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            yield
    except MissingConfigException as error:
        choices = f" Choose from: {', '.join(error.options)}." if error.options else " Check the name."
        raise InputError(f"There is no config {error.missing_cfg_file!r}.{choices}") from error
    except (HydraException, OmegaConfBaseException) as error:
        remedy = "Settings are written key=value; `bus-seg train --cfg job` lists them."
        raise InputError(f"{get_first_line(error)}\n{remedy}") from error
    finally:
        GlobalHydra.instance().hydra = previous_hydra
