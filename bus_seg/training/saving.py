"""Saving of a module that was trained in the user's own Trainer as a run."""

from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from bus_seg.core.case import Dataset
from bus_seg.core.errors import InputError
from bus_seg.core.geometry import Resize
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.inference.card import ModelCard
from bus_seg.inference.torch_runtime import PICKLED_MODULE_SPEC
from bus_seg.modules.base import LesionModule
from bus_seg.modules.serialization import NOT_SAVED
from bus_seg.storage.outputs import stage_new_directory
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.checkpoints import save_weights
from bus_seg.transforms.preprocess import Preprocess


def save_run(
    module: LesionModule,
    out: str | Path,
    data: LesionDataModule | None = None,
    image_size: int | None = None,
    resize: Resize = "stretch",
    seen: Sequence[Dataset] = (),
) -> Path:
    """Write a run directory that `predict`, `evaluate` and `export` accept, and return its path.

    Args:
        module: A `SemanticModule` or a `YoloModule`. With a user-defined network it is pickled, and needs `--trust`.
        out: A new directory, whose name becomes the model's name.
        data: The DataModule that trained `module`. Without one, give the next three arguments.
        image_size: Side in pixels of the images that your own loader gave the network.
        resize: How that loader fitted images to `image_size`; see `Preprocess`.
        seen: The training and validation datasets, whose cases `evaluate` then excludes.
    """
    if not data and not image_size:
        raise InputError("save_run needs the training image size. Give `data` or `image_size`.")
    preprocess = data.preprocess if data else Preprocess(image_size or 0, resize=resize)
    indices = [data.cohort.build_training_index()] if data else []
    if seen or not data:
        indices.append(TrainingIndex.from_samples([sample for dataset in seen for sample in read_samples(dataset)]))
    trained_on = "+".join(dataset.name for dataset in (*(data.datasets if data else ()), *seen)) or "unknown"
    origin = {"model": Path(out).absolute().name, "trained_on": trained_on, "seed": data.seed if data else 0}
    with stage_new_directory(out) as path:
        directory, spec = RunDirectory(path), module.get_prediction_spec()
        if spec["network"] == NOT_SAVED or not type(module).forward.__module__.startswith("bus_seg."):
            directory.pickle.write_bytes(cloudpickle.dumps(module.cpu()))
            spec = PICKLED_MODULE_SPEC
        save_weights(directory, module.inference_network.state_dict())
        directory.training_index.write_bytes(TrainingIndex.from_union(indices).to_bytes())
        ModelCard(module.classes, preprocess, module.decoder, spec, origin).write(directory.card)
    return Path(out).expanduser()
