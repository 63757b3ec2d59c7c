"""Loading of the datasets that a job's settings name."""

from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

from bus_seg.core.case import Dataset
from bus_seg.core.errors import InputError
from bus_seg.datasets.layouts import load_dataset
from bus_seg.datasets.sources import load_named_dataset
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.training.settings import DataSettings
from bus_seg.utils.specs import instantiate_spec


class JobDatasets(NamedTuple):
    """The datasets of a job, with distinct names. A training dataset is never also external."""

    training: list[Dataset]
    external: list[Dataset]


def load_job_datasets(settings: DataSettings, sweep_id: str | None = None) -> JobDatasets:
    """Load the datasets of the settings `dataset`, `combine` and `external`.

    Args:
        settings: The settings that name the datasets.
        sweep_id: Jobs with the same id and the same `settings` share one scan of the files. A later sweep scans again.
    """
    cache, key = _get_sweep_cache(sweep_id) if sweep_id else {}, repr(settings)
    if key not in cache:
        cache[key] = _load_datasets(settings)
    return cache[key]


@lru_cache(maxsize=1)
def _get_sweep_cache(sweep_id: str) -> dict[str, JobDatasets]:
    return {}


def _load_datasets(settings: DataSettings) -> JobDatasets:
    arguments = dict(settings.dataset)
    main = instantiate_spec({"_target_": arguments.pop("_target_")}, **arguments)
    if not isinstance(main, Dataset):
        raise InputError("`dataset` holds no 2D images. Train on volumes with experiment=abus.")
    loaded = [main]

    def load_distinct(names: list[str]) -> list[Dataset]:
        """Load each of `names` that is not among the datasets loaded so far."""
        start = len(loaded)
        for name in names:
            if name != main.name and (dataset := _load_if_new(name, settings, loaded)):
                loaded.append(dataset)
        return loaded[start:]

    combined, external = load_distinct(settings.combine), load_distinct(settings.external)
    if not settings.leave_one_out:
        return JobDatasets([main, *combined], external)
    if not combined:
        raise InputError(
            f"split=leave_one_out needs a dataset other than {main.name!r} in `combine`, got {settings.combine}."
        )
    return JobDatasets(combined, [main, *external])


def get_annotation_options(settings: DataSettings) -> dict[str, Any]:
    """Return the keys of `dataset` that say how annotations are read, which apply to all of a job's datasets."""
    keys = (field.name for field in fields(AnnotationOptions))
    return {key: settings.dataset[key] for key in keys if settings.dataset.get(key) is not None}


def _load_if_new(name: str, settings: DataSettings, loaded: list[Dataset]) -> Dataset | None:
    """Load a dataset under a name that none of `loaded` has, or return None if it is one of them."""
    options = get_annotation_options(settings)
    dataset = load_named_dataset(name, settings.data_dir, **options)
    if any((other.name, other.root) == (dataset.name, dataset.root) for other in loaded):
        return None
    names, unique_name = {other.name for other in loaded}, dataset.name
    parents = reversed(dataset.root.absolute().parent.parts[1:])
    while unique_name in names:  # as for siteA/test and siteB/test
        unique_name = f"{next(parents, 'other')}_{unique_name}"
    if unique_name == dataset.name:
        return dataset
    return load_dataset(dataset.root, name=unique_name, **options)
