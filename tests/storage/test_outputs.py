"""No command loses a file to a name conflict, an interruption or a concurrent process."""

import errno
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from bus_seg import InputError
from bus_seg.datasets import load_dataset
from bus_seg.io.overlays import draw_prediction
from bus_seg.storage.outputs import OutputDirectory
from tests.support import (
    get_cli_error,
    load_ground_truth_masks,
    make_speckle,
    read_csv,
    run_cli,
    save_dicom,
    save_image,
)

BOX_COLUMNS = "volume,i0,j0,k0,i1,j1,k1"


@pytest.fixture
def commands(run, other_scanner, tmp_path):
    (tmp_path / "truth.csv").write_text(f"{BOX_COLUMNS}\nv1,0,0,0,5,5,5")
    (tmp_path / "detections.csv").write_text(f"{BOX_COLUMNS},probability\nv1,0,0,0,5,5,5,0.9")
    return {
        "report": [run, "--no-images"],
        "froc": [tmp_path / "truth.csv", tmp_path / "detections.csv"],
        "audit": [other_scanner],
        "score": [other_scanner, other_scanner / "masks"],
        "evaluate": [run, other_scanner],
        "predict": [run, other_scanner],
        "export": [run],
    }


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report", "index.html"),
        ("report", "methods.txt"),
        ("report", "tables/leaderboard.tex"),
        ("froc", "figures/froc.pdf"),
        ("audit", "index.html"),
        ("score", "masks.zip"),
        ("evaluate", "cases.csv"),
        ("predict", "lesions.csv"),
        ("export", "model.onnx"),
    ],
)
def test_conflicting_user_file_stops_command_before_writing(commands, tmp_path, command, name):
    user_file = tmp_path / "paper" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user_file")
    assert f"{user_file}: would be replaced" in get_cli_error(command, *commands[command], "--out", tmp_path / "paper")
    assert read_files(tmp_path / "paper") == {user_file: b"user_file"}


def test_repeated_report_keeps_user_files(commands, tmp_path):
    user_file = [
        save_image(tmp_path / "paper/figures/user_file.png", make_speckle(0)),
        tmp_path / "paper/figures/froc.pdf",
    ]
    user_file[-1].write_text("user_file")
    before = read_files(tmp_path / "paper")
    for _ in range(2):
        run_cli("report", *commands["report"], "--out", tmp_path / "paper")
    assert before.items() <= read_files(tmp_path / "paper").items()


def test_edited_result_is_not_replaced(commands, tmp_path):
    run_cli("audit", *commands["audit"], "--out", tmp_path / "out")
    (tmp_path / "out/cases.csv").write_text("with my notes")
    assert "was changed since" in get_cli_error("audit", *commands["audit"], "--out", tmp_path / "out")


def test_inputs_with_same_name_get_separate_outputs(run, tmp_path):
    for height, patient in ((60, "patientA"), (70, "patientB"), (60, "patientA")):
        save_dicom(tmp_path / patient / "IM0001", make_speckle(0, (height, 80)))
        run_cli("predict", run, tmp_path / patient / "IM0001", "--out", tmp_path / "out")
    heights = {path.name: Image.open(path).height for path in (tmp_path / "out").glob("*.png")}
    assert heights == {"IM0001_mask.png": 60, "patientB_IM0001_mask.png": 70}
    assert sorted(read_csv(tmp_path / "out/images.csv")["id"]) == ["IM0001", "patientB_IM0001"]


def test_concurrent_predict_keeps_every_row(run, phantoms, tmp_path):
    images = sorted(phantoms.glob("images/*"))
    command = [sys.executable, "-m", "bus_seg", "predict", run, "--out", tmp_path]
    processes = [subprocess.Popen([*command, *half]) for half in (images[::2], images[1::2])]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(read_csv(tmp_path / "images.csv")["id"]) == [path.stem for path in images]


def test_interrupted_predict_has_one_row_per_mask(run, phantoms, tmp_path):
    original, allowed = draw_prediction, iter(range(5))

    def draw_or_fail(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.EIO, "Input/output error")
        return original(*arguments)

    with mock.patch("bus_seg.inference.predict.draw_prediction", draw_or_fail):
        assert "Input/output error" in get_cli_error("predict", run, phantoms, "--out", tmp_path)
    masks = sorted(path.name.removesuffix("_mask.png") for path in tmp_path.glob("*_mask.png"))
    assert len(masks) == 5
    assert sorted(read_csv(tmp_path / "images.csv")["id"]) == masks


@contextmanager
def interrupt_after(rename_count):
    original, allowed = Path.replace, iter(range(rename_count))

    def replace_or_fail(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return original(source, target)

    with mock.patch.object(Path, "replace", replace_or_fail), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("rename_count", range(3))
def test_interrupted_transaction_is_completed_by_next_reader(tmp_path, rename_count):
    OutputDirectory(tmp_path, "export").replace({"a": b"old", "b": b"old", "outdated": b"old"})
    with interrupt_after(rename_count):
        OutputDirectory(tmp_path, "export").replace({"a": b"new", "b": b"new"})
    repeat = OutputDirectory(tmp_path, "export", ["a", "b"])
    assert read_files(tmp_path) == {tmp_path / "a": b"new", tmp_path / "b": b"new"}
    repeat.replace({"a": b"newer"})
    assert read_files(tmp_path) == {tmp_path / "a": b"newer"}


def test_full_disk_keeps_earlier_result(commands, tmp_path):
    run_cli("froc", *commands["froc"], "--out", tmp_path / "out")
    before = read_files(tmp_path / "out")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in get_cli_error("report", tmp_path / "out", "--out", tmp_path / "out")
    assert read_files(tmp_path / "out") == before


def test_prediction_is_ground_truth_only_if_edited_or_accepted(run, other_scanner, tmp_path):
    directory = shutil.copytree(other_scanner / "images", tmp_path / "scans")
    run_cli("predict", run, directory, "--out", directory)
    assert not load_dataset(directory, strict=False).cases
    assert len(load_dataset(directory, accept_predictions=True).cases) == 12
    edited = min(directory.glob("*_mask.png"))
    mask = np.array(Image.open(edited))
    mask[5:25, 5:25] = 255
    save_image(edited, mask)
    assert list(load_ground_truth_masks(directory)) == [edited.name.removesuffix("_mask.png")]


@pytest.mark.parametrize("rename_count", range(3))
@pytest.mark.parametrize("name", ["replaced", "deleted", "new"])
def test_file_edited_after_interruption_survives_recovery(tmp_path, name, rename_count):
    OutputDirectory(tmp_path, "export").replace({"replaced": b"old", "deleted": b"old"})
    with interrupt_after(rename_count):
        OutputDirectory(tmp_path, "export").replace({"replaced": b"new", "new": b"new"})
    (tmp_path / name).write_bytes(b"edited")
    with pytest.raises(InputError, match="was changed since"):
        OutputDirectory(tmp_path, "export", [name])
    expected = {"replaced": b"new", "new": b"new", name: b"edited"}
    assert {path.name: content for path, content in read_files(tmp_path).items()} == expected


def test_pending_write_of_format_version_2_is_completed_except_over_an_edit(tmp_path):
    (pending := tmp_path / ".pending").mkdir()
    for name, content in {"0": "new", "1": "new", "plan": '[["a", true], ["b", true]]'}.items():
        (pending / name).write_text(content)
    for name, content, delay in (("a", "old", -10), ("b", "edited", 10)):
        (tmp_path / name).write_text(content)
        os.utime(tmp_path / name, (0, (pending / "plan").stat().st_mtime + delay))
    OutputDirectory(tmp_path, "export")
    assert read_files(tmp_path) == {tmp_path / "a": b"new", tmp_path / "b": b"edited"}


def test_report_without_manifest_is_not_replaced(tmp_path):
    (tmp_path / "index.html").write_text("<title>bus_seg report</title>")
    (tmp_path / "methods.txt").write_text("edited")
    with pytest.raises(InputError, match=r"methods\.txt: would be replaced"):
        OutputDirectory(tmp_path, "report", ["methods.txt"])
