"""Trains nnU-Net 2D for a set time, and writes its masks. It runs in nnU-Net's own environment."""

import argparse
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch

DATASET_ID = 1
# Its own plan, at full resolution and in large batches, would leave a CPU only a handful of steps.
SPACING, BATCH = (999.0, 2.0, 2.0), 4


def enable_autocast() -> torch.autocast:
    """Use bfloat16 on the CPUs where bus_seg does. nnU-Net itself uses mixed precision only on a GPU."""
    return torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())


def build_trainer(raw: Path) -> Any:
    """Plan and preprocess the dataset in `raw`, and return nnU-Net's trainer for it."""
    preprocessed, results = raw.parents[1] / "preprocessed", raw.parents[1] / "results"
    os.environ.update(nnUNet_raw=str(raw.parent), nnUNet_preprocessed=str(preprocessed), nnUNet_results=str(results))
    os.environ.update(nnUNet_compile="false", nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([DATASET_ID], num_processes=1, verbose=False)
    plans = planning.plan_experiments([DATASET_ID], overwrite_target_spacing=SPACING, overwrite_plans_name="halved")
    planning.preprocess([DATASET_ID], plans, configurations=["2d"], num_processes=[1])
    shutil.copy(raw / "splits_final.json", preprocessed / raw.name)
    os.environ.update(nnUNet_n_proc_DA="0")  # so that it augments on its one core; planning refuses 0
    trainer = get_trainer_from_args(str(DATASET_ID), "2d", 0, plans_identifier=plans, device=torch.device("cpu"))
    trainer.configuration_manager.configuration["batch_size"] = BATCH
    return trainer


def train(trainer: Any, seconds: float) -> int:
    """Train for `seconds`, with the learning rate scheduled by elapsed time, and return the step count."""
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        trainer.lr_scheduler.step(trainer.num_epochs * elapsed / seconds)
        batch = next(trainer.dataloader_train)
        with enable_autocast():
            trainer.train_step(batch)
        steps += 1
    trainer.on_train_end()
    return steps


def write_masks(model: str, images: Path, out: Path) -> None:
    """Write the predicted mask of each PNG under `images` to the same relative path under `out`."""
    from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model, [0])
    files = NaturalImage2DIO()
    for path in sorted(images.rglob("*.png")):
        image, properties = files.read_images([str(path)])
        target = out / path.relative_to(images)
        target.parent.mkdir(parents=True, exist_ok=True)
        with enable_autocast():
            mask = predictor.predict_single_npy_array(image, properties)
        files.write_seg(mask, str(target), properties)


def main() -> None:
    """Train, and write the masks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="raw/Dataset001_NAME, written by `bus-seg convert --to nnunet`")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--images", type=Path, required=True, help="their masks go to DIRECTORY/masks")
    arguments = parser.parse_args()
    directory, seconds = arguments.directory.absolute(), 60 * arguments.minutes
    trainer = build_trainer(directory)
    print(f"{train(trainer, seconds)} steps")
    (directory / "seconds_to_best.json").write_text(json.dumps(seconds))  # it predicts with its last checkpoint
    write_masks(trainer.output_folder_base, arguments.images, directory / "masks")


if __name__ == "__main__":
    main()
