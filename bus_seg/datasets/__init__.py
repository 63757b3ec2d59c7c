"""Loads, checks, groups and splits datasets, without importing torch."""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.datasets.layouts import load_dataset as load_dataset
    from bus_seg.datasets.samples import Sample as Sample
    from bus_seg.datasets.samples import read_samples as read_samples
    from bus_seg.datasets.splits import Split as Split

__getattr__ = make_lazy_getattr(
    __name__, load_dataset="layouts", Sample="samples", read_samples="samples", Split="splits"
)
