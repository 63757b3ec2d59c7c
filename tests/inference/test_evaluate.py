import shutil
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
from PIL import Image

from bus_seg import Predictor, load_dataset
from bus_seg.evaluation.external import ExternalTestSet
from bus_seg.evaluation.results import EvaluationResults
from bus_seg.inference.runs import load_training_index
from bus_seg.storage.files import write_transaction
from bus_seg.storage.run_directory import RunDirectory
from tests.support import get_cli_error, read_csv, read_summary, run_cli, save_image


def copy_cases(source, case_ids, target):
    for kind in ("images", "masks"):
        (target / kind).mkdir(parents=True, exist_ok=True)
        for case_id in case_ids:
            shutil.copy(source / kind / f"{case_id}.png", target / kind)
    return target


@pytest.fixture
def sites(other_scanner, tmp_path):
    """Two datasets called `test`, with 3 and 4 images."""
    ids = sorted(path.stem for path in other_scanner.glob("images/*"))
    ids_by_site = {"siteA": ids[:3], "siteB": ids[3:7]}
    return [copy_cases(other_scanner, ids_by_site[site], tmp_path / site / "test") for site in ids_by_site]


def test_evaluate_reproduces_the_runs_rows_and_tells_held_out_from_external(run, phantoms, other_scanner, tmp_path):
    run_cli("evaluate", run, phantoms, other_scanner, "--out", tmp_path)
    actual, expected = read_csv(tmp_path / "cases.csv"), read_csv(run / "cases.csv")
    assert actual["id"].tolist() == expected["id"].tolist()
    assert actual["dice"].tolist() == pytest.approx(expected["dice"].tolist(), abs=1e-3, nan_ok=True)
    assert read_summary(tmp_path)["dice"] == pytest.approx(expected["dice"].mean(), abs=1e-3)
    sizes, (clinic, other) = read_summary(run)["split_sizes"], read_summary(tmp_path)["datasets"].values()
    assert (clinic["split"], clinic["n_left_out"]) == ("held_out", sizes["train"] + sizes["val"])
    assert (other["split"], other["n_left_out"]) == ("external", 0)
    assert other["overlap_checked"] == {"images": True, "patients": True}


def test_copy_of_the_test_subset_is_not_external(run, phantoms, tmp_path):
    copy = copy_cases(phantoms, read_csv(run / "split.csv").query("split == 'test'")["id"], tmp_path / "test")
    run_cli("evaluate", run, copy, "--out", tmp_path / "out")
    assert {"split": "held_out", "n_left_out": 0}.items() <= read_summary(tmp_path / "out")["datasets"]["test"].items()


def test_edited_copy_of_a_training_image_is_excluded(run, phantoms, tmp_path):
    split = read_csv(run / "split.csv")
    for subset in ("train", "test"):
        case_id = split.query("split == @subset")["id"].iloc[0]
        for kind, suffix in (("images", "jpg"), ("masks", "png")):
            cropped = np.array(Image.open(phantoms / kind / f"{case_id}.png"))[6:-4, 10:]
            save_image(tmp_path / "new" / kind / f"{subset}.{suffix}", cv2.resize(cropped, None, fx=1.3, fy=1.3))
    run_cli("evaluate", run, tmp_path / "new", "--out", tmp_path / "out")
    assert read_csv(tmp_path / "out/cases.csv")["id"].tolist() == ["test"]
    assert read_summary(tmp_path / "out")["datasets"]["new"]["n_left_out"] == 1


def test_unknown_training_data_is_recorded(run, sites, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "seen.npz").unlink()
    run_cli("evaluate", tmp_path / "run", sites[0], "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["datasets"]["test"]["overlap_checked"] == {"images": False, "patients": False}


def test_default_output_is_keyed_by_data(run, sites, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for site in (*sites, sites[0]):
        run_cli("evaluate", copy, site)
    assert sorted(read_summary(path)["datasets"]["test"]["n_images"] for path in copy.glob("evaluations/*")) == [3, 4]


def test_merging_keeps_saved_results_of_other_data_with_the_same_name(run, sites, other_scanner, tmp_path):
    directory, predictor = RunDirectory(shutil.copytree(run, tmp_path / "run")), Predictor.load(run)

    def add_result(site):
        results = EvaluationResults(predictor.classes)
        test_set = ExternalTestSet.from_dataset(load_dataset(site), predictor.classes, load_training_index(run), False)
        test_set.score(predictor, results)
        write_transaction(directory.path, results.merge_with_saved(directory))

    for site in (*sites, sites[1]):
        add_result(site)
    fingerprint = read_summary(directory.path)["datasets"]["test"]["fingerprint"]
    add_result(copy_cases(other_scanner, [max(other_scanner.glob("images/*")).stem], sites[1]))
    expected = {"other": 12, "siteA-test": 3, f"test-{fingerprint[:6]}": 4, "test": 5}
    datasets = read_summary(directory.path)["datasets"]
    assert {name: summary["n_images"] for name, summary in datasets.items()} == {"clinic": 48, **expected}
    rows = read_csv(directory.cases)
    assert rows.query("split == 'external'")["dataset"].value_counts().to_dict() == expected
    assert all(group.startswith(f"{name}/") for name, group in zip(rows["dataset"], rows["group"], strict=True))
    assert sorted(ZipFile(directory.masks).namelist()) == sorted(rows["dataset"] + "/" + rows["id"] + "_mask.png")
    assert set(read_csv(directory.matches)["dataset"]) <= set(datasets)


def test_age_is_summarized_per_patient(run, sites, tmp_path):
    cells = [("A1", "40"), ("A1", "40"), ("A2", '"61,0"'), ("A3", "not available")]
    images = sorted(sites[1].glob("images/*"))
    lines = [f"images/{path.name},{patient},{age}" for path, (patient, age) in zip(images, cells, strict=True)]
    (sites[1] / "manifest.csv").write_text("\n".join(["image,patient,age", *lines]))
    run_cli("evaluate", run, sites[1], "--out", tmp_path / "out")
    expected = {"count": 2, "min": 40, "q1": 45.25, "median": 50.5, "q3": 55.75, "max": 61}
    assert read_summary(tmp_path / "out")["datasets"]["test"]["age"] == expected


def test_results_never_replace_a_run_or_a_users_table(run, other_scanner, tmp_path):
    assert "is a run" in get_cli_error("evaluate", run, other_scanner, "--out", run)
    (tmp_path / "cases.csv").write_text("user's table")
    assert "would be replaced" in get_cli_error("evaluate", run, other_scanner, "--out", tmp_path)
    assert (tmp_path / "cases.csv").read_text() == "user's table"
