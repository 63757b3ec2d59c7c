from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from bus_seg import InputError, load_dataset
from bus_seg.core.case import Case
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.splits import Split, find_leaked_cases
from tests.support import make_box_mask, make_speckle, save_image


def make_cohort(seed, group_count=120):
    generator = np.random.default_rng(seed)
    groups = [f"g{g}" for g in range(group_count) for _ in range(generator.integers(1, 6))]
    names = generator.choice(["benign", "malignant", "normal"], len(groups), p=[0.5, 0.3, 0.2]).tolist()
    cases = [Case(f"c{i}", Path(f"c{i}.png"), label=name, dataset="d") for i, name in enumerate(names)]
    return [SimpleNamespace(case=case, has_lesion=case.label != "normal") for case in cases], groups


@pytest.mark.parametrize("seed", range(8))
def test_the_default_split_is_grouped_stratified_and_seeded(seed):
    samples, groups = make_cohort(seed)
    subsets = Split().assign_subsets(samples, groups, seed)
    assert len(set(zip(groups, subsets, strict=True))) == len(set(groups))
    for label in ("benign", "malignant", "normal"):
        counts = Counter(subset for subset, sample in zip(subsets, samples, strict=True) if sample.case.label == label)
        fractions = [counts[subset] / counts.total() for subset in ("train", "val", "test")]
        assert fractions == pytest.approx([0.7, 0.15, 0.15], abs=0.04)
    assert subsets == Split().assign_subsets(samples, groups, seed) != Split().assign_subsets(samples, groups, seed + 1)


def test_folds_test_each_case_once():
    samples, groups = make_cohort(0)
    folds = [Split(folds=5).assign_subsets(samples, groups, 3, fold) for fold in range(5)]
    assert ((np.array(folds) == "test").sum(axis=0) == 1).all()
    assert not any(any(find_leaked_cases(groups, subsets)) for subsets in folds)


@pytest.mark.parametrize("grouped", [True, False])
def test_untrained_normals_are_tested_unless_they_leak(grouped):
    samples, groups = make_cohort(1)
    subsets = Split(grouped, 0.1, 0.1, train_on_normals=False).assign_subsets(samples, groups)
    normals = {subset for subset, sample in zip(subsets, samples, strict=True) if not sample.has_lesion}
    assert normals == ({"test", "unused"} if grouped else {"test"})
    assert any(find_leaked_cases(groups, subsets)) != grouped


def test_three_groups_with_lesions_are_enough_and_two_are_not():
    samples = [sample for sample in make_cohort(0)[0] if sample.has_lesion][:30]
    assert set(Split().assign_subsets(samples, ["a"] * 28 + ["b", "c"])) == {"train", "val", "test"}
    with pytest.raises(InputError, match="too small to split: 2 groups"):
        Split().assign_subsets(samples, ["a"] * 28 + ["b"] * 2)


def test_leaking_split_file_needs_allow_leaks(tmp_path):
    samples, path = [sample for sample in make_cohort(0)[0] if sample.has_lesion][:4], tmp_path / "split.csv"
    subsets = ["Train", "validation", "test", "test"]
    path.write_text("Image;Split\n" + "\n".join(f"{r.case.image};{p}" for r, p in zip(samples, subsets, strict=True)))
    assert Split(file=path).assign_subsets(samples, "abcd") == ["train", "val", "test", "test"]
    with pytest.raises(InputError, match=r"leaks\. 1 held-out"):
        Split(file=path).assign_subsets(samples, "abca")
    assert Split(file=path, allow_leaks=True).assign_subsets(samples, "abca")[3] == "test"


def test_a_recropped_copy_in_another_dataset_stays_with_its_original(tmp_path):
    for name, first in (("one", 0), ("two", 10)):
        for n in range(4):
            save_image(tmp_path / name / f"{n}.png", make_speckle(first + n, (160, 200)))
            save_image(tmp_path / name / f"{n}_mask.png", make_box_mask(shape=(160, 200)))
    save_image(tmp_path / "two/3.png", cv2.resize(make_speckle(1, (160, 200))[10:150, 15:190], (200, 160)))
    groups = Cohort.from_datasets([load_dataset(tmp_path / "one"), load_dataset(tmp_path / "two")], Split()).groups
    assert groups.names == ["one/0", "one/1", "one/2", "one/3", "two/0", "two/1", "two/2", "one/1"]


def test_split_seed_replaces_the_seed_of_the_run():
    samples, groups = make_cohort(0)
    expected = Split().assign_subsets(samples, groups, 0)
    assert [Split(seed=0).assign_subsets(samples, groups, seed) for seed in (1, 2)] == [expected] * 2
    with pytest.raises(InputError, match=r"split\.seed must be a non-negative integer or null, got -1"):
        Split(seed=-1)
