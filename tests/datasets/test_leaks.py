"""Groups, splits and the privacy of results, on directories as users bring them."""

import shutil
import stat
from unittest import mock

import numpy as np
import pytest
import xlwt

from bus_seg import InputError
from bus_seg.datasets import load_dataset
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.samples import read_samples
from bus_seg.datasets.splits import Split
from bus_seg.duplicates.search import find_pairs
from tests.datasets.layouts import load_groups, write_site
from tests.support import (
    TINY,
    get_cli_error,
    make_box_mask,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_busi,
    write_pairs,
)

REORIENTATIONS = [np.fliplr, np.flipud, np.transpose, np.rot90, lambda a: np.rot90(a, 2), lambda a: np.rot90(a, 3)]
THREE_PAIRS = [["scan0", "scan1"], ["scan2", "scan3"], ["scan4", "scan5"]]


def draw_subsets(root, **split):
    cohort = Cohort.from_datasets([load_dataset(root)], Split(**split))
    return {sample.case.id: subset for sample, subset in zip(cohort.samples, cohort.subsets, strict=True)}


def test_flipped_and_rotated_copies_are_grouped(tmp_path):
    for index, reorient in enumerate(REORIENTATIONS):
        image, mask = make_speckle(index, (160, 200)), make_box_mask(shape=(160, 200))
        for name, transform in (("a", np.array), ("b", reorient)):
            save_image(tmp_path / f"images/{index}{name}.jpg", np.ascontiguousarray(transform(image)), quality=90)
            save_image(tmp_path / f"masks/{index}{name}.png", np.ascontiguousarray(transform(mask)))
    assert load_groups(tmp_path) == [[f"{index}a", f"{index}b"] for index in range(len(REORIENTATIONS))]


def test_roboflow_copies_are_grouped_by_name(tmp_path):
    names = ["a_png.rf.0f", "a_png.rf.1e", "b_png.rf.2d"]
    for index, name in enumerate(names):
        save_image(tmp_path / f"{name}.png", make_speckle(index))
        save_image(tmp_path / f"{name}_mask.png", make_box_mask())
    assert load_groups(tmp_path) == [names[:2], names[2:]]


def test_patient_directories_are_grouped_and_logged(tmp_path, capfd):
    for index in range(6):
        directory = tmp_path / "data" / ("north", "south", "west")[index // 2]
        save_image(directory / f"scan{index}.png", make_speckle(index))
        save_image(directory / f"scan{index}_mask.png", make_box_mask())
    assert load_groups(tmp_path / "data") == THREE_PAIRS
    run_cli("audit", tmp_path / "data", "--out", tmp_path / "audit")
    assert "6 cases in 3 groups, grouped by a directory for each patient" in capfd.readouterr().err


@pytest.mark.parametrize("suffix", ["xls", "txt"])
def test_xls_and_text_manifests_are_read(tmp_path, suffix):
    rows = [("image", "patient"), *((f"scan{index}.png", f"p{index // 2}") for index in range(6))]
    path = write_pairs(tmp_path, 6) / f"manifest.{suffix}"
    if suffix == "txt":
        path.write_text("\n".join("\t".join(row) for row in rows))
    else:
        sheet = (book := xlwt.Workbook()).add_sheet("Scans")
        for cell in np.ndindex(len(rows), 2):
            sheet.write(*cell, np.array(rows)[cell])
        book.save(path)
    assert load_groups(tmp_path) == THREE_PAIRS


@pytest.mark.parametrize("source", ["directories", "column"])
def test_predefined_test_subset_is_kept_and_validation_is_drawn(tmp_path, source):
    expected = {f"scan{index}": "test" if index < 4 else "train" for index in range(14)}
    for index, (name, subset) in enumerate(expected.items()):
        directory = tmp_path / subset if source == "directories" else tmp_path
        save_image(directory / f"{name}.png", make_speckle(index))
        save_image(directory / f"{name}_mask.png", make_box_mask())
    if source == "column":
        (tmp_path / "list.csv").write_text("image,split\n" + "\n".join(map(",".join, expected.items())))
    subsets = draw_subsets(tmp_path)
    assert {name: subset.replace("val", "train") for name, subset in subsets.items()} == expected
    assert "val" in subsets.values()
    assert [name for name, subset in draw_subsets(tmp_path, own=False).items() if subset == "test"] != list(expected)[
        :4
    ]


def test_leaking_training_case_is_logged_and_excluded(tmp_path, capfd):
    for index, subset in enumerate(["test", "valid", "train", "train"]):
        save_image(tmp_path / f"data/{subset}/scan{index}.png", make_speckle(index % 3))
        save_image(tmp_path / f"data/{subset}/scan{index}_mask.png", make_box_mask())
    assert draw_subsets(tmp_path / "data") == {"scan0": "test", "scan1": "val", "scan2": "train", "scan3": "unused"}
    run_cli("convert", tmp_path / "data", "--to", "nnunet", "--out", tmp_path / "out")
    assert "its own split leaks. 1 cases, such as 'scan3'" in capfd.readouterr().err


def test_combined_datasets_join_shared_patients(tmp_path):
    patients = [f"p{index}" for index in range(8)]
    datasets = [load_dataset(write_site(tmp_path / name, seed, patients)) for name, seed in (("a", 0), ("b", 50))]
    cohort = Cohort.from_datasets(datasets, Split())
    assert cohort.subsets[:8] == cohort.subsets[8:]
    assert len(set(Cohort.from_datasets(datasets, Split(), same_patients=False).groups.names)) == 16


@pytest.fixture(scope="module")
def site_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    private = {"Patient Name": "Quenby", "MRN": "", "Date of birth": "1961-02-03", "ward": "Westwing", "age": "64"}
    write_site(root / "data", 0, [f"HOSP_{index}77" for index in range(8)], **private)
    data = ["dataset=folder", f"dataset.root={root / 'data'}", "keep_columns=[ward]"]
    (root / "data/manifest.csv").write_text(
        read_csv(root / "data/manifest.csv")
        .assign(
            **{
                "Patient Name": [f"Quenby, {index}" for index in range(8)],
                "MRN": [f"998_12{index}" for index in range(8)],
            }
        )
        .to_csv(index=False)
    )
    run_cli("train", *TINY, *data, "trainer.max_epochs=1", "report=true", f"out={root / 'runs'}")
    return root / "runs/default/unet/folder/seed0"


def test_a_run_and_its_report_hold_no_identifier(site_run):
    contents = [path.read_bytes() for path in site_run.parents[3].rglob("*") if path.is_file()]
    contents.append(" ".join(np.load(site_run / "seen.npz")["tokens"]).encode())
    # Each holds a character that neither numbers nor the images' base64 can, so none turns up by chance.
    for secret in (b"Quenby,", b"998_12", b"1961-02", b"HOSP_", b"hosp_"):
        assert not any(secret in content for content in contents)
    assert read_csv(site_run / "cases.csv")[["age", "ward"]].iloc[0].tolist() == [64, "Westwing"]
    assert "grouped by the column 'patient_name'" in (site_run.parents[2] / "report/methods.txt").read_text()


def test_external_set_with_training_patient_ids_needs_same_patients(run, phantoms, tmp_path):
    manifest, split = read_csv(phantoms / "manifest.csv"), read_csv(run / "split.csv")
    trained = manifest["patient"][(split["split"] == "train").idxmax()]
    site = write_site(tmp_path / "site", 70, [trained, trained, "new"])
    assert "Are these the same people?" in get_cli_error("evaluate", run, site, "--out", tmp_path / "out")
    for option, scored in (("--same-patients", ["s2"]), ("--different-patients", ["s0", "s1", "s2"])):
        run_cli("evaluate", run, site, "--out", tmp_path / "out", option)
        assert read_csv(tmp_path / "out/cases.csv")["id"].tolist() == scored


def test_copy_of_a_training_image_excludes_its_whole_group(run, phantoms, tmp_path):
    site = write_site(tmp_path / "site", 70, ["x", "x", "y"])
    trained = read_csv(run / "split.csv").query("split == 'train'")["id"].iloc[0]
    for kind in ("images", "masks"):
        shutil.copy(phantoms / kind / f"{trained}.png", site / kind / "s0.png")
    run_cli("evaluate", run, site, "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/cases.csv")["id"].tolist() == ["s2"]
    assert read_summary(tmp_path / "out")["datasets"]["site"]["n_left_out"] == 2


def test_existing_cache_directory_becomes_private(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir(mode=0o755)
    monkeypatch.setenv("BUS_SEG_CACHE", str(tmp_path / "cache"))
    read_samples(load_dataset(write_pairs(tmp_path / "data")))
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


def test_a_cache_that_cannot_be_made_names_its_setting(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("BUS_SEG_CACHE", str(tmp_path / "home/cache"))
    with pytest.raises(InputError, match="Set BUS_SEG_CACHE"):
        read_samples(load_dataset(write_pairs(tmp_path / "data")))


def test_a_manifest_over_busi_and_other_images_is_the_dataset(tmp_path):
    write_busi(tmp_path / "public", 1)
    write_pairs(tmp_path / "own", 1)
    rows = [
        "public/benign/benign (1).png,public/benign/benign (1)_mask.png",
        "own/images/scan0.png,own/masks/scan0.png",
    ]
    (tmp_path / "manifest.csv").write_text("\n".join(["image_path,mask_path", *rows]))
    dataset = load_dataset(tmp_path)
    assert [case.id for case in dataset.cases] == ["benign (1)", "scan0"]
    assert len(dataset.excluded_files) == 4


def test_exact_duplicate_is_counted(tmp_path):
    shutil.copy(write_pairs(tmp_path) / "images/scan0.png", tmp_path / "images/scan1.png")
    assert list(find_groups(read_samples(load_dataset(tmp_path))).repeat_counts.values()) == [1]


def test_identical_images_are_searched_as_one(tmp_path):
    for index in range(20):
        save_image(tmp_path / f"{index}.png", make_speckle(4321))
        save_image(tmp_path / f"{index}_mask.png", make_box_mask())
    with mock.patch("bus_seg.duplicates.sets.find_pairs", wraps=find_pairs) as search:
        assert len(load_groups(tmp_path)) == 1
    assert len(search.call_args.args[0]) == 1
