"""Assigns cases to the training, validation and test subsets."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import sub
from pathlib import Path

import numpy as np

from bus_seg.core.case import LESION, NORMAL, Case, CheckedCase
from bus_seg.core.errors import InputError, raise_first
from bus_seg.datasets.subsets import EXTERNAL, SPLIT_COLUMNS, SUBSETS, TEST, TRAIN, UNUSED, VAL, parse_subset_column
from bus_seg.io.files import get_stem
from bus_seg.io.tables import read_table, write_table
from bus_seg.storage.names import normalize_name
from bus_seg.utils.progress import warn_once


@dataclass(frozen=True)
class Split:
    """A stratified split that depends only on the seed and the data.

    Args:
        grouped: Keep each group in one subset. Otherwise images are drawn individually, which leaks.
        val: Fraction of the cases for validation.
        test: Fraction of the cases for testing.
        train_on_normals: If False, normal images are only tested, unless their group trains or validates.
        folds: Number of cross-validation folds, one of which is the test subset.
        file: A table that gives the subset of each case.
        allow_leaks: Accept the subsets of a file or a dataset even where a group spans several.
        own: Keep the dataset's predefined subsets, and draw only those that it lacks.
        seed: Seed of the split. None uses the seed of the run.
        official: Test on the publisher's folds, of which BUS-BRA has 5 or 10. Validation is drawn from the rest.
    """

    grouped: bool = True
    val: float = 0.15
    test: float = 0.15
    train_on_normals: bool = True
    folds: int | None = None
    file: str | Path | None = None
    allow_leaks: bool = False
    own: bool = True
    seed: int | None = None
    official: bool | None = None

    def __post_init__(self) -> None:
        if self.folds is not None and (type(self.folds) is not int or self.folds < 2):
            raise InputError(f"split.folds must be an integer of at least 2, or null, got {self.folds!r}.")
        if self.seed is not None and (type(self.seed) is not int or self.seed < 0):
            raise InputError(f"split.seed must be a non-negative integer or null, got {self.seed!r}.")
        if self.official and not self.folds:
            raise InputError("split.official=true needs split.folds, got null. Use split=official.")
        test = 1 / self.folds if self.folds else self.test
        if not (self.val > 0 and self.test > 0 and self.val + test < 1):
            raise InputError(
                f"split.val and split.test must be positive and sum to less than 1, got {self.val:g} and {test:g}."
            )

    def uses_predefined_split(self, cases: Iterable[Case]) -> bool:
        """Return whether the subsets that the dataset assigns to `cases` are kept."""
        return self.own and not self.folds and not self.file and any(case.subset in (VAL, TEST) for case in cases)

    def assign_subsets(
        self,
        samples: Sequence[CheckedCase],
        groups: Sequence[str],
        seed: int = 0,
        fold: int = 0,
        base_groups: Collection[str] = (),
    ) -> list[str]:
        """Return the subset of each sample.

        Args:
            samples: The cases of all training datasets.
            groups: The group name of each sample.
            seed: Seed of the run. `self.seed` takes precedence.
            fold: Zero-based index of the test fold.
            base_groups: Groups that a base model was trained on, which are never held out.
        """
        if not 0 <= fold < (self.folds or 1):
            raise InputError(
                f"fold={fold} needs split=kfold and must be less than split.folds, got split.folds={self.folds}."
            )
        cases = [sample.case for sample in samples]
        if self.file:
            subsets = read_subsets(Path(self.file).expanduser(), cases)
            self._check_leaks(subsets, cases, groups)
        else:
            subsets = self._fill_subsets(samples, groups, seed if self.seed is None else self.seed, fold, base_groups)
        subsets = [
            UNUSED if subset in (VAL, TEST, EXTERNAL) and group in base_groups else subset
            for subset, group in zip(subsets, groups, strict=True)
        ]
        lesion_indices = [index for index, sample in enumerate(samples) if sample.has_lesion]
        if empty := [subset for subset in SUBSETS if all(subsets[index] != subset for index in lesion_indices)]:
            group_count = len({groups[index] for index in lesion_indices} - set(base_groups))
            raise InputError(
                f"{self.file or cases[0].dataset}: is too small to split: {group_count} groups (patients and their "
                f"duplicates){' that are new to the base model' if base_groups else ''} have lesions, and the "
                f"{empty[0]} subset gets none. Add cases. If different patients were joined, add a `patient` column."
            )
        return subsets

    def _fill_subsets(
        self, samples: Sequence[CheckedCase], groups: Sequence[str], seed: int, fold: int, base_groups: Collection[str]
    ) -> list[str]:
        cases = [sample.case for sample in samples]
        subsets = [
            subset or (TRAIN if group in base_groups else None)
            for subset, group in zip(self._get_fixed_subsets(cases, fold), groups, strict=True)
        ]
        for missing, pool in _find_unassigned_pools(cases, groups, subsets).items():
            drawn = self._draw_subsets([samples[i] for i in pool], [groups[i] for i in pool], missing, seed, fold)
            for index, subset in zip(pool, drawn, strict=True):
                subsets[index] = subset
        filled = [subset or TRAIN for subset in subsets]
        return filled if self.allow_leaks or not self.grouped else _exclude_leaking_cases(filled, cases, groups)

    def _get_fixed_subsets(self, cases: Sequence[Case], fold: int) -> list[str | None]:
        """Return the subset of each case that is not drawn, and None for the others."""
        kept = [UNUSED, EXTERNAL]
        if self.uses_predefined_split(cases):
            kept += [VAL, TEST]
            warn_once(f"{cases[0].dataset}: its own split is kept. Add split=grouped to draw a new one.")
        subsets = [UNUSED if not case.is_annotated else case.subset if case.subset in kept else None for case in cases]
        if not self.official or not self.folds:
            return subsets
        if missing := [case for case in cases if case.is_annotated and self.folds not in case.folds]:
            raise InputError(
                f"{missing[0].dataset}: has no official fold for {missing[0].id!r} with split.folds={self.folds}. "
                "split=official needs BUS-BRA alone, with its 5-fold-cv.csv or 10-fold-cv.csv. Use split=kfold."
            )
        return [
            subset or (TEST if case.folds[self.folds] == fold else None)
            for subset, case in zip(subsets, cases, strict=True)
        ]

    def _draw_subsets(
        self, samples: Sequence[CheckedCase], groups: Sequence[str], missing: Collection[str], seed: int, fold: int
    ) -> list[str]:
        """Distribute `samples` over training and the held-out subsets that are `missing`."""
        units = np.array(groups if self.grouped else [sample.case.key for sample in samples])
        strata = np.array([_get_stratum(sample) for sample in samples])
        has_lesion = np.array([sample.has_lesion for sample in samples])
        is_drawn = has_lesion | self.train_on_normals
        generator = np.random.default_rng(seed)
        subsets = np.full(len(samples), TEST if TEST in missing else UNUSED, object)

        def draw_indices(fractions: Sequence[float]) -> np.ndarray:
            return assign_stratified_groups(
                units[is_drawn], strata[is_drawn], has_lesion[is_drawn], np.array(fractions), generator
            )

        if self.folds:
            if not self.official:
                is_drawn[is_drawn] = draw_indices([1 / self.folds] * self.folds) != fold
            subsets[is_drawn] = np.array(SUBSETS)[draw_indices([1 - 1 / self.folds - self.val, self.val])]
        else:
            fractions = {name: value for name, value in ((VAL, self.val), (TEST, self.test)) if name in missing}
            train_fraction = reduce(sub, fractions.values(), 1.0)
            subsets[is_drawn] = np.array([TRAIN, *fractions])[draw_indices([train_fraction, *fractions.values()])]
        subsets[(subsets == TEST) & np.isin(units, units[subsets != TEST])] = UNUSED
        return [str(subset) for subset in subsets]

    def _check_leaks(self, subsets: list[str], cases: Sequence[Case], groups: Sequence[str]) -> None:
        is_leaked = find_leaked_cases(groups, subsets)
        if any(is_leaked) and not self.allow_leaks:
            raise InputError(
                f"{self.file}: leaks. {sum(is_leaked)} held-out images, such as {cases[is_leaked.index(True)].id!r}, "
                "share a patient or a near-duplicate with an earlier subset. Move them, or set split.allow_leaks=true."
            )


def find_leaked_cases(groups: Sequence[str], subsets: Sequence[str]) -> list[bool]:
    """Return whether each case is held out although its group trains or, for a test case, validates."""
    group_subsets = defaultdict(set)
    for group, subset in zip(groups, subsets, strict=True):
        group_subsets[group].add(subset)
    earlier = {VAL: {TRAIN}, TEST: {TRAIN, VAL}, EXTERNAL: {TRAIN, VAL}}
    return [
        bool(group_subsets[group] & earlier.get(subset, set())) for group, subset in zip(groups, subsets, strict=True)
    ]


def assign_stratified_groups(
    units: np.ndarray, strata: np.ndarray, has_lesion: np.ndarray, fractions: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return a subset index for each of N cases, such that each subset gets its fraction of each stratum.

    Args:
        units: N names. Cases with one name get one subset.
        strata: N stratum names.
        has_lesion: N booleans.
        fractions: Target fraction of each subset.
        generator: Source of randomness.
    """
    if not len(units):
        return np.zeros(0, int)
    unit_indices, stratum_indices = (np.unique(names, return_inverse=True)[1] for names in (units, strata))
    counts = np.zeros((unit_indices.max() + 1, stratum_indices.max() + 1))
    np.add.at(counts, (unit_indices, stratum_indices), 1)
    unit_has_lesion = np.bincount(unit_indices, has_lesion) > 0
    targets = fractions[:, None] * counts.sum(axis=0)

    def draw_assignment() -> tuple[float, np.ndarray]:
        totals, assignment = np.zeros_like(targets), np.zeros(len(counts), int)
        order = generator.permutation(len(counts))
        # Each subset first gets one unit with a lesion, however few there are.
        reserved = dict(zip(order[unit_has_lesion[order]], range(len(fractions)), strict=False))
        for unit in [*reserved, *(unit for unit in order if unit not in reserved)]:
            load = ((totals + counts[unit] / 2) / targets) @ counts[unit]
            assignment[unit] = reserved.get(unit, load.argmin())
            totals[assignment[unit]] += counts[unit]
        return float(((totals - targets) ** 2 / targets).sum()), assignment

    # A few large groups can miss the fractions widely, so the best of several draws is used.
    attempts = [draw_assignment() for _ in range(5 if len(counts) < 1000 else 1)]
    return min(attempts, key=lambda attempt: attempt[0])[1][unit_indices]


def write_split(path: Path, samples: Sequence[CheckedCase], groups: Sequence[str], subsets: Sequence[str]) -> None:
    """Write a table with the id, group, subset and dataset of each sample."""
    rows = [
        {"id": sample.case.id, "group": group, "split": subset, "dataset": sample.case.dataset}
        for sample, group, subset in zip(samples, groups, subsets, strict=True)
    ]
    write_table(path, rows)


def read_subsets(path: Path, cases: Sequence[Case]) -> list[str]:
    """Return the subset of each case from a table with the columns `id`, `split` and, if ids repeat, `dataset`."""
    listed, subsets = _read_listed_subsets(path, {case.dataset for case in cases}), []
    for case in cases:
        names = (case.key, case.id, f"{case.dataset}/{case.alias}", case.alias, case.image.name, get_stem(case.image))
        subset = next((listed[name] for name in map(normalize_name, names) if name in listed), "")
        subsets.append(subset if case.is_annotated else UNUSED)
    missing = [case.id for case, subset in zip(cases, subsets, strict=True) if not subset]
    raise_first([f"{path}: has no row for {name!r}. Add one, with split `{UNUSED}` to skip it." for name in missing])
    return subsets


def _read_listed_subsets(path: Path, datasets: set[str]) -> dict[str, str]:
    listed: dict[str, str] = {}
    for row in read_table(path, ["id", "split"], {"id": ("image", "filename", "case"), "split": SPLIT_COLUMNS}):
        subset = parse_subset_column(row) or row.get_required("split")
        name = normalize_name((f"{row['dataset']}/" if row["dataset"] in datasets else "") + row.get_required("id"))
        if listed.setdefault(name, subset) != subset:
            raise InputError(f"{row.location}: assigns {row['id']!r} to {subset}, after {listed[name]}. Keep one row.")
    return listed


def _find_unassigned_pools(
    cases: Sequence[Case], groups: Sequence[str], subsets: Sequence[str | None]
) -> dict[frozenset[str], list[int]]:
    """Return the indices of the cases to draw, by the held-out subsets that their dataset lacks."""
    held_out = {group for group, subset in zip(groups, subsets, strict=True) if subset in (VAL, TEST)}
    missing = {case.dataset: {VAL, TEST} for case in cases}
    for case, subset in zip(cases, subsets, strict=True):
        missing[case.dataset].discard(subset or "")
    pools = defaultdict(list)
    for index, (case, group, subset) in enumerate(zip(cases, groups, subsets, strict=True)):
        if not subset and group not in held_out:
            pools[frozenset(missing[case.dataset])].append(index)
    return pools


def _exclude_leaking_cases(subsets: Sequence[str], cases: Sequence[Case], groups: Sequence[str]) -> list[str]:
    """Keep each group's cases in its latest subset, and mark its cases in earlier subsets as unused."""
    ranks, group_ranks = {TRAIN: 0, VAL: 1, TEST: 2, EXTERNAL: 2}, defaultdict[str, int](int)
    for group, subset in zip(groups, subsets, strict=True):
        group_ranks[group] = max(group_ranks[group], ranks.get(subset, 0))
    leaks = [
        subset in ranks and ranks[subset] < group_ranks[group] for group, subset in zip(groups, subsets, strict=True)
    ]
    if any(leaks):
        example = cases[leaks.index(True)]
        warn_once(
            f"{example.dataset}: its own split leaks. {sum(leaks)} cases, such as {example.id!r}, share a patient "
            "or a near-duplicate with held-out ones, and are not used."
        )
    return [UNUSED if leak else subset for subset, leak in zip(subsets, leaks, strict=True)]


def _get_stratum(sample: CheckedCase) -> str:
    return f"{sample.case.dataset}/{(sample.case.label or LESION) if sample.has_lesion else NORMAL}"
