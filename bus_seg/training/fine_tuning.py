"""The base model that `init=` fine-tunes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from bus_seg.core.errors import InputError
from bus_seg.inference.card import ModelCard
from bus_seg.inference.runs import find_members
from bus_seg.inference.torch_runtime import PICKLED_MODULE_SPEC, load_weights
from bus_seg.modules.base import LesionModule
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.settings import Settings
from bus_seg.utils.specs import check_trust, instantiate_spec


@dataclass(frozen=True)
class BaseModel:
    """A trained run whose network and weights a new run starts from."""

    run_directory: RunDirectory

    @classmethod
    def select(cls, run: str | Path, seed: int = 0, fold: int = 0) -> BaseModel:
        """Select the base model of a job.

        Args:
            run: A run, or a directory of runs of one recipe.
            seed: The job's seed. Without a run of this seed and `fold`, the runs are assigned round-robin.
            fold: The job's fold.
        """
        models = [cls(directory) for directory in list_trained_runs(run, "init")]
        matching = (m for m in models if (m.card.origin["seed"], m.card.origin.get("fold", 0)) == (seed, fold))
        return next(matching, models[(seed + fold) % len(models)])

    @cached_property
    def card(self) -> ModelCard:
        """The base model's model.json."""
        return ModelCard.read(self.run_directory.card)

    @property
    def name(self) -> str:
        """The model and its training data, as in `fast from busi`."""
        return f"{self.card.origin['model']} from {self.card.origin['trained_on']}"

    def check(self, settings: Settings) -> None:
        """Raise `InputError` unless a job with `settings` can fine-tune this model."""
        path, card = self.run_directory.path, self.card
        if list(card.classes) != settings.classes:
            raise InputError(f"init={path} has classes={list(card.classes)}, got {settings.classes}. Omit `classes`.")
        if card.origin["model"] != settings.model.name:
            raise InputError(f"init={path} has model={card.origin['model']}, got {settings.model.name}. Omit `model`.")
        if card.module == PICKLED_MODULE_SPEC:
            raise InputError(f"init={path} holds a pickled network of your own. Fine-tune it in your own Trainer.")
        if card.module["network"] != settings.model.untrained_network:  # the user trusts the network that they name
            try:
                check_trust(card.module, self.run_directory.card)
            except InputError:
                raise InputError(
                    f"init={path} names code outside the known libraries. "
                    "Give the --config-dir and the model settings that it was trained with."
                ) from None

    def build_module(self, settings: Settings) -> LesionModule:
        """Build a module with this model's network, weights and normalisation, and the optimiser of `settings`."""
        inherited = {key: value for key, value in self.card.module.items() if key != "ema_decay"}
        if self.card.decoder.kind == "semantic":
            inherited |= {"relative": self.card.decoder.relative, "slow_encoder": True}
        spec = settings.model.module | inherited
        module = instantiate_spec(spec, classes=settings.classes, class_weights=settings.class_weights)
        for network in (module.network, module.inference_network):
            load_weights(network, self.run_directory)
        return module


class FreezeBatchNorm(Callback):
    """Keeps the base model's batch statistics, since estimates from a small dataset would be worse."""

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Put each batch normalisation in evaluation mode at the start of an epoch."""
        for layer in module.modules() if batch_idx == 0 else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()


def list_trained_runs(run: str | Path, setting: str) -> Sequence[RunDirectory]:
    """Return the runs that a setting names.

    Args:
        run: A run, or a directory of runs of one recipe.
        setting: `init` or `teacher`, for the error message.
    """
    directories = find_members(run)
    for directory in directories:
        if ModelCard.read(directory.card).export:
            raise InputError(f"{setting}={directory.path} is an export. Give the run that it was exported from.")
    return directories
