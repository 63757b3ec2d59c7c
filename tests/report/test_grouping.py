"""Which results are averaged, which are kept apart, and what they are called."""

import shutil

import pytest

from bus_seg import load_results
from bus_seg.report.coverage import build_repeat_table
from bus_seg.report.load import load_study
from bus_seg.report.methods import build_methods_text
from bus_seg.report.scores import build_leaderboard
from bus_seg.simulate.phantom import write_phantoms
from tests.report.support import copy_run, get_split_settings, remove_summary_fields
from tests.support import TINY, read_csv, read_summary, run_cli, write_pairs


def count_seeds(root):
    """Return the number of seeds of each entry that was tested on its own data, by block."""
    blocks = [block for block in load_study([root]).blocks if not block.is_external]
    return [{entry.name: len(entry.folds_by_seed) for entry in block.entries} for block in blocks]


def move_case(directory, source, target):
    split = read_csv(directory / "split.csv")
    split.loc[split.index[split["split"] == source][0], "split"] = target
    split.to_csv(directory / "split.csv", index=False)


def test_different_settings_data_or_protocols_are_never_averaged(run, tmp_path):
    copy_run(run, tmp_path / "base")
    copy_run(run, tmp_path / "size", seed=1, settings={"image_size": 99})
    copy_run(run, tmp_path / "data", seed=2, fingerprint="0123456789abcdef")
    copy_run(run, tmp_path / "split", seed=3, settings=get_split_settings(run, grouped=False))
    copy_run(run, tmp_path / "held", seed=4, settings=get_split_settings(run, seed=0))
    rows = build_leaderboard(load_study([tmp_path])).rows
    assert [row["Seeds"] for row in rows] == [1] * 10
    assert {"unet (image_size=99)", "unet (image_size=32)"} <= {row["Model"] for row in rows}


def test_variants_of_separate_commands_are_named_by_the_typed_differences(run, tmp_path):
    overrides = read_summary(run)["overrides"]
    copy_run(run, tmp_path / "default")
    copy_run(run, tmp_path / "typed", overrides=overrides | {"loss": "hybrid"}, settings={"loss": {"iou": 1.0}})
    # Typing a default value changes neither the recipe nor its name.
    copy_run(run, tmp_path / "redundant", seed=1, overrides=overrides | {"clean": "false"})
    assert count_seeds(tmp_path) == [{"unet": 2, "unet (loss=hybrid)": 1}]


def test_seeds_share_a_name_even_if_only_one_was_in_the_sweep(run, tmp_path):
    copy_run(run, tmp_path / "swept", typed={"optimizer.lr": "1e-2"})
    copy_run(run, tmp_path / "later", seed=1)
    assert count_seeds(tmp_path) == [{"unet (optimizer.lr=1e-2)": 2}]


def test_files_moved_from_train_to_test_give_two_blocks(tmp_path):
    for subset, count in (("train", 12), ("test", 3)):
        write_phantoms(tmp_path / subset, count + 4, seed=count)
        for kind in ("images", "masks"):
            for path in sorted((tmp_path / subset / kind).iterdir()):
                target = tmp_path / "data" / subset / kind / f"{count}-{path.name}"
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
    data = tmp_path / "data"
    command = ["train", *TINY, "dataset=folder", f"dataset.root={data}", "trainer.max_epochs=1", f"out={tmp_path}/runs"]
    run_cli(*command)
    for path in sorted(data.glob("train/images/*"))[:2]:
        for kind in ("images", "masks"):
            (data / "train" / kind / path.name).rename(data / "test" / kind / path.name)
    run_cli(*command)
    assert sorted(len(entry.cases) for _, entry in load_study([tmp_path / "runs"]).iterate_entries()) == [7, 9]


@pytest.mark.parametrize("is_old_format", [False, True])
def test_each_split_of_a_dataset_keeps_its_own_seeds(run, tmp_path, is_old_format):
    for name, seeds in (("before", (0, 1)), ("after", (1, 2, 3))):
        for seed in seeds:
            directory = tmp_path / f"seed{seed}-{name}"
            copy_run(run, directory, seed=seed, fixed_split=name, settings=get_split_settings(run, own=True))
            if name == "after":
                move_case(directory, "val", "test")
            if is_old_format:
                remove_summary_fields(directory, "fixed_split")
    assert sorted(block["unet"] for block in count_seeds(tmp_path)) == [2, 3]


def test_a_repeated_seed_with_other_scores_is_listed(run, tmp_path):
    copy_run(run, tmp_path / "a")
    copy_run(run, tmp_path / "b")
    copy_run(run, tmp_path / "c", facts={"other": {"confusion": [[1, 2], [3, 4]], "dice": 0.25}})
    (row,) = build_repeat_table(load_study([tmp_path])).rows
    assert (row["Dice"], row["Directory"][-2:]) == (0.25, "/c")


def test_directories_with_one_name_stay_apart_and_a_renamed_copy_does_not(run, other_scanner, tmp_path):
    for site, count in (("siteA", 2), ("siteB", 3), ("siteC", 4)):
        write_pairs(directory := tmp_path / site / ("clinic" if site == "siteC" else "test"), count)
        run_cli("evaluate", run, directory, "--out", tmp_path / "scores" / site)
    run_cli("evaluate", run, shutil.copytree(other_scanner, tmp_path / "renamed"), "--out", tmp_path / "scores/copy")
    results = load_results([run, tmp_path / "scores"])
    counts = {(row.dataset, row.external): row.n_lesion + row.n_normal for row in results.itertuples()}
    assert len(results) == len(counts) == 5
    assert {("siteA/test", True): 2, ("siteB/test", True): 3, ("other", True): 12}.items() <= counts.items()
    # A directory that is named like the training data is still external.
    assert [count for (name, is_external), count in counts.items() if "clinic" in name and is_external] == [4]


@pytest.mark.parametrize("is_old_format", [False, True])
def test_evaluation_on_the_training_directory_is_not_external(run, phantoms, tmp_path, is_old_format):
    run_cli("evaluate", run, phantoms, "--out", tmp_path)
    if is_old_format:
        path = tmp_path / "summary.json"
        path.write_text(path.read_text().replace('"held_out"', '"external"'))
        remove_summary_fields(tmp_path, "fingerprints")
    text = " ".join(build_methods_text(load_study([tmp_path])))
    sizes = read_summary(run)["split_sizes"]
    assert "external" not in text.lower()
    assert f"Held-out scores are from {sizes['test']} images" in text
    assert f"excluding {sizes['train'] + sizes['val']} images" in text
    assert count_seeds(run) == [{"unet": 1}]
    assert len(load_study([run, tmp_path]).blocks) == 2
