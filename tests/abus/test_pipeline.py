"""The whole ABUS pipeline, on hypoechoic ellipsoids that a few training steps can learn."""

import shutil
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from bus_seg.abus import VolumeDetector, load_volumes
from bus_seg.abus.cache import cache_volumes
from bus_seg.abus.modules import YoloSliceModule
from bus_seg.abus.networks import CandidateNetwork
from bus_seg.io.volumes import write_volume
from tests.support import get_cli_error, read_csv, read_summary, run_cli

SHAPE, SPACING = (22, 124, 70), (0.475674, 0.073, 0.2)
SMALL_SETTINGS = [
    "experiment=abus",
    "image_size=64",
    "abus.spacing=[1,0.15,0.2]",
    "abus.classifier_width=4",
    "batch_size=8",
]
TRAINING_SETTINGS = ["trainer.max_epochs=9", "abus.classifier_epochs=2", "augment=none", "trainer.precision=32-true"]


@pytest.fixture(scope="module")
def tdsc(tmp_path_factory):
    """In the challenge's layout, with three unequal sides and its placeholder spacing."""
    root, random, number = tmp_path_factory.mktemp("tdsc"), np.random.default_rng(0), 0
    for subset, count in (("Train", 10), ("Validation", 2), ("Test", 3)):
        labels, boxes = ["case_id,label,data_path,mask_path"], ["id,c_x,c_y,c_z,len_x,len_y,len_z"]
        for _ in range(count):
            number, centre = number + 1, random.uniform((3.5, 3.2, 4), (7, 5.8, 10))
            points = np.moveaxis(np.indices(SHAPE), 0, -1) * SPACING
            mask = np.linalg.norm((points - centre) / (3, 2.8, 3.8), axis=-1) < 1
            voxels = random.rayleigh(np.where(mask, 10, 70)).clip(1, 255).astype("u1")
            data, mask_path = (f"{kind}/{kind}_{number:03d}.nrrd" for kind in ("DATA", "MASK"))
            write_volume(root / subset / data, voxels, (1, 1, 1))
            write_volume(root / subset / mask_path, mask.astype("u1"), (1, 1, 1))
            low, high = np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0)
            labels.append(f"{number},{'MB'[number % 2]},{data},{mask_path}".replace("/", "\\"))
            boxes.append(",".join(map(str, [number, *(low + high) / 2, *high - low])))
        (root / subset / "labels.csv").write_text("\n".join(labels))
        (root / subset / "bbx_labels.csv").write_text("\n".join(boxes))
    return root


@pytest.fixture(scope="module")
def trained(tdsc, tmp_path_factory):
    """Interrupted in its last stage, and resumed."""
    out = tmp_path_factory.mktemp("runs")
    command, run = (
        ["train", *SMALL_SETTINGS, *TRAINING_SETTINGS, f"data_dir={tdsc}", f"out={out}"],
        out / "abus/yolov5n/volumes/seed0",
    )
    with mock.patch.object(CandidateNetwork, "forward", side_effect=RuntimeError("interrupted")):
        assert "interrupted" in get_cli_error(*command)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("weights.safetensors")}
    run_cli(*command)
    assert len(before) == 2
    assert before == {path: path.stat().st_mtime_ns for path in before}
    return run


def test_detect_then_froc_on_tdsc_layout(trained, tdsc, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved")
    run_cli("detect", moved, tdsc / "Test", "--out", tmp_path)
    truth = tdsc / "Test/bbx_labels.csv"
    for name, rule in (("detections", "iou"), ("detections", "tdsc"), ("tdsc", "tdsc")):
        run_cli("froc", truth, tmp_path / f"{name}.csv", "--out", tmp_path / name / rule, "--rule", rule)
    assert read_summary(trained)["split_sizes"] == {"train": 10, "val": 2, "test": 3}
    assert read_summary(tmp_path / "detections/iou")["sensitivity"] == read_summary(trained)["sensitivity"]
    assert (
        read_summary(tmp_path / "detections/tdsc")["sensitivity"] == read_summary(tmp_path / "tdsc/tdsc")["sensitivity"]
    )
    assert read_summary(tmp_path / "tdsc/tdsc")["sensitivity"]["8"] == 1
    assert Image.open(next(tmp_path.glob("pictures/*/lesion1.jpg"))).mode == "RGB"
    stages = read_csv(trained.parents[2] / "report/tables/stages.csv")["Stages"].tolist()
    assert {"all stages", "no transformer", "no linking", "no 3D network"} < set(stages)


def test_boxes_are_in_the_files_own_axes_and_coordinates(trained, tdsc, tmp_path):
    plain = sitk.ReadImage(tdsc / "Test/DATA/DATA_013.nrrd")
    plain.SetSpacing(SPACING[::-1])
    plain.SetOrigin((10, -20, 30))
    sitk.WriteImage(plain, tmp_path / "plain.mha")
    sitk.WriteImage(sitk.Flip(sitk.PermuteAxes(plain, (2, 0, 1)), (False, False, True)), tmp_path / "reoriented.nii.gz")
    (tmp_path / "truncated.mha").write_bytes((tmp_path / "plain.mha").read_bytes()[:9000])
    out = ["--out", tmp_path / "out"]
    assert "truncated.mha: is truncated" in get_cli_error(
        "detect", trained, tmp_path / "truncated.mha", tmp_path / "plain.mha", *out
    )
    run_cli("detect", trained, tmp_path / "reoriented.nii.gz", "--axes", "slice,lateral,-depth", *out)
    first, second = read_csv(tmp_path / "out/detections.csv").query("lesion == 1").to_dict("records")
    centre = plain.TransformContinuousIndexToPhysicalPoint([(first[f"{a}0"] + first[f"{a}1"] - 1) / 2 for a in "ijk"])
    for row in (first, second):
        assert [row["x_mm"], row["y_mm"], row["z_mm"]] == pytest.approx(centre, abs=0.11)
    assert (second["i0"], second["j0"]) == (first["k0"], first["i0"])
    assert VolumeDetector.load(trained)(tmp_path / "plain.mha").probabilities[0] == first["probability"]
    assert "Use `bus-seg detect`" in get_cli_error("predict", trained, tmp_path / "plain.mha", *out)


def test_each_external_site_keeps_its_run_and_tuning_skips_held_out_volumes(tdsc, tmp_path):
    scans = sorted(tdsc.rglob("DATA_*.nrrd"), key=lambda path: path.name)
    disabled = ["abus.transformer=false", "abus.classifier=false", "abus.samples_per_lesion=1", "report=false"]
    command = ["train", *SMALL_SETTINGS, *disabled, "trainer.max_epochs=1", f"data_dir={tmp_path / 'data'}"]
    runs = tmp_path / "abus/yolov5n/volumes"

    def train_with_external(external_scan, *overrides):
        subsets = dict(zip(scans, ["train", "val", "test"], strict=False)) | {external_scan: "external"}
        rows = [f"{scan},{str(scan).replace('DATA', 'MASK')},{subset}" for scan, subset in subsets.items()]
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data/manifest.csv").write_text("\n".join(["volume,mask,split", *rows]))
        run_cli(*command, f"out={tmp_path}", *overrides)

    train_with_external(scans[3], "test=false")
    assert read_summary(runs / "seed0")["splits"] == {}
    with mock.patch.object(YoloSliceModule, "training_step", side_effect=AssertionError("trained again")):
        for scan in (scans[3], scans[4], scans[3]):
            train_with_external(scan)
    external_ids = [read_csv(path)["id"].tolist()[-1] for path in runs.glob("*/cases.csv")]
    assert sorted(external_ids) == ["DATA_004", "DATA_005"]


@pytest.mark.parametrize(
    "model", ["fcos", *(pytest.param(m, marks=pytest.mark.large) for m in ("fasterrcnn", "retinanet", "yolo26n"))]
)
def test_other_detectors_with_stages_switched_off(tdsc, tmp_path, model):
    off = ["abus.transformer=false", "abus.classifier=false", "abus.samples_per_lesion=1", "report=false"]
    light = [] if "yolo" in model else ["model.encoder=test_resnet"]
    run_cli(
        "train",
        *SMALL_SETTINGS,
        *off,
        *light,
        f"model={model}",
        "trainer.max_epochs=1",
        f"data_dir={tdsc}",
        f"out={tmp_path}",
    )
    run = tmp_path / "abus" / model / "volumes/seed0"
    assert 0 < read_csv(next(run.rglob("history.csv")))["train_loss"][0] < np.inf
    assert list(VolumeDetector.load(run).networks) == ["detector"]


def test_simulator_is_deterministic_and_its_boxes_fit_its_masks(tmp_path):
    for name, cases in (("a", 3), ("b", 1)):
        run_cli("simulate", "abus", "--out", tmp_path / name, "--cases", cases)
    first = next(tmp_path.glob("b/volumes/*"))
    assert first.read_bytes() == (tmp_path / "a/volumes" / first.name).read_bytes()
    volumes = cache_volumes(load_volumes(tmp_path / "a"), (1, 1, 1))  # which checks each box against its mask
    assert len(volumes) == 3
    assert volumes[0].voxels[volumes[0].instance_ids > 0].mean() < np.median(volumes[0].voxels)
    assert read_csv(tmp_path / "a/manifest.csv")["size_mm"].dropna().between(2.5, 40).all()
