"""Example cases with the contours of several models. They need the datasets, since a run stores no pixels."""

import logging
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bus_seg.core.ground_truth import IGNORE
from bus_seg.datasets.samples import Sample
from bus_seg.datasets.sources import reload_samples
from bus_seg.io.masks import get_class_colour, read_saved_mask
from bus_seg.io.overlays import GROUND_TRUTH_COLOUR, draw_contours, make_thumbnail, resize_labels_like
from bus_seg.report.image_grid import TILE_SIZE, ImageGrid
from bus_seg.report.labels import DatasetName
from bus_seg.report.plotting import EncodedFigure, encode_figure
from bus_seg.report.study import Block, Entry, Study

MAX_MODELS = 6
SINGLE_CLASS_CASES, MULTI_CLASS_CASES = 3, 10
MAX_TITLE_LENGTH, MAX_ID_LENGTH = 26, 22

log = logging.getLogger(__name__)


def plot_galleries(study: Study, data_dir: Path | None) -> Iterator[EncodedFigure]:
    """Yield a grid of cases for each block whose dataset is found in `data_dir` or at its recorded location."""
    samples: dict[DatasetName, dict[str, Sample]] = {}
    for number, block in enumerate(study.blocks, 1):
        entries = block.ranked_entries[:MAX_MODELS]
        if block.tested_on not in samples:
            dataset = entries[0].datasets[0]
            reloaded = reload_samples(dataset.key, dataset.result.summary, data_dir)
            samples[block.tested_on] = {name: s for s in reloaded for name in (s.case.id, s.case.alias)}
            if not reloaded:
                log.warning("%s: no unchanged copy was found, so no cases are shown. Pass --data-dir.", block.tested_on)
        cases = _select_shared_cases(entries)
        if len(cases) and set(cases["id"]) <= samples[block.tested_on].keys():
            yield _plot_gallery(f"cases_{number}", block, entries, cases, samples[block.tested_on])


def _select_shared_cases(entries: Sequence[Entry]) -> pd.DataFrame:
    """Return the rows of the first seed's cases that every entry scored, with the entry's index."""
    columns = ["seed", "id", "result_index", "dice", "true_lesions", "predicted_pixels"]
    cases = pd.concat([entry.cases[columns].assign(entry_index=index) for index, entry in enumerate(entries)])
    cases = cases.drop_duplicates(["entry_index", "seed", "id"])
    cases = cases[cases.groupby(["seed", "id"])["entry_index"].transform("size") == len(entries)]
    return cases[cases["seed"] == cases["seed"].min()]


def _choose_examples(cases: pd.DataFrame, count: int) -> dict[str, str]:
    """Return captions by id: lesions at evenly spaced ranks of mean Dice, and the most frequent false positive."""
    order = cases.dropna(subset="dice").groupby("id")["dice"].mean().sort_values(ascending=False, kind="stable").index
    ranks = np.linspace(0, len(order) - 1, min(count, len(order))).round().astype(int).tolist()
    captions = {len(order) // 2: "median", (len(order) - 1) // 2: "median", len(order) - 1: "worst", 0: "best"}
    examples = {order[rank]: captions.get(rank, f"rank {rank + 1}") for rank in ranks}
    false_positives = cases[(cases["true_lesions"] == 0) & (cases["predicted_pixels"] > 0)]
    return examples | ({false_positives.groupby("id").size().idxmax(): "normal"} if len(false_positives) else {})


def _plot_gallery(
    name: str, block: Block, entries: Sequence[Entry], cases: pd.DataFrame, samples: Mapping[str, Sample]
) -> EncodedFigure:
    classes = entries[0].results[0].summary["classes"]
    examples = _choose_examples(cases, SINGLE_CLASS_CASES if len(classes) == 1 else MULTI_CLASS_CASES)
    titles = [
        "\n".join(
            line for text in (e.variant.model, e.variant.details) for line in textwrap.wrap(text, MAX_TITLE_LENGTH)
        )
        for e in entries
    ]
    grid = ImageGrid(["Ground truth", *titles], max(len(examples), 1))
    for case_id, caption in examples.items():
        rows = cases[cases["id"] == case_id]
        masks = [_read_mask(entry, index, case_id) for entry, index in zip(entries, rows["result_index"], strict=True)]
        labels = ["", *("" if np.isnan(dice) else f"{dice:.2f}" for dice in rows["dice"])]
        grid.add_row(f"{caption}\n{case_id[-MAX_ID_LENGTH:]}", _draw_tiles(samples[case_id], classes, masks), labels)
    legend = {class_name: get_class_colour(class_id) for class_id, class_name in enumerate(classes, 1)}
    if len(classes) == 1:
        legend = {"ground truth": GROUND_TRUTH_COLOUR, "prediction": get_class_colour(1)}
    note = f"Numbers are Dice. Cases are ranked by their mean over these models in the first seed; {block.protocol}."
    title = f"Cases: {block.trained_on} → {block.tested_on}"
    return encode_figure(name, title, note, grid.to_figure(legend), is_photographic=True)


def _draw_tiles(sample: Sample, classes: Sequence[str], masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """With several classes the colours encode the class, so only the first tile shows the ground truth."""
    image = make_thumbnail(sample.image(), TILE_SIZE - 4)
    labels = resize_labels_like(sample.mask(classes), image)
    labels[labels == IGNORE] = 0
    class_labels, ground_truth = (None, labels) if len(classes) == 1 else (labels, None)
    predictions = (resize_labels_like(mask, image) for mask in masks)
    return [draw_contours(image, mask, ground_truth) for mask in (class_labels, *predictions)]


def _read_mask(entry: Entry, result_index: int, case_id: str) -> np.ndarray:
    dataset = entry.datasets[result_index]
    class_count = len(dataset.result.summary["classes"])
    return read_saved_mask(dataset.result.directory.masks, f"{dataset.key}/{case_id}", class_count)
