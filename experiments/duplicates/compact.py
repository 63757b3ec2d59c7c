"""Measure the compact training data index on the four public datasets."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from measure import EDITS, compress_jpeg, compute_signatures

from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.layouts import PUBLISHED, load_dataset
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.duplicates.search import find_pairs

EDITED_IMAGE_COUNT = 100
ALL_EDITS = {
    "JPEG quality 75": lambda image: compress_jpeg(image, 75),
    "squeezed to 224 x 224, JPEG quality 75": lambda image: compress_jpeg(cv2.resize(image, (224, 224)), 75),
    **EDITS,
}


def main() -> None:
    """Print the size of the index, its false matches, and its recall for each edit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="directory that holds the four unpacked datasets")
    data_dir = parser.parse_args().data_dir
    samples = [sample for name in PUBLISHED for sample in read_samples(load_dataset(data_dir, name))]
    groups = np.array(find_groups(samples).names)
    index = TrainingIndex.from_samples(samples).to_compact()
    print(f"{len(samples)} images: {len(index.to_bytes()):,} bytes")

    generator, features = np.random.default_rng(0), index.signatures.features
    is_query = np.isin(groups, generator.permutation(np.unique(groups))[::3])
    queries = np.stack([samples[row].signature for row in np.flatnonzero(is_query)])
    print(f"{len(queries)} images of other groups: {len(find_pairs(features[~is_query], queries))} false pairs")

    rows = generator.choice(len(samples), EDITED_IMAGE_COUNT, replace=False)
    images = [samples[row].image() for row in rows]
    copies = np.concatenate([compute_signatures(images, edit) for edit in ALL_EDITS.values()])
    originals, matched = find_pairs(features, copies).T
    is_correct = groups[originals] == groups[rows[matched % len(rows)]]
    for edit_index, name in enumerate(ALL_EDITS):
        is_edit = matched // len(rows) == edit_index
        found_count, false_count = len(set(matched[is_edit & is_correct])), (is_edit & ~is_correct).sum()
        print(f"{name}: {found_count}/{len(rows)} found, {false_count} false pairs")


if __name__ == "__main__":
    main()
