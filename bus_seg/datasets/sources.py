"""Loads datasets by name: simulated ones, public ones in `data_dir`, and directories."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from bus_seg.core.case import Dataset
from bus_seg.core.errors import InputError
from bus_seg.datasets.layouts import PUBLISHED, load_dataset
from bus_seg.datasets.samples import Sample, compute_fingerprint, read_samples
from bus_seg.simulate.phantom import write_lexicon, write_phantoms
from bus_seg.storage.cache import get_cache_directory

SCANNERS = {"phantom": "a", "phantom_b": "b"}
SIMULATED = (*SCANNERS, "lexicon")


def simulated(name: str = "phantom", cases: int = 240, seed: int = 0) -> Dataset:
    """Return a simulated dataset, which is written to the cache on first use.

    Args:
        name: `phantom`, its second scanner `phantom_b`, or `lexicon`.
        cases: Number of images.
        seed: Seed of the simulation.
    """
    root = get_cache_directory("simulated") / f"{name}-{cases}-{seed}-{version('bus-seg')}"
    with FileLock(f"{root}.lock"):
        if not (root / "manifest.csv").is_file():
            if name == "lexicon":
                write_lexicon(root, cases, seed)
            else:
                write_phantoms(root, cases, seed, SCANNERS[name])
    return load_dataset(root, "folder", name)


def load_named_dataset(name: str, data_dir: str | Path, **options: Any) -> Dataset:
    """Return the dataset that an entry of `combine` or `external` names.

    Args:
        name: A simulated or public dataset, or a directory, either inside `data_dir` or as a path.
        data_dir: The directory that holds the downloads.
        options: Arguments of `load_dataset`, which apply only to a directory.
    """
    if name in SIMULATED:
        return simulated(name)
    if name in PUBLISHED:
        return load_dataset(data_dir, name)
    for directory in (Path(data_dir).expanduser() / name, Path(name).expanduser()):
        if directory.is_dir():
            return load_dataset(directory, **options)
    raise InputError(
        f"There is no dataset or directory {name!r}. Give a directory or one of {[*PUBLISHED, *SIMULATED]}."
    )


def reload_samples(name: str, summary: Mapping[str, Any], data_dir: Path | None) -> list[Sample]:
    """Return the samples of a result's dataset from a copy with the same fingerprint, or an empty list.

    Args:
        name: The dataset's key in `summary["datasets"]`.
        summary: The content of a summary.json.
        data_dir: A directory to search before the recorded one.
    """
    record = summary["datasets"][name]
    root, layout = Path(record["root"]), name if name in PUBLISHED else None
    options = {key: summary.get(key) for key in ("values", "accept_predictions")} | summary.get(
        "annotation_options", {}
    )
    for directory in ([data_dir / root.name, data_dir] if data_dir else []) + [root]:
        try:
            if name in SIMULATED and not directory.exists():
                dataset = simulated(name)
            else:
                dataset = load_dataset(directory, layout, name, strict=False, **options)
        except InputError:
            continue
        samples = read_samples(dataset, strict=False)
        # Format 1 read fewer patients and labels, which are part of the fingerprint.
        matches_format_1 = "grouped_by" not in record and len(samples) == record["n_images"] and directory == root
        if compute_fingerprint(samples) == record["fingerprint"] or matches_format_1:
            return samples
    return []
