"""One trained stage of the pipeline, which has its own directory inside the run."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import nn

from bus_seg.abus.cache import CachedVolume
from bus_seg.abus.pipeline import VolumeDetector
from bus_seg.core.boxes import Box3D
from bus_seg.inference.torch_runtime import load_weights
from bus_seg.storage.files import read_json, write_atomically, write_json
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.fitting import train_module
from bus_seg.training.recipe import Recipe
from bus_seg.training.tracking import Tracker
from bus_seg.utils.specs import instantiate_spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """A network of the pipeline.

    Attributes:
        name: Its directory's name under `stages`.
        module: The spec of the LightningModule that trains it.
        network: The spec of the network without starting weights, for prediction.
        key: A digest of the data and settings that determine its weights.
    """

    name: str
    module: Mapping[str, Any]
    network: Mapping[str, Any]
    key: str

    def train(
        self,
        run: RunDirectory,
        build_data: Callable[[], LightningDataModule],
        recipe: Recipe,
        tracker: Tracker,
        **options: Any,
    ) -> nn.Module:
        """Train or resume the stage, unless it is finished in `run` or in a sibling run, and return its network.

        Args:
            run: The run's directory.
            build_data: Called only if there is training to do.
            recipe: Builds the Trainer.
            tracker: Receives the training curves.
            **options: Further arguments of the Trainer.
        """
        directory = run.get_stage(self.name)
        if not directory.is_finished and not self._copy_identical_stage(run):
            torch.manual_seed(recipe.settings.seed)
            module, logger = instantiate_spec(self.module), tracker.create_logger(self.name)
            result = train_module(recipe, module, build_data(), directory, logger=logger, **options)
            seconds = sum(row["seconds"] for row in result.history)
            write_json(directory.summary, {"key": self.key, "seconds": seconds, "optimizer": result.optimizer})
        directory.checkpoint.unlink(missing_ok=True)
        return load_weights(instantiate_spec(self.network), directory)

    def get_slice_boxes(self, run: RunDirectory, detector: VolumeDetector, volume: CachedVolume) -> Box3D:
        """Return this detector's boxes in a volume. They are saved, since mining and scoring both need them."""
        path = run.get_stage(self.name).path / "boxes" / f"{volume.content_digest}.npz"
        if not path.is_file():
            with write_atomically(path) as partial:
                np.savez(partial, **vars(detector.detect_slice_boxes(self.name, volume.voxels)))
        with np.load(path) as saved:
            return Box3D(**saved)

    def _copy_identical_stage(self, run: RunDirectory) -> bool:
        directory = run.get_stage(self.name)
        for other in (RunDirectory(path).get_stage(self.name) for path in sorted(run.path.parent.iterdir())):
            if other.is_finished and other.weights.is_file() and read_json(other.summary)["key"] == self.key:
                log.info("%s: copied from the identical stage %s.", directory.path, other.path)
                skipped = shutil.ignore_patterns(".*", other.summary.name)
                shutil.copytree(other.path, directory.path, ignore=skipped, dirs_exist_ok=True)
                write_json(directory.summary, read_json(other.summary))
                return True
        return False
