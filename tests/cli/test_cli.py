import subprocess
import sys

import pytest

from bus_seg import load_dataset
from bus_seg.cli.options import collect_annotation_options
from tests.support import (
    get_cli_error,
    load_ground_truth_masks,
    make_box_mask,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_pairs,
)


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bus_seg", "--help"], capture_output=True, text=True
    )
    assert "predict" in result.stdout
    assert not {line.split()[-1] for line in result.stderr.splitlines()} & {"torch", "numpy", "hydra", "pandas"}


def test_input_error_prints_one_line_and_exits_with_status_1(tmp_path):
    command = [sys.executable, "-m", "bus_seg", "audit", tmp_path / "missing", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert result.stderr.startswith(f"{tmp_path / 'missing'}: is not a ")


def test_simulate_requires_an_empty_output_directory(tmp_path):
    run_cli("simulate", "lexicon", "--out", tmp_path, "--cases", "5")
    assert (len(load_dataset(tmp_path)), len(load_dataset(tmp_path).classes)) == (5, 7)
    assert "is not empty" in get_cli_error("simulate", "2d", "--out", tmp_path)


@pytest.mark.parametrize("external", ["other", pytest.param("phantom_b", marks=pytest.mark.large)])
def test_shortened_demo_preset_writes_a_report(other_scanner, tmp_path, external):
    smaller_external_set = [f"external=['{other_scanner}']"] if external == "other" else []
    run_cli(
        "train",
        "experiment=demo",
        "dataset.cases=20",
        *smaller_external_set,
        "image_size=32",
        "trainer.max_epochs=1",
        "seed=0",
        f"out={tmp_path}",
    )
    matrix = read_csv(tmp_path / "demo/report/tables/matrix.csv")
    assert matrix["Model"].tolist() == ["unet", "yolo11n"]
    assert matrix[f"Dice on {external} (simulated)"].notna().all()
    assert read_summary(tmp_path / "demo/yolo11n/phantom/seed0")["settings"]["model"]["nominal_batch"] == 8


def test_masks_option_selects_the_ground_truth_files(tmp_path):
    write_pairs(tmp_path / "data", 6, image="{}.png", mask="{}-mask.png")
    for index in range(6):
        save_image(tmp_path / f"data/scan{index}-pred.png", make_box_mask(0, 40, 20, 60))
    run_cli("convert", tmp_path / "data", "--to", "nifti", "--out", tmp_path / "converted", "--masks", "*-mask.png")
    masks = load_ground_truth_masks(tmp_path / "converted")
    assert sorted(int(mask.sum()) for mask in masks.values()) == [20 * (30 + index) for index in range(6)]


@pytest.mark.parametrize("lesions", [["mass, cyst"], ["[mass,cyst]"], ["mass", "cyst"]])
def test_lesions_option_takes_commas_or_repeats(lesions):
    assert collect_annotation_options(False, lesions, None) == {"lesions": ["mass", "cyst"]}
