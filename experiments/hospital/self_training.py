"""Measures whether pseudo-labels from five fine-tuned folds improve fine-tuning.

The held-out patients are halved. Each half, labelled by the folds, trains a student that is scored on the other half.
"""

import argparse
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from bus_seg import Predictor, load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.splits import Split
from bus_seg.datasets.subsets import TEST, TRAIN
from bus_seg.io.tables import write_table
from bus_seg.metrics.overlap import compute_class_dice, compute_confusion_matrix
from bus_seg.metrics.statistics import estimate_mean

CLASSES = ("lesion",)
PSEUDO_LABEL_FRACTION = 0.75  # of the pseudo-labels, those with the lowest uncertainty
STUDENT_STEPS = 300  # twice the default, since there are more images; the supervised baseline has as many


def write_dataset(
    directory: Path, cohort: Cohort, subsets: Mapping[int, str], labels: Mapping[int, np.ndarray]
) -> Path:
    """Write a dataset. `subsets` and `labels` are by index in the cohort; other images get their ground truth."""
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, subset in subsets.items():
        sample, names = cohort.samples[index], {"image": f"{index}.png", "mask": f"{index}_mask.png"}
        Image.fromarray(sample.image()).save(directory / names["image"], compress_level=1)
        Image.fromarray(labels.get(index, sample.mask(CLASSES)) == 1).save(directory / names["mask"])
        rows.append(names | {"patient": cohort.groups.names[index], "split": subset})
    write_table(directory / "manifest.csv", rows)
    return directory


def select_placeholder_test_case(cohort: Cohort, indices: Sequence[int]) -> dict[int, str]:
    """Select one lesion image as the test subset that a run requires. Its scores are not used."""
    return {next(index for index in indices if cohort.samples[index].has_lesion): TEST}


def run_fine_tuning(base_run: Path, directory: Path, *settings: str) -> Path:
    """Fine-tune `base_run` on the dataset in `directory`, and return the directory of the runs."""
    data_overrides = ["dataset=folder", f"dataset.root={directory}", f"out={directory}_runs"]
    subprocess.run(
        [sys.executable, "-m", "bus_seg", "train", f"init={base_run}", *data_overrides, *settings], check=True
    )
    return Path(f"{directory}_runs")


def compute_dice_by_image(run: Path, cohort: Cohort, indices: Sequence[int]) -> dict[int, float]:
    """Return the Dice of each lesion image, with no score threshold."""
    predictor = Predictor.load(run, confidence=0)
    return {
        index: compute_class_dice(
            compute_confusion_matrix(predictor(sample.image()).mask, sample.mask(CLASSES), len(CLASSES))
        )
        for index in indices
        if (sample := cohort.samples[index]).has_lesion
    }


def predict_pseudo_labels(teacher: Predictor, cohort: Cohort, indices: Sequence[int]) -> dict[int, np.ndarray]:
    """Return the teacher's masks for those of `indices` with the lowest uncertainty."""
    predictions = {index: teacher(cohort.samples[index].image()) for index in indices}
    most_certain = sorted(predictions, key=lambda index: predictions[index].doubt)[
        : round(PSEUDO_LABEL_FRACTION * len(predictions))
    ]
    return {index: predictions[index].mask for index in most_certain}


def main(root: Path, base_run: Path, out: Path, test: float, val: float) -> None:
    """Train the folds, the supervised baseline and the students, and print their Dice."""
    cohort = Cohort.from_datasets([load_dataset(root)], Split(val=val, test=test), 0)
    held_out, groups = cohort.get_indices(TEST), cohort.groups.names
    annotated = {index: subset for index, subset in enumerate(cohort.subsets) if subset != TEST}
    first = set(sorted({groups[index] for index in held_out})[::2])
    halves = [[index for index in held_out if (groups[index] in first) == is_first] for is_first in (True, False)]
    subsets = annotated | select_placeholder_test_case(cohort, held_out)

    annotated_directory = write_dataset(out / "annotated", cohort, annotated, {})
    folds = run_fine_tuning(base_run, annotated_directory, "split=kfold", "fold=0,1,2,3,4")
    supervised = run_fine_tuning(
        base_run, write_dataset(out / "supervised", cohort, subsets, {}), f"steps={STUDENT_STEPS}"
    )
    scores = {
        name: compute_dice_by_image(run, cohort, held_out) for name, run in {"base": base_run, "folds": folds}.items()
    }
    scores |= {"supervised": compute_dice_by_image(supervised, cohort, held_out), "student": {}}
    for number, (unlabelled, scored) in enumerate([halves, halves[::-1]]):
        labels = predict_pseudo_labels(Predictor.load(folds), cohort, unlabelled)
        subsets = annotated | dict.fromkeys(labels, TRAIN) | select_placeholder_test_case(cohort, scored)
        directory = write_dataset(out / f"student{number}", cohort, subsets, labels)
        scores["student"] |= compute_dice_by_image(
            run_fine_tuning(base_run, directory, f"steps={STUDENT_STEPS}"), cohort, scored
        )

    for name, by_image in scores.items():
        gains = [value - scores["supervised"][index] for index, value in by_image.items()]
        gain = estimate_mean(gains, [groups[index] for index in by_image], [0] * len(gains))
        interval = f"{gain.mean:.3f} ({gain.low:.3f} to {gain.high:.3f})"
        print(f"{name}: Dice {np.mean(list(by_image.values())):.3f}, over supervised {interval}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("root", "base_run", "out"):
        parser.add_argument(name, type=Path)
    for name in ("test", "val"):
        parser.add_argument(f"--{name}", type=float, required=True, help="its fraction of the dataset")
    main(**vars(parser.parse_args()))
