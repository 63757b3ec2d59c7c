"""Descriptions of how each result's training data was split. Results with conflicting splits get different ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bus_seg.datasets.subsets import TEST, VAL
from bus_seg.io.tables import read_result_rows
from bus_seg.report.aggregation import group_by
from bus_seg.report.saved_results import SCORE_KIND, SavedResult
from bus_seg.report.variants import compute_recipe_key
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.run_directory import BASE_MODEL_KIND, RunDirectory

OTHER_TOOL = "masks from another tool"
NOT_RECORDED = "split not recorded"


@dataclass(frozen=True)
class SplitRecord:
    """What a result recorded about its split.

    Args:
        draw: The split seed and the fold. With equal data and settings, they determine the split.
        fixed_subsets: Digest of the subsets that the dataset assigns. None before format 3.
        file: The run's split.csv, if the result has one. Files with equal content are represented by one path.
        is_dataset_split: Whether the dataset's own split was used.
    """

    draw: tuple[int, int]
    fixed_subsets: str | None
    file: Path | None
    is_dataset_split: bool


def describe_protocol(result: SavedResult) -> str:
    """Return the split settings of `result` as a phrase, as in "by group 70/15/15"."""
    split = result.settings.get("split")
    if not split:
        return OTHER_TOOL if result.kind == SCORE_KIND else NOT_RECORDED
    val, test = (round(100 * split[subset], 1) for subset in (VAL, TEST))
    unit = "group" if split["grouped"] else "image"
    if split.get("file"):
        phrases = [f"by {split['file']}"]
    elif split.get("official"):
        phrases = [f"by the dataset's {split['folds']} official folds"]
    elif split.get("own"):
        phrases = ["by the dataset's own subsets"]
    elif split.get("folds"):
        phrases = [f"by {unit} {split['folds']}-fold, {val:g}% validation"]
    else:
        phrases = [f"by {unit} {100 - val - test:g}/{val:g}/{test:g}"]
    if split.get("seed") is not None:
        phrases.append(f"split seed {split['seed']}")
    if not split["train_on_normals"] and not split.get("file"):
        phrases.append("no normals in training")
    if len(classes := result.summary.get("classes") or result.settings.get("classes") or ()) > 1:
        phrases.append(" and ".join(classes) if len(classes) == 2 else f"{len(classes)} classes")
    return ", ".join(phrases)


def name_protocols(results: Sequence[SavedResult]) -> dict[SavedResult, str]:
    """Describe the protocols of `results` that share their training data, with a digest where splits conflict."""
    names: dict[SavedResult, str] = {}
    for protocol, members in group_by(results, describe_protocol).items():
        partitions = _SplitPartitioner(members).partition()
        for partition in partitions:
            suffix = f" [split {partition.digest}]" if len(partitions) > 1 else ""
            names |= dict.fromkeys(partition.results, protocol + suffix)
    return names


@dataclass
class _Partition:
    results: list[SavedResult]
    records: set[SplitRecord]
    digest: str


class _SplitPartitioner:
    """Divides results with equal data and split settings, as after files moved from train/ to test/."""

    def __init__(self, results: Sequence[SavedResult]) -> None:
        self.results = results
        self.files_by_digest: dict[str, Path] = {}
        self.digest_subsets = cache(_digest_subsets)

    def partition(self) -> list[_Partition]:
        # Recipes are merged whole, so that the seeds of one are not scattered over the partitions of others.
        recipes = group_by(self.results, compute_recipe_key).values()
        return self._merge(part for recipe in recipes for part in self._merge(map(self._make_singleton, recipe)))

    def _make_singleton(self, result: SavedResult) -> _Partition:
        summary, split = result.summary, result.settings.get("split", {})
        file = _find_split_file(result)
        file_digest = file and compute_file_digest(file)
        record = SplitRecord(
            (result.seed if split.get("seed") is None else split["seed"], result.fold),
            str(summary["fixed_split"]) if "fixed_split" in summary else None,
            self.files_by_digest.setdefault(file_digest, file) if file and file_digest else None,
            bool(split.get("own")),
        )
        return _Partition([result], {record}, compute_digest([record.fixed_subsets, file_digest])[:6])

    def _merge(self, candidates: Iterable[_Partition]) -> list[_Partition]:
        merged: list[_Partition] = []
        for candidate in candidates:
            for partition in merged:
                new_records = candidate.records - partition.records
                if all(self._is_compatible(new, record) for new in new_records for record in partition.records):
                    partition.results += candidate.results
                    partition.records |= new_records
                    break
            else:
                merged.append(candidate)
        return merged

    def _is_compatible(self, first: SplitRecord, second: SplitRecord) -> bool:
        is_recorded = None not in (first.fixed_subsets, second.fixed_subsets)
        if is_recorded and first.fixed_subsets != second.fixed_subsets:
            return False
        is_same_draw = first.draw == second.draw
        if not first.file or not second.file or first.file == second.file:
            return True
        if not is_same_draw and (is_recorded or not first.is_dataset_split):
            return True
        first_digests, second_digests = self.digest_subsets(first.file), self.digest_subsets(second.file)
        if is_same_draw:
            return first_digests == second_digests
        # A dataset's own split fixes at least one held-out subset for every seed.
        return any(first_digests.get(subset) == second_digests.get(subset) for subset in (VAL, TEST))


def _find_split_file(result: SavedResult) -> Path | None:
    """Base model scores and default evaluation outputs are inside the directory of their run."""
    path = result.directory.path
    if result.kind == BASE_MODEL_KIND:
        path = path.parent
    elif path.parent.name == "evaluations":
        path = path.parent.parent
    file = RunDirectory(path).split
    return file if file.is_file() else None


def _digest_subsets(file: Path) -> dict[str, str]:
    subsets = group_by(read_result_rows(file), lambda row: row["split"])
    subsets.pop("unused", None)  # includes unannotated images, which may be added without changing any result
    return {subset: compute_digest(sorted(row["id"] for row in rows)) for subset, rows in subsets.items()}
