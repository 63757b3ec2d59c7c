"""Writes small datasets with known patients, and reads their groups back."""

from collections import defaultdict

from bus_seg import load_dataset
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.samples import read_samples
from bus_seg.io.tables import write_table
from tests.support import make_box_mask, make_speckle, save_dicom, save_image


def write_case(stem, seed, **tags):
    """Write `stem` with its mask, as a DICOM file if it has `tags`."""
    if tags:
        save_dicom(stem.with_name(f"{stem.name}.dcm"), make_speckle(seed), **tags)
    else:
        save_image(stem.with_name(f"{stem.name}.png"), make_speckle(seed))
    save_image(stem.with_name(f"{stem.name}_mask.png"), make_box_mask())


def write_site(root, first_seed, patients, **columns):
    """Write an image for each entry of `patients`, and a manifest. A column is a constant or a list."""
    rows = []
    for index, patient in enumerate(patients):
        save_image(root / f"images/s{index}.png", make_speckle(first_seed + index))
        save_image(root / f"masks/s{index}.png", make_box_mask())
        cells = {name: value if isinstance(value, str) else value[index] for name, value in columns.items()}
        rows.append({"image": f"s{index}.png", "patient": patient, **cells})
    write_table(root / "manifest.csv", rows)
    return root


def partition(items, keys):
    """Return the sorted lists of `items` that share a key."""
    members = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        members[key].append(item)
    return sorted(map(sorted, members.values()))


def load_groups(root, **options):
    samples = read_samples(load_dataset(root, **options))
    return partition([sample.case.id for sample in samples], find_groups(samples).names)
