"""A model's settings, and the module, DataModule and Trainer that they describe."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hydra
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment

from bus_seg.core.case import LESION, Dataset
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.modules.base import LesionModule
from bus_seg.training.config import initialize_hydra, resolve_config
from bus_seg.training.hardware import resolve_trainer_options
from bus_seg.training.settings import Settings
from bus_seg.utils.specs import instantiate_spec

MODULE_OBJECTS = ("loss", "optimizer", "scheduler", "ignore_index")


@dataclass(frozen=True)
class Recipe:
    """Builds a module, a DataModule and a Trainer as `bus-seg train` does.

    Args:
        settings: The resolved settings. The keyword arguments of each method override them.
    """

    settings: Settings

    @classmethod
    def load(cls, model: str, classes: Sequence[str] = (LESION,), **changes: Any) -> Recipe:
        """Return the recipe of a named model.

        Args:
            model: A model name, such as `fast` or `yolo11n`.
            classes: Class names, in the order of their label values from 1.
            **changes: Settings without their group's prefix, such as `pretrained` or `lr`.
        """
        with initialize_hydra():
            config = hydra.compose("config", [f"model={model}"])
            groups = {"model.": config.model, "": config, "trainer.": config.trainer, "optimizer.": config.optimizer}
            dotted = {}
            for name, value in changes.items():
                prefix = next((prefix for prefix, group in groups.items() if name in group), None)
                if prefix is None:
                    raise InputError(f"{model} has no setting {name!r}. `bus-seg train --help` lists the settings.")
                dotted[prefix + name] = value
            return cls(resolve_config(config, classes, **dotted))

    def module(self, **arguments: Any) -> LesionModule:
        """Build the LightningModule with its starting weights. `arguments` go to its constructor."""
        defaults = {"classes": self.settings.classes, "class_weights": self.settings.class_weights}
        return instantiate_spec(self.settings.model.module, **defaults | arguments)

    def data(self, datasets: Dataset | Sequence[Dataset], **arguments: Any) -> LesionDataModule:
        """Build the `LesionDataModule` for `datasets`. `arguments` go to its constructor."""
        settings = self.settings
        defaults: dict[str, Any] = {
            "image_size": settings.image_size,
            "resize": settings.resize,
            "batch_size": settings.batch_size,
            "classes": settings.classes,
            "clean": settings.clean,
            "seed": settings.seed,
            "fold": settings.fold,
            "workers": settings.workers,
            "normal_share": settings.normal_share,
            "same_patients": settings.same_patients,
            "split": settings.split,
            "augment": instantiate_spec(settings.augment),
            "steps": settings.steps,
            "sampling_weights": settings.sampling_weights,
        }
        return LesionDataModule(datasets, **defaults | arguments)

    def trainer(self, callbacks: Sequence[Callback] = (), **arguments: Any) -> Trainer:
        """Build the Trainer.

        Args:
            callbacks: Callbacks to append to those of the settings.
            **arguments: Keyword arguments for the Trainer.
        """
        quiet = {"enable_progress_bar": sys.stdout.isatty(), "enable_model_summary": False, "num_sanity_val_steps": 0}
        configured = [instantiate_spec(spec) for spec in self.settings.callbacks.values()]
        options = resolve_trainer_options({**quiet, **self.settings.trainer.options, **arguments})
        plugins = options.get("plugins") or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            # A job is one task that spawns its own processes. Lightning would otherwise adopt SLURM's task count.
            options["plugins"] = [*plugins, LightningEnvironment()]
        try:
            return Trainer(**options, callbacks=[*configured, *callbacks])
        except Exception as error:
            raise InputError(f"The trainer cannot be built: {get_first_line(error)}. Check its settings.") from error


def create_model(name: str = "accurate", classes: Sequence[str] = (LESION,), **changes: Any) -> LesionModule:
    """Build the module of a named model, with its recipe's loss, optimiser and schedule.

    Args:
        name: A model name, such as `fast` or `yolo11n`.
        classes: Class names, in the order of their label values from 1.
        **changes: Settings, as `Recipe.load` takes them, or your own `loss`, `optimizer`, `scheduler` or
            `ignore_index`.
    """
    objects = {key: changes.pop(key) for key in MODULE_OBJECTS if key in changes}
    return Recipe.load(name, classes, **changes).module(**objects)
