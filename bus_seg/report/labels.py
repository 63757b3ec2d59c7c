"""The dataset, protocol and variant names of a set of results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from bus_seg.report.aggregation import group_by
from bus_seg.report.protocols import name_protocols
from bus_seg.report.saved_results import UNKNOWN_DATASET, DatasetResult, SavedResult
from bus_seg.report.variants import NamedVariant, name_variants


@dataclass(frozen=True, order=True)
class DatasetName:
    """A `name` that no other data in the report has, and whether the data `is_simulated`."""

    name: str
    is_simulated: bool = False

    def __str__(self) -> str:
        return f"{self.name} (simulated)" if self.is_simulated else self.name


class Labels:
    """Names for everything that tables group `results` by. Data is identified by its fingerprint, never by a name."""

    def __init__(self, results: Sequence[SavedResult]) -> None:
        self._datasets = _name_datasets(results)
        self.protocols: dict[SavedResult, str] = {}
        for members in group_by(results, self.get_training_dataset).values():
            self.protocols |= name_protocols(members)
        self.variants: dict[SavedResult, NamedVariant] = {}
        for members in group_by(results, self._get_variant_scope).values():
            self.variants |= name_variants(members)

    def get_training_dataset(self, result: SavedResult) -> DatasetName:
        """Return the name of the data that trained the model of `result`."""
        fallback = DatasetName(result.summary.get("trained_on", UNKNOWN_DATASET))
        return self._datasets.get(result.summary.get("fingerprint"), fallback)

    def get_test_dataset(self, dataset: DatasetResult) -> DatasetName:
        """Return the name of the data that `dataset` was scored on."""
        return self._datasets[dataset.facts["fingerprint"]]

    def _get_variant_scope(self, result: SavedResult) -> tuple[object, ...]:
        """Tuning trials are named apart from tested runs, whose names they would lengthen."""
        return result.summary["model"], self.get_training_dataset(result), self.protocols[result], result.is_tested


def _name_datasets(results: Sequence[SavedResult]) -> dict[str | None, DatasetName]:
    """A dataset keeps the name that it had in training, or else its first one."""
    names: dict[str, str] = {}
    roots: dict[str, PurePath] = {}
    simulated = set()
    for summary in (result.summary for result in results if "trained_on" in result.summary):
        if fingerprint := summary.get("fingerprint"):
            names.setdefault(fingerprint, summary["trained_on"])
    for dataset in (dataset for result in results for dataset in result.datasets):
        fingerprint = dataset.facts["fingerprint"]
        names.setdefault(fingerprint, dataset.key)
        roots.setdefault(fingerprint, PurePath(dataset.facts["root"]))
        if dataset.facts["simulated"]:
            simulated |= {fingerprint, dataset.result.summary.get("fingerprint") if dataset.is_test_subset else None}
    unique_names: dict[str, str] = {}
    for name, fingerprints in group_by(names, names.__getitem__).items():
        candidates = _qualify_name(name, fingerprints, [roots.get(fingerprint) for fingerprint in fingerprints])
        unique_names |= dict(zip(fingerprints, candidates, strict=True))
    for name, fingerprints in group_by(unique_names, unique_names.__getitem__).items():
        if len(fingerprints) > 1:  # a qualified name may equal the name of other data
            unique_names |= {fingerprint: f"{name} [{fingerprint[:6]}]" for fingerprint in fingerprints}
    return {fingerprint: DatasetName(name, fingerprint in simulated) for fingerprint, name in unique_names.items()}


def _qualify_name(name: str, fingerprints: Sequence[str], roots: Sequence[PurePath | None]) -> list[str]:
    """Distinguish directories that are all called `name` by their parents, as in siteA/test and siteB/test."""
    paths = [root for root in roots if root and root.name == name]
    if len(paths) == len(fingerprints) > 1:
        for depth in (2, 3):
            candidates = ["/".join(path.parts[-depth:]) for path in paths]
            if len(set(candidates)) == len(paths):
                return candidates
    return [name] * len(fingerprints)
